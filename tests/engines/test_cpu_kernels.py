"""Each instruction set that this CPU can run, against plain products."""

import os
import subprocess
import sys
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from scipy.linalg import hadamard

from tests.support.models import oracle_logits, relative_error
from tests.support.pipeline import plan
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.cpu.formats import FLOATS, GROUP, GROUP_PAIR, WeightFormat, count_words
from triton_ssd.engines.native.cpu.jit import entry_point
from triton_ssd.engines.native.cpu.matrix import multiply, new_matrix, pack, set_row, units, unpack
from triton_ssd.engines.native.cpu.quantize import Activations, quantize_weights
from triton_ssd.engines.native.cpu.tile import TILE_ROWS

Q4_0 = gguf.GGMLQuantizationType.Q4_0


@cache
def callable_from_python(kernel):
    return entry_point(kernel.py_func)


def pair_order(instructions):
    """Which input each of a pair's 32 bytes holds."""
    by_group = np.arange(GROUP_PAIR).reshape(2, -1, 2)
    return (by_group.transpose(1, 0, 2) if instructions.groups_together == 2 else by_group).ravel()


def quantized(instructions, format, weights):
    """The matrix, and the [output, input] integers that its words stand for."""
    matrix = new_matrix(instructions, format, 1, *weights.shape)
    words = np.zeros((len(weights), count_words(format, weights.shape[1])), np.int32)
    for outputs in (slice(0, 3), slice(3, len(weights))):  # A projection may start at any output of a matrix.
        results = words[outputs], matrix.scales[0, outputs], matrix.offsets[0, outputs]
        quantize_weights(instructions, format.value, weights[outputs].astype(np.float32), outputs.start, *results)
    pack(words, matrix.weights[0], 0)
    if format == WeightFormat.INT8:
        return matrix, words.view(np.int8).astype(np.int64)
    steps = words.view(np.int8).astype(np.int64).reshape(len(words), -1, 36)
    pairs = steps[..., :32].reshape(len(words), -1, 2, 1, 16)
    as_met = (np.concatenate([pairs & 15, pairs >> 4 & 15], axis=3) - 8).reshape(len(words), -1, GROUP_PAIR)
    integers = np.empty_like(as_met)
    for output, own in enumerate(as_met):
        integers[output][:, np.roll(pair_order(instructions), -instructions.lane_shift * output)] = own
    scales = steps[..., 32:].reshape(len(words), -1, 2, 2).swapaxes(2, 3).reshape(len(words), -1)
    return matrix, integers.reshape(len(words), -1) * scales.repeat(GROUP, axis=1)


def product(instructions, matrix, data, rows):
    sums = np.full((rows + 1, matrix.scales.shape[1]), -1, np.float32)
    callable_from_python(multiply)(instructions, matrix, 0, 0, sums.shape[1], data, rows, sums)
    assert (sums[-1] == -1).all()
    return sums[:-1]


