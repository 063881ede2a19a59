"""A plan of rows as arrays, for the kernels."""

from typing import NamedTuple, Self

import numpy as np

from triton_ssd.engines.native.cpu.delta_walk import NO_WALK, Walk, plan_walk, walk_of_first_tokens
from triton_ssd.engines.native.cpu.jit import Ints
from triton_ssd.engines.native.rows import RowPlan


class Rows(NamedTuple):
    tokens: Ints  # [row]
    positions: Ints  # [row]
    paths: Ints  # [row]
    slots: Ints  # [path, position]
    path_places: Ints  # [path, position], or nothing if the model stores no recent values
    wanted: Ints  # the rows whose logits are needed, in rising order
    walk: Walk = NO_WALK

    @classmethod
    def of(cls, plan: RowPlan, wanted: list[int], places: Ints) -> Self:
        """All rows of the plan. A pass takes a `part` of them."""
        slots = np.zeros((len(plan.paths), max(context.stored + len(own) for context, own in plan.paths)), np.int32)
        for path, (context, suffix) in zip(slots, plan.paths, strict=True):
            path[: context.stored] = context.prefix
            path[context.stored : context.stored + len(suffix)] = suffix
        tokens, positions, paths = np.array(plan.rows, np.int32).T.copy()
        path_places = places.take(slots) if len(places) else slots[:0]
        return cls(tokens, positions, paths, slots, path_places, np.array(wanted, np.int32))

    @classmethod
    def of_first_tokens(cls, tokens: Ints) -> Self:
        """Each token is the first of a sequence of its own, and has its row's number as its slot and its place."""
        each = np.arange(len(tokens), dtype=np.int32)
        slots = each.reshape(-1, 1)
        return cls(tokens, np.zeros_like(each), each, slots, slots, each, walk_of_first_tokens(len(tokens)))

    def part(self, plan: RowPlan, start: int, stop: int) -> Self:
        return self._replace(
            tokens=self.tokens[start:stop],
            positions=self.positions[start:stop],
            paths=self.paths[start:stop],
            wanted=self.wanted[(start <= self.wanted) & (self.wanted < stop)] - np.int32(start),
            walk=plan_walk(plan, start, stop),
        )
