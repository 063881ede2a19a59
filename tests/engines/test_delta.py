"""Gated DeltaNet on a CPU: one layer against its formula, and whole models against a fresh run of each text."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit

from benchmarks.hybrid import measure
from tests.support.models import RECURRENT
from tests.support.pipeline import decoder, plan
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.cpu.blocks.delta import new_delta, new_delta_buffers
from triton_ssd.engines.native.cpu.delta import mix_delta
from triton_ssd.engines.native.cpu.jit import entry_point
from triton_ssd.engines.native.cpu.rows import NONE, POSITION, ROW, SOURCE, TARGET, ZEROS, Rows, count_spares, plan_walk
from triton_ssd.engines.native.cpu.tasks import new_workers
from triton_ssd.engines.native.cpu.vectors import WIDTH
from triton_ssd.engines.native.decoder import PagedDecoder, new_pool
from triton_ssd.engines.native.layers import GatedDelta
from triton_ssd.engines.native.rows import plan_rows
from triton_ssd.engines.native.tensors import DeltaTensors
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.engines.planning.devices import Cores, Machine

VOCABULARY, CONTEXT, EPSILON = 12, 256, 1e-3
POISON, SILENCE = VOCABULARY, VOCABULARY + 1  # tokens whose inputs are all NaN, and all zero
SIZES = StoreSizes(slots=2048, recent=1024, states=8)
MIXERS = [GatedDelta(2, 4, 5, 7, 4), GatedDelta(1, 3, 48, 80, 2), GatedDelta(3, 3, 17, 33, 1)]

mix = entry_point(mix_delta.py_func)
salts = map(str, count())


class OneLayer(PagedDecoder):
    """A decoder whose projections are a table of the tokens, and whose logits are the mixer's output."""

    def __init__(self, mixer, max_rows=64, threads=1):
        super().__init__(SimpleNamespace(vocab_size=VOCABULARY, max_context=CONTEXT), new_pool(mixer.footprint, SIZES))
        random, heads = np.random.default_rng(0), mixer.value_heads
        self.mixer, self.max_rows, self.threads, self.outputs = mixer, max_rows, threads, heads * mixer.value_size
        self.table = random.normal(size=(SILENCE + 1, mixer.channels + self.outputs + 2 * heads)).astype(np.float32)
        self.table[POISON], self.table[SILENCE] = np.nan, 0
        self.conv, self.norm = (
            random.normal(size=(mixer.channels, mixer.conv_size)),
            random.normal(size=mixer.value_size),
        )
        self.rates, self.biases = -np.geomspace(0.01, 3, heads), random.normal(size=heads)
        small = (torch.from_numpy(each).float() for each in (self.conv, self.rates, self.biases, self.norm))
        self.delta = new_delta(mixer, DeltaTensors(None, None, None, None, *small, None), EPSILON, SIZES)
        self.buffers = new_delta_buffers(mixer, max_rows, threads)
        for store in (self.delta.inputs, self.delta.states, self.buffers.vectors):
            store.fill(np.nan)

    def logits(self, queries):
        plan = plan_rows(queries)
        for source, target in plan.copies:
            self.delta.states[target] = self.delta.states[source]
        rows, out = Rows.of(plan, [], self.pool.places), np.full((len(plan.rows), self.outputs), np.inf, np.float32)
        for first in range(0, len(out), self.max_rows):
            last = first + self.max_rows
            self.run(rows.part(plan, first, last), out[first:last])
        return [out[answer] for answer in plan.answers]

    def run(self, rows, out):
        projected, gates = np.split(self.table[rows.tokens], [self.mixer.channels + self.outputs], axis=1)
        projected = np.pad(projected, ((0, 0), (0, WIDTH)), constant_values=np.nan)
        arguments = self.delta, self.buffers, rows, projected, gates.copy(), out
        first, *others = new_workers(self.threads, stages=2)
        with ThreadPoolExecutor() as pool:
            helpers = [pool.submit(mix, worker, *arguments) for worker in others]
            mix(first, *arguments)
        for helper in helpers:
            helper.result()

    def formula(self, tokens):
        mixer, heads = self.mixer, self.mixer.value_heads
        edges = np.cumsum([mixer.channels, self.outputs, heads])
        qkv, gate, beta, decay = np.split(self.table[list(tokens)].astype(np.float64), edges, axis=1)
        padded = np.pad(qkv, ((mixer.conv_size - 1, 0), (0, 0)))
        state, outputs = np.zeros((heads, mixer.key_size, mixer.value_size)), []
        for position in range(len(tokens)):
            mixed = silu((padded[position : position + mixer.conv_size] * self.conv.T).sum(axis=0))
            both, value = mixed[: -self.outputs].reshape(2, -1, mixer.key_size), mixed[-self.outputs :]
            both /= np.sqrt((both**2).sum(axis=2, keepdims=True) + 1e-6)
            query, key = both.repeat(heads // mixer.key_heads, axis=1)
            state *= np.exp(self.rates * np.logaddexp(0, decay[position] + self.biases))[:, None, None]
            correction = (value.reshape(heads, -1) - np.einsum("hk,hkv->hv", key, state)) * expit(
                beta[position, :, None]
            )
            state += np.einsum("hk,hv->hkv", key, correction)
            output = np.einsum("hk,hkv->hv", query, state) / np.sqrt(mixer.key_size)
            output *= self.norm / np.sqrt((output**2).mean(axis=1, keepdims=True) + EPSILON)
            outputs.append(output.ravel() * silu(gate[position]))
        return np.array(outputs)


def silu(values):
    return values * expit(values)


def fresh(model, text, count):
    """The logits of the last tokens, from one chain that shares nothing."""
    context = model.open(text, next(salts))
    (logits,) = model.logits([Query(context, (), count)])
    context.close()
    return logits


class Churn:
    """Random use of a decoder, as by a target and a draft at once. It keeps each answer with its text."""

    def __init__(self, model, seed, odd_tokens=()):
        self.model, self.random, self.odd_tokens = model, np.random.default_rng(seed), odd_tokens
        self.salt, self.texts, self.trees = next(salts), [()], {}
        self.answers, self.seen = [], Counter()

    def run(self, passes):
        for _ in range(passes):
            while len(self.trees) < 3:
                self.open()
            chosen = [context for context in self.trees if self.random.random() < 0.7] or [*self.trees]
            queries = [query for context in chosen for query in self.ask(context)]
            self.random.shuffle(queries)
            for query, logits in zip(queries, self.model.logits(queries), strict=True):
                if query.count:
                    self.answers.append(((*query.context.tokens, *query.suffix), logits.copy()))
            for context in chosen:
                self.move_on(context)
        for context in self.trees:
            context.close()
        return self

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def tokens(self, most):
        return tuple(self.random.integers(0, VOCABULARY, self.random.integers(1, most + 1)).tolist())

    def open(self):
        earlier = self.pick(self.texts)
        prompt = earlier[: self.pick([120, self.random.integers(120)])] + self.tokens(self.pick([2, 80]))
        context = self.model.open((), self.salt)
        reused = context.reuse(prompt[:-1])
        context.commit(prompt[reused:])
        self.trees[context] = [()]
        self.seen["resumed"] += bool(reused)

    def ask(self, context):
        """Some new nodes, whose ancestors may be kept ones. A row that is wanted again runs again."""
        nodes, queries = self.trees[context], []
        for _ in range(self.pick([1, 2, 9])):
            path = self.pick(nodes) + self.pick([(), self.tokens(1), self.tokens(3)])
            if path and self.odd_tokens and self.random.random() < 0.03:
                path = (*path[:-1], self.pick(self.odd_tokens))
            nodes.append(path)
            queries.append(Query(context, path, int(self.random.integers(len(path) + 2))))
        return [*queries, Query(context, self.pick(nodes), 1)]

    def move_on(self, context):
        path, action = self.pick(self.trees[context]), self.pick(["grow", "grow", "accept", "accept", "read", "close"])
        if action == "close" or len(context.tokens) > 140:
            context.commit(())
            self.texts.append(tuple(context.tokens))
            context.close()
            del self.trees[context]
        elif action != "grow" or len(path) > 8:
            tokens = path + (self.tokens(70) if action == "read" else self.pick([(), self.tokens(1)]))
            context.commit(tokens)
            kept = [node[len(tokens) :] for node in self.trees[context] if node[: len(tokens)] == tokens]
            self.trees[context] = kept or [()]
            self.seen["kept"] += any(kept)


@pytest.mark.parametrize("mixer", MIXERS, ids=str)
def test_a_layer_follows_the_formula(mixer):
    model, text = OneLayer(mixer), np.random.default_rng(0).integers(0, VOCABULARY, 150).tolist()
    np.testing.assert_allclose(fresh(model, text, len(text)), model.formula(text), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("max_rows", "threads"), [(64, 1), (5, 2), (1, 1)])
@pytest.mark.parametrize("mixer", MIXERS, ids=str)
def test_a_layer_gives_a_row_the_same_bits_however_it_runs_and_keeps_a_nan_to_its_own_text(mixer, max_rows, threads):
    churn, alone = Churn(OneLayer(mixer, max_rows, threads), max_rows, [POISON]).run(40), OneLayer(mixer)
    for text, logits in churn.answers:
        assert np.array_equal(logits, fresh(alone, text, len(logits)), equal_nan=True)
        assert np.isfinite(logits[-1]).all() == (POISON not in text)
    assert churn.seen["resumed"] and churn.seen["kept"]
    assert 0 < sum(POISON in text for text, _ in churn.answers) < len(churn.answers) / 2


def test_a_state_decays_to_zero_without_denormals_and_the_thread_keeps_its_own():
    model, smallest = OneLayer(MIXERS[0]), np.finfo(np.float32).smallest_normal
    context = model.open((1, 2, 3))
    for _ in range(200):
        model.logits([Query(context, ())])
        context.commit((SILENCE,))
        sizes = np.abs(model.delta.states[context.state])
        assert not ((sizes > 0) & (sizes < smallest)).any()
    assert sizes[0].any() and not sizes[-1].any()
    assert smallest / np.float32(2) > 0


def test_a_tree_takes_one_step_for_each_token_and_writes_no_state_for_a_leaf():
    model = OneLayer(MIXERS[0])
    context = model.open((1, 2, 3))
    model.logits([Query(context, (4, 5, 6))])
    context.commit((4,))
    plan = plan_rows([Query(context, suffix) for suffix in [(5, 6, 7), (5, 6, 8), (5, 9)]])
    steps = plan_walk(plan, 0, 64).steps
    own, spare = context.state, ZEROS - 1
    assert steps[:, [POSITION, ROW, SOURCE, TARGET]].tolist() == [
        [2, NONE, own, own],
        [3, NONE, own, spare],
        [4, NONE, spare, spare],
        [5, 2, spare, NONE],
        [5, NONE, spare, spare],
        [6, 1, spare, NONE],
        [6, 0, spare, NONE],
    ]


def test_the_spare_states_suffice_for_a_tree_that_leaves_a_branch_for_later_at_every_depth():
    context, leaves = OneLayer(MIXERS[0]).open((1,)), 64
    plan_rows([Query(context, (1,) * leaves)])
    plan = plan_rows([Query(context, (1,) * depth + (2,)) for depth in range(leaves)])
    assert len(plan.rows) == leaves
    assert -plan_walk(plan, 0, leaves).steps[:, TARGET].min() == count_spares(leaves) - 1


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("seed", "family"), [*enumerate(RECURRENT)])
def test_a_model_gives_a_row_the_same_bits_whatever_the_tree_the_chunks_the_batch_and_the_threads(
    tiny, seed, family, dtype
):
    own = plan(tiny(family), dtype=dtype)
    all_cores = replace(own.placement, cores=Cores(own.placement.cores.all))
    churn = Churn(load_decoder(replace(own, placement=all_cores)), seed).run(40)
    for text, logits in churn.answers:
        assert np.array_equal(logits, fresh(decoder(tiny(family), dtype=dtype, role="draft"), text, len(logits)))
    assert churn.seen["resumed"] and churn.seen["kept"]


def test_the_benchmark_runs():
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    lines = list(measure(sizes, sizes, Cores(Machine.detect().cores[:1]), turns=2))
    assert len(lines) == 8 and all(re.search(r"ms; ratio \d", line) for line in lines)
