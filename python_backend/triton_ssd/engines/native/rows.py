"""The input of one pass of the native decoder."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Rows(NamedTuple):
    """A row is one token on a *path*: a sequence, perhaps continued by a proposal or a branch.

    Row r writes its KV to slots[paths[r], positions[r]] and attends to that path's slots up to there. Naming
    slots this way lets pages, branches and many sequences share a pass. A row comes after those it reads.
    """

    tokens: NDArray[np.int32]  # [row]
    positions: NDArray[np.int32]  # [row]
    paths: NDArray[np.int32]  # [row]
    slots: NDArray[np.int32]  # [path, position]
    sequences: NDArray[np.int32]  # [path]: equal for paths that share a prefix
    wanted: NDArray[np.int32]  # the rows whose logits are needed, in rising order

    def part(self, start: int, stop: int) -> "Rows":
        return self._replace(
            tokens=self.tokens[start:stop],
            positions=self.positions[start:stop],
            paths=self.paths[start:stop],
            wanted=self.wanted[(start <= self.wanted) & (self.wanted < stop)] - np.int32(start),
        )
