"""One engine's CUDA stream. The host only adds to it, until `download` waits for the results."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Work = Callable[[], None]

_ALIGNMENT = 16  # bytes


class Queue:
    """A stream of its own lets two engines of one process overlap on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.processors: int = torch.cuda.get_device_properties(device).multi_processor_count
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()  # Our graphs never overlap, so they share their temporaries.

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream), torch.inference_mode():
            yield

    def capture(self, work: Work) -> Work:
        """`work` must read and write only tensors that stay where they are."""
        work()  # A first run compiles its kernels.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory, capture_error_mode="thread_local")  # Another engine may be running.
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    def staged(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values).pin_memory()

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        return self.staged(values).to(self.device, non_blocking=True)

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[torch.Tensor]:
        """Upload them flattened, in one copy. Each is aligned, or a kernel would be compiled anew for its address."""
        sizes = [_ALIGNMENT * max(1, math.ceil(array.nbytes / _ALIGNMENT)) for array in arrays]
        packed = np.empty(sum(sizes), np.uint8)
        for array, start in zip(arrays, accumulate(sizes, initial=0), strict=False):
            packed[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        parts = zip(self.upload(packed).split(sizes), arrays, strict=True)
        return [part.view(getattr(torch, array.dtype.name)) for part, array in parts]

    def write(self, values: NDArray[Any], buffer: torch.Tensor) -> None:
        buffer[: len(values)].copy_(self.staged(values), non_blocking=True)

    def peek(self, values: torch.Tensor) -> Callable[[], NDArray[Any]]:
        """A way to wait for these values, which leaves the device busy with all that is queued after it."""
        copy, copied = values.to("cpu", non_blocking=True), self._stream.record_event()

        def read() -> NDArray[Any]:
            copied.synchronize()
            return copy.numpy()

        return read

    def download(self, results: torch.Tensor) -> NDArray[Any]:
        copy = results.to("cpu", non_blocking=True)
        self._stream.synchronize()
        return copy.numpy()
