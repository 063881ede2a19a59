"""Divides the KV memory between the two models, and between each model's stores, which `StoreCosts` sizes.

Two numbers decide a division. One is the tokens that both models hold. The other matters only to sliding and recurrent
layers, whose memory goes by the sequence: it is the tokens that short sequences can have together.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning.capacity import Capacity
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import sequence_places
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

FEW_KV_TOKENS = 2048  # No remedy suggests a smaller context than this.
_LEAST_KV_TOKENS = 2
_BRANCH_SHARE = 0.25  # The draft's trees get at most this share of the memory.
# Short sequences get this share of the room that they would have if every layer kept every token. The rest of the
# memory goes to long ones, for which a token past the window is many times cheaper.
_SHORT_SHARE = 0.75
_SHORT_TOKENS = 512  # A further recurrent state is of use only with room for about this many tokens.
_MOST_BYTES = 2**50


class TooLittleKvMemoryError(StartupError):
    """`kv_memory` holds no sequence."""


def resized(settings: Settings, plans: Sequence[EnginePlan], context: int) -> list[EnginePlan]:
    """The same engines with that context, and with the KV memory divided between them."""
    division = _Division(settings, plans, context)
    capacities = division.within(settings.kv_memory) if settings.kv_memory else division.by_context()
    if not capacities:
        needed = _Division(settings, plans, FEW_KV_TOKENS).least_memory()
        raise TooLittleKvMemoryError(
            f"--kv-memory of {settings.kv_memory:,d} bytes is too little: "
            f"one sequence of {FEW_KV_TOKENS:,} tokens takes {needed:,}.",
            f"Give a size with its unit, such as {needed // 10**9 + 1}GB, or leave --kv-memory out.",
        )
    return [replace(plan, capacity=capacity) for plan, capacity in zip(plans, capacities, strict=True)]


def largest(sizes: Sequence[int], fits: Callable[[int], bool]) -> int:
    """The largest of these ascending sizes that fits, or the first if none does."""
    fitting = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[max(0, fitting - 1)]


class _Division:
    def __init__(self, settings: Settings, plans: Sequence[EnginePlan], context: int) -> None:
        self._settings = settings
        self._plans = [plan.with_capacity(context=context) for plan in plans]
        self._costs = [plan.store_costs for plan in self._plans]
        self._context = self._plans[0].max_context
        self._all_contexts = settings.max_sequences * self._context
        self._branch_tokens = (settings.cache_capacity + 2 * settings.max_sequences) * (settings.lookahead_ceiling + 2)
        self._token_bytes = sum(costs.token for costs in self._costs)

    def by_context(self) -> list[Capacity]:
        """Room for one whole context, or for every sequence's if a token past the window costs nothing."""
        context = self._plans[0].capacity.context
        tokens = context if self._token_bytes else max(context, self._all_contexts)
        return self._capacities(tokens, context, self._branch_tokens, self._settings.max_sequences)

    def within(self, memory: int) -> list[Capacity] | None:
        """The division of that memory, or None if no sequence fits. A named context comes before short sequences."""
        node_bytes = sum(costs.token + costs.recent for costs in self._costs[1:])
        branch_tokens = min(self._branch_tokens, int(memory * _BRANCH_SHARE) // max(1, node_bytes))

        def capacities(tokens: int, short: int) -> list[Capacity]:
            return self._capacities(tokens, short, branch_tokens, self._sequences(short))

        def fits(tokens: int, short: int, share: float = 1) -> bool:
            pairs = zip(self._costs, capacities(tokens, short), strict=True)
            return sum(costs.bytes(capacity) for costs, capacity in pairs) <= share * memory

        least = self._context if self._settings.max_context and fits(self._context, 1) else _LEAST_KV_TOKENS
        if not fits(least, 1):
            return None
        most = memory // self._token_bytes if self._token_bytes else self._all_contexts
        short = largest(range(1, most + 1), lambda short: fits(short, short, _SHORT_SHARE) and fits(least, short))
        tokens = largest(range(least, most + 1), lambda tokens: fits(tokens, short))
        # Short sequences also get whatever is left over.
        short = largest(range(short, max(short, tokens) + 1), lambda short: fits(tokens, short))
        return capacities(tokens, short)

    def least_memory(self) -> int:

        def is_too_little(memory: int) -> bool:
            capacities = self.within(memory)
            return not capacities or capacities[0].kv_tokens < self._context

        return largest(range(_MOST_BYTES), is_too_little) + 1

    def _sequences(self, short: int) -> int:
        most = self._settings.max_sequences
        return min(most, max(1, short // _SHORT_TOKENS)) if self._costs[0].state else most

    def _capacities(self, tokens: int, short: int, branch_tokens: int, sequences: int) -> list[Capacity]:
        """The draft holds whatever the target admits, and its own trees."""
        further = max(0, tokens - self._context)
        target, *drafts = (
            replace(plan.capacity, sequences=sequences, kv_tokens=tokens, recent_tokens=short, further_tokens=further)
            for plan in self._plans
        )
        if not drafts:
            return [target]
        forgets_sooner = self._costs[0].recent and self._costs[1].lookback <= self._costs[0].lookback
        # The target's places hold at least one window, which short sequences may fill together.
        admitted = max(short, sequence_places(self._costs[0].lookback, MAX_LOOKAHEAD))
        draft = replace(
            drafts[0],
            kv_tokens=tokens + branch_tokens,
            recent_tokens=admitted + branch_tokens if forgets_sooner else None,
            branch_tokens=branch_tokens,
        )
        return [target, draft]
