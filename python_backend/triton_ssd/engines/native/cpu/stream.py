"""The residual stream, and the stages by which a block reads it and adds to it.

A block runs the *live* rows of a pass. `hidden` is indexed by row, and every other buffer by the index among those.
"""

from typing import NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, inlined, kernel, spliced
from triton_ssd.engines.native.cpu.matrix import Matrix, project, set_row
from triton_ssd.engines.native.cpu.memory import zeros
from triton_ssd.engines.native.cpu.quantize import Activations
from triton_ssd.engines.native.cpu.rowwise import copy_padded, rms_norm
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, splat, store


class Stream(NamedTuple):
    epsilon: float  # of every norm
    hidden: Floats  # [row, padded hidden]
    normed: Floats  # [live row, padded hidden]: the input of the current block, before it is quantized
    update: Floats  # [live row, padded hidden]: what the current block adds. Between blocks it is zero.
    activations: Activations  # of the next product
    scratch: Floats  # [thread, the longest input of any matrix and a spare vector]
    padded: Floats  # the same, for `feed` alone
    every_row: Ints  # 0, 1, 2, ...
    first_rows: Ints  # [count]: a single group of that many rows


def new_stream(hidden: int, epsilon: float, inputs: int, rows: int, fed_rows: int, threads: int) -> Stream:
    """`inputs` are those of the widest matrix, and `fed_rows` the most rows of activations that any takes."""
    hidden = round_up(hidden, INPUT_MULTIPLE)
    return Stream(
        epsilon=epsilon,
        hidden=zeros((rows, hidden), np.float32),
        normed=zeros((rows, hidden), np.float32),
        update=zeros((rows, hidden), np.float32),
        activations=Activations(new_outputs(fed_rows, inputs), zeros((fed_rows,), np.float32)),
        scratch=new_outputs(threads, inputs),
        padded=new_outputs(threads, inputs),
        every_row=np.arange(rows, dtype=np.int32),
        first_rows=np.array([[(0, 0, count)] for count in range(rows + 1)], np.int32),
    )


def new_outputs(rows: int, size: int) -> Floats:
    """A spare vector lets a kernel load from any index, and keeps rows a power of two apart from sharing cache sets."""
    return zeros((rows, round_up(size, INPUT_MULTIPLE) + WIDTH), np.float32)


@kernel
def feed(instructions: InstructionSet, thread: int, stream: Stream, reader: Matrix, values: Floats, index: int) -> None:
    padded = stream.padded[thread][: reader.inputs]
    copy_padded(values, padded)
    set_row(instructions, reader, padded, stream.activations, index)


@inlined
def norm_row(stream: Stream, row: int, gains: Floats, index: int) -> None:
    copy_padded(stream.hidden[row], stream.normed[index])
    rms_norm(stream.normed[index], gains, stream.epsilon)


@kernel
def norm_rows(
    instructions: InstructionSet, worker: Worker, stream: Stream, live: Ints, gains: Floats, reader: Matrix
) -> None:
    while take_task(worker, len(live)):
        index = current_task(worker)
        norm_row(stream, live[index], gains, index)
        feed(instructions, worker.thread, stream, reader, stream.normed[index], index)


@kernel
def feed_rows(
    instructions: InstructionSet, worker: Worker, stream: Stream, source: Floats, size: int, rows: Ints, reader: Matrix
) -> None:
    while take_task(worker, len(rows)):
        index = current_task(worker)
        feed(instructions, worker.thread, stream, reader, source[rows[index]][:size], index)


@spliced
def project_rows(
    instructions: InstructionSet, worker: Worker, stream: Stream, live: Ints, matrix: Matrix, out: Floats
) -> None:
    project(instructions, worker, matrix, stream.activations, stream.first_rows[len(live)], out)


@kernel
def add_updates(worker: Worker, stream: Stream, live: Ints, gains: Floats, scale: float) -> None:
    """hidden = (hidden + norm(update)) * scale"""
    while take_task(worker, len(live)):
        hidden, update = stream.hidden[live[current_task(worker)]], stream.update[current_task(worker)]
        rms_norm(update, gains, stream.epsilon)
        for index in range(0, len(hidden), WIDTH):
            store(hidden, index, (load(hidden, index) + load(update, index)) * splat(scale))
            store(update, index, splat(0.0))
