"""Chooses what depends on the free memory: the context, and the dtype of a model that `transformers` runs on a CPU.

The context is the target's own, as far as the memory allows. Sliding and recurrent layers take memory for each
sequence. Where that leaves too little for the context, the choice includes a `kv_memory` that holds fewer sequences.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import ByteSize

from triton_ssd.checkpoints.folder import USUAL_CONTEXT
from triton_ssd.config import memory
from triton_ssd.config.division import TooLittleKvMemoryError, largest, resized
from triton_ssd.config.memory import FreeMemory, Room, free_gpu_memory, memory_needed
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.config.settings_schema import MAX_CONTEXT
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.native.support import longest_context
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.speculation.messages import sequence_places

_CPU_CONTEXTS = 2  # A CPU's KV store holds this many, so that one request of any length leaves room for another.
_STEP = 1024  # The free memory varies from start to start, and a rounded context mostly does not.
_MEMORY_STEP = 10**8
_LEAST_CONTEXT = 2048  # A machine without room for this many tokens is too small for the model.
_DTYPE_SETTINGS = ("dtype", "draft_dtype")  # in the order of the plans


class Limit(NamedTuple):
    tokens: int
    cause: str  # ends the sentence "The context is limited by"
    kv_memory: int | None = None  # set if the user names none, and the context fits only with this one


def choose_context(settings: Settings, measure: FreeMemory = free_gpu_memory) -> tuple[Settings, str]:
    """The settings with their `max_context` and dtypes, and a line that tells the context and what limits it."""
    settings, about_dtypes = choose_dtypes(settings)
    limit = _find_limit(settings, measure)
    settings = settings.replace(max_context=limit.tokens)
    if limit.kv_memory:
        settings = settings.replace(kv_memory=ByteSize(limit.kv_memory))
    plans = plan_models(settings)
    return settings, " ".join([_describe(plans, limit), *_about_sequences(plans[0], settings), *about_dtypes])


def _find_limit(settings: Settings, measure: FreeMemory) -> Limit:
    if settings.max_context:
        return Limit(settings.max_context, "--max-context", _kv_memory_for(settings.max_context, settings, measure))
    target = plan_models(settings.replace(max_context=2))[0]  # Every engine can hold two tokens.
    ceiling = _ceiling(settings, target)
    plans = plan_models(settings.replace(max_context=ceiling.tokens))
    if settings.kv_memory:
        limit = _within_kv_memory(settings, plans, ceiling.tokens)
    else:
        limit = _within_free_memory(settings, plans, ceiling.tokens, Room.now(plans, measure))
    return limit if limit.tokens < ceiling.tokens else ceiling._replace(kv_memory=limit.kv_memory)


def _ceiling(settings: Settings, target: EnginePlan) -> Limit:
    """The limit if memory is plentiful. It may exceed the model's own context, since it sizes a CPU's KV store."""
    longest = longest_context(target.checkpoint, on_gpu=bool(target.placement.gpus))
    if longest and settings.target_engine == EngineName.NATIVE:
        return Limit(longest, "--target-engine native, which lacks longrope on a GPU")
    if own := target.checkpoint.own_context:
        contexts = 1 if target.placement.gpus else _CPU_CONTEXTS
        return Limit(min(max(contexts * own, USUAL_CONTEXT), MAX_CONTEXT), "the most that the server takes")
    return Limit(USUAL_CONTEXT, "the default for a model whose config names none. --max-context sets another")


def _within_kv_memory(settings: Settings, plans: Sequence[EnginePlan], ceiling: int) -> Limit:
    return Limit(largest(range(2, ceiling + 1), lambda tokens: _holds(tokens, settings, plans)), "--kv-memory")


def _holds(context: int, settings: Settings, plans: Sequence[EnginePlan]) -> bool:
    try:
        target = resized(settings, plans, context)[0]
    except TooLittleKvMemoryError:
        return False
    return target.max_context <= target.capacity.kv_tokens


def _within_free_memory(settings: Settings, plans: Sequence[EnginePlan], ceiling: int, room: Room) -> Limit:
    def lacking(tokens: int) -> str | None:
        return room.lacking(resized(settings, plans, tokens), tight=tokens <= USUAL_CONTEXT)

    tokens = largest([*range(_LEAST_CONTEXT, ceiling, _STEP), ceiling], lambda tokens: not lacking(tokens))
    limit = Limit(tokens, f"{lacking(tokens + _STEP)}. --max-context or --kv-memory sets another")
    if tokens >= plans[0].max_context or _are_by_token(plans):
        return limit
    others = list(_with_fewer_sequences(settings, plans, room, limit.cause))
    # `max` takes the first of equal limits. `limit` comes last if it is the least context and still does not fit.
    limits = [*others, limit] if lacking(tokens) else [limit, *others]
    return max(limits, key=lambda each: each.tokens)


def _with_fewer_sequences(settings: Settings, plans: Sequence[EnginePlan], room: Room, cause: str) -> Iterator[Limit]:
    """Yields the longest context within the usual share of the free memory, and then a usual one in a tight fit."""
    own = plans[0].max_context
    for most, tight in ((own, False), (min(own, USUAL_CONTEXT), True)):
        if size := _most_kv_memory(most, settings, plans, room, tight):
            bounded = settings.replace(kv_memory=size)
            tokens = _within_kv_memory(bounded, plans, most).tokens
            yield Limit(tokens if tokens == most else tokens - tokens % _STEP, cause, size)


def _kv_memory_for(context: int, settings: Settings, measure: FreeMemory) -> int | None:
    """The `kv_memory` to set if a named context fits only with fewer sequences than the settings ask for."""
    if settings.kv_memory or _are_by_token(plans := plan_models(settings)):
        return None
    room = Room.now(plans, measure)
    if not room.lacking(plans, tight=True):
        return None
    size = _most_kv_memory(context, settings, plans, room, tight=True)
    return size if size and _holds(context, settings.replace(kv_memory=size), plans) else None


def _most_kv_memory(context: int, settings: Settings, plans: Sequence[EnginePlan], room: Room, tight: bool) -> int:
    def fits(size: int) -> bool:
        try:
            return not room.lacking(resized(settings.replace(kv_memory=size), plans, context), tight)
        except TooLittleKvMemoryError:
            return True

    sizes = range(0, sum(plan.kv_bytes for plan in plans), _MEMORY_STEP)
    return largest(sizes, lambda size: not size or fits(size))


def _are_by_token(plans: Sequence[EnginePlan]) -> bool:
    return all(plan.store_costs.is_by_token for plan in plans)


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
        line += f" The draft's own is {drafts[0].max_context:,}, and beyond that only lookup proposes."
    return line


def _about_sequences(target: EnginePlan, settings: Settings) -> list[str]:
    """Says how many sequences fit, if recurrent states or sliding windows keep them below --max-sequences."""
    if target.placement.gpus and not settings.kv_memory:  # Its stores have yet to grow into the free memory.
        return []
    sizes, wanted = target.store_sizes, settings.max_sequences
    if 0 < sizes.sequences < wanted:
        return [f"The KV memory holds the recurrent states of {sizes.sequences} of the {wanted} --max-sequences."]
    windows = (sizes.recent - sizes.reserve) // sequence_places(target.store_costs.lookback, target.capacity.lookahead)
    if 0 < sizes.recent < sizes.slots and windows < wanted:
        return [f"The KV memory holds the full sliding windows of {windows} of the {wanted} --max-sequences."]
    return []


def open_dtypes(settings: Settings) -> dict[str, EnginePlan]:
    plans = zip(_DTYPE_SETTINGS, _plans_for(settings, context=2), strict=False)
    return {name: plan for name, plan in plans if getattr(settings, name) == Dtype.AUTO and plan.fallback_dtype}


def choose_dtypes(settings: Settings) -> tuple[Settings, list[str]]:
    """The settings with those dtypes, and a sentence for each model that does without float32."""
    models = open_dtypes(settings)
    settings = settings.replace(**{name: plan.dtype for name, plan in models.items()})
    available = memory.available_memory()
    sentences = []
    context = 2 if settings.kv_memory else _LEAST_CONTEXT  # The context shrinks before a dtype does.
    for name, plan in reversed(models.items()):  # The draft gives way first, since it cannot change the text.
        if (needed := memory_needed(_plans_for(settings, context))) > available:
            settings = settings.replace(**{name: plan.fallback_dtype})
            sentences.append(
                f"{plan.checkpoint.name} runs in its own {plan.fallback_dtype}: with float32, which most CPUs compute "
                f"faster, the server would need {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB is available."
            )
    return settings, sentences


def _plans_for(settings: Settings, context: int) -> list[EnginePlan]:
    return plan_models(settings.replace(max_context=settings.max_context or context))
