"""The innermost loop of a matrix product, as LLVM IR: one block of outputs for a few rows.

A lane of a register is one output, and adds up its inputs in their order. So no sum depends on the other rows.

weights                  [word][output], so that they stream from memory in order; float16 is [input][output]
activations for int8     [input / GROUP][TILE_ROWS][GROUP inputs], so that every row is at a fixed offset
activations for int4     [row][pair]
activations for floats   [row][input]
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from triton_ssd.engines.native.cpu.formats import (
    FIRST_INPUT,
    FLOAT_STEP,
    FLOATS,
    GROUP,
    STEPS,
    WeightFormat,
    pair_bytes,
)
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import intrinsic
from triton_ssd.engines.native.cpu.memory import CACHE_LINE
from triton_ssd.engines.native.cpu.vectors import emit_fma, emit_prefetch, emit_splat

TILE_ROWS = 8
FEW_ROWS = 4  # Up to here the CPU's own prefetcher needs less help.

_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class _Operands(NamedTuple):
    """Addresses and strides, in bytes."""

    words: Any  # of one output
    weights: Any
    activations: Any
    activations_stride: Any
    offsets: Any  # [output]: what the sums start from
    sums: Any  # [row][output]: int32 for quantized weights, and otherwise float32
    sums_stride: Any
    prefetch: Any
    prefetch_stride: Any  # how far prefetching moves for each cache line of weights


def block_size(instructions: InstructionSet, format: WeightFormat) -> int:
    """The outputs of a tile. With one register of floats, loading activations would take as long as multiplying."""
    return 2 * instructions.lanes if format in FLOATS else instructions.block


@intrinsic
def multiply_tile(_: Any, instructions: Any, format: Any, rows: Any, operands: Any) -> Any:
    """`operands` is a tuple of integers in the order of `_Operands`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        chosen, values = instructions.instance_class(), _Operands(*cgutils.unpack_tuple(builder, arguments[3]))
        for format in _cases(builder, arguments[1], list(WeightFormat)):
            most = chosen.float_rows if format in FLOATS else TILE_ROWS
            # Each count has code of its own, which keeps all sums in registers.
            for count in _cases(builder, arguments[2], [*range(1, most + 1)]):
                _Tile(builder, chosen, format, count, values).emit()

    return types.none(instructions, types.int64, types.int64, types.UniTuple(types.int64, len(_Operands._fields))), emit


def _cases(builder: Any, value: Any, constants: list[Any]) -> Iterator[Any]:
    """What is emitted for a constant runs if the value equals it."""
    done = builder.append_basic_block("done")
    switch = builder.switch(value, done)
    for constant in constants:
        switch.add_case(_I64(int(constant)), case := builder.append_basic_block("case"))
        builder.position_at_end(case)
        yield constant
        builder.branch(done)
    builder.position_at_end(done)


