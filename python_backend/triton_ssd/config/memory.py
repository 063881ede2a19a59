"""Whether the models will fit, and what they leave of a GPU, estimated before they are loaded."""

import subprocess
import sys
from collections.abc import Callable, Sequence

import psutil

from triton_ssd.engines.cgroups import memory_limit
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.errors import StartupError

_SERVER_BYTES = 1_500_000_000  # Triton and its Python processes with no weights in them, as measured
_REMEDY = "Lower --kv-memory, or choose a smaller model, such as --target HuggingFaceTB/SmolLM2-360M-Instruct."
_GPU_SHARE = 0.9  # of a GPU's free memory, for everything that the models hold
_PASS_BYTES = 2**31  # on a GPU, for each model's context, graphs, activations and logits
_MOST_KV_TOKENS = 2**24  # Only a toy model has room for more, and each token also costs the host some bytes.
_ASK_GPUS = "import sys, torch; print(*(torch.cuda.mem_get_info(int(gpu))[0] for gpu in sys.argv[1:]))"
_ASK_SECONDS = 300

FreeMemory = Callable[[Sequence[int]], list[int]]  # the bytes for each of these GPUs


def memory_needed(plans: Sequence[EnginePlan], beside: int = _SERVER_BYTES) -> int:
    """Counts the weights, the KV stores, which fill up with prefixes in time, and `beside` more bytes."""
    return beside + sum(plan.weight_bytes + plan.kv_bytes for plan in plans if plan.placement.gpu is None)


def check_memory(plans: Sequence[EnginePlan], beside: int = _SERVER_BYTES, remedy: str = _REMEDY) -> None:
    needed = memory_needed(plans, beside)
    available = min(filter(None, (psutil.virtual_memory().available, memory_limit())))
    if needed > available:
        raise StartupError(
            f"Running {' with '.join(map(str, plans))} needs about {needed / 1e9:.1f} GB of memory, "
            f"and {available / 1e9:.1f} GB is available.",
            remedy,
        )


def free_gpu_memory(gpus: Sequence[int]) -> list[int]:
    """In bytes. Another process asks, since asking takes memory on each GPU for as long as the asker lives."""
    command = [sys.executable, "-P", "-c", _ASK_GPUS, *map(str, gpus)]
    asked = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_ASK_SECONDS, check=False)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"Cannot tell how much GPU memory is free: {cause:.300}", "Give --kv-memory.")
    return [int(size) for size in asked.stdout.split()[-len(gpus) :]]


def fill_gpus(plans: Sequence[EnginePlan], measure: FreeMemory) -> list[EnginePlan]:
    """Add as many tokens of KV to each model on a GPU as the fullest GPU has room for. The target's plan is first."""
    gpus = sorted({gpu for plan in plans for gpu in plan.placement.gpus})
    more = min(_more_tokens(plans, gpu, free) for gpu, free in zip(gpus, measure(gpus), strict=True))
    more = max(0, min(more, _MOST_KV_TOKENS - plans[0].capacity.kv_tokens))
    return [
        plan.with_capacity(kv_tokens=plan.capacity.kv_tokens + more) if plan.placement.gpus else plan for plan in plans
    ]


def _more_tokens(plans: Sequence[EnginePlan], gpu: int, free: int) -> int:
    shares = [(plan, 1 / len(plan.placement.gpus)) for plan in plans if gpu in plan.placement.gpus]
    taken = sum((plan.weight_bytes + plan.kv_bytes) * share + _PASS_BYTES for plan, share in shares)
    return int((_GPU_SHARE * free - taken) / sum(plan.token_bytes * share for plan, share in shares))
