"""Each instruction set that this CPU can run, against a plain integer product."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from scipy.linalg import hadamard

from tests.support.models import oracle_logits
from tests.support.pipeline import plan
from tests.support.vnni import SpeltOutVnni
from triton_ssd.engines.decoder import Query
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.native.cpu import instruction_sets
from triton_ssd.engines.native.int8.instructions import INSTRUCTION_SETS
from triton_ssd.engines.native.int8.jit import entry_point
from triton_ssd.engines.native.int8.matrix import multiply, new_matrix, pack
from triton_ssd.engines.native.int8.quantize import Activations, quantize_activations, quantize_weights
from triton_ssd.engines.native.int8.tile import GROUP, TILE_ROWS

pytestmark = pytest.mark.int8


@pytest.fixture(params=[*INSTRUCTION_SETS, "spelt-out-vnni"])
def instructions(request):
    if request.param in INSTRUCTION_SETS and request.param not in instruction_sets():
        pytest.skip(f"this CPU cannot run {request.param}")
    if request.param == "spelt-out-vnni" and "avx512-vnni" in instruction_sets():
        pytest.skip("this CPU runs the real instruction")
    return INSTRUCTION_SETS.get(request.param, SpeltOutVnni())


@cache
def callable_from_python(kernel):
    return entry_point(kernel.py_func)


def quantized(instructions, weights):
    out, scales = np.empty(weights.shape, np.int8), np.empty(len(weights), np.float32)
    quantize_weights(instructions, weights.astype(np.float32), out, scales)
    return out, scales


def product(instructions, weights, activations):
    """Of [output, input] and [row, input] integers, by the kernel."""
    rows, inputs = activations.shape
    matrix = new_matrix(instructions, 1, *weights.shape)
    pack(instructions, weights, matrix, 0, 0)
    padded = np.pad(activations + instructions.zero, ((0, -rows % TILE_ROWS), (0, 0))).astype(np.uint8)
    tiles = padded.reshape(-1, TILE_ROWS, inputs // GROUP, GROUP).transpose(0, 2, 1, 3).copy()
    sums = np.full((rows + 1, len(weights)), -1, np.int32)
    operand = Activations(tiles, np.ones(rows, np.float32))
    callable_from_python(multiply)(instructions, matrix, 0, 0, len(weights), operand, rows, sums)
    assert (sums[-1] == -1).all()
    return sums[:-1]


@pytest.mark.parametrize("rows", [*range(1, TILE_ROWS + 2), 23, 64])
@pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (96, 576), (32, 8192)])
def test_the_product_is_exact(instructions, rows, outputs, inputs):
    random = np.random.default_rng(rows)
    weights, _ = quantized(instructions, random.normal(size=(outputs, inputs)))
    activations = random.integers(1 - instructions.zero, instructions.zero, (rows, inputs))
    assert np.array_equal(product(instructions, weights, activations), activations @ weights.T.astype(np.int64))


def test_the_worst_weights_and_activations_do_not_overflow(instructions):
    random, peak = np.random.default_rng(0), instructions.zero - 1
    rotated = np.vstack([np.ones((1, 64)), -np.ones((1, 64)), random.choice([-1, 1], (2046, 64))])
    rotated[1024:] *= random.uniform(0.5, 1, (1024, 64))
    weights, _ = quantized(instructions, rotated @ hadamard(64))  # which the quantizer's own rotation undoes
    assert np.array_equal(np.sign(weights), np.sign(rotated))
    activations = peak * np.sign(np.vstack([rotated, -rotated])).astype(np.int64)
    assert np.array_equal(product(instructions, weights, activations), activations @ weights.T.astype(np.int64))


def test_the_whole_pass_is_close_to_transformers(instructions, tiny, monkeypatch):
    monkeypatch.setitem(INSTRUCTION_SETS, instruction_sets()[0], instructions)
    decoder, tokens = load_decoder(plan(tiny("qwen3"), dtype="int8")), tuple(range(70))
    (logits,) = decoder.logits([Query(decoder.open(tokens), (), len(tokens))], borrow=True)
    exact = oracle_logits(tiny("qwen3"), tokens)
    assert np.linalg.norm(logits - exact) < 0.08 * np.linalg.norm(exact)


@pytest.mark.parametrize("inputs", [64, 576, 2048])
def test_quantizing_keeps_the_product_even_beside_an_outlier(instructions, inputs):
    random = np.random.default_rng(0)
    weights, row = random.normal(size=(256, inputs)), random.normal(size=inputs).astype(np.float32)
    row[5], weights[:, 5] = 30, 0  # sets the scale, and adds nothing to the product
    out = Activations(np.zeros((1, inputs // GROUP, TILE_ROWS, GROUP), np.uint8), np.zeros(TILE_ROWS, np.float32))
    callable_from_python(quantize_activations)(instructions, row.copy(), out, 3)
    integers, scales = quantized(instructions, weights)
    ours = (integers @ (out.data[0, :, 3].ravel().astype(int) - instructions.zero)) * scales * out.scales[3]
    assert np.linalg.norm(ours - weights @ row) < 0.05 * np.linalg.norm(weights @ row)


@pytest.mark.parametrize(
    ("name", "cpu", "instruction"),
    [("avx2", "haswell", "vpmaddubsw.*ymm"), ("avx512-vnni", "cascadelake", "vpdpbusd.*zmm")],
)
def test_each_instruction_set_compiles_for_the_oldest_cpu_that_has_it(name, cpu, instruction):
    script = f"""
import re, numba, numpy as np
from triton_ssd.engines.native.int8 import instructions, matrix, quantize
chosen = instructions.INSTRUCTION_SETS[{name!r}]
rows = quantize.Activations(np.zeros((1, 1, 1, 1), np.uint8), np.zeros(1, np.float32))
arguments = chosen, matrix.new_matrix(chosen, 1, 16, 64), 0, 0, 0, rows, 0, np.zeros((1, 1), np.int32)
types = tuple(map(numba.typeof, arguments))
matrix.multiply.compile(types)
assert re.search({instruction!r}, matrix.multiply.inspect_asm(types))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    assert subprocess.run([sys.executable, "-c", script], env=environment, timeout=120).returncode == 0
