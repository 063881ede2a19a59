"""`speculation/growth.py` with the rows chosen on the device. This is the host's side, and `choice.py` has the kernel.

The host chooses the first step. In the others, each sequence has the same number of rows, so that its tiles and its
sampling settings stay where they are. A step takes the time of all those rows, even if some stay idle. The host follows
one step behind, and gives the nodes their paths.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cuda.choice import Nodes, Sequences, choose_rows
from triton_ssd.engines.native.cuda.layout import DeviceLayout, addresses, count_stores
from triton_ssd.engines.native.cuda.listing import Links, list_sources
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, DeviceSampler, read_candidates
from triton_ssd.engines.native.cuda.sources import LANES, NO_LINK, Sources, key_of
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import Rows, is_due
from triton_ssd.speculation.guesses import LONGEST_KEY, Guesses
from triton_ssd.speculation.messages import DraftRequest, DraftResult, Frontier, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, Expansions, Node, Tokens


class Root(NamedTuple):
    """What the draft holds of one sequence. Without guesses, it has neither of the last two."""

    context: PagedContext
    sampling: Sampling
    guesses: Guesses | None = None
    table: torch.Tensor | None = None  # the same guesses on the device


def rows_for_each(request: DraftRequest, firsts: Rows) -> int:
    most = max(_most_rows(request.frontiers[name]) for name in firsts)
    return min(request.budget.width // len(firsts), most) if request.budget.steps > 1 else 0


def _most_rows(frontier: Frontier) -> int:
    if not frontier.bounds.chain:
        return frontier.width
    levels = frontier.bounds.depth + 1 if frontier.guesses or frontier.lookup else 1
    return min(frontier.width, levels * len(frontier.nodes))


@dataclass
class _Tree:
    """One sequence during a call. Its nodes have the same numbers as on the device."""

    root: Root
    paths: list[Tokens] = field(default_factory=list)
    slots: dict[int, int] = field(default_factory=dict)  # by node, until the context takes them over
    expansions: Expansions = field(default_factory=dict)
    done: int = 0  # The results of so many nodes are in, or will never come.
    first_row: int = 0  # of the next results

    def name_rows(self, choices: NDArray[Any]) -> list[Node]:
        nodes = []
        for parent, token, score in choices[choices[:, 2] > 0].tolist():
            path = (*self.paths[int(parent)], int(token))
            self.paths.append(path)
            nodes.append(Node(score, path))
        return nodes

    def add(self, results: NDArray[Any], count: int) -> None:
        """The next so many nodes have run, so their KV can join the context."""
        drafted: Expansions = {}
        for node, row in enumerate(results[self.first_row : self.first_row + count], self.done):
            if node in self.slots:
                self.root.context.graft(self.paths[node], self.slots.pop(node))
            if row[0] != NO_TOKEN:
                drafted[self.paths[node]] = Expansion(read_candidates(row))
        self.done += count
        self.expansions |= drafted
        if self.root.guesses:
            self.root.guesses.remember(dict(reversed(drafted.items())))


class DeviceFrontier:
    """Grows the trees of one call, whose first step has been queued with the `firsts` as its rows."""

    def __init__(
        self,
        queue: Queue,
        layout: DeviceLayout,
        sampler: DeviceSampler,
        request: DraftRequest,
        roots: Mapping[SequenceId, Root],
    ) -> None:
        self._queue, self._layout, self._sampler, self._request = queue, layout, sampler, request
        self._trees = {name: _Tree(root) for name, root in roots.items()}
        self._pool = next(iter(roots.values())).context.pool

    def grow(self, firsts: Rows, step: Callable[[], None], stopped: Callable[[], bool]) -> DraftResult:
        """`step` queues a pass over the layout, which fills the sampler's results. `rows_for_each` gives its size."""
        try:
            steps = self._take_steps(firsts, step, stopped)
        finally:
            self._pool.give_back([slot for tree in self._trees.values() for slot in tree.slots.values()])
        return DraftResult({name: tree.expansions for name, tree in self._trees.items()}, steps)

    def _take_steps(self, rows: Rows, step: Callable[[], None], stopped: Callable[[], bool]) -> int:
        """A step that is sure to be due is queued before its rows are known, so the device never waits for the host.

        For any other it does wait. That takes far less time than to run a step that does not pay.
        """
        request, width = self._request, rows_for_each(self._request, rows)
        results = self._sampler.results[: request.budget.width]
        choose = self._prepare(rows, width)
        steps = 1
        choices = choose(steps)
        while rows and steps < request.budget.steps and not stopped():
            drafted, chosen = self._queue.peek(results), self._queue.peek(choices)
            if is_due({name: [] for name in self._trees}, request, steps):  # It is due even if it gains nothing.
                step()
                following = self._name_rows(chosen())
            else:
                following = self._name_rows(chosen())
                if not is_due(following, request, steps):
                    break
                step()
            steps += 1
            choices = choose(steps)
            self._add(rows, drafted(), width)
            rows = following
        self._add(rows, self._queue.download(results), width)
        return steps

    def _name_rows(self, choices: NDArray[Any]) -> Rows:
        named = {name: tree.name_rows(own) for (name, tree), own in zip(self._trees.items(), choices, strict=True)}
        return {name: nodes for name, nodes in named.items() if nodes}

    def _add(self, rows: Rows, results: NDArray[Any], width: int) -> None:
        for index, (name, tree) in enumerate(self._trees.items()):
            tree.add(results, len(rows.get(name, ())))
            tree.first_row = index * width

    def _prepare(self, firsts: Rows, width: int) -> Callable[[int], torch.Tensor]:
        budget, trees = self._request.budget, list(self._trees.values())
        frontiers = [self._request.frontiers[name] for name in self._trees]
        roots = [tree.root for tree in trees]
        sources, links = list_sources(frontiers, [root.sampling for root in roots], [root.table for root in roots])
        rows = [firsts[name] for name in self._trees]
        waiting = [_waiting(*each) for each in zip(frontiers, rows, roots, strict=True)]
        later = (budget.steps - 1) * width
        size = max(len(own) + len(others) for own, others in zip(rows, waiting, strict=True)) + later
        nodes = _no_nodes(len(trees), size, count_stores(self._pool))
        for index, (tree, first_row) in enumerate(zip(trees, accumulate(map(len, rows), initial=0), strict=False)):
            own = Nodes(*(array[index] for array in nodes))
            tree.paths = [*(node.path[:-1] for node in waiting[index]), *(node.path for node in rows[index])]
            tree.done, tree.first_row = len(waiting[index]), first_row
            tree.slots = dict(enumerate(self._pool.take(later), len(tree.paths)))
            _set_places(own, tree)
            _set_waiting(own, waiting[index], links[index])
            _set_firsts(own, tree.done, rows[index], frontiers[index], links[index])
        sequences = _list_sequences(trees, frontiers)
        uploaded = iter(self._queue.upload_all([*nodes, *sequences, *sources]))
        state = [kind(*islice(uploaded, len(kind._fields))) for kind in (Nodes, Sequences, Sources)]
        choices = self._sampler.results.new_empty(len(trees), max(1, width), 3)
        buffers = self._sampler.results, self._layout, self._sampler.positions, choices

        def choose(steps: int) -> torch.Tensor:
            rows = width if steps < budget.steps else 0  # After the last step, it only remembers the results.
            sizes = steps, rows, size, sequences.end_tokens.shape[1], count_stores(self._pool)
            choose_rows[(len(trees),)](*state, *buffers, float(budget.floor), *sizes)
            return choices

        return choose


