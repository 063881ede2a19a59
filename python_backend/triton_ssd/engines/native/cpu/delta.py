"""Gated DeltaNet, from a row's projections to the input of its output projection. `DeltaTensors` has the formula.

A token of a prompt, a replayed one and a node all take the same step, from inputs that are read back from their
places. So a row's result depends on its tokens alone, bit for bit, whatever the tree, the chunks or the batch.
"""

import math
from typing import NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.features import STATE_MULTIPLE
from triton_ssd.engines.native.cpu.jit import Floats, Ints, inlined, kernel
from triton_ssd.engines.native.cpu.rows import NONE, PATH, POSITION, ROW, SAVE, SOURCE, TARGET, Rows
from triton_ssd.engines.native.cpu.rowwise import clear, copy_vectors, dot, silu
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import (
    WIDTH,
    WITHOUT_DENORMALS,
    fma,
    load,
    splat,
    store,
    swap_float_mode,
)

# A state's columns are independent. A block of so many stays in L1 between being read and being written.
BLOCK = STATE_MULTIPLE
_LENGTH_EPSILON = 1e-6


class Delta(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    epsilon: float
    conv: Floats  # [how many tokens before a row's own, channel]
    decay_rates: Floats  # [value head]
    decay_biases: Floats  # [value head]
    norm: Floats  # [value size]
    inputs: Floats  # [place, the convolution's channels and then each value head's decay and beta, as factors]
    states: Floats  # [state, value head, block * key * BLOCK]


class DeltaBuffers(NamedTuple):
    projected: Floats  # [row, qkv and then the gate]
    gates: Floats  # [row, beta and then the decay]
    mixed: Floats  # [row, value head * value size]
    vectors: Floats  # [thread, query or key or value, the larger of their padded sizes]
    spares: Floats  # [thread, the negative of a spare state's number, the state of a head]


@kernel
def mix_delta(
    worker: Worker, delta: Delta, buffers: DeltaBuffers, rows: Rows, projected: Floats, gates: Floats, out: Floats
) -> None:
    """A row of `projected` holds qkv, the gate, and a vector more of anything. One of `gates` holds beta and decay."""
    while take_task(worker, len(rows.positions)):
        row = current_task(worker)
        _store_inputs(delta, rows.path_places[rows.paths[row], rows.positions[row]], projected[row], gates[row])
    walk, vectors, spares = rows.walk, buffers.vectors[worker.thread], buffers.spares[worker.thread]
    while take_task(worker, (len(walk.starts) - 1) * delta.value_heads):
        sequence, head = divmod(current_task(worker), delta.value_heads)
        mode = swap_float_mode(WITHOUT_DENORMALS)  # A state decays into them, and they are slow on many CPUs.
        for index in range(walk.starts[sequence], walk.starts[sequence + 1]):
            step = walk.steps[index]
            _take_step(delta, head, step, rows.path_places[step[PATH]], vectors, spares)
            if step[ROW] != NONE:
                _norm_and_gate(delta, head, vectors[2], projected[step[ROW]], out[step[ROW]])
        swap_float_mode(mode)


@inlined
def _count_channels(delta: Delta) -> int:
    return 2 * delta.key_heads * delta.key_size + delta.value_heads * delta.value_size


@kernel
def _store_inputs(delta: Delta, place: int, qkv: Floats, gates: Floats) -> None:
    inputs, channels = delta.inputs[place], _count_channels(delta)
    for index in range(channels):
        inputs[index] = qkv[index]
    for head in range(delta.value_heads):
        decay = np.float64(gates[delta.value_heads + head]) + delta.decay_biases[head]
        softplus = max(decay, 0.0) + math.log1p(math.exp(-abs(decay)))
        inputs[channels + 2 * head] = math.exp(delta.decay_rates[head] * softplus)
        inputs[channels + 2 * head + 1] = 1 / (1 + math.exp(-np.float64(gates[head])))


@kernel
def _take_step(delta: Delta, head: int, step: Ints, places: Ints, vectors: Floats, spares: Floats) -> None:
    """Take one token into one head's state. The head's output replaces its value in `vectors`."""
    query, key, value = vectors[0], vectors[1], vectors[2]
    size, position = delta.key_size, step[POSITION]
    key_head = head // (delta.value_heads // delta.key_heads)
    _convolve(delta, places, position, key_head * size, size, query)
    _convolve(delta, places, position, (delta.key_heads + key_head) * size, size, key)
    _convolve(delta, places, position, 2 * delta.key_heads * size + head * delta.value_size, delta.value_size, value)
    _scale(query, size, 1 / math.sqrt((dot(query, query, size) + _LENGTH_EPSILON) * size))
    _scale(key, size, 1 / math.sqrt(dot(key, key, size) + _LENGTH_EPSILON))

    source, target = step[SOURCE], step[TARGET]
    before = delta.states[source, head] if source >= 0 else spares[-source]
    after = delta.states[target, head] if target >= 0 else spares[-target]
    inputs, factors = delta.inputs[places[position]], _count_channels(delta) + 2 * head
    decay, beta = inputs[factors], inputs[factors + 1]
    _recur(query, key, value, size, delta.value_size, decay, beta, before, after, target != NONE)
    if step[SAVE] != NONE:
        copy_vectors(after, delta.states[step[SAVE], head])


@kernel
def _convolve(delta: Delta, places: Ints, position: int, first: int, size: int, out: Floats) -> None:
    clear(out)
    for back in range(min(len(delta.conv), position + 1)):
        weights, inputs = delta.conv[back], delta.inputs[places[position - back]]
        for index in range(0, size, WIDTH):
            store(out, index, fma(load(weights, first + index), load(inputs, first + index), load(out, index)))
    for index in range(0, size, WIDTH):
        store(out, index, silu(load(out, index)))
    for index in range(size, size + -size % WIDTH):  # The last vector spilled into the next head.
        out[index] = 0


@kernel
def _recur(
    query: Floats,
    key: Floats,
    value: Floats,
    key_size: int,
    value_size: int,
    decay: float,
    beta: float,
    before: Floats,
    after: Floats,
    writes: bool,
) -> None:
    """With S as it was before, correction = (value - decay * key @ S) * beta, and the new state is

        decay * S + outer(key, correction).

    The output replaces `value`. It is decay * query @ S + (query @ key) * correction, so it needs no new state.
    """
    decays, betas, overlap = splat(decay), splat(beta), splat(dot(query, key, key_size))
    for column in range(0, value_size, BLOCK):
        left_recall = right_recall = left_output = right_output = splat(0.0)
        for index in range(key_size):
            start = column * key_size + index * BLOCK
            left, right = load(before, start), load(before, start + WIDTH)
            left_recall = fma(splat(key[index]), left, left_recall)
            right_recall = fma(splat(key[index]), right, right_recall)
            left_output = fma(splat(query[index]), left, left_output)
            right_output = fma(splat(query[index]), right, right_output)
        left_correction = (load(value, column) - decays * left_recall) * betas
        right_correction = (load(value, column + WIDTH) - decays * right_recall) * betas
        store(value, column, fma(overlap, left_correction, decays * left_output))
        store(value, column + WIDTH, fma(overlap, right_correction, decays * right_output))
        for index in range(key_size if writes else 0):
            start, keys = column * key_size + index * BLOCK, splat(key[index])
            left, right = load(before, start), load(before, start + WIDTH)
            store(after, start, fma(keys, left_correction, decays * left))
            store(after, start + WIDTH, fma(keys, right_correction, decays * right))


@kernel
def _norm_and_gate(delta: Delta, head: int, output: Floats, projected: Floats, out: Floats) -> None:
    size = delta.value_size
    first_gate = _count_channels(delta) + head * size
    scale = splat(1 / math.sqrt(dot(output, output, size) / size + delta.epsilon))
    for index in range(0, size, WIDTH):
        store(output, index, load(output, index) * scale * silu(load(projected, first_gate + index)))
    own = out[head * size :]
    for index in range(size):  # A whole vector would spill into a head that another thread writes.
        own[index] = output[index] * delta.norm[index]


@kernel
def _scale(values: Floats, size: int, factor: float) -> None:
    for index in range(0, size, WIDTH):
        store(values, index, load(values, index) * splat(factor))
