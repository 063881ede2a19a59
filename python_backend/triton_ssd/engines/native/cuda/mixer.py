"""What the mixers share. A call of one gives what its rows add to the residual stream. An idle row stores nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl

from triton_ssd.engines.native.cuda.layout import Grid
from triton_ssd.engines.native.cuda.weights import Loader
from triton_ssd.engines.native.rope import RotationTable
from triton_ssd.engines.planning.capacity import StoreSizes


@dataclass(frozen=True)
class Resources:
    loader: Loader
    sizes: StoreSizes
    grid: Grid
    processors: int
    epsilon: float
    rotations: Mapping[str, RotationTable]  # on the device
    _workspaces: dict[tuple[str, tuple[int, ...]], torch.Tensor] = field(default_factory=dict)

    def store(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A store is not cleared, so a kernel must read only what a row has written."""
        return torch.empty(shape, dtype=dtype or self.loader.dtype, device=self.loader.device)

    def workspace(self, name: str, *shape: int) -> torch.Tensor:
        """A float32 buffer. The layers run in turn, so those that ask for the same one share it."""
        if (name, shape) not in self._workspaces:
            self._workspaces[name, shape] = self.store(*shape, dtype=torch.float32)
        return self._workspaces[name, shape]


@triton.jit
def load_path(layout, row):
    """The slots of a row's prefix and of its suffix, both by position, and the position at which the suffix starts."""
    committed = tl.load(layout.committed + row)
    return tl.load(layout.prefixes + row), tl.load(layout.suffixes + row) - committed, committed


@triton.jit
def load_slot(layout, path, position, mask):
    """The slot at a position of a path, in the 64 bits that an offset into a store needs."""
    prefix, suffix, committed = path
    return tl.load(layout.table + tl.where(position < committed, prefix, suffix) + position, mask, 0).to(tl.int64)
