"""The rows that the device chooses against those of the host's `grow`, with a function in the place of a model."""

from functools import cache
from random import Random

import numpy as np
import pytest
import torch

from tests.support.gpu import HAS_GPU, new_queue
from tests.support.ranking import rank_tokens
from triton_ssd.engines.native.cuda import listing
from triton_ssd.engines.native.cuda.frontier import DeviceFrontier, Root, rows_for_each
from triton_ssd.engines.native.cuda.layout import DeviceLayout
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, DeviceSampler
from triton_ssd.engines.native.cuda.sources import new_table
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.sampling.acceptance import CHILDREN, Expansion
from triton_ssd.sampling.sampler import pick_token
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import first_step, grow
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier
from triton_ssd.speculation.paths import MAX_DEPTH, Bounds
from triton_ssd.speculation.sources import Calibration, Weights
from triton_ssd.speculation.tree import ROOT, Tree

pytestmark = pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")

VOCAB, ROWS, CONTEXT = 5, 16, 200
UNUSABLE = (4, 4)  # The row after these tokens picks nothing.


@cache
def say(text, sampling):
    """The last token decides most of it, so a guess is often right. The whole text counts too, so no scores tie."""
    if text[-2:] == UNUSABLE:
        return None
    logits = np.random.default_rng(text[-1]).normal(0, 2, VOCAB) + np.random.default_rng(text).normal(0, 0.8, VOCAB)
    logits = logits.astype(np.float32)
    return Expansion(rank_tokens(logits, sampling, len(text), pick_token(logits, sampling, len(text))))


class HostDraft:
    def __init__(self, texts, samplings):
        self.texts, self.samplings = dict(texts), samplings
        self.guesses = {name: Guesses(samplings[name]).after(text) for name, text in texts.items()}
        self.steps = []  # the rows of each

    def extend(self, name, tokens):
        self.texts[name] += tokens
        self.guesses[name] = self.guesses[name].after(tokens)

    def run(self, rows):
        if rows:
            self.steps.append(sorted(rows))
        return [say(self.texts[name] + path, self.samplings[name]) for name, path in rows]

    def grow(self, request):
        return grow(request, self.run, lambda: False, self.guesses)


class DeviceDraft(HostDraft):
    """A slot holds a token in the place of its KV. A row learns its path only from the slots that the plan names."""

    def __init__(self, texts, samplings):
        super().__init__(texts, samplings)
        self.queue, self.pool, self.stored = new_queue(), SlotPool(1000), {}
        self.contexts = {name: PagedContext(self.pool, text, CONTEXT) for name, text in texts.items()}
        with self.queue.active():
            self.tables = {name: new_table(self.queue.device) for name in texts}
            _, self.plan = DeviceLayout.allocate(self.pool, len(texts), CONTEXT, ROWS, self.queue.device)
            self.sampler = DeviceSampler(self.queue, ROWS)

    def extend(self, name, tokens):
        super().extend(name, tokens)
        self.contexts[name].commit(tokens)

    def grow(self, request):
        if not (firsts := first_step(request, self.guesses)):
            return super().grow(request)
        rows = [(name, path) for name, nodes in firsts.items() for _, path in nodes]
        for name, path in rows:
            self.stored |= zip(self.contexts[name].place(path)[0], path, strict=True)
        roots = {name: Root(self.contexts[name], self.samplings[name]) for name in firsts}
        for name in (name for name in firsts if request.frontiers[name].guesses):
            roots[name] = roots[name]._replace(guesses=self.guesses[name], table=self.tables[name])
        names = [name for name in firsts for _ in range(rows_for_each(request, firsts))]
        with self.queue.active():
            self.answer(dict(enumerate(rows)))
            frontier = DeviceFrontier(self.queue, self.plan, self.sampler, request, roots)
            return frontier.grow(firsts, lambda: self.step(names), lambda: False)

    def step(self, names):
        plan, suffixes = DeviceLayout(*(part.tolist() for part in self.plan)), {}
        for row, name in enumerate(names):
            if plan.positions[row] <= plan.lasts[row]:
                depth = plan.positions[row] + 1 - len(self.texts[name])
                suffixes[row] = plan.table[row * MAX_DEPTH :][:depth]
                self.stored[suffixes[row][-1]] = plan.tokens[row]
                assert self.sampler.positions[row] == plan.positions[row] + 1
        self.answer({row: (names[row], tuple(map(self.stored.get, slots))) for row, slots in suffixes.items()})

    def answer(self, rows):
        results = np.full((ROWS, 1 + 2 * CHILDREN), np.nan, np.float32)
        for row, said in zip(rows, self.run(list(rows.values())), strict=True):
            results[row, 0] = NO_TOKEN
            if said:
                tokens, probs = zip(*said.candidates.items(), strict=True)
                results[row] = (
                    tokens[0],
                    *(tokens + tokens * CHILDREN)[:CHILDREN],
                    *probs,
                    *[0] * (CHILDREN - len(probs)),
                )
        self.sampler.results.copy_(torch.from_numpy(results))

    def close(self):
        for context in self.contexts.values():
            context.close()
        assert self.pool.usage().in_use == 0


class RandomWeights(dict):
    """Every kind has learnt weights of its own."""

    def __init__(self, seed):
        self.seed = seed

    def get(self, kind, prior):
        random = Random(f"{self.seed} {kind}")
        return prior if prior.certain == 1 else Weights(random.uniform(0.4, 1), random.uniform(0, 0.1), random.random())


