"""The formats of a matrix's weights. In each, an output's weights are a row of 32-bit words, read a *step* at a time.

int8     four inputs in a word
int4     A step is two *couples*, each of two GROUPs of inputs. Four words hold a couple, in the order in which the
         output's lane meets its activations (see `couples`): the first 16 in the low nibbles, the rest in the high.
         A last word has a signed byte for each group, by which its weights are scaled: those of both couples' first
         groups, and then those of their second. That is 4.5 bits a weight.
floats   as a checkpoint stores them
"""

from enum import IntEnum
from typing import NamedTuple

import torch

from triton_ssd.engines.native.cpu.jit import inlined
from triton_ssd.engines.native.cpu.memory import round_up

INPUT_MULTIPLE = 64  # Inputs are padded with zeros to this, the narrowest rotation.
GROUP = 16  # quantized inputs that are multiplied at a time
COUPLE = 2 * GROUP
NIBBLE_ZERO = 8  # the nibble that stands for a weight of 0


class Format(IntEnum):
    INT8 = 0
    INT4 = 1
    BFLOAT16 = 2
    FLOAT16 = 3
    FLOAT32 = 4


class Step(NamedTuple):
    inputs: int
    words: int


FLOAT_STEP = 4  # inputs
INT4_STEP = Step(2 * COUPLE, 9)
STEPS = {
    Format.INT8: Step(GROUP, 4),
    Format.INT4: INT4_STEP,
    Format.BFLOAT16: Step(FLOAT_STEP, FLOAT_STEP // 2),
    Format.FLOAT16: Step(FLOAT_STEP, FLOAT_STEP // 2),
    Format.FLOAT32: Step(FLOAT_STEP, FLOAT_STEP),
}
FLOATS = {Format.BFLOAT16: torch.bfloat16, Format.FLOAT16: torch.float16, Format.FLOAT32: torch.float32}


def count_words(format: Format, inputs: int) -> int:
    step = STEPS[format]
    return round_up(inputs, INPUT_MULTIPLE) // step.inputs * step.words


@inlined
def is_quantized(format: int) -> bool:
    return format <= Format.INT4.value
