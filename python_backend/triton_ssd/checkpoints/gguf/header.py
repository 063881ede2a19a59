"""Reads the header of a GGUF file from a stream, so that one on the hub is known before it is downloaded.

The format's own reader needs the whole file on disk, and makes an array of every string in a vocabulary.
"""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quants

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN
from triton_ssd.checkpoints.weight_files import cut_short
from triton_ssd.errors import StartupError

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_MAX_HEADER_BYTES = 2**27  # The largest vocabularies take a tenth of this.
# The code of `struct` for each type of number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorInfo(NamedTuple):
    """Where a tensor lies, and how it is stored."""

    file: str
    offset: int
    size: int  # in bytes
    type: int
    shape: list[int]  # with the slowest dimension first


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(stream: IO[bytes], file: str, size: int) -> Header:
    """`file` names the stream, which has `size` bytes."""
    if stream.read(len(MAGIC)) != MAGIC:
        raise StartupError(
            f"{file} is not in the GGUF format.", "Name a GGUF file, or the folder that holds config.json."
        )
    try:
        header = _Parser(stream, file).header()
    except (EOFError, KeyError, RecursionError, TypeError, ZeroDivisionError) as error:
        raise cut_short(file, size) from error
    if any(entry.offset + entry.size > size for entry in header.tensors.values()):
        raise cut_short(file, size)
    return header


@cache
def _can_unpack(kind: GGMLQuantizationType) -> bool:
    """The library names more types than it reads."""
    _, block_bytes = GGML_QUANT_SIZES[kind]
    with suppress(NotImplementedError):
        quants.dequantize(np.zeros(block_bytes, np.uint8), kind)
        return True
    return False


class _Parser:
    def __init__(self, stream: IO[bytes], file: str) -> None:
        self._stream, self._file, self._position = stream, file, len(MAGIC)

    def header(self) -> Header:
        version, tensors, keys = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise StartupError(f"{self._file} has the unknown GGUF version {version}.", DOWNLOAD_AGAIN)
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(keys)}
        entries = dict(self._entry() for _ in range(tensors))
        padding = -self._position % metadata.get("general.alignment", 32)
        start = self._position + padding
        return Header(metadata, {name: each._replace(offset=start + each.offset) for name, each in entries.items()})

    def _entry(self) -> tuple[str, TensorInfo]:
        name = self._string()
        shape = self._numbers("Q", *self._unpack("I"))
        kind, offset = self._unpack("IQ")
        if kind not in GGML_QUANT_SIZES or not _can_unpack(GGMLQuantizationType(kind)):
            remedy = "Choose a usual quantization, such as Q4_K_M or Q8_0, or upgrade the gguf package."
            named = GGMLQuantizationType(kind).name if kind in GGML_QUANT_SIZES else kind
            raise StartupError(f"{self._file} stores {name:.80} in the unknown type {named}.", remedy)
        block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
        return name, TensorInfo(self._file, offset, math.prod(shape) // block_values * block_bytes, kind, shape[::-1])

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        return self._numbers(_NUMBERS[kind], count) if kind in _NUMBERS else [self._value(kind) for _ in range(count)]

    def _numbers(self, code: str, count: int) -> list[Any]:
        data = self._read(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def _string(self) -> str:
        return self._read(*self._unpack("Q")).decode(errors="replace")

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._read(struct.calcsize(f"<{codes}")))

    def _read(self, size: int) -> bytes:
        self._position += size
        if self._position > _MAX_HEADER_BYTES or len(data := self._stream.read(size)) < size:
            raise EOFError
        return data
