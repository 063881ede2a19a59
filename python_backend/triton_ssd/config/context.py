"""Chooses the context where the user names none: the target's own, as far as the memory allows.

Free memory shrinks as the models load, so the choice is made once, before any of them does. It then stands in the
settings as `max_context`, and from there on every process plans as if the user had named it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from triton_ssd.checkpoints.folder import USUAL_CONTEXT
from triton_ssd.config.dtypes import LEAST_CONTEXT, choose_dtypes
from triton_ssd.config.memory import FreeMemory, Room, free_gpu_memory
from triton_ssd.config.plans import plan_models, resized
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.native.support import longest_context
from triton_ssd.engines.plan import EnginePlan

_MOST = 2**21  # that `max_context` may be
_CPU_CONTEXTS = 2  # in a CPU's KV store, so that one request of any length leaves room for another
_STEP = 1024  # Free memory is never the same twice, and a round number mostly is.


class Limit(NamedTuple):
    tokens: int
    cause: str  # ends the sentence "The context is limited by"


def choose_context(settings: Settings, measure: FreeMemory = free_gpu_memory) -> tuple[Settings, str]:
    """The settings with their `max_context` and dtypes, and a line that tells the context and what limits it."""
    settings, about_dtypes = choose_dtypes(settings)
    limit = _find_limit(settings, measure)
    settings = settings.model_copy(update={"max_context": limit.tokens})
    return settings, " ".join([_describe(plan_models(settings), limit), *about_dtypes])


def _find_limit(settings: Settings, measure: FreeMemory) -> Limit:
    if settings.max_context:
        return Limit(settings.max_context, "--max-context")
    target = plan_models(settings.model_copy(update={"max_context": 2}))[0]  # Every engine can hold two tokens.
    ceiling = _ceiling(settings, target)
    plans = plan_models(settings.model_copy(update={"max_context": ceiling.tokens}))
    if settings.kv_memory:
        limit = _within_kv_memory(settings, plans, ceiling.tokens)
    else:
        limit = _within_free_memory(settings, plans, ceiling.tokens, Room.now(plans, measure))
    return limit if limit.tokens < ceiling.tokens else ceiling


def _ceiling(settings: Settings, target: EnginePlan) -> Limit:
    """With memory to spare. It may be above the model's own context, since it also sizes a CPU's KV store."""
    longest = longest_context(target.checkpoint, on_gpu=bool(target.placement.gpus))
    if longest and settings.target_engine == EngineName.NATIVE:
        return Limit(longest, "--target-engine native, which lacks longrope on a GPU")
    if own := target.checkpoint.own_context:
        contexts = 1 if target.placement.gpus else _CPU_CONTEXTS
        return Limit(min(max(contexts * own, USUAL_CONTEXT), _MOST), "the most that the server takes")
    return Limit(USUAL_CONTEXT, "the default for a model whose config names none. --max-context sets another")


def _within_kv_memory(settings: Settings, plans: Sequence[EnginePlan], ceiling: int) -> Limit:
    def fits(tokens: int) -> bool:
        target = resized(settings, plans, tokens)[0]
        return target.max_context <= target.capacity.kv_tokens

    return Limit(_largest(range(2, ceiling + 1), fits), "--kv-memory")


def _within_free_memory(settings: Settings, plans: Sequence[EnginePlan], ceiling: int, room: Room) -> Limit:
    def lacking(tokens: int) -> str | None:
        return room.lacking(resized(settings, plans, tokens), tight=tokens <= USUAL_CONTEXT)

    tokens = _largest([*range(LEAST_CONTEXT, ceiling, _STEP), ceiling], lambda tokens: not lacking(tokens))
    return Limit(tokens, f"{lacking(tokens + _STEP)}. --max-context or --kv-memory sets another")


def _largest(sizes: Sequence[int], fits: Callable[[int], bool]) -> int:
    """The largest of these ascending sizes that fits, or the first if none does."""
    fitting = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[max(0, fitting - 1)]


def _describe(plans: Sequence[EnginePlan], limit: Limit) -> str:
    target, *drafts = plans
    context, own = target.max_context, target.checkpoint.own_context
    if context == own:
        line = f"Context: {context:,} tokens, the model's own."
    elif own:
        line = f"Context: {context:,} of the model's {own:,} tokens, limited by {limit.cause}."
    else:
        line = f"Context: {context:,} tokens, limited by {limit.cause}."
    if target.capacity.kv_tokens < context:
        line += f" But --kv-memory holds only {target.capacity.kv_tokens:,}."
    if drafts and drafts[0].max_context < context:
        line += f" The draft's own is {drafts[0].max_context:,}, and beyond that only prompt lookup proposes."
    return line
