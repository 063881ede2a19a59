"""From queries to the rows of one pass over the paged KV store, for a CPU and a GPU alike.

A *row* is one token of a pass. It lists the slots that it attends to, so all sequences share a pass, and a tree needs
no attention mask.
"""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import NamedTuple

from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.kv import Fold, PagedContext


class Path(NamedTuple):
    """The KV slots of a query: its context's *prefix*, and then those of its own *suffix* of the tree."""

    context: PagedContext
    suffix: list[int]


class Row(NamedTuple):
    """A row writes its KV to its path's slot at its position, and attends to that path's slots up to there."""

    token: int
    position: int
    path: int


class RowPlan(NamedTuple):
    rows: list[Row]  # Those of one sequence are adjacent, and none comes before a row that it reads.
    paths: list[Path]
    answers: list[list[int]]  # for each query, the rows whose logits it wants
    folds: list[Fold]  # for each sequence that has rows and a recurrent state
    copies: list[tuple[int, int]]  # of states, in order. They come before all else, as some are for other sequences.

    def folds_within(self, first: int, last: int) -> list[Fold]:
        """The folds of a pass that runs only the rows from `first` to `last`, and counts them from 0."""
        folds = []
        for fold in self.folds:
            if not (rows := range(max(first, fold.rows.start), min(last, fold.rows.stop))):
                continue
            start = fold.start if rows.start == fold.rows.start else self._folded_after(rows.start - 1, fold)
            stop = self._folded_after(rows.stop - 1, fold)
            saves = {length: state for length, state in fold.saves.items() if start < length <= stop}
            folds.append(Fold(fold.path, range(rows.start - first, rows.stop - first), fold.state, start, stop, saves))
        return folds

    def _folded_after(self, row: int, fold: Fold) -> int:
        return min(fold.stop, self.rows[row].position + 1)


def plan_rows(queries: Sequence[Query[PagedContext]]) -> RowPlan:
    """Gives slots to all new tokens. A node that several queries pass through gets one row."""
    plan = RowPlan([], [], [[] for _ in queries], [], [])
    for query in queries:
        query.context.rewind_for(query.length - query.count)
    row_of_slot: dict[int, int] = {}
    by_context: dict[PagedContext, list[int]] = {}
    for index, query in enumerate(queries):
        by_context.setdefault(query.context, []).append(index)
    for index in chain.from_iterable(by_context.values()):
        query = queries[index]
        suffix, old = query.context.place(query.suffix)
        start = min(old, query.length - query.count)  # Logits are not stored, so a wanted row runs again.
        slots = query.context.prefix[start:].tolist() + suffix[max(0, start - query.context.stored) :]
        for position, (slot, token) in enumerate(zip(slots, query.tokens_from(start), strict=True), start):
            if slot not in row_of_slot:
                row_of_slot[slot] = len(plan.rows)
                plan.rows.append(Row(token, position, len(plan.paths)))
        plan.paths.append(Path(query.context, suffix))
        plan.answers[index] = [row_of_slot[slot] for slot in slots[len(slots) - query.count :]]
    _plan_folds(plan)
    return plan


def _plan_folds(plan: RowPlan) -> None:
    first = 0
    for context, own in groupby(plan.paths[row.path].context for row in plan.rows):
        rows = range(first, first + len(list(own)))
        if fold := context.fold(plan.rows[rows.start].path, rows):
            plan.folds.append(fold)
        first = rows.stop
    if plan.folds:
        plan.copies.extend(plan.paths[0].context.pool.take_copies())
