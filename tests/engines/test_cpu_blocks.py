"""What the CPU's pass promises of its blocks, beside their logits."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.support.models import NATIVE_FAMILIES, TOKENS, VOCAB_SIZE, all_logits, edited, oracle_logits, relative_error
from tests.support.pipeline import decoder, plan
from triton_ssd.checkpoints.tensors import deferred, reading
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import SPAN, UNLISTED, Query
from triton_ssd.engines.native.cpu import attention, model, tasks
from triton_ssd.engines.native.cpu.jit import entry_point
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.rowwise import tanh
from triton_ssd.engines.native.cpu.structs import by_reference
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, store


class Leaf(NamedTuple):
    factor: float
    table: np.ndarray
    is_counted: bool


class Tree(NamedTuple):
    first: Leaf
    leaves: list[Leaf]
    offset: int


def add_up(tree):
    result = tree.offset + tree.first.table.size
    for index in range(len(tree.leaves)):
        leaf = tree.leaves[index]
        if leaf.is_counted:
            result += leaf.factor * leaf.table[-1, 1, -2]
    return result


def test_a_kernel_reads_trees_of_any_size_as_python_does_and_is_compiled_once():
    random, compiled = np.random.default_rng(0), entry_point(add_up)
    for count in range(1, 20):
        tables = (random.integers(-99, 99, random.integers(2, 6, 3), np.int32) for _ in range(count))
        leaves = [Leaf([3, random.normal()][count % 2], table, random.random() < 0.7) for table in tables]
        tree = Tree(leaves[-1], leaves, -count)
        assert compiled(by_reference(tree)) == pytest.approx(add_up(tree))
    assert len(compiled.signatures) == 1


@pytest.mark.parametrize(
    ("other", "message"), [(np.ones((2, 2)), "of one type"), (np.ones((2, 2, 4))[..., ::2], "contiguous")]
)
def test_a_tree_that_a_kernel_would_misread_is_refused(other, message):
    leaf = Leaf(1.0, np.ones((2, 2, 2)), True)
    with pytest.raises(TypeError, match=message):
        entry_point(add_up)(by_reference(Tree(leaf, [leaf, leaf._replace(table=other)], 0)))


def test_all_families_share_one_compiled_pass(tiny):
    assert len({decoder(tiny(family), dtype="float32")._model._forward for family in NATIVE_FAMILIES}) == 1


@pytest.mark.parametrize("family", ["llama", "qwen3-next", "gemma4-moe", "gemma4-e"])
def test_a_pass_has_counters_for_all_its_stages(tiny, family, monkeypatch):
    """Kernels check no index."""
    own, workers = decoder(tiny(family), dtype="float32"), []
    monkeypatch.setattr(model, "new_workers", lambda *sizes: workers.extend(tasks.new_workers(*sizes)) or workers)
    all_logits(own, TOKENS[:3])
    assert 0 < workers[0].state[tasks._STAGE] <= len(workers[0].board)


def test_tanh_is_precise_at_every_magnitude():
    @entry_point
    def apply(values):
        for index in range(0, len(values), WIDTH):
            store(values, index, tanh(load(values, index)))

    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 1021), np.linspace(0, 10, 1024), [np.inf, np.nan, 0]])
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    expected = np.tanh(values.astype(np.float64))
    apply(values)
    np.testing.assert_allclose(values, expected, rtol=6e-7)


def test_a_shortlist_gets_the_capped_logits(tiny):
    own = decoder(tiny("gemma4"), dtype="float32")
    context, shortlist = own.open(TOKENS[:9]), np.arange(-(-own.vocab_size // SPAN)) % 3 == 1
    (logits,) = own.logits([Query(context, (), 9, shortlist=shortlist)])
    context.close()
    listed = shortlist.repeat(SPAN)[: own.vocab_size]
    assert np.array_equal(logits, np.where(listed, all_logits(own, TOKENS[:9]), np.float32(UNLISTED)))


def test_rows_past_a_window_share_a_tile():
    live, positions = np.arange(4, dtype=np.int32), np.arange(100, 104, dtype=np.int32)
    rows = Rows.of_first_tokens(live)._replace(positions=positions, paths=np.zeros(4, np.int32))
    size, low, high = entry_point(attention._gather.py_func)(by_reference(rows), live, positions, 50, 1, 0, 4)
    assert (size, low, high) == (4, 54, 101)


def test_layers_after_the_last_store_run_only_the_wanted_rows(tiny):
    own = load_decoder(plan(tiny("gemma4-e")))
    (logits,) = own.logits([Query(own.open(TOKENS[:40]), (), 2)])
    results = own._model._model.layers[-1].branches[0].buffers.results  # Only the last layers' MLPs are this wide.
    assert np.count_nonzero(results.any(axis=1)) == 2
    assert np.array_equal(logits, all_logits(own, TOKENS[:40])[-2:])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_each_row_may_choose_10_of_512_experts(tiny, dtype):
    folder = tiny("qwen3-moe", num_hidden_layers=1, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=8)
    errors = list(
        map(relative_error, all_logits(load_decoder(plan(folder, dtype=dtype))), oracle_logits(folder, TOKENS))
    )
    assert np.quantile(errors, 0.9) < (1e-5 if dtype == "float32" else 0.08)


def test_keys_and_values_are_normed_before_they_are_rounded_to_float16(tiny, tmp_path):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            tensor *= 2**20 if name.endswith(("k_proj.weight", "v_proj.weight")) else 1

    folder = edited(tiny("gemma4"), tmp_path, enlarge)
    assert relative_error(all_logits(decoder(folder, dtype="bfloat16")), oracle_logits(folder, TOKENS)) < 0.06


@pytest.mark.parametrize(("dtype", "stored"), [("int4", torch.int8), ("int8", torch.int8), ("float16", torch.float16)])
def test_the_embeddings_of_layers_take_16_bits_or_less(tiny, dtype, stored):
    tokens = np.arange(0, 256, 4, dtype=np.int32)
    ours, exact = (decoder(tiny("gemma4-e"), dtype=each)._model._layer_table for each in (dtype, "float32"))
    ours.look_up(tokens)
    exact.look_up(tokens)
    assert ours._table.dtype == stored
    assert relative_error(ours.of_rows, exact.of_rows) < 0.006


def test_a_load_goes_through_the_embeddings_of_layers_once(tiny, monkeypatch):
    """A real table has gigabytes, which each further sweep may have to read from the disk again."""
    reads, read = [], reading._rows
    monkeypatch.setattr(deferred, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(reading, "_rows", lambda *where: reads.append(where[-2:]) or read(*where))
    logits = all_logits(load_decoder(plan(tiny("gemma4-e"))))
    starts = [rows.start for shape, rows in reads if shape == [VOCAB_SIZE, 5 * 10]]
    assert sorted(starts) == [0, 128, 256]
    assert relative_error(logits, oracle_logits(tiny("gemma4-e"), TOKENS)) < 1e-5
