"""Tells the kernels which rows a pass has, and where in the stores each of them reads.

All rows of a sequence share its prefix, so attention reads that once for a *tile* of them. A recurrent layer runs
*walks*, each of which takes a sequence's state along a stretch of one row's path.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from triton_ssd.engines.native.kv import Fold, PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.rows import RowPlan
from triton_ssd.speculation.paths import MAX_DEPTH

Ints = NDArray[np.int32]

_LEAST_SPLIT = 64  # tokens of a prefix


class Row(NamedTuple):
    token: int
    position: int
    last: int  # The row is idle once its position is past this. Rows that pad a bucket are idle from the start.
    committed: int  # the length of the prefix
    prefix: int  # where in the table the slots of its prefix start
    suffix: int  # where those of its suffix start
    recent_prefix: int  # where the places of its prefix would start, if more than the last ones were listed
    recent_suffix: int  # where those of its suffix start


class Walk(NamedTuple):
    """A fold's walk gives outputs to its row and the following ones. Any other walk ends at its row."""

    row: int
    state: int
    start: int  # how many tokens the state has taken in
    stops: int = 0  # of a fold: where in the table its pairs of a length and the state to write there start
    stops_end: int = 0


def count_stores(pool: SlotPool) -> int:
    return 2 if pool.sizes.recent else 1


def addresses(pool: SlotPool, slots: ArrayLike) -> Ints:
    """[store, ...]: the slots themselves, and then their places if the model has that store."""
    own = np.asarray(slots, np.int32)
    return np.stack([own, pool.places[own]]) if pool.sizes.recent else own[None]


class Layout:
    """The rows of one or more passes. It lists the places as they are now, so it serves for one call of the decoder."""

    def __init__(self, pool: SlotPool, lookback: int, plan: RowPlan) -> None:
        self.rows: list[Row] = []
        self.table: list[Ints | list[int]] = []  # slots or places, a prefix or a suffix at a time
        self.size = 0  # of the table
        self._plan, self._pool, self._lookback = plan, pool, lookback

    @classmethod
    def of(cls, pool: SlotPool, lookback: int, plan: RowPlan) -> Self:
        layout = cls(pool, lookback, plan)
        prefixes = {context: layout._add_prefix(context, first) for context, first in _first_positions(plan).items()}
        paths = []
        for context, slots in plan.paths:
            (prefix, recent_prefix), (suffix, recent_suffix) = prefixes[context], layout._add_suffix(slots)
            paths.append((context.stored, prefix, suffix, recent_prefix, recent_suffix))
        layout.rows = [Row(token, position, position, *paths[path]) for token, position, path in plan.rows]
        return layout

    @classmethod
    def idle(cls, pool: SlotPool, lookback: int, contexts: Sequence[PagedContext], rows: int) -> Self:
        """So many rows for each context that has just had a pass, for the device to fill in.

        The table starts with their suffixes, as [row, store, depth].
        """
        plan, row_size = RowPlan([], [], [], [], []), count_stores(pool) * MAX_DEPTH
        layout = cls(pool, lookback, plan)
        layout._append(np.zeros(len(contexts) * rows * row_size, np.int32))
        for context in contexts:
            prefix, recent_prefix = layout._add_prefix(context, context.folded)
            own = range(len(layout.rows), len(layout.rows) + rows)
            for suffix in (row * row_size for row in own):
                layout.rows.append(Row(0, 0, -1, context.stored, prefix, suffix, recent_prefix, suffix + MAX_DEPTH))
            if context.state is not None:
                plan.folds.append(Fold(0, own, context.state, context.folded, context.folded, {}))
        return layout

    def folds_within(self, first: int, last: int) -> list[Fold]:
        """An idle layout is one pass, and its plan has nothing but folds."""
        return self._plan.folds_within(first, last) if self._plan.rows else self._plan.folds

    def _add_prefix(self, context: PagedContext, first_position: int) -> tuple[int, int]:
        slots = self._append(context.prefix)
        if not self._pool.sizes.recent:
            return slots, 0
        first_read = max(0, first_position - self._lookback)
        return slots, self._append(self._pool.places[context.prefix[first_read:]]) - first_read

    def _add_suffix(self, slots: list[int]) -> tuple[int, int]:
        start = self._append(slots)
        if not self._pool.sizes.recent:
            return start, 0
        return start, self._append(self._pool.places[slots])

    def _append(self, entries: Ints | list[int]) -> int:
        self.table.append(entries)
        self.size += len(entries)
        return self.size - len(entries)


