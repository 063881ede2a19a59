"""One token's share of `noise.py`, for the orchestrator, which loads no tensor library. It only guides guesses."""

import math
from functools import lru_cache

_MASK = 2**64 - 1


@lru_cache(maxsize=2**14)
def token_noise(seed: int, position: int, token: int) -> float:
    """The same as `gumbel_noise(seed, position, vocab_size)[token]`."""
    uniform = ((_hash(_position_key(seed, position), token) >> 12) + 0.5) * 2.0**-52
    return -math.log(-math.log(uniform))


@lru_cache(maxsize=2**10)
def _position_key(seed: int, position: int) -> int:
    return _hash(_hash(seed, 0), position)


def _hash(key: int, counter: int) -> int:
    bits = key + (counter + 1) * 0x9E3779B97F4A7C15 & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31
