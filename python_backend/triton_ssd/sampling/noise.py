"""Shared noise (Daliri, Musco and Suresh, arXiv 2408.07978).

argmax(log p + G) with Gumbel noise G is an exact sample from p. Here G depends on nothing but the seed,
the position and the token id, so draft and target add the same noise without exchanging any, and the
text cannot depend on what was drafted.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from triton_ssd.sampling.token_noise import FIRST_MULTIPLIER, GOLDEN_RATIO, SECOND_MULTIPLIER, position_key


@lru_cache(maxsize=64)  # Branches, and rounds after a rejection, come back to the same positions.
def gumbel_noise(seed: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    """The noise for every token id at one position. A longer vocabulary only appends to it."""
    bits = _splitmix64(position_key(seed, position), vocab_size)
    bits >>= np.uint64(12)
    noise = bits.view(np.int64) + 0.5  # Signed integers convert several times as fast.
    noise *= 2.0**-52  # uniform, and strictly between 0 and 1
    for _ in range(2):  # This is -log(-log(uniform)), in place.
        np.negative(np.log(noise, out=noise), out=noise)
    noise.flags.writeable = False
    return noise


def _splitmix64(key: int, count: int) -> NDArray[np.uint64]:
    """The first `count` outputs of a SplitMix64 generator seeded with `key`."""
    bits = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN_RATIO)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(FIRST_MULTIPLIER)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(SECOND_MULTIPLIER)
    bits ^= bits >> np.uint64(31)
    return bits
