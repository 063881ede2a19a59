"""The noise of `noise.py` for one token, in plain Python, since the orchestrator loads no tensor library."""

import math
from functools import lru_cache

GOLDEN_RATIO, FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1


@lru_cache(maxsize=2**14)
def token_noise(seed: int, position: int, token: int) -> float:
    """The same as `gumbel_noise(seed, position, vocab_size)[token]`."""
    bits = _splitmix64(position_key(seed, position), token) >> 12
    uniform = (bits + 0.5) * 2.0**-52
    return -math.log(-math.log(uniform))


@lru_cache(maxsize=2**10)
def position_key(seed: int, position: int) -> int:
    """The seed of the generator whose outputs are one position's noise, by token id."""
    return _splitmix64(_splitmix64(int(seed), 0), int(position))  # numpy's integers would overflow.


def _splitmix64(key: int, counter: int) -> int:
    """Output number `counter` of a SplitMix64 generator seeded with `key`."""
    bits = (key + (counter + 1) * GOLDEN_RATIO) & _MASK
    bits = ((bits ^ (bits >> 30)) * FIRST_MULTIPLIER) & _MASK
    bits = ((bits ^ (bits >> 27)) * SECOND_MULTIPLIER) & _MASK
    return bits ^ (bits >> 31)
