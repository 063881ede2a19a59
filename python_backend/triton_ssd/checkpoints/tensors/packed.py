"""Integers that are packed into words, and among them GPTQ's zeros, which its writers have lowered in several ways."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triton_ssd.checkpoints.quantization import gptqmodel_release, is_gptq_v2, lowers_by_word
from triton_ssd.errors import StartupError

# What the writer subtracted from the packed words, in turn, by the bits of a field. That is 1 from every field, except
# with 3 bits. Only GPTQModel has used those amounts, and they take 0 to 4 from a field.
_LOWERED_BY = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
_OWN_BITS_SINCE = (7, 3, 2)  # Before this release, GPTQModel lowered a module of other bits as it did the rest.


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """[row, word] to [row, field]. A row is one string of bits, from the lowest of its first word."""
    size = bits // math.gcd(bits, 8)  # the bytes of a run of whole fields
    data = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1, size)
    runs = data if size == 1 else (data.int() << torch.arange(0, 8 * size, 8)).sum(2, keepdim=True)
    return torch.cat([runs >> shift & 2**bits - 1 for shift in range(0, 8 * size, bits)], dim=2).flatten(1)


def gptq_zeros(config: dict[str, Any], module: str, words: Tensor, bits: int, first_word: int) -> Tensor:
    """[group, word] to [group, output]. `first_word` is where these columns start within `qzeros`."""
    if not _is_symmetric(config, module):
        return _as_declared(config, module, words, bits, first_word)
    # Here the zero is known, so any writer's spelling of it will do. Other zeros would be read one way by kernels that
    # trust the config, and another way by those that trust the tensor.
    middle = 2 ** (bits - 1)
    for zeros in _spellings(words, bits, first_word):
        if (zeros == middle).all():
            return zeros
    raise StartupError(
        f"The model's quantization_config says sym = true, but the zeros of {module} are not {middle}.",
        "If it was quantized asymmetrically, set sym to false in its config.json. Otherwise choose another copy.",
    )


def _is_symmetric(config: dict[str, Any], module: str) -> bool:
    """The first pattern of `dynamic` that fits a module may override the setting."""
    for pattern, overrides in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), module):
            return (overrides or {}).get("sym", config.get("sym")) is True
    return config.get("sym") is True


def _as_declared(config: dict[str, Any], module: str, words: Tensor, bits: int, first_word: int) -> Tensor:
    if is_gptq_v2(config):
        return unpack_bits(words, bits)
    release = gptqmodel_release(config)
    assumed = config.get("bits", bits) if release and release < _OWN_BITS_SINCE else bits
    if assumed != 3 or lowers_by_word(release):
        return _raised_by_word(words, bits, assumed, first_word)
    if bits != 3:
        cause = f"The GPTQModel that wrote the model stored the {bits}-bit zeros of {module} as if they had 3 bits."
        raise StartupError(cause, "Choose another copy, or quantize it again with GPTQModel 7.3.2 or later.")
    return _raised_by_field(words, bits)


def _spellings(words: Tensor, bits: int, first_word: int) -> Iterator[Tensor]:
    yield _raised_by_field(words, bits)
    yield unpack_bits(words, bits)
    for assumed in _LOWERED_BY:
        yield _raised_by_word(words, bits, assumed, first_word)


def _raised_by_field(words: Tensor, bits: int) -> Tensor:
    return torch.remainder(unpack_bits(words, bits).int() + 1, 2**bits)


def _raised_by_word(words: Tensor, bits: int, assumed: int, first_word: int) -> Tensor:
    """A field that was too small to be lowered has borrowed from its neighbour, and the carry gives that back."""
    amounts = torch.tensor(_LOWERED_BY[assumed])
    turns = torch.arange(first_word, first_word + words.shape[1]) % len(amounts)
    return unpack_bits((words + amounts[turns]).to(torch.int32), bits)
