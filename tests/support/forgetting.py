"""A decoder that costs nothing, with the native engine's stores for sliding and for recurrent layers."""

from types import SimpleNamespace

import numpy as np

from tests.support.simulation import VOCAB, checksum_key, checksum_table
from triton_ssd.engines.native.decoder import PagedDecoder
from triton_ssd.engines.native.rows import plan_rows
from triton_ssd.engines.native.snapshots import NO_PLACE, SnapshotPool
from triton_ssd.errors import GenerationError


class _WatchedPool(SnapshotPool):
    overflows = 0

    def take(self, count):
        return self._watched(super().take, count)

    def take_state(self):
        return self._watched(super().take_state)

    def _watched(self, take, *arguments):
        try:
            return take(*arguments)
        except GenerationError:
            self.overflows += 1
            raise


class ForgettingDecoder(PagedDecoder):
    """It gives `plain_logits`, unless a slot, a place or a state that a row reads holds anything else than it should.

    It has recurrent layers if `sizes` has states. A pass runs `max_rows` rows at a time, as on a device.
    """

    def __init__(self, sizes, lookback, wrong_every=0, max_context=256, max_rows=24):
        super().__init__(SimpleNamespace(vocab_size=VOCAB, max_context=max_context), _WatchedPool(sizes, lookback))
        self.kv, self.recent, self.states = (np.full(size, 12345, np.int64) for size in sizes[:3])
        self.rows_run = 0
        self.after_storing = lambda rows: None  # A test may raise here.
        self.model = self
        self._table, self._max_rows = checksum_table(wrong_every), max_rows

    def logits(self, queries):
        plan = plan_rows(queries)
        for source, target in plan.copies:
            self.states[target] = self.states[source]
        paths = [np.array([*context.prefix, *suffix], np.int64) for context, suffix in plan.paths]
        sums = [each for first in range(0, len(plan.rows), self._max_rows) for each in self._run(plan, paths, first)]
        self.rows_run += len(plan.rows)
        return [self._table[np.array([sums[row] for row in own], np.int64) % len(self._table)] for own in plan.answers]

    def _run(self, plan, paths, first):
        rows = plan.rows[first : first + self._max_rows]
        for token, position, path in rows:
            slot = paths[path][position]
            self.kv[slot] = self.recent[self._places(slot)] = checksum_key(token, position)
        self.after_storing(rows)
        sums = [self.kv[paths[path][: position + 1]].sum() for _, position, path in rows]
        errors = [self._window_error(paths[path], position) for _, position, path in rows]
        for fold in plan.folds_within(first, first + len(rows)):
            for row, total in zip(fold.rows, self._fold(fold, rows, paths), strict=True):
                errors[row] += 2 * (total - sums[row])
        return np.add(sums, errors).tolist()

    def _fold(self, fold, rows, paths):
        """What each of its rows makes of the state: the sum of all keys up to its own."""
        state, outputs = self.states[fold.state] if fold.start else 0, {}
        for position in range(fold.start, fold.stop):
            state += self.recent[self._places(paths[fold.path][position])]
            outputs[position] = state = state + self._window_error(paths[fold.path], position)
            if position + 1 in fold.saves:
                self.states[fold.saves[position + 1]] = state
        self.states[fold.state] = state
        for _, position, path in rows[fold.rows.start : fold.rows.stop]:
            replayed = self.recent[self._places(paths[path][fold.stop : position + 1])].sum()
            yield outputs[position] if position < fold.stop else state + replayed

    def _window_error(self, slots, position):
        window = slots[max(0, position - self.pool.lookback) : position + 1]
        return np.count_nonzero(self.recent[self._places(window)] != self.kv[window])

    def _places(self, slots):
        places = self.pool.places[slots]
        assert np.all(places != NO_PLACE)
        return places
