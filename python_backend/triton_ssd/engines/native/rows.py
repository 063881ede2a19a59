"""From queries to the rows of one pass over the paged KV store, for a CPU and a GPU alike."""

from collections.abc import Sequence
from typing import NamedTuple

from triton_ssd.engines.decoder import Query
from triton_ssd.engines.native.kv import PagedContext


class Path(NamedTuple):
    """The KV slots of a query: its context's *prefix*, and then those of its own *suffix* of the tree."""

    context: PagedContext
    suffix: list[int]


class Row(NamedTuple):
    """It writes its KV to its path's slot at its position, and attends to that path's slots up to there."""

    token: int
    position: int
    path: int


class RowPlan(NamedTuple):
    rows: list[Row]  # Those of one sequence are adjacent, and none comes before a row that it reads.
    paths: list[Path]
    answers: list[list[int]]  # for each query, the rows whose logits it wants


def plan_rows(queries: Sequence[Query[PagedContext]]) -> RowPlan:
    """Gives slots to all new tokens. A node that several queries pass through gets one row."""
    plan = RowPlan([], [], [[] for _ in queries])
    row_of_slot: dict[int, int] = {}
    firsts: dict[PagedContext, int] = {}
    for index in sorted(range(len(queries)), key=lambda index: firsts.setdefault(queries[index].context, index)):
        query = queries[index]
        suffix, old = query.context.place(query.suffix)
        start = min(old, query.length - query.count)  # Logits are not stored, so a wanted row runs again.
        slots = query.context.prefix[start:].tolist() + suffix[max(0, start - query.context.stored) :]
        for position, (slot, token) in enumerate(zip(slots, query.tokens_from(start), strict=True), start):
            if row_of_slot.setdefault(slot, len(plan.rows)) == len(plan.rows):
                plan.rows.append(Row(token, position, len(plan.paths)))
        plan.paths.append(Path(query.context, suffix))
        plan.answers[index] = [row_of_slot[slot] for slot in slots[len(slots) - query.count :]]
    return plan
