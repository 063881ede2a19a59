"""How the operands of a matrix product lie in memory.

An output's weights are a row of 32-bit words, which is read a *step* at a time.

int8     four inputs in a word
int4     A step is two *pairs*, each of two GROUPs of inputs. Four words hold a pair, in the order in which the
         output's lane meets its activations: the first 16 in the low nibbles, the rest in the high.
         A last word has a signed byte for each group, by which its weights are scaled: those of both pairs' first
         groups, and then those of their second. That is 4.5 bits a weight.
floats   as a checkpoint stores them

A row of activations for int4 is one pair after another. A pair starts with an int16 for each of its groups, from which
the group's sum starts. That takes the weights' zero out of the sum, so that they can be multiplied as unsigned nibbles.
The 32 inputs follow, as signed bytes.

Where the two halves of a lane each sum a group, the groups take turns, two inputs at a time. And where the lanes start
at different inputs, the first 28 bytes come once more. Then 32 bytes from any fourth one on are a register of
activations: in eight such registers every lane meets every input, and none has to be repeated for all lanes.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types

from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import inlined, intrinsic
from triton_ssd.engines.native.cpu.vectors import call_llvm

INPUT_MULTIPLE = 64  # Inputs are padded with zeros to this, the narrowest rotation.
GROUP = 16  # quantized inputs that are multiplied at a time
GROUP_PAIR = 2 * GROUP
NIBBLE_ZERO = 8  # the nibble that stands for a weight of 0
FIRST_INPUT = 4  # In a pair of activations, the inputs follow so many bytes of starts.

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


class WeightFormat(IntEnum):
    INT8 = 0
    INT4 = 1
    BFLOAT16 = 2
    FLOAT16 = 3
    FLOAT32 = 4


class Step(NamedTuple):
    inputs: int
    words: int


FLOAT_STEP = 4  # inputs
INT4_STEP = Step(2 * GROUP_PAIR, 9)
STEPS = {
    WeightFormat.INT8: Step(GROUP, 4),
    WeightFormat.INT4: INT4_STEP,
    WeightFormat.BFLOAT16: Step(FLOAT_STEP, FLOAT_STEP // 2),
    WeightFormat.FLOAT16: Step(FLOAT_STEP, FLOAT_STEP // 2),
    WeightFormat.FLOAT32: Step(FLOAT_STEP, FLOAT_STEP),
}
FLOATS = {
    WeightFormat.BFLOAT16: torch.bfloat16,
    WeightFormat.FLOAT16: torch.float16,
    WeightFormat.FLOAT32: torch.float32,
}


def count_words(format: WeightFormat, inputs: int) -> int:
    step = STEPS[format]
    return round_up(inputs, INPUT_MULTIPLE) // step.inputs * step.words


@inlined
def is_quantized(format: int) -> bool:
    return format <= WeightFormat.INT4.value


def pair_bytes(instructions: InstructionSet) -> int:
    return FIRST_INPUT + GROUP_PAIR + instructions.lane_shift * (instructions.lanes - 1)


def _input_order(instructions: InstructionSet) -> list[int]:
    order = [*range(GROUP_PAIR)]
    if instructions.groups_together == 2:
        order.sort(key=lambda input: input % GROUP // 2)
    return (2 * order)[: pair_bytes(instructions) - FIRST_INPUT]


@intrinsic
def store_pair(_: Any, instructions: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Write two groups of whole numbers as the pair with this index, into a contiguous array of bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        chosen, data = instructions.instance_class(), context.make_array(array)(context, builder, arguments[1]).data
        pair = builder.gep(data, [builder.mul(arguments[2], arguments[2].type(pair_bytes(chosen)))])

        def put(value: Any, offset: int) -> None:
            address = builder.gep(pair, [_I32(offset)])
            builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

        groups = [builder.fptosi(group, ir.VectorType(_I16, GROUP)) for group in arguments[3:]]
        for number, group in enumerate(groups):
            total = call_llvm(builder, f"llvm.vector.reduce.add.v{GROUP}i16", _I16, group)
            put(builder.mul(total, _I16(-NIBBLE_ZERO)), 2 * number)
        order, narrow = _input_order(chosen), [builder.trunc(group, ir.VectorType(_I8, GROUP)) for group in groups]
        put(builder.shuffle_vector(*narrow, ir.VectorType(_I32, len(order))(order)), FIRST_INPUT)

    return types.none(instructions, array, types.intp, first, second), emit
