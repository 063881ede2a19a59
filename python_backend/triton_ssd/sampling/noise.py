"""Shared noise (Daliri, Musco and Suresh, arXiv 2408.07978).

argmax(log p + G) with Gumbel noise G is an exact sample from p. Here G depends on nothing but the seed,
the position and the token id, so draft and target add the same noise without exchanging any, and the
text cannot depend on what was drafted.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(maxsize=64)  # Branches, and rounds after a rejection, come back to the same positions.
def gumbel_noise(seed: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    """The noise for every token id at one position. A longer vocabulary only appends to it."""
    request_key = _hash(np.array([seed], np.uint64), np.zeros(1, np.uint64))
    position_key = _hash(request_key, np.array([position], np.uint64))
    bits = _hash(position_key, np.arange(vocab_size, dtype=np.uint64))
    bits >>= np.uint64(12)
    noise = bits.view(np.int64) + 0.5  # Signed integers convert several times as fast.
    noise *= 2.0**-52  # uniform, and strictly between 0 and 1
    for _ in range(2):  # This is -log(-log(uniform)), in place.
        np.negative(np.log(noise, out=noise), out=noise)
    noise.flags.writeable = False
    return noise


def _hash(key: NDArray[np.uint64], counter: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `counter` of a SplitMix64 generator seeded with `key`."""
    bits = key + (counter + np.uint64(1)) * _GOLDEN_RATIO
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