def _waiting(frontier: Frontier, firsts: list[Node], root: Root) -> list[Node]:
    """The given nodes without a row in the first step. The device can place one only below a parent that has KV."""
    taken = {node.path for node in firsts}
    return [
        node for node in frontier.nodes if node.path and node.path not in taken and root.context.has(node.path[:-1])
    ]


def _no_nodes(sequences: int, size: int, stores: int) -> Nodes:
    def zeros(dtype: type, *shape: int) -> NDArray[Any]:
        return np.zeros((sequences, size, *shape), dtype)

    return Nodes(
        parents=zeros(np.int32) - 1,
        tokens=zeros(np.int32),
        depths=zeros(np.int32),
        keys=zeros(np.int64),
        links=zeros(np.int32),
        scores=zeros(np.float32),
        best=zeros(np.float32),
        child_scores=zeros(np.float32, LANES.value),
        child_tokens=zeros(np.int32, LANES.value),
        child_links=zeros(np.int32, LANES.value),
        slots=zeros(np.int32, stores),
        suffixes=zeros(np.int32, stores, MAX_DEPTH),
    )


def _set_places(nodes: Nodes, tree: _Tree) -> None:
    """Where the host's nodes are, in the text and in the stores, and where the device's will be."""
    context, count = tree.root.context, len(tree.paths)
    tail, suffixes = tuple(context.tokens[-LONGEST_KEY:]), np.zeros((count, MAX_DEPTH), np.int32)
    for node, path in enumerate(tree.paths):
        suffixes[node, : len(path)], _ = context.place(path)
    nodes.depths[:count] = [len(path) for path in tree.paths]
    nodes.keys[:count] = [key_of(tail + path) for path in tree.paths]
    nodes.suffixes[:count] = addresses(context.pool, suffixes).swapaxes(0, 1)
    nodes.slots[count : count + len(tree.slots)] = addresses(context.pool, list(tree.slots.values())).T


