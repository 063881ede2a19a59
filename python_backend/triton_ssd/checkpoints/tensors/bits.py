"""Small integers that are packed into words."""

import math

import torch
from torch import Tensor


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """[row, word] to [row, field]. A row is one string of bits, from the lowest of its first word."""
    size = bits // math.gcd(bits, 8)  # the bytes of a run of whole fields
    data = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1, size)
    runs = data if size == 1 else (data.int() << torch.arange(0, 8 * size, 8)).sum(2, keepdim=True)
    return torch.cat([runs >> shift & 2**bits - 1 for shift in range(0, 8 * size, bits)], dim=2).flatten(1)