def as_tiles(instructions, activations):
    rows, inputs = activations.shape
    padded = np.pad(activations + instructions.zero, ((0, -rows % TILE_ROWS), (0, 3 * inputs)))
    tiles = padded.astype(np.uint8).reshape(-1, TILE_ROWS, 4 * inputs // GROUP, GROUP).transpose(0, 2, 1, 3)
    return tiles.reshape(len(padded), -1)


def as_pairs(instructions, activations):
    rows = len(activations)
    starts = (-8 * activations.reshape(rows, -1, 2, GROUP).sum(axis=3)).astype(np.int16).view(np.int8)
    order = np.resize(pair_order(instructions), GROUP_PAIR + instructions.lane_shift * (instructions.lanes - 1))
    inputs = activations.reshape(rows, -1, GROUP_PAIR)[..., order].astype(np.int8)
    return np.concatenate([starts, inputs], axis=2).reshape(rows, -1)


def integer_product(instructions, matrix, activations):
    data = (as_tiles if matrix.format == WeightFormat.INT8 else as_pairs)(instructions, activations)
    return product(instructions, matrix, np.ascontiguousarray(data).view(np.float32), len(activations)).view(np.int32)


ROWS = [*range(1, TILE_ROWS + 2), 13, 23, 64]
integer_formats = pytest.mark.parametrize("format", [WeightFormat.INT8, WeightFormat.INT4])
shapes = pytest.mark.parametrize(("outputs", "inputs"), [(32, 64), (96, 576), (32, 8192)])


@integer_formats
@shapes
def test_the_integer_product_is_exact(instructions, format, outputs, inputs):
    random = np.random.default_rng(inputs)
    matrix, weights = quantized(instructions, format, random.normal(size=(outputs, inputs)))
    for rows in ROWS:
        activations = random.integers(1 - instructions.zero, instructions.zero, (rows, inputs))
        assert np.array_equal(integer_product(instructions, matrix, activations), activations @ weights.T)


@pytest.mark.parametrize("format", FLOATS)
@shapes
def test_a_row_of_the_float_product_is_the_same_among_any_others(instructions, format, outputs, inputs):
    random, matrix = np.random.default_rng(inputs), new_matrix(instructions, format, 1, outputs, inputs)
    weights = torch.from_numpy(random.normal(size=(outputs, inputs))).to(FLOATS[format])
    pack(weights.view(torch.int32).numpy().view(units(matrix).dtype), units(matrix)[0], 0)
    assert np.array_equal(unpack(matrix, np.array([31, 2])), weights[[31, 2]].float())
    activations = random.normal(size=(64, inputs)).astype(np.float32)
    whole = product(instructions, matrix, activations, 64)
    assert relative_error(whole, activations @ weights.double().numpy().T) < 1e-5
    for rows in ROWS:
        assert np.array_equal(product(instructions, matrix, activations[-rows:], rows), whole[-rows:])


@integer_formats
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 64), (32, 64 * 1023)])
def test_the_worst_weights_and_activations_do_not_overflow(instructions, format, outputs, inputs):
    random, peak = np.random.default_rng(0), instructions.zero - 1
    rotated = np.vstack([np.ones((1, inputs)), -np.ones((1, inputs)), random.choice([-1, 1], (outputs - 2, inputs))])
    rotated[outputs // 2 :] *= random.uniform(0.5, 1, (outputs // 2, inputs))
    unrotated = (rotated.reshape(-1, 64) @ hadamard(64)).reshape(rotated.shape)  # The quantizer rotates it back.
    matrix, weights = quantized(instructions, format, unrotated)
    assert np.array_equal(np.sign(weights), np.sign(rotated))
    activations = peak * np.sign(np.vstack([rotated, -rotated])).astype(np.int64)
    assert np.array_equal(integer_product(instructions, matrix, activations), activations @ weights.T)


@pytest.mark.parametrize(("dtype", "tolerance"), [("int4", 0.5), ("int8", 0.08), ("bfloat16", 0.04)])
@pytest.mark.usefixtures("on_each_instruction_set")
def test_the_whole_pass_is_close_to_transformers(tiny, dtype, tolerance):
    decoder, tokens = load_decoder(plan(tiny("qwen3"), dtype=dtype)), tuple(range(70))
    (logits,) = decoder.logits([Query(decoder.open(tokens), (), len(tokens))])
    exact = oracle_logits(tiny("qwen3"), tokens)
    assert np.linalg.norm(logits - exact) < tolerance * np.linalg.norm(exact)


@pytest.mark.parametrize(("format", "tolerance"), [(WeightFormat.INT8, 0.05), (WeightFormat.INT4, 0.4)])
@pytest.mark.parametrize("inputs", [64, 576, 2048])
def test_quantizing_keeps_the_product_even_beside_an_outlier(instructions, format, tolerance, inputs):
    random = np.random.default_rng(0)
    weights, row = random.normal(size=(256, inputs)), random.normal(size=inputs).astype(np.float32)
    row[5], weights[:, 5] = 30, 0  # sets the scale, and adds nothing to the product
    matrix, _ = quantized(instructions, format, weights)
    out = Activations(np.zeros((TILE_ROWS, inputs), np.float32), np.zeros(TILE_ROWS, np.float32))
    callable_from_python(set_row)(instructions, matrix, row.copy(), out, 3)
    ours = product(instructions, matrix, out.data, 4).view(np.int32)[3] * matrix.scales[0] * out.scales[3]
    assert np.linalg.norm(ours - weights @ row) < tolerance * np.linalg.norm(weights @ row)


def test_int4_rounds_more_finely_than_q4_0_does_with_as_many_bits(instructions):
    rotated = np.random.default_rng(0).normal(size=(64, 1024))
    matrix, integers = quantized(instructions, WeightFormat.INT4, rotated @ hadamard(1024))
    theirs = gguf.dequantize(gguf.quantize(rotated, Q4_0), Q4_0)
    assert np.linalg.norm(integers * matrix.scales[0, :, None] - rotated) < 0.87 * np.linalg.norm(theirs - rotated)


@pytest.mark.parametrize(
    ("name", "cpu", "instruction"),
    [("avx2", "haswell", "vpmaddubsw.*ymm"), ("avx512-vnni", "cascadelake", "vpdpbusd.*zmm")],
)
def test_each_instruction_set_compiles_for_the_oldest_cpu_that_has_it(name, cpu, instruction):
    script = f"""
import re, numba, numpy as np
from triton_ssd.engines.native.cpu import formats, instructions, matrix, quantize
chosen = instructions.INSTRUCTION_SETS[{name!r}]
rows = quantize.Activations(np.zeros((1, 1), np.float32), np.zeros(1, np.float32))
arguments = chosen, matrix.new_matrix(chosen, formats.WeightFormat.INT8, 1, 16, 64), 0, 0, 0, rows.data, 0, rows.data
types = tuple(map(numba.typeof, arguments))
matrix.multiply.compile(types)
assert re.search({instruction!r}, matrix.multiply.inspect_asm(types))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    assert subprocess.run([sys.executable, "-c", script], env=environment, timeout=120).returncode == 0
