"""How one request picks its tokens."""

import secrets
from dataclasses import dataclass
from typing import Self

from triton_ssd.errors import RequestError


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in Transformers' order: temperature, top-k, top-p. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < 1e39 and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.seed < 2**64):
            raise RequestError(f"sampling settings out of range: {self}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @classmethod
    def from_request(
        cls, temperature: float | None = None, top_k: int = 0, top_p: float = 1.0, seed: int | None = None
    ) -> Self:
        """Fill in what a request left out. Asking for a cut alone means sampling at temperature 1."""
        if temperature is None:
            temperature = 1.0 if top_k > 0 or top_p < 1 else 0.0
        if temperature == 0 or top_k == 1 or top_p == 0:
            return cls()
        return cls(temperature, max(top_k, 0), top_p, secrets.randbits(64) if seed is None else seed)
