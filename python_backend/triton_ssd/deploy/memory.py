"""Whether the models will fit, estimated before they are downloaded."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.errors import StartupError

_SERVER_BYTES = 1_500_000_000  # Triton and its Python processes with no weights in them, as measured
_WEIGHT_BYTES = {Dtype.INT8: 1, Dtype.BFLOAT16: 2, Dtype.FLOAT16: 2, Dtype.FLOAT32: 4}


def check_memory(plans: Sequence[EnginePlan]) -> None:
    needed, available = needed_bytes(plans), available_bytes()
    if needed > available:
        raise StartupError(
            f"Running {' with '.join(map(str, plans))} needs about {needed / 1e9:.1f} GB of memory, "
            f"and {available / 1e9:.1f} GB is available.",
            "Free some memory, or choose a smaller model, such as --target HuggingFaceTB/SmolLM2-360M-Instruct.",
        )


def needed_bytes(plans: Sequence[EnginePlan]) -> int:
    """At rest. KV comes on top, as requests fill it."""
    return _SERVER_BYTES + sum(_model_bytes(plan) for plan in plans if plan.placement.gpu is None)


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *_container_limits()])


def _model_bytes(plan: EnginePlan) -> int:
    config = plan.checkpoint.config
    stored_bytes = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16") else 4
    size = plan.checkpoint.weight_bytes // stored_bytes * _WEIGHT_BYTES[plan.dtype]
    if plan.dtype == Dtype.INT8:  # The input embeddings stay as they are stored.
        size += int(config.get("vocab_size", 0) * config.get("hidden_size", 0) * stored_bytes)
    return size


def _container_limits(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> list[int]:
    """The limits of this process's cgroup and of those above it, in version 2 or 1."""
    limits = []
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        base, file = (root, "memory.max") if not controllers else (root / controllers, "memory.limit_in_bytes")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                limits.append(int((base / folder / file).read_text()))
    return limits
