"""A plan of rows as arrays, for the kernels."""

from typing import NamedTuple, Self

import numpy as np

from triton_ssd.engines.native.cpu.jit import Ints
from triton_ssd.engines.native.rows import RowPlan


class Rows(NamedTuple):
    tokens: Ints  # [row]
    positions: Ints  # [row]
    paths: Ints  # [row]
    slots: Ints  # [path, position]
    wanted: Ints  # the rows whose logits are needed, in rising order

    @classmethod
    def of(cls, plan: RowPlan, wanted: list[int]) -> Self:
        slots = np.zeros((len(plan.paths), max(context.stored + len(own) for context, own in plan.paths)), np.int32)
        for path, (context, suffix) in zip(slots, plan.paths, strict=True):
            path[: context.stored], path[context.stored : context.stored + len(suffix)] = context.prefix, suffix
        tokens, positions, paths = np.array(plan.rows, np.int32).T.copy()
        return cls(tokens, positions, paths, slots, np.array(wanted, np.int32))

    def part(self, start: int, stop: int) -> Self:
        return self._replace(
            tokens=self.tokens[start:stop],
            positions=self.positions[start:stop],
            paths=self.paths[start:stop],
            wanted=self.wanted[(start <= self.wanted) & (self.wanted < stop)] - np.int32(start),
        )
