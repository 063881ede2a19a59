"""A checkpoint's tensors, each of which maps its own part of a file only while it is read.

Pages of a file that stays mapped count as the process's memory, so a load would take that of the model twice.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.tensors.deferred import Deferred
from triton_ssd.checkpoints.tensors.quantized import unpacked
from triton_ssd.checkpoints.weight_files import check_weight_files
from triton_ssd.errors import StartupError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def stored_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The base's tensors. An adapter is not merged yet."""
    check_weight_files(checkpoint)
    if checkpoint.is_gguf:
        from triton_ssd.checkpoints.tensors.gguf import gguf_tensors  # Each format's library is imported late.

        return gguf_tensors(checkpoint)
    return unpacked(checkpoint, dict(each for file in checkpoint.base_weight_files for each in _safetensors(file)))


def _safetensors(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """The library has checked the header, but does not tell where a tensor lies, so it is read here."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise StartupError(f"{file} has {name} in {entry['dtype']}, which is unknown.", "Choose another copy.")
        first, last = entry["data_offsets"]
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"] or [1]
        yield name, Deferred.of(shape, dtype, partial(_rows, file, start + first, last - first, dtype, shape))


def _rows(file: Path, offset: int, size: int, dtype: torch.dtype, shape: list[int], rows: slice) -> torch.Tensor:
    return torch.from_numpy(np.memmap(file, np.uint8, "c", offset, size)).view(dtype).view(shape)[rows]