def tokens(random, count):
    return tuple(random.choices(range(VOCAB), k=count))


def picked(text, sampling, count):
    said = count and say(text, sampling)
    return (token := next(iter(said.candidates)), *picked((*text, token), sampling, count - 1)) if said else ()


def random_lookup(random, text, sampling):
    """One match agrees with the draft for a while, and the others by chance."""
    following = [picked(text, sampling, random.randrange(4)) + tokens(random, 3), tokens(random, 4), tokens(random, 2)]
    return Lookup(tuple(Match(random.randint(1, 8), each, random.uniform(0.5, 1)) for each in following))


def random_frontier(random, tree, text, sampling, width):
    chain = random.random() < 0.3
    bounds = Bounds(
        random.choice([3, 9, 9]), random.choice([0, 0.01]), frozenset(tokens(random, random.randrange(2))), chain
    )
    calibration = Calibration(RandomWeights(random.random())) if random.random() < 0.7 else Calibration()
    by_rank = (0.6, 0.2) if chain and random.random() < 0.3 else ()  # In a tree, ranks would make scores tie.
    lookup = random_lookup(random, text, sampling) if random.random() < 0.7 else None
    nodes = tuple(tree._replace(calibration=calibration, by_rank=by_rank, lookup=lookup).frontier(bounds))[:width]
    terms = {"guesses": random.random() < 0.9, "width": width, "least_steps": random.choice([0, 0, 2])}
    return Frontier(nodes, bounds, calibration, by_rank, lookup, **terms)


def play(seed):
    """A few rounds on both. Returns the rows of each step after a call's first."""
    random = Random(seed)
    texts = {name: tokens(random, 4) for name in "ab"[: random.choice([1, 1, 2])]}
    samplings = {name: Sampling(random.choice([0, 0.7]), seed=random.getrandbits(64)) for name in texts}
    host, device = HostDraft(texts, samplings), DeviceDraft(texts, samplings)
    trees, later = dict.fromkeys(texts, Tree({})), []
    for _ in range(3):
        width = random.randint(2, 5)  # The device gives each sequence the same number of rows.
        frontiers = {
            name: random_frontier(random, trees[name], host.texts[name], samplings[name], width) for name in texts
        }
        prices = random.choice([(0.0, 0.0), (0.0, 0.0), (0.03, 0.0), (0.05, 0.2), (0.5, 0.2)])
        request = DraftRequest(frontiers, Budget(random.randint(1, 3), width * len(texts), *prices))
        expected, result = host.grow(request), device.grow(request)
        assert device.steps == host.steps
        assert (
            result.steps == expected.steps
            or not request.budget.step_price
            or any(each.least_steps for each in frontiers.values())
        )
        later += host.steps[1:]
        host.steps, device.steps = [], []
        for name in texts:
            assert set(result.expansions.get(name, ())) == set(expected.expansions[name])
            assert all(map(device.contexts[name].has, expected.expansions[name]))
            outcome = picked(host.texts[name], samplings[name], random.randrange(2)) + tokens(random, 1)
            trees[name] = trees[name].add(expected.expansions[name]).advance(outcome)
            host.extend(name, outcome)
            device.extend(name, outcome)
    device.close()
    return later


@pytest.mark.parametrize(
    "seeds",
    [range(8), pytest.param(range(8, 300), marks=pytest.mark.gpu if HAS_GPU else pytest.mark.exhaustive)],
    ids=["few", "many"],
)
def test_the_device_runs_the_rows_that_the_host_would_in_every_step(seeds):
    steps = [rows for seed in seeds for rows in play(seed)]
    assert sum((name, path[:-1]) in rows for rows in steps for name, path in rows) >= len(seeds)


def drafts(text=(0, 1, 2, 3)):
    return (kind({"a": text}, {"a": Sampling()}) for kind in (HostDraft, DeviceDraft))


def test_the_latest_guess_wins_once_the_table_has_gone_round():
    host, device = drafts()
    with device.queue.active():
        device.tables["a"][2048] = 2048 - 3  # This is its count of records.
    request = DraftRequest({"a": Frontier((ROOT,), Bounds(20), guesses=True)}, Budget(steps=5, width=3))
    host.grow(request)
    device.grow(request)
    assert device.steps == host.steps and device.tables["a"][2048] == sum(map(len, host.steps)) - 3


def test_nodes_beyond_the_listed_ones_of_lookup_come_from_the_draft_alone(monkeypatch):
    monkeypatch.setattr(listing, "_MOST_LINKS", 3)
    _, device = drafts()
    text = picked(device.texts["a"], Sampling(), 9)
    frontier = Frontier((ROOT,), Bounds(20, chain=True), lookup=Lookup((Match(8, text),)), width=2)
    device.grow(DraftRequest({"a": frontier}, Budget(steps=3)))
    assert [[len(path) for _, path in rows] for rows in device.steps] == [[0, 1], [2, 3], [4]]


def test_a_call_that_fails_between_its_steps_leaks_no_slot(monkeypatch):
    _, device = drafts()
    step = device.step
    monkeypatch.setattr(device, "step", lambda names: step(names) if len(device.steps) < 3 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        device.grow(DraftRequest({"a": Frontier((ROOT,), Bounds(20))}, Budget(steps=6, width=2)))
    device.close()
