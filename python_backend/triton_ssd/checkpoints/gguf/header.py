"""Reads the header of a GGUF file from a stream, so that one on the hub is known before it is downloaded.

The format's own reader needs the whole file on disk, and makes an array of every string in a vocabulary.
"""

import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quants

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN
from triton_ssd.checkpoints.weight_files import cut_short
from triton_ssd.errors import StartupError

NAME_THE_ORIGINAL = "Name the original model, in the format of Transformers."

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_HEADER_BYTES = 2**27  # The largest vocabularies take a tenth of this.
# The code of `struct` for each type of number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorInfo(NamedTuple):
    file: str
    offset: int
    size: int  # in bytes
    type: int
    shape: list[int]  # with the slowest dimension first


Header = tuple[dict[str, Any], dict[str, TensorInfo]]  # the metadata and the tensors


class GgufModel(dict[str, Any]):
    """A model's metadata, without the architecture's name in its keys or the layers that predict further tokens."""

    def __init__(
        self, name: str, metadata: dict[str, Any], entries: Mapping[str, TensorInfo], factors: Mapping[str, list[float]]
    ) -> None:
        super().__init__(metadata)
        self.name, self.entries = name, entries
        self.factors = factors  # the values of those `ROPE_TENSORS` that it has

    @property
    def head_size(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self["attention.head_count"])

    def by_layer(self, key: str) -> list[int]:
        value = self[key]
        return value if isinstance(value, list) else [value] * self["block_count"]

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. The key lists them, or gives a period whose last layer lacks the flag."""
        pattern = self.get(key, period)
        if isinstance(pattern, list):
            return pattern
        return [not pattern or (layer + 1) % pattern != 0 for layer in range(self["block_count"])]

    def unsupported(self, key: str) -> StartupError:
        return self.refusal(f"{key} = {self.get(key, self.factors.get(key))!r:.80}")

    def refusal(self, what: str) -> StartupError:
        return StartupError(f"{self.name} has {what}, which is not supported in a GGUF file.", NAME_THE_ORIGINAL)


def read_header(stream: IO[bytes], file: str, size: int) -> Header:
    if stream.read(len(_MAGIC)) != _MAGIC:
        remedy = "Name a GGUF file, or the folder that holds config.json."
        raise StartupError(f"{file} is not in the GGUF format.", remedy)
    try:
        metadata, tensors = _Parser(stream, file).header()
    except (EOFError, KeyError, RecursionError, TypeError, ZeroDivisionError) as error:
        raise cut_short(file, size) from error
    if any(entry.offset + entry.size > size for entry in tensors.values()):
        raise cut_short(file, size)
    return metadata, tensors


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
        self._stream, self._file, self._position = stream, file, len(_MAGIC)

    def header(self) -> Header:
        version, tensors, keys = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise StartupError(f"{self._file} has the unknown GGUF version {version}.", DOWNLOAD_AGAIN)
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(keys)}
        entries = dict(self._entry() for _ in range(tensors))
        padding = -self._position % metadata.get("general.alignment", 32)
        start = self._position + padding
        return metadata, {name: each._replace(offset=start + each.offset) for name, each in entries.items()}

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
