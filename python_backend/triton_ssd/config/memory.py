"""Whether the models will fit, and what they leave of a GPU, estimated before they are loaded."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import psutil

from triton_ssd.config.division import FEW_KV_TOKENS, largest
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError
from triton_ssd.processes.cgroups import memory_limit

_SERVER_BYTES = 1_500_000_000  # Triton and its Python processes with no weights in them, as measured
_GPU_SHARE = 0.9  # The models may hold this share of a GPU's free memory.
_PASS_BYTES = 2**31  # Each model on a GPU needs this for its CUDA context, graphs, activations and logits.
_PASS_VOCABULARY = 160_000  # That covers the logits of a vocabulary of this size.
_LOGIT_BYTES = 4 * 512 * 3  # Each further token takes 4 bytes in each of 512 rows, and in two noisy copies.
# KV gets this share of the host memory that the server and the weights leave. The rest is for requests, for the
# tables that grow with the context, and for the machine's other programs.
_HOST_SHARE, _TIGHT_HOST_SHARE = 0.5, 0.9
_MOST_KV_TOKENS = 2**24  # Only a toy model has room for more, and each token also costs the host some bytes.
_ASK_GPUS = "import sys, torch; print(*(torch.cuda.mem_get_info(int(gpu))[0] for gpu in sys.argv[1:]))"
_ASK_SECONDS = 300

FreeMemory = Callable[[Sequence[int]], list[int]]  # gives the free bytes on each of these GPUs


@dataclass(frozen=True)
class Room:
    """The bytes that are free before any model loads."""

    host: int
    gpus: Mapping[int, int]

    @classmethod
    def now(cls, plans: Sequence[EnginePlan], measure: FreeMemory) -> Self:
        gpus = _gpus(plans)
        return cls(available_memory(), dict(zip(gpus, measure(gpus) if gpus else [], strict=True)))

    def lacking(self, plans: Sequence[EnginePlan], tight: bool) -> str | None:
        """Names the memory that the plans do not fit in, if any. A `tight` fit gives up much of the usual reserve."""
        for gpu, free in self.gpus.items():
            if _spare_on_gpu(plans, gpu, free, tight) < 0:
                return f"the {free / 1e9:.1f} GB that are free on cuda:{gpu}"
        kv_bytes = _host_kv(plans)
        left_for_kv = self.host - (memory_needed(plans) - kv_bytes)
        if kv_bytes > left_for_kv * (_TIGHT_HOST_SHARE if tight else _HOST_SHARE):
            return f"the {self.host / 1e9:.1f} GB of memory that are available"
        return None


def available_memory() -> int:
    return min(filter(None, (psutil.virtual_memory().available, memory_limit())))


def memory_needed(plans: Sequence[EnginePlan], beside: int = _SERVER_BYTES) -> int:
    """Counts the weights, the KV stores, which fill up with prefixes in time, and `beside` more bytes."""
    return beside + sum(plan.weight_bytes + plan.kv_bytes for plan in plans if plan.placement.gpu is None)


def _host_kv(plans: Sequence[EnginePlan]) -> int:
    return sum(plan.kv_bytes for plan in plans if plan.placement.gpu is None)


def check_memory(settings: Settings, plans: Sequence[EnginePlan]) -> None:
    if (needed := memory_needed(plans)) > (available := available_memory()):
        raise too_large(plans, needed, available, _remedy(settings, plans, available))


def too_large(plans: Sequence[EnginePlan], needed: int, available: int, remedy: str) -> StartupError:
    return StartupError(
        f"Running {' with '.join(map(str, plans))} needs about {needed / 1e9:.1f} GB of memory, "
        f"and {available / 1e9:.1f} GB is available.",
        remedy,
    )


def less_memory(dtype: Dtype) -> str:
    """The remedy once a model in that dtype has run out of memory, when nobody knows by how much."""
    halved = "use --dtype bfloat16, " if dtype == Dtype.FLOAT32 else ""
    return f"Free some memory, {halved}set a lower --kv-memory or --max-context, or choose a smaller model."


def _remedy(settings: Settings, plans: Sequence[EnginePlan], available: int) -> str:
    """Suggests only changes that save enough, so that following one cannot lead to the same error."""
    if enough := [way for way, needed in _smaller(settings, plans) if needed <= available]:
        choices = ", or ".join([*enough, "choose a smaller model"])
        return f"{choices[0].upper()}{choices[1:]}."
    return _combined_remedy(settings, plans, available)


def _combined_remedy(settings: Settings, plans: Sequence[EnginePlan], available: int) -> str:
    target = plans[0]
    dtypes = target.smaller_dtypes if target.placement.gpu is None else []
    least = _with_little_kv(replace(target, dtype=dtypes[-1]) if dtypes else target)
    flags = [f"--dtype {least.dtype}"] if dtypes else []
    if len(plans) > 1:
        flags.append("--draft ngram")
    if settings.kv_memory:
        flags.append("no --kv-memory")
    elif least.capacity.kv_tokens < target.capacity.kv_tokens:
        flags.append(f"--max-context {FEW_KV_TOKENS}")
    if not flags:
        return "Free some memory, or choose a smaller model."
    needs = f"With {' and '.join(flags)}, it needs {memory_needed([least]) / 1e9:.1f} GB."
    if memory_needed([least]) <= available:
        return f"{needs} Use those together, or choose a smaller model."
    return f"{needs} That is still too much, so free some memory, or choose a smaller model."


def _smaller(settings: Settings, plans: Sequence[EnginePlan]) -> Iterator[tuple[str, int]]:
    target, *drafts = plans
    limit = "--kv-memory" if settings.kv_memory else "--max-context"
    yield f"lower {limit}", memory_needed([*map(_with_little_kv, plans)])
    if not settings.kv_memory and not all(plan.store_costs.is_by_token for plan in plans):
        yield "lower --max-sequences", memory_needed([plan.with_capacity(sequences=1) for plan in plans])
    for dtype in target.smaller_dtypes:
        smaller = [replace(target, dtype=dtype), *drafts]
        kept = _host_kv(plans) - _host_kv(smaller) if settings.kv_memory else 0  # The stores keep their size in bytes.
        yield f"use --dtype {dtype}", memory_needed(smaller) + kept
    if drafts and not settings.kv_memory:
        yield "use --draft ngram", memory_needed([target])


def _with_little_kv(plan: EnginePlan) -> EnginePlan:
    capacity = plan.capacity
    tokens = min(capacity.kv_tokens, FEW_KV_TOKENS + capacity.branch_tokens)
    return plan.with_capacity(context=min(capacity.context, FEW_KV_TOKENS), kv_tokens=tokens, further_tokens=0)


def free_gpu_memory(gpus: Sequence[int]) -> list[int]:
    """The free bytes of each GPU. A subprocess asks, since a CUDA context takes memory until its process ends."""
    command = [sys.executable, "-P", "-c", _ASK_GPUS, *map(str, gpus)]
    asked = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_ASK_SECONDS, check=False)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"Cannot tell how much GPU memory is free: {cause:.300}", "Give --kv-memory.")
    return [int(size) for size in asked.stdout.split()[-len(gpus) :]]


def fill_gpus(plans: Sequence[EnginePlan], measure: FreeMemory) -> list[EnginePlan]:
    """Add as many tokens of KV to each model on a GPU as the fullest GPU has room for. The target's plan is first."""
    gpus = _gpus(plans)
    free = measure(gpus)

    def fits(more: int) -> bool:
        larger = _with_more_tokens(plans, more)
        return all(_spare_on_gpu(larger, gpu, size) >= 0 for gpu, size in zip(gpus, free, strict=True))

    if not fits(0):
        return [plan.with_capacity(is_tight=True) for plan in plans]
    most = max(0, _MOST_KV_TOKENS - plans[0].capacity.kv_tokens)
    return _with_more_tokens(plans, largest(range(most + 1), fits))


def _with_more_tokens(plans: Sequence[EnginePlan], more: int) -> list[EnginePlan]:
    return [replace(plan, capacity=plan.capacity.larger_by(more)) if plan.placement.gpus else plan for plan in plans]


def _gpus(plans: Sequence[EnginePlan]) -> list[int]:
    return sorted({gpu for plan in plans for gpu in plan.placement.gpus})


def _spare_on_gpu(plans: Sequence[EnginePlan], gpu: int, free: int, tight: bool = False) -> float:
    present = [plan for plan in plans if gpu in plan.placement.gpus]
    held = sum((plan.weight_bytes + plan.kv_bytes) / len(plan.placement.gpus) for plan in present)
    further_logits = sum(max(0, (plan.checkpoint.vocab_size or 0) - _PASS_VOCABULARY) for plan in present)
    held += further_logits * _LOGIT_BYTES + sum(plan.capabilities.gpu_overhead for plan in present)
    for_passes = len(present) * _PASS_BYTES
    if tight:
        return free - held - for_passes / 2
    return _GPU_SHARE * free - held - for_passes
