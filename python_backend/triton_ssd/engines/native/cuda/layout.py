"""Tells the kernels which rows a pass has, and which KV slots each of them reads.

All rows of a sequence share its prefix, so that is read once for a *tile* of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.rows import RowPlan
from triton_ssd.speculation.messages import MAX_DEPTH

Ints = NDArray[np.int32]

_LEAST_SPLIT = 64  # tokens of a prefix


class Row(NamedTuple):
    token: int
    position: int
    last: int  # The row is idle once its position is past this. Rows that pad a bucket are idle from the start.
    prefix: int  # where in the table its prefix starts
    committed: int  # the length of the prefix
    suffix: int  # where in the table its suffix starts


@dataclass
class Layout:
    rows: list[Row] = field(default_factory=list)
    table: list[Ints | list[int]] = field(default_factory=list)  # slots, a prefix or a suffix at a time
    _size: int = 0

    @classmethod
    def of(cls, plan: RowPlan) -> Self:
        layout = cls()
        prefixes = {each: layout._append(each.prefix) for each in dict.fromkeys(path.context for path in plan.paths)}
        paths = [(prefixes[context], context.stored, layout._append(suffix)) for context, suffix in plan.paths]
        layout.rows = [Row(token, position, position, *paths[path]) for token, position, path in plan.rows]
        return layout

    def add_idle(self, contexts: Sequence[PagedContext], rows: int) -> int:
        """So many rows for each stored context, for the device to fill in. Returns where their suffixes start."""
        prefixes = [self._append(context.prefix) for context in contexts]
        start = self._append(np.zeros(len(contexts) * rows * MAX_DEPTH, np.int32))
        for context, prefix in zip(contexts, prefixes, strict=True):
            for _ in range(rows):
                self.rows.append(Row(0, 0, -1, prefix, context.stored, start + len(self.rows) * MAX_DEPTH))
        return start

    def _append(self, slots: Ints | list[int]) -> int:
        self.table.append(slots)
        self._size += len(slots)
        return self._size - len(slots)


class Grid(NamedTuple):
    """The fixed sizes of a model's passes."""

    max_rows: int
    tile_rows: int
    workers: int  # for each KV head. Few tiles are split along their prefixes, to keep them all busy.

    def pack(self, rows: Sequence[Row], table: Sequence[Ints | list[int]]) -> Ints:
        """In the order of `Plan`."""
        fields = np.zeros((len(Row._fields), self.max_rows), np.int32)
        fields[Row._fields.index("last")] = -1
        fields.T[: len(rows)] = np.array(rows, np.int32).reshape(-1, len(fields))
        starts = self._tile_starts(rows)
        longest = max((row.committed for row in rows), default=0)
        splits = max(1, min(self.workers // max(1, len(starts)), -(-longest // _LEAST_SPLIT)))
        tiles = np.full(self.max_rows + 1, len(rows), np.int32)
        tiles[: len(starts)] = starts
        parts = [fields.ravel(), tiles, [len(starts), splits], *table]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def _tile_starts(self, rows: Sequence[Row]) -> list[int]:
        starts: list[int] = []
        for index, row in enumerate(rows):
            if not starts or row.prefix != rows[index - 1].prefix or index - starts[-1] == self.tile_rows:
                starts.append(index)
        return starts


class Plan(NamedTuple):
    """A packed layout on the device. One copy fills all of it."""

    tokens: torch.Tensor
    positions: torch.Tensor
    lasts: torch.Tensor
    prefixes: torch.Tensor
    committed: torch.Tensor
    suffixes: torch.Tensor
    tiles: torch.Tensor  # the first row of each, and then the end of the last
    counts: torch.Tensor  # of tiles, and of splits
    table: torch.Tensor

    @classmethod
    def within(cls, memory: torch.Tensor, max_rows: int) -> Self:
        sizes = [*[max_rows] * len(Row._fields), max_rows + 1, 2]
        return cls(*memory.split([*sizes, len(memory) - sum(sizes)]))
