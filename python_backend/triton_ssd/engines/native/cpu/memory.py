"""Arrays that start on a page, so that no vector straddles a cache line, and cost nothing until touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from triton_ssd.engines.native.cpu.features import round_up

CACHE_LINE = 64
_HUGE_PAGE = 2**21


def zeros(shape: tuple[int, ...], dtype: DTypeLike, *, sparse: bool = False) -> NDArray[Any]:
    """Huge pages make streaming faster, but would make all of a `sparse` array resident at first use."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def empty(dimensions: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An array without elements. It stands for a part that a model lacks, so that all models have the same types."""
    return np.empty((0,) * dimensions, dtype)


class Arena:
    """Hands out adjacent arrays, so that small ones lie in huge pages too, and one matrix leads to the next."""

    def __init__(self) -> None:
        self._free, self._taken = np.empty(0, np.uint8), 0

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        count = math.prod(shape)
        size = round_up(count * np.dtype(dtype).itemsize, CACHE_LINE)
        if size > len(self._free):  # Each mapping wastes part of a huge page, so they grow with the model.
            self._free = zeros((round_up(max(size, self._taken // 4), _HUGE_PAGE),), np.uint8)
        array, self._free = self._free[:size], self._free[size:]
        self._taken += size
        return array.view(dtype)[:count].reshape(shape)
