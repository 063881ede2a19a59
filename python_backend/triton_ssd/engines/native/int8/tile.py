"""The innermost loop of a matrix product, as LLVM IR: one block of outputs for up to TILE_ROWS rows.

weights      [input / 4][lane][4 inputs], so that they stream from memory in order
activations  [input / GROUP][TILE_ROWS][GROUP inputs], so that every row is at a fixed offset
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from triton_ssd.engines.native.int8.jit import intrinsic
from triton_ssd.engines.native.int8.vectors import call_llvm, emit_splat

TILE_ROWS = 8
GROUP = 16
CACHE_LINE = 64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class _Operands(NamedTuple):
    """Addresses and strides, in bytes."""

    groups: Any
    weights: Any
    activations: Any
    offsets: Any  # int32 [lane]: what the sums start from
    sums: Any  # int32 [row][lane]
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
    lanes = instructions.lanes
    register = ir.VectorType(_I32, lanes)

    def at(address: Any, index: Any, stride: Any, offset: int = 0, pointee: Any = register) -> Any:
        start = builder.gep(builder.inttoptr(address, _I8.as_pointer()), [builder.mul(index, stride)])
        return builder.bitcast(builder.gep(start, [_I64(offset)]), pointee.as_pointer())

    start = builder.load(builder.inttoptr(operands.offsets, register.as_pointer()), align=1)
    sums = [cgutils.alloca_once_value(builder, start) for _ in range(rows)]
    with cgutils.for_range(builder, operands.groups) as loop:
        lines = GROUP * lanes // CACHE_LINE
        for line in range(lines):
            index = builder.add(builder.mul(loop.index, _I64(lines)), _I64(line))
            _emit_prefetch(builder, at(operands.prefetch, index, operands.prefetch_stride, pointee=_I8))
        weights = [
            builder.load(at(operands.weights, loop.index, _I64(GROUP * lanes), first * lanes), align=1)
            for first in range(0, GROUP, 4)
        ]
        for row, row_sums in enumerate(sums):
            quads = [
                at(operands.activations, loop.index, _I64(GROUP * TILE_ROWS), row * GROUP + first, _I32)
                for first in range(0, GROUP, 4)
            ]
            activations = [emit_splat(builder, builder.load(quad, align=1), lanes) for quad in quads]
            builder.store(instructions.emit_dot(builder, builder.load(row_sums), activations, weights), row_sums)
    for row, row_sums in enumerate(sums):
        builder.store(builder.load(row_sums), at(operands.sums, _I64(row), operands.sums_stride), align=1)


def _emit_prefetch(builder: Any, address: Any) -> None:
    read, keep_close, data = _I32(0), _I32(3), _I32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep_close, data)
