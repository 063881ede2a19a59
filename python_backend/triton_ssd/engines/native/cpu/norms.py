"""Small steps on one row of floats."""

import numpy as np

from triton_ssd.engines.native.cpu.jit import Floats, kernel
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, load, splat, total


@kernel
def rms_norm(values: Floats, gains: Floats, epsilon: float) -> None:
    """In place, unless there are no gains. Past their length, `values` is padded with zeros to whole vectors."""
    if not len(gains):
        return
    squares = splat(0.0)
    for index in range(0, len(values), WIDTH):
        squares = fma(load(values, index), load(values, index), squares)
    scale = np.float32(1 / np.sqrt(total(squares) / len(gains) + epsilon))
    for index in range(len(gains)):
        values[index] *= scale * gains[index]


@kernel
def copy_padded(source: Floats, out: Floats) -> None:
    padding = out[len(source) :]
    for index in range(len(source)):
        out[index] = source[index]
    for index in range(len(padding)):
        padding[index] = 0
