"""The innermost loop of a matrix product, as LLVM IR: one block of outputs for up to TILE_ROWS rows.

weights      [input / 4][output][4 inputs], so that they stream from memory in order
activations  [input / GROUP][TILE_ROWS][GROUP inputs], so that every row is at a fixed offset
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from triton_ssd.engines.native.int8.jit import intrinsic
from triton_ssd.engines.native.int8.vectors import emit_prefetch, emit_splat

TILE_ROWS = 8
GROUP = 16
CACHE_LINE = 64
FEW_ROWS = 4  # Up to here the CPU's own prefetcher needs less help.

_QUADS = range(0, GROUP, 4)

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class _Operands(NamedTuple):
    """Addresses and strides, in bytes."""

    groups: Any
    weights: Any
    activations: Any
    offsets: Any  # int32 [output]: what the sums start from
    sums: Any  # int32 [row][output]
    sums_stride: Any
    prefetch: Any
    prefetch_stride: Any  # how far prefetching moves for each cache line of weights


@intrinsic
def multiply_tile(_: Any, instructions: Any, rows: Any, operands: Any) -> Any:
    """`operands` is a tuple of integers in the order of `_Operands`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = _Operands(*cgutils.unpack_tuple(builder, arguments[2]))
        done = builder.append_basic_block("done")
        switch = builder.switch(arguments[1], done)
        for count in range(1, TILE_ROWS + 1):  # A loop for each row count keeps all sums in registers.
            case = builder.append_basic_block(f"rows{count}")
            switch.add_case(_I64(count), case)
            builder.position_at_end(case)
            _emit_loop(builder, instructions.instance_class(), count, values)
            builder.branch(done)
        builder.position_at_end(done)

    return types.none(instructions, types.int64, types.UniTuple(types.int64, len(_Operands._fields))), emit


def _emit_loop(builder: Any, instructions: Any, rows: int, operands: _Operands) -> None:
    lanes, block = instructions.lanes, instructions.block
    register, columns = ir.VectorType(_I32, lanes), range(0, 4 * block, 4 * lanes)  # each register's first byte

    def at(address: Any, index: Any, stride: Any, offset: int = 0, pointee: Any = register) -> Any:
        start = builder.gep(builder.inttoptr(address, _I8.as_pointer()), [builder.mul(index, stride)])
        return builder.bitcast(builder.gep(start, [_I64(offset)]), pointee.as_pointer())

    def load(address: Any, index: Any, stride: int, offset: int, pointee: Any = register) -> Any:
        return builder.load(at(address, index, _I64(stride), offset, pointee), align=1)

    starts = [load(operands.offsets, _I64(0), 0, column) for column in columns]
    sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in range(rows)]
    with cgutils.for_range(builder, operands.groups) as loop:
        lines = GROUP * block // CACHE_LINE
        for line in range(0, lines, instructions.prefetch_step if rows <= FEW_ROWS else 1):
            index = builder.add(builder.mul(loop.index, _I64(lines)), _I64(line))
            emit_prefetch(builder, at(operands.prefetch, index, operands.prefetch_stride, pointee=_I8))
        weights = [
            [load(operands.weights, loop.index, GROUP * block, first * block + column) for first in _QUADS]
            for column in columns
        ]
        for row, row_sums in enumerate(sums):
            quads = [load(operands.activations, loop.index, GROUP * TILE_ROWS, row * GROUP + at, _I32) for at in _QUADS]
            activations = [emit_splat(builder, quad, lanes) for quad in quads]
            for cell, column_weights in zip(row_sums, weights, strict=True):
                builder.store(instructions.emit_dot(builder, builder.load(cell), activations, column_weights), cell)
    for row, row_sums in enumerate(sums):
        for cell, column in zip(row_sums, columns, strict=True):
            builder.store(builder.load(cell), at(operands.sums, _I64(row), operands.sums_stride, column), align=1)