def _set_waiting(nodes: Nodes, waiting: list[Node], links: Links) -> None:
    """The first nodes stand for the parents of these, and each has only that one child."""
    count = len(waiting)
    nodes.best[:count] = nodes.child_scores[:count, 0] = [node.score for node in waiting]
    nodes.child_tokens[:count, 0] = [node.path[-1] for node in waiting]
    nodes.child_links[:count, 0] = [links.get(node.path, NO_LINK) for node in waiting]


def _set_firsts(nodes: Nodes, start: int, firsts: list[Node], frontier: Frontier, links: Links) -> None:
    """The rows of the first step. One that was not given is suggested, and so depends on its parent's results."""
    given = {path: score for score, path in frontier.nodes}
    numbers: dict[Tokens, int] = {}
    for node, (_, path) in enumerate(firsts, start):
        if path:
            nodes.parents[node], nodes.tokens[node] = numbers.get(path[:-1], -1), path[-1]
        nodes.scores[node], nodes.links[node] = given.get(path, 0.0), links.get(path, NO_LINK)
        numbers[path] = node


def _list_sequences(trees: Sequence[_Tree], frontiers: Sequence[Frontier]) -> Sequences:
    bounds = [frontier.bounds for frontier in frontiers]
    end_tokens = np.full((len(trees), max(1, *(len(each.end_tokens) for each in bounds))), NO_TOKEN, np.int32)
    for index, each in enumerate(bounds):
        end_tokens[index, : len(each.end_tokens)] = list(each.end_tokens)
    return Sequences(
        starts=np.array([tree.done for tree in trees], np.int32),
        ends=np.array([len(tree.paths) for tree in trees], np.int32),
        first_rows=np.array([tree.first_row for tree in trees], np.int32),
        lengths=np.array([tree.root.context.stored for tree in trees], np.int32),
        widths=np.array([frontier.width for frontier in frontiers], np.int32),
        least_steps=np.array([frontier.least_steps for frontier in frontiers], np.int32),
        depths=np.array([min(each.depth, MAX_DEPTH) for each in bounds], np.int32),
        least_scores=np.array([each.least_score for each in bounds], np.float32),
        end_tokens=end_tokens,
    )