def _first_positions(plan: RowPlan) -> dict[PagedContext, int]:
    """For each sequence, a position at or before all that run, as a row or in a fold."""
    firsts = {context: context.stored for context, _ in plan.paths}
    for _, position, path in plan.rows:
        context = plan.paths[path].context
        firsts[context] = min(firsts[context], position)
    for fold in plan.folds:
        firsts[plan.paths[fold.path].context] = fold.start
    return firsts


class Grid(NamedTuple):
    max_rows: int
    tile_rows: int
    workers: int  # for each KV head. Few tiles are split along their prefixes, to keep them all busy.

    def pack(self, layout: Layout, start: int) -> Ints:
        """As many rows from `start` on as fit, in the order of `DeviceLayout`."""
        rows = layout.rows[start : start + self.max_rows]
        fields = np.zeros((len(Row._fields), self.max_rows), np.int32)
        fields[Row._fields.index("last")] = -1
        fields.T[: len(rows)] = np.array(rows, np.int32).reshape(-1, len(fields))
        replays = fields[Row._fields.index("position")].copy()
        bounds, walks = _pack_walks(layout.folds_within(start, start + len(rows)), rows, replays, layout.size)
        starts = self._tile_starts(rows)
        longest = max((row.committed for row in rows), default=0)
        splits = max(1, min(self.workers // max(1, len(starts)), math.ceil(longest / _LEAST_SPLIT)))
        tiles = np.full(self.max_rows + 1, len(rows), np.int32)
        tiles[: len(starts)] = starts
        parts = [fields.ravel(), replays, tiles, [len(starts), splits], bounds, *layout.table, walks]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")

    def _tile_starts(self, rows: Sequence[Row]) -> list[int]:
        starts: list[int] = []
        for index, row in enumerate(rows):
            if not starts or row.prefix != rows[index - 1].prefix or index - starts[-1] == self.tile_rows:
                starts.append(index)
        return starts


def _pack_walks(folds: Sequence[Fold], rows: Sequence[Row], replays: Ints, at: int) -> tuple[list[int], list[int]]:
    """Returns the `walks` and the entries of the table from `at` on, and lowers the `replays` that the walks need."""
    stops: list[int] = []
    folding: list[int] = []
    branching: list[int] = []
    for fold in folds:
        # An idle row has a `last` of -1, and will be a node.
        nodes = [row for row in fold.rows if not 0 <= rows[row].last < fold.stop]
        for row in nodes:
            branching += Walk(row, fold.state, fold.stop)
        replays[nodes] = fold.stop
        replays[fold.rows.start] = fold.start
        if fold.start < fold.stop:
            first = at + len(stops)
            for stop in (*sorted(fold.saves.items()), (fold.stop, fold.state)):
                stops += stop
            folding += Walk(fold.rows.start, fold.state, fold.start, first, at + len(stops))
    at += len(stops)
    return [at, at + len(folding), at + len(folding) + len(branching)], [*stops, *folding, *branching]


class DeviceLayout(NamedTuple):
    """A packed layout on the device. One copy fills all of it."""

    tokens: torch.Tensor
    positions: torch.Tensor
    lasts: torch.Tensor
    committed: torch.Tensor
    prefixes: torch.Tensor
    suffixes: torch.Tensor
    recent_prefixes: torch.Tensor
    recent_suffixes: torch.Tensor
    replays: torch.Tensor  # A row prepares its path for the walks, from this position up to its own.
    tiles: torch.Tensor  # the first row of each, and then the end of the last
    counts: torch.Tensor  # of tiles, and of splits
    walks: torch.Tensor  # where in the table those of folds start, where the others start, and where they end
    table: torch.Tensor

    @classmethod
    def allocate(
        cls, pool: SlotPool, sequences: int, max_context: int, max_rows: int, device: torch.device
    ) -> tuple[torch.Tensor, Self]:
        """The memory, and its parts. A shared prefix is listed for each sequence."""
        sizes = [*[max_rows] * (len(Row._fields) + 1), max_rows + 1, 2, 3]
        prefixes = sequences * (max_context + min(max_context, pool.sizes.recent))
        paths = prefixes + max_rows * count_stores(pool) * MAX_DEPTH
        walks = 2 * max_rows * len(Walk._fields) + 2 * pool.sizes.states
        memory = torch.zeros(sum(sizes) + paths + walks, dtype=torch.int32, device=device)
        layout = cls(*memory.split([*sizes, paths + walks]))
        layout.lasts.fill_(-1)
        return memory, layout

    def by_place(self) -> Self:
        """The layout for a mixer whose store has places. Its kernels take them for slots."""
        return self._replace(prefixes=self.recent_prefixes, suffixes=self.recent_suffixes)
