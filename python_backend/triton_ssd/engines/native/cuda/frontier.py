"""`speculation/growth.py` on the device: the nodes that could be expanded next, as tensors of fixed shapes.

Each sequence has the same number of rows in every step, so its tiles and its sampling settings stay where they are.
A sequence's *entries* are the nodes that the host gave, and then CHILDREN for each row of each step.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cuda.layout import addresses, count_stores
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, read_candidates
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.sampling.acceptance import CHILDREN, Expansion
from triton_ssd.speculation.growth import first_step
from triton_ssd.speculation.messages import DraftRequest, DraftResult, Frontier, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, Expansions, Node, Tokens
from triton_ssd.speculation.sources import DRAFT, DRAFT_PRIOR

_IDLE = -1  # in place of the entry that a row took


def share_rows(request: DraftRequest, max_rows: int) -> dict[SequenceId, list[Node]]:
    """Each sequence's nodes for the first step. Copies without a score fill the rows that it has no nodes for."""
    width = min(request.budget.width, max_rows)
    frontiers = {sequence: request.frontiers[sequence] for sequence in list(first_step(request))[:width]}
    rows = min(width // len(frontiers), max(_most_rows(frontier) for frontier in frontiers.values()))
    best = {sequence: frontier.nodes[: min(rows, frontier.width)] for sequence, frontier in frontiers.items()}
    return {sequence: [*nodes, *[Node(0.0, nodes[0].path)] * (rows - len(nodes))] for sequence, nodes in best.items()}


def _most_rows(frontier: Frontier) -> int:
    return min(frontier.width, len(frontier.nodes)) if frontier.bounds.chain else frontier.width


def _has_parent(context: PagedContext, node: Node) -> bool:
    return bool(node.path) and context.has(node.path[:-1])


class Step(NamedTuple):
    """[row], but for `suffixes`, which is a flat [row, store, depth], and `worth`, which is one number."""

    tokens: torch.Tensor
    positions: torch.Tensor
    live: torch.Tensor
    suffixes: torch.Tensor
    worth: torch.Tensor


class _Entries(NamedTuple):
    """[sequence, entry]. One without a score is not there."""

    scores: torch.Tensor
    tokens: torch.Tensor
    depths: torch.Tensor
    suffixes: torch.Tensor  # [sequence, entry, store, depth]: where its path is, without its own until it is taken


class DeviceFrontier:
    """Made once the first step has been placed. Then `add` its results, and `take` and `add` for each further step."""

    def __init__(
        self,
        queue: Queue,
        request: DraftRequest,
        contexts: Mapping[SequenceId, PagedContext],
        firsts: Mapping[SequenceId, list[Node]],
        slots: list[int],
    ) -> None:
        self.contexts = list(contexts.values())
        self._pool = self.contexts[0].pool
        self._queue, self._firsts, self._floor = queue, firsts, request.budget.floor
        self._rows = len(next(iter(firsts.values())))
        self._slots = np.array(slots, np.int32).reshape(-1, len(firsts), self._rows)  # [further step, sequence, row]
        frontiers = [request.frontiers[sequence] for sequence in firsts]
        self._given = [
            [node for node in frontier.nodes[min(self._rows, frontier.width) :] if _has_parent(contexts[name], node)]
            for name, frontier in zip(firsts, frontiers, strict=True)
        ]
        self._first_child = max(map(len, self._given))
        self._entries = self._upload(self._given, self._first_child + request.budget.steps * self._rows * CHILDREN, 1)
        self._taken = self._upload(list(firsts.values()), self._rows, 0)
        self._chosen = torch.zeros_like(self._taken.depths).where(self._taken.scores > 0, _IDLE)
        self._results: list[torch.Tensor] = []
        self._own_slots = queue.upload(np.moveaxis(addresses(self._pool, self._slots), 0, -1).copy())
        self._committed = queue.upload(np.array([[context.stored] for context in self.contexts]))
        self._usable = queue.upload(np.array([np.arange(self._rows) < frontier.width for frontier in frontiers]))
        self._terms = _Terms(*(queue.upload(terms) for terms in _terms(frontiers)))

    def take(self) -> Step:
        """The best entries of each sequence, which get their slots."""
        entries, slots = self._entries, self._own_slots[len(self._results) - 1]
        scores, chosen = entries.scores.topk(self._rows)
        live = (scores > self._floor) & self._usable
        entries.scores.scatter_(1, chosen, scores.where(~live, 0))
        depths = entries.depths.gather(1, chosen).where(live, 0)
        suffixes = entries.suffixes.gather(1, chosen[..., None, None].expand(-1, -1, *entries.suffixes.shape[2:]))
        suffixes.scatter_(3, (depths - 1).clamp(min=0)[..., None].expand_as(slots)[..., None], slots[..., None])
        self._taken = _Entries(scores.where(live, 0), entries.tokens.gather(1, chosen).where(live, 0), depths, suffixes)
        self._chosen = chosen.where(live, _IDLE)
        worth = (self._taken.scores - self._floor).clamp(min=0).sum()
        positions = self._committed + depths - 1
        return Step(self._taken.tokens.flatten(), positions.flatten(), live.flatten(), suffixes.flatten(), worth)

    def add(self, results: torch.Tensor) -> None:
        """The sampler's results for the latest step. Their candidates become entries."""
        results, taken, terms = results.view(len(self.contexts), self._rows, -1), self._taken, self._terms
        tokens, beliefs = results[..., 1 : 1 + CHILDREN].long(), results[..., 1 + CHILDREN :]
        scores, depths = taken.scores[..., None] * (terms.offsets + terms.slopes * beliefs), taken.depths[..., None] + 1
        counts = (results[..., :1] != NO_TOKEN) & (beliefs > 0) & (scores > terms.least) & (depths <= terms.depth)
        counts &= (tokens[..., None] != terms.ends).all(-1)
        start = self._first_child + len(self._results) * self._rows * CHILDREN
        children = scores.where(counts, 0), tokens, depths, taken.suffixes[:, :, None]
        for entries, new in zip(self._entries, children, strict=True):
            entries[:, start : start + self._rows * CHILDREN].unflatten(1, (self._rows, CHILDREN)).copy_(new)
        self._results.append(torch.cat([self._chosen[..., None], results], -1))

    def results(self) -> torch.Tensor:
        """[step, sequence, row]: the entry that it took, and then the sampler's results."""
        return torch.stack(self._results)

    def harvest(self, results: NDArray[Any]) -> tuple[DraftResult, list[int]]:
        """Now that the paths are known, their KV can join the contexts. Also returns the slots that were not used."""
        expansions: dict[SequenceId, Expansions] = {sequence: {} for sequence in self._firsts}
        unused = set(self._slots.ravel().tolist())
        for index, (sequence, context) in enumerate(zip(expansions, self.contexts, strict=True)):
            paths: dict[tuple[int, int], Tokens] = {}  # by step and row
            for step, row in np.argwhere(results[:, index, :, 0] != _IDLE).tolist():
                entry, picked = int(results[step, index, row, 0]), results[step, index, row, 1:]
                if not step:
                    path = self._firsts[sequence][row].path
                elif entry < self._first_child:
                    path = self._given[index][entry].path
                else:
                    parent, child = divmod(entry - self._first_child, CHILDREN)
                    before, beside = divmod(parent, self._rows)
                    path = (*paths[before, beside], int(results[before, index, beside, 2 + child]))
                paths[step, row] = path
                if step:
                    context.graft(path, slot := int(self._slots[step - 1, index, row]))
                    unused.remove(slot)
                if picked[0] != NO_TOKEN:
                    expansions[sequence][path] = Expansion(read_candidates(picked))
        return DraftResult(expansions, len(results)), list(unused)

    def _upload(self, nodes: list[list[Node]], size: int, unplaced: int) -> _Entries:
        """The last `unplaced` tokens of each path have no slot yet."""
        most, stores = max(map(len, nodes)), count_stores(self._pool)
        scores = np.zeros((len(nodes), most), np.float32)
        numbers = np.zeros((len(nodes), most, 2 + stores * MAX_DEPTH), np.int32)
        for index, (context, own) in enumerate(zip(self.contexts, nodes, strict=True)):
            for entry, (score, path) in enumerate(own):
                suffix, _ = context.place(path[: len(path) - unplaced])
                scores[index, entry] = score
                numbers[index, entry, :2] = path[-1] if path else 0, len(path)
                numbers[index, entry, 2:].reshape(stores, -1)[:, : len(suffix)] = addresses(self._pool, suffix)
        padded = torch.nn.functional.pad(self._queue.upload(numbers), (0, 0, 0, size - most))
        padded_scores = torch.nn.functional.pad(self._queue.upload(scores), (0, size - most))
        suffixes = padded[..., 2:].unflatten(-1, (stores, MAX_DEPTH))
        return _Entries(padded_scores, padded[..., 0].long(), padded[..., 1].long(), suffixes)


class _Terms(NamedTuple):
    """Each sequence's scoring and bounds, shaped to broadcast over [sequence, row, child]."""

    offsets: torch.Tensor
    slopes: torch.Tensor
    least: torch.Tensor
    depth: torch.Tensor
    ends: torch.Tensor  # with a further dimension, of end tokens


def _terms(frontiers: list[Frontier]) -> list[NDArray[Any]]:
    scorings = np.zeros((2, len(frontiers), 1, CHILDREN), np.float32)
    ends = np.full((len(frontiers), 1, 1, 1 + max(len(each.bounds.end_tokens) for each in frontiers)), NO_TOKEN)
    for index, frontier in enumerate(frontiers):
        certain, uncertain, others = frontier.calibration.weights.get(DRAFT, DRAFT_PRIOR)
        if frontier.by_rank:
            scorings[0, index, 0, : len(frontier.by_rank)] = frontier.by_rank
        else:
            scorings[0, index, 0, 0] = uncertain
            scorings[1, index, 0] = certain - uncertain, *[others] * (CHILDREN - 1)
        if frontier.bounds.chain:
            scorings[:, index, 0, 1:] = 0
        ends[index, 0, 0, : len(frontier.bounds.end_tokens)] = list(frontier.bounds.end_tokens)
    bounds = np.array([[[[each.bounds.least_score]], [[each.bounds.depth]]] for each in frontiers], np.float32)
    return [*scorings, bounds[:, 0].copy(), bounds[:, 1].copy(), ends]
