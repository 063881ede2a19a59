"""Whether the models will fit, estimated before they are downloaded."""

from collections.abc import Sequence

import psutil

from triton_ssd.engines.cgroups import memory_limit
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.errors import StartupError

_SERVER_BYTES = 1_500_000_000  # Triton and its Python processes with no weights in them, as measured
_REMEDY = "Lower --kv-memory, or choose a smaller model, such as --target HuggingFaceTB/SmolLM2-360M-Instruct."
_WEIGHT_BYTES = {Dtype.INT8: 1, Dtype.BFLOAT16: 2, Dtype.FLOAT16: 2, Dtype.FLOAT32: 4}


def memory_needed(plans: Sequence[EnginePlan], beside: int = _SERVER_BYTES) -> int:
    """Counts the weights, the KV stores, which fill up with prefixes in time, and `beside` more bytes."""
    return beside + sum(_model_bytes(plan) for plan in plans if plan.placement.gpu is None)


def check_memory(plans: Sequence[EnginePlan], beside: int = _SERVER_BYTES, remedy: str = _REMEDY) -> None:
    needed = memory_needed(plans, beside)
    available = min(filter(None, (psutil.virtual_memory().available, memory_limit())))
    if needed > available:
        raise StartupError(
            f"Running {' with '.join(map(str, plans))} needs about {needed / 1e9:.1f} GB of memory, "
            f"and {available / 1e9:.1f} GB is available.",
            remedy,
        )


def _model_bytes(plan: EnginePlan) -> int:
    config = plan.checkpoint.config
    stored_bytes = 2 if plan.checkpoint.stored_dtype in (Dtype.BFLOAT16, Dtype.FLOAT16) else 4
    size = plan.checkpoint.weight_bytes // stored_bytes * _WEIGHT_BYTES[plan.dtype]
    if plan.dtype == Dtype.INT8:  # The input embeddings stay as they are stored.
        size += int(config.get("vocab_size", 0) * config.get("hidden_size", 0) * stored_bytes)
    return size + plan.capacity.kv_tokens * plan.token_bytes
