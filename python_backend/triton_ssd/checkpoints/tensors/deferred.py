"""Tensors that are read or computed for each use, so that a loader never holds more of a model than a few rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import torch

_BLOCK_VALUES = 2**20  # Each thread of a loader holds a few times this many floats.
_BLOCK_MULTIPLE = 128  # No usual format packs or scales more rows together.

Read = Callable[[slice], torch.Tensor]  # Reads these rows. The slice's start and stop lie within the tensor.


class Deferred(torch.Tensor):
    """A tensor of known shape and dtype. A range of its rows is deferred too, and any other use reads it."""

    _read: Read
    _block_rows: int

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, read: Read, block_rows: int = 0) -> Self:
        """`block_rows` is how many are best read at a time."""
        tensor = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(cls)
        tensor._read, tensor._block_rows = read, block_rows or _default_block_rows(shape)
        return tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, int) and len(self.shape) > 2:
            return self.of(self.shape[1:], self.dtype, lambda rows: self._read(slice(index, index + 1))[0, rows])
        if not isinstance(index, slice) or index.step:
            return in_memory(self)[index]
        first, last, _ = index.indices(len(self))

        def read(rows: slice) -> torch.Tensor:
            return self._read(slice(first + rows.start, first + rows.stop))

        return self.of((last - first, *self.shape[1:]), self.dtype, read, self._block_rows)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.shape.__get__, torch.Tensor.dtype.__get__, torch.Tensor.__len__):  # type: ignore[attr-defined]
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*map(_read_all, args), **{name: _read_all(value) for name, value in (kwargs or {}).items()})


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._read(slice(0, len(tensor))) if isinstance(tensor, Deferred) else tensor


def blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return (in_memory(tensor[rows]) for rows in block_slices(tensor))


def block_slices(tensor: torch.Tensor) -> list[slice]:
    step = tensor._block_rows if isinstance(tensor, Deferred) else len(tensor)
    return [slice(start, min(start + step, len(tensor))) for start in range(0, len(tensor), step)]


def chosen_rows(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """tensor[indices], for which only the blocks that hold them are read."""
    chosen = torch.empty(len(indices), *tensor.shape[1:], dtype=tensor.dtype)
    for rows in block_slices(tensor):
        inside = (rows.start <= indices) & (indices < rows.stop)
        if inside.any():
            chosen[inside] = tensor[rows][indices[inside] - rows.start]
    return chosen


def split_rows(tensor: torch.Tensor, sizes: Sequence[int], groups: int = 1) -> list[torch.Tensor]:
    """The parts, of so many rows each. The tensor is a run of groups, and each group has its share of every part."""
    shares = [size // groups for size in sizes]
    within = [slice(end - share, end) for share, end in zip(shares, accumulate(shares), strict=True)]
    return [tensor[rows] if groups == 1 else _of_each_group(tensor, sum(shares), rows) for rows in within]


def concatenated(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Like `torch.cat`, but deferred if the first part is."""
    starts = [0, *accumulate(map(len, parts))]

    def read(rows: slice) -> torch.Tensor:
        spans = ((part, rows.start - start, rows.stop - start) for part, start in zip(parts, starts, strict=False))
        return torch.cat([part[max(first, 0) : last] for part, first, last in spans if first < len(part) and last > 0])

    return _derived(parts[0], (starts[-1], *parts[0].shape[1:]), read)


def transposed(matrix: torch.Tensor) -> torch.Tensor:
    """Every read takes a view of the whole matrix, so this suits one that is stored as it is."""
    return _derived(matrix, matrix.shape[::-1], lambda rows: matrix[:, rows].T)


def _of_each_group(tensor: torch.Tensor, period: int, within: slice) -> torch.Tensor:
    share = within.stop - within.start

    def read(rows: slice) -> torch.Tensor:
        first, last = rows.start // share, math.ceil(rows.stop / share)
        groups = tensor[first * period : last * period].reshape(last - first, period, *tensor.shape[1:])
        return groups[:, within].flatten(0, 1)[rows.start - first * share : rows.stop - first * share]

    return _derived(tensor, (len(tensor) // period * share, *tensor.shape[1:]), read)


def _derived(source: torch.Tensor, shape: Sequence[int], read: Read) -> torch.Tensor:
    if isinstance(source, Deferred):
        return Deferred.of(shape, source.dtype, read, source._block_rows)
    return read(slice(0, shape[0])).contiguous()


def _default_block_rows(shape: Sequence[int]) -> int:
    row_values = max(1, math.prod(shape[1:]))
    return _BLOCK_MULTIPLE * max(1, _BLOCK_VALUES // (_BLOCK_MULTIPLE * row_values))


def _read_all(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read_all, value))
    return in_memory(value) if isinstance(value, Deferred) else value
