"""A plan of rows as arrays for the kernels, with the *walk* by which its tokens go through the recurrent states.

A sequence has one state, and a node has none. First the tokens of its fold go through that state. Then its tree is
walked depth first, in spare states. A node overwrites its parent's unless a sibling still needs it, and a leaf writes
none. Tokens on the way that are no rows of this pass are replayed from their places.
"""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple, Self

import numpy as np

from triton_ssd.engines.native.cpu.jit import Ints
from triton_ssd.engines.native.kv import Fold
from triton_ssd.engines.native.rows import Path, Row, RowPlan

# A *step* takes the token at a position of a path from one state to another, and may save a copy of that.
PATH, POSITION, ROW, SOURCE, TARGET, SAVE = range(6)
Step = tuple[int, int, int, int, int, int]

NONE = -1  # as a row, a target or a save
ZEROS = -2  # States below 0 are a thread's spare ones. This one is never written.
_FIRST_SPARE = -3
_ROOT = -1  # as the slot of the fold's last token


class Walk(NamedTuple):
    steps: Ints  # [step, PATH and the rest]
    starts: Ints  # [sequence, and one more]: its first step


def _as_walk(sequences: list[list[Step]]) -> Walk:
    steps = np.array(list(chain.from_iterable(sequences)), np.int32).reshape(-1, SAVE + 1)
    return Walk(steps, np.array([0, *accumulate(map(len, sequences))], np.int32))


NO_WALK = _as_walk([])


def count_spares(rows: int) -> int:
    """Each further spare state leaves a branch for later, and each branch ends in a row."""
    return rows - _FIRST_SPARE


def plan_walk(plan: RowPlan, first: int, last: int) -> Walk:
    if not plan.folds:
        return NO_WALK
    rows, folds = plan.rows[first:last], plan.folds_within(first, last)
    return _as_walk([[*_fold_steps(fold, rows), *_tree_steps(fold, rows, plan.paths)] for fold in folds])


def _fold_steps(fold: Fold, rows: list[Row]) -> Iterator[Step]:
    row_at = {rows[row].position: row for row in fold.rows}
    for position in range(fold.start, fold.stop):
        source = fold.state if position else ZEROS
        yield fold.path, position, row_at.get(position, NONE), source, fold.state, fold.saves.get(position + 1, NONE)


def _tree_steps(fold: Fold, rows: list[Row], paths: list[Path]) -> Iterator[Step]:
    nodes, children = _find_tree(fold, rows, paths)
    source = fold.state if fold.stop else ZEROS
    pending = [(slot, source, _FIRST_SPARE) for slot in children.get(_ROOT, ())]
    while pending:
        slot, source, target = pending.pop()
        if slot not in children:
            yield *nodes[slot], source, NONE, NONE
            continue
        yield *nodes[slot], source, target, NONE
        # The first child tends to have the most descendants. It goes last, so that it can overwrite this state.
        eldest, *others = children[slot]
        pending.append((eldest, target, target))
        pending += [(child, target, target - 1) for child in others]


def _find_tree(
    fold: Fold, rows: list[Row], paths: list[Path]
) -> tuple[dict[int, tuple[int, int, int]], dict[int, list[int]]]:
    """The rows past the fold, with their ancestors. By slot, each one's path, position and row, and its children."""
    nodes: dict[int, tuple[int, int, int]] = {}
    children: dict[int, list[int]] = {}
    for row in fold.rows:
        _, position, path = rows[row]
        if position < fold.stop:
            continue
        context, suffix = paths[path]
        slots = [_ROOT, *context.prefix[fold.stop :].tolist(), *suffix][: position - fold.stop + 2]
        for depth in reversed(range(len(slots) - 1)):
            parent, slot = slots[depth], slots[depth + 1]
            if slot in nodes:
                break
            nodes[slot] = path, fold.stop + depth, NONE
            children.setdefault(parent, []).append(slot)
        nodes[slots[-1]] = path, position, row
    return nodes, children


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
        walk = _as_walk([[(row, 0, row, ZEROS, NONE, NONE)] for row in range(len(tokens))])  # It touches no state.
        return cls(tokens, np.zeros_like(each), each, slots, slots, each, walk)

    def part(self, plan: RowPlan, start: int, stop: int) -> Self:
        return self._replace(
            tokens=self.tokens[start:stop],
            positions=self.positions[start:stop],
            paths=self.paths[start:stop],
            wanted=self.wanted[(start <= self.wanted) & (self.wanted < stop)] - np.int32(start),
            walk=plan_walk(plan, start, stop),
        )