class _Tile:
    """The loop that all formats share. A *column* is one register of outputs."""

    def __init__(
        self, builder: Any, instructions: InstructionSet, format: WeightFormat, rows: int, operands: _Operands
    ) -> None:
        self.builder, self.instructions, self.rows = builder, instructions, range(rows)
        self._format, self._operands, self._step = format, operands, STEPS[format]
        self._word_bytes = 4 * block_size(instructions, format)  # of a word of every output
        self.columns = range(0, self._word_bytes, 4 * instructions.lanes)
        self._sum = ir.VectorType(_F32 if format in FLOATS else _I32, instructions.lanes)
        starts = [self._load(operands.offsets, _I64(0), column, self._sum) for column in self.columns]
        self._sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in self.rows]

    def emit(self) -> None:
        builder, operands = self.builder, self._operands
        with cgutils.for_range(builder, builder.udiv(operands.words, _I64(self._step.words))) as loop:
            self._index = loop.index
            self._prefetch()
            _STEP_EMITTERS[self._format](self)
        for row, cells in enumerate(self._sums):
            start = builder.mul(_I64(row), operands.sums_stride)
            for cell, column in zip(cells, self.columns, strict=True):
                builder.store(builder.load(cell), self._address(operands.sums, start, column, self._sum), align=1)

    def words(self, word: int) -> list[Any]:
        """That word of this step, for each column."""
        start, register = self._times(self._step.words * self._word_bytes), ir.VectorType(_I32, self._sum.count)
        offsets = (word * self._word_bytes + column for column in self.columns)
        return [self._load(self._operands.weights, start, offset, register) for offset in offsets]

    def halves(self, input: int) -> list[Any]:
        """That input of this step, for each column, where the weights are packed in units of 16 bits."""
        start = self._times(self._step.words * self._word_bytes)
        register = ir.VectorType(ir.HalfType(), self._sum.count)
        offsets = ((input * self._word_bytes + column) // 2 for column in self.columns)
        return [self._load(self._operands.weights, start, offset, register) for offset in offsets]

    def quads(self, row: int) -> list[Any]:
        """This step's inputs for int8: four in each register, repeated for every lane."""
        start, offsets = self._times(GROUP * TILE_ROWS), range(row * GROUP, (row + 1) * GROUP, 4)
        return [self._splat(self._load(self._operands.activations, start, offset, _I32)) for offset in offsets]

    def start(self, row: int, pair: int, group: int) -> Any:
        """In every lane, what the sum of this group starts from, and in its upper half what follows that."""
        return self._splat(self._of_pair(row, pair, 2 * group, _I32))

    def quad(self, row: int, pair: int, quad: int) -> Any:
        """For each lane, the four inputs of a pair that it meets after so many others."""
        if self.instructions.lane_shift:
            return self._of_pair(row, pair, FIRST_INPUT + 4 * quad, self._sum)
        return self._splat(self._of_pair(row, pair, FIRST_INPUT + 4 * quad, _I32))

    def float(self, row: int, input: int) -> Any:
        return self._splat(self._of_row(row, 4 * self._step.inputs, 4 * input, _F32))

    def accumulate(self, row: int, add: Callable[..., Any], *by_column: Any) -> None:
        for cell, *own in zip(self._sums[row], *by_column, strict=True):
            self.builder.store(self.instructions.emit_barrier(self.builder, add(self.builder.load(cell), *own)), cell)

    def _prefetch(self) -> None:
        builder, size, stride = self.builder, self._step.words * self._word_bytes, self._operands.prefetch_stride
        start = builder.mul(self._index, builder.udiv(builder.mul(stride, _I64(size)), _I64(CACHE_LINE)))
        lines = math.ceil(size / CACHE_LINE)
        for line in range(0, lines, self.instructions.prefetch_step if len(self.rows) <= FEW_ROWS else 1):
            ahead = builder.add(start, builder.mul(stride, _I64(line)))
            emit_prefetch(builder, self._address(self._operands.prefetch, ahead, 0, _I8))

    def _of_pair(self, row: int, pair: int, offset: int, pointee: Any) -> Any:
        size = pair_bytes(self.instructions)
        return self._of_row(row, 2 * size, pair * size + offset, pointee)

    def _of_row(self, row: int, step_bytes: int, offset: int, pointee: Any) -> Any:
        builder, operands = self.builder, self._operands
        start = builder.add(self._times(step_bytes), builder.mul(_I64(row), operands.activations_stride))
        return self._load(operands.activations, start, offset, pointee)

    def _times(self, size: int) -> Any:
        return self.builder.mul(self._index, _I64(size))

    def _splat(self, value: Any) -> Any:
        return emit_splat(self.builder, value, self._sum.count)

    def _load(self, base: Any, start: Any, offset: int, pointee: Any) -> Any:
        return self.builder.load(self._address(base, start, offset, pointee), align=1)

    def _address(self, base: Any, start: Any, offset: int, pointee: Any) -> Any:
        builder = self.builder
        address = builder.gep(builder.gep(builder.inttoptr(base, _I8.as_pointer()), [start]), [_I64(offset)])
        return builder.bitcast(address, pointee.as_pointer())


def _int8_step(tile: _Tile) -> None:
    weights = list(zip(*map(tile.words, range(4)), strict=True))
    for row in tile.rows:
        tile.accumulate(row, partial(tile.instructions.emit_dot, tile.builder, tile.quads(row)), weights)


def _int4_step(tile: _Tile) -> None:
    for pair in range(2):
        for group in range(0, 2, tile.instructions.groups_together):
            _int4_groups(tile, pair, group)


def _int4_groups(tile: _Tile, pair: int, group: int) -> None:
    builder, instructions = tile.builder, tile.instructions
    nibbles = [(word, high) for word in range(4) for high in range(group, group + instructions.groups_together)]
    weights = cache(lambda word, high: [_nibbles(builder, each, high) for each in tile.words(4 * pair + word)])
    scales = cache(lambda: [_scales(tile, each, pair, group) for each in tile.words(8)])
    for first in tile.rows[:: instructions.rows_together]:
        rows = tile.rows[first : first + instructions.rows_together]
        groups = {row: [tile.start(row, pair, group)] * len(tile.columns) for row in rows}
        for word, high in nibbles:
            columns = weights(word, high)
            for row in rows:
                add = partial(instructions.emit_products, builder, tile.quad(row, pair, 4 * high + word))
                groups[row] = list(map(add, groups[row], columns))
        for row in rows:
            tile.accumulate(row, partial(instructions.emit_scaled, builder), groups[row], scales())


def _float_step(widen: Callable[[_Tile, int], list[Any]], tile: _Tile) -> None:
    """`widen` gives one input's weights in float32, for each column."""

    def multiply_add(activation: Any, sums: Any, weight: Any) -> Any:
        return emit_fma(tile.builder, activation, weight, sums)

    for input in range(FLOAT_STEP):
        weights = widen(tile, input)
        for row in tile.rows:
            tile.accumulate(row, partial(multiply_add, tile.float(row, input)), weights)


def _nibbles(builder: Any, word: Any, high: int) -> Any:
    return builder.and_(builder.lshr(word, _every(word, 4 * high)), _every(word, 0x0F0F0F0F))


def _scales(tile: _Tile, word: Any, pair: int, group: int) -> Any:
    """The groups' scales as int16, in the halves of a lane that hold their groups' sums."""
    builder = tile.builder
    halves = builder.bitcast(word, ir.VectorType(_I16, 2 * word.type.count))
    tops = builder.shl(halves, _every(halves, 8 - 8 * pair))
    both = builder.bitcast(builder.ashr(tops, _every(tops, 8)), word.type)
    if tile.instructions.groups_together == 2:
        return both
    return builder.and_(builder.lshr(both, _every(both, 16 * group)), _every(both, 0xFFFF))


def _from_bfloat16(tile: _Tile, input: int) -> list[Any]:
    builder, words = tile.builder, tile.words(input // 2)
    upper = [builder.shl(word, _every(word, 0 if input % 2 else 16)) for word in words]
    cleared = (builder.and_(bits, _every(bits, -(2**16))) for bits in upper)
    return [builder.bitcast(bits, ir.VectorType(_F32, bits.type.count)) for bits in cleared]


def _from_float16(tile: _Tile, input: int) -> list[Any]:
    return [tile.builder.fpext(half, ir.VectorType(_F32, half.type.count)) for half in tile.halves(input)]


def _from_float32(tile: _Tile, input: int) -> list[Any]:
    return [tile.builder.bitcast(word, ir.VectorType(_F32, word.type.count)) for word in tile.words(input)]


def _every(like: Any, value: int) -> Any:
    return like.type([value] * like.type.count)


_STEP_EMITTERS: dict[WeightFormat, Callable[[_Tile], None]] = {
    WeightFormat.INT8: _int8_step,
    WeightFormat.INT4: _int4_step,
    WeightFormat.BFLOAT16: partial(_float_step, _from_bfloat16),
    WeightFormat.FLOAT16: partial(_float_step, _from_float16),
    WeightFormat.FLOAT32: partial(_float_step, _from_float32),
}
