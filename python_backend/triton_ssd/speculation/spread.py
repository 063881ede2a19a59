"""Which of a sequence's guessed outcomes get a branch.

`best-first` spends the branches where the draft is unsure in this very round. The paper's spreads fix beforehand how
many each count of accepted tokens gets.
"""

import heapq
from collections.abc import Callable, Iterable
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from triton_ssd.speculation.prediction import Guess


class Spread(StrEnum):
    BEST_FIRST = "best-first"
    GEOMETRIC = "geometric"
    UNIFORM = "uniform"


class Budget(NamedTuple):
    """How many branches one sequence gets in a round, and what is known about where they will pay."""

    branches: int
    drafted: int  # the length of the proposal that is being verified
    acceptance: float  # measured, for a drafted token


def best_first(guesses: Iterable[Guess], budget: Budget) -> list[Guess]:
    return heapq.nlargest(budget.branches, guesses)


def geometric(guesses: Iterable[Guess], budget: Budget) -> list[Guess]:
    return _best_at_each_position(guesses, fan_out(budget.branches, geometric_shares(budget)))


def uniform(guesses: Iterable[Guess], budget: Budget) -> list[Guess]:
    return _best_at_each_position(guesses, fan_out(budget.branches, [1.0] * (budget.drafted + 1)))


# Each gets one sequence's guesses, by rising count of accepted tokens, and keeps at most `budget.branches`.
SPREADS: dict[Spread, Callable[[Iterable[Guess], Budget], list[Guess]]] = {
    Spread.BEST_FIRST: best_first,
    Spread.GEOMETRIC: geometric,
    Spread.UNIFORM: uniform,
}


def geometric_shares(budget: Budget) -> list[float]:
    """The paper's Theorem 12: if F guesses miss 1/F of the time, a position's share is the root of its chance."""
    _, drafted, acceptance = budget
    chances = [acceptance**accepted * (1 - acceptance) for accepted in range(drafted)] + [acceptance**drafted]
    return [chance**0.5 for chance in chances]


def fan_out(branches: int, shares: list[float]) -> list[int]:
    """Whole numbers in these proportions, by largest remainder."""
    exact = [branches * share / sum(shares) for share in shares]
    rounded_up = heapq.nlargest(branches - sum(map(int, exact)), range(len(exact)), key=lambda index: exact[index] % 1)
    return [int(count) + (index in rounded_up) for index, count in enumerate(exact)]


def _best_at_each_position(guesses: Iterable[Guess], counts: list[int]) -> list[Guess]:
    by_position = groupby(guesses, key=lambda guess: guess.accepted)
    return [guess for accepted, rivals in by_position for guess in heapq.nlargest(counts[accepted], rivals)]
