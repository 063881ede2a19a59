"""Packs and quantizes a checkpoint as it is read. That is about as fast as reading it, so nothing is kept on disk."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from triton_ssd.checkpoints.tensors.deferred import blocks
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.formats import FLOATS, INPUT_MULTIPLE, WeightFormat
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats
from triton_ssd.engines.native.cpu.matrix import SMALL_BLOCK, Matrix, SmallMatrix, new_matrix, pack, units
from triton_ssd.engines.native.cpu.memory import Arena
from triton_ssd.engines.native.cpu.quantize import quantize_weights
from triton_ssd.engines.native.tensors import Linear

logger = logging.getLogger(__name__)

_CHUNK_OUTPUTS = 64  # small enough to stay in a core's cache through all steps


class Loader:
    """Matrices exist at once, for their types to be known. They take no memory until `fill`."""

    def __init__(self, instructions: InstructionSet, dtype: Dtype) -> None:
        self.format = WeightFormat[dtype.name]
        self.at_least_int8 = WeightFormat.INT8 if self.format == WeightFormat.INT4 else self.format
        self.at_least_16_bits = self.format if self.format in FLOATS else WeightFormat.FLOAT16
        self.widest = 0  # the most inputs of any matrix so far
        self.arena = Arena()
        self._instructions = instructions
        self._jobs: list[Callable[[], None]] = []

    def matrix(self, *linears: Linear, format: WeightFormat | None = None) -> Matrix:
        return self.experts([linears], format)

    def experts(
        self, experts: Sequence[Sequence[Linear]], format: WeightFormat | None = None, multiple: int = 1
    ) -> Matrix:
        """Each expert's projections side by side, each from a multiple of so many outputs."""
        stored = {linear.weight.dtype for expert in experts for linear in expert}
        format = as_stored(self.format if format is None else format, stored)
        firsts = np.cumsum([0, *(round_up(len(linear.weight), multiple) for linear in experts[0])]).tolist()
        sizes = len(experts), firsts[-1], experts[0][0].weight.shape[1]
        matrix = new_matrix(self._instructions, format, *sizes, self.arena)
        self.widest = max(self.widest, matrix.inputs)
        for index, expert in enumerate(experts):
            for linear, first in zip(expert, firsts, strict=False):
                self.later(partial(self._fill, linear, matrix, index, first))
        return matrix

    def small_matrix(self, *linears: Linear) -> SmallMatrix:
        outputs, inputs = round_up(sum(len(each.weight) for each in linears), SMALL_BLOCK), linears[0].weight.shape[1]
        weights = self.arena.zeros((outputs, round_up(inputs, INPUT_MULTIPLE)), np.float32)
        biases, first = self.arena.zeros((outputs,), np.float32), 0
        for weight, bias in linears:
            weights[first : first + len(weight), :inputs] = as_floats(weight)
            if bias is not None:
                biases[first : first + len(bias)] = as_floats(bias)
            first += len(weight)
        return SmallMatrix(weights, biases)

    def floats(self, tensor: torch.Tensor | None) -> Floats:
        """A vector beside the weights, which is empty for None."""
        values = as_floats(torch.empty(0) if tensor is None else tensor)
        own = self.arena.zeros(values.shape, np.float32)
        own[:] = values
        return own

    def later(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)

    def fill(self, threads: int) -> None:
        count = len(self._jobs)
        with ThreadPoolExecutor(threads) as pool:
            for done, _ in enumerate(pool.map(lambda job: job(), self._jobs), start=1):
                if done * 10 // count > (done - 1) * 10 // count:
                    logger.info("packing the weights: %d%%", done * 10 // count * 10)
        self._jobs.clear()  # They hold the checkpoint's tensors.

    def _fill(self, linear: Linear, matrix: Matrix, expert: int, first: int) -> None:
        weight, bias = linear
        if bias is not None:
            matrix.biases[expert, first : first + len(bias)] = as_floats(bias)
        format, inputs, packed = WeightFormat(matrix.format), weight.shape[1], units(matrix)[expert]
        padded = torch.empty(_CHUNK_OUTPUTS, matrix.inputs, dtype=FLOATS.get(format, torch.float32))
        for chunk in (chunk for block in blocks(weight) for chunk in block.split(_CHUNK_OUTPUTS)):
            values, outputs = padded[: len(chunk)], (expert, slice(first, first + len(chunk)))
            values[:, :inputs] = chunk
            values[:, inputs:] = 0
            if format in FLOATS:
                words = values.view(torch.int32).numpy()
                matrix.scales[outputs] = 1
            else:
                words = np.empty((len(chunk), matrix.weights.shape[2]), np.int32)
                scales, offsets = matrix.scales[outputs], matrix.offsets[outputs]
                quantize_weights(self._instructions, matrix.format, values.numpy(), first, words, scales, offsets)
            pack(words.view(packed.dtype), packed, first)
            first += len(chunk)


def as_floats(tensor: torch.Tensor) -> Floats:
    return tensor.float().contiguous().numpy()


def as_stored(format: WeightFormat, stored: set[torch.dtype]) -> WeightFormat:
    """Floats of 16 bits stay as they are. Widening them, or rounding them again, could only cost."""
    kept = (own for own in (WeightFormat.BFLOAT16, WeightFormat.FLOAT16) if stored == {FLOATS[own]})
    return next(kept, format) if format in FLOATS else format
