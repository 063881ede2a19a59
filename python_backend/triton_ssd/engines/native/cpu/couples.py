"""How a row's activations lie in memory for weights of four bits: one *couple* of groups after another.

A couple starts with an int16 for each of its groups, from which the group's sum starts. It takes the weights' zero out
of that sum, so that they can be multiplied as unsigned nibbles. The 32 inputs follow, as signed bytes.

Where the two halves of a lane each sum a group, the groups take turns, two inputs at a time. And where the lanes start
at different inputs, the first 28 bytes come once more. Then 32 bytes from any fourth one on are a register of
activations: in eight such registers every lane meets every input, and none has to be repeated for all lanes.
"""

from typing import Any

from llvmlite import ir
from numba import types

from triton_ssd.engines.native.cpu.formats import COUPLE, GROUP, NIBBLE_ZERO
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import intrinsic
from triton_ssd.engines.native.cpu.vectors import call_llvm

FIRST_INPUT = 4  # the bytes of the two starts

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


def couple_bytes(instructions: InstructionSet) -> int:
    return FIRST_INPUT + COUPLE + instructions.turn * (instructions.lanes - 1)


def _input_order(instructions: InstructionSet) -> list[int]:
    order = [*range(COUPLE)]
    if instructions.groups_together == 2:
        order.sort(key=lambda input: input % GROUP // 2)
    return (2 * order)[: couple_bytes(instructions) - FIRST_INPUT]


@intrinsic
def store_couple(_: Any, instructions: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Write two groups of whole numbers as the couple with this index, into a contiguous array of bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        chosen, data = instructions.instance_class(), context.make_array(array)(context, builder, arguments[1]).data
        couple = builder.gep(data, [builder.mul(arguments[2], arguments[2].type(couple_bytes(chosen)))])

        def put(value: Any, offset: int) -> None:
            address = builder.gep(couple, [_I32(offset)])
            builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

        groups = [builder.fptosi(group, ir.VectorType(_I16, GROUP)) for group in arguments[3:]]
        for number, group in enumerate(groups):
            total = call_llvm(builder, f"llvm.vector.reduce.add.v{GROUP}i16", _I16, group)
            put(builder.mul(total, _I16(-NIBBLE_ZERO)), 2 * number)
        order, narrow = _input_order(chosen), [builder.trunc(group, ir.VectorType(_I8, GROUP)) for group in groups]
        put(builder.shuffle_vector(*narrow, ir.VectorType(_I32, len(order))(order)), FIRST_INPUT)

    return types.none(instructions, array, types.intp, first, second), emit
