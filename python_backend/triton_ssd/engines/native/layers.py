"""What a model is to the native engine: a list of layers, each of a mixer and of feed-forward branches.

    hidden += mixer(norm(hidden))
    hidden += sum(branch(norm(hidden)) for each branch)

These are sizes alone, so they can be read without torch. `tensors.py` has the weights of each part, with its formula.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

FLOAT32_BYTES = 4


class Footprint(NamedTuple):
    """What a mixer stores, in values. The caches are sized from it, and `kv.py` and `resuming.py` fill them."""

    token: int = 0  # for every token of a sequence, and for every node of its tree
    recent: int = 0  # for every node, and for a token until `lookback` more have followed it
    lookback: int = 0  # how many tokens before its own a row reads the recent values of
    state: int = 0  # for a sequence as a whole, in float32

    @classmethod
    def total(cls, footprints: Iterable[Self]) -> Self:
        token, recent, lookback, state = zip(*footprints, strict=True)
        return cls(sum(token), sum(recent), max(lookback), sum(state))

    def in_bytes(self, value_bytes: int) -> Self:
        return type(self)(
            self.token * value_bytes, self.recent * value_bytes, self.lookback, self.state * FLOAT32_BYTES
        )


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rotation: str | None  # the name of its RoPE table; None leaves queries and keys as they are
    window: int | None = None  # how many positions a token sees, its own included; None if that is the whole context
    kv_layer: int | None = None  # an earlier layer whose KV this one reads, in the place of its own
    gated: bool = False  # whether a further projection gates its output

    @property
    def footprint(self) -> Footprint:
        values = 2 * self.kv_heads * self.head_size if self.kv_layer is None else 0
        return Footprint(recent=values, lookback=self.window - 1) if self.window else Footprint(token=values)


@dataclass(frozen=True)
class GatedDelta:
    """Gated DeltaNet (arXiv 2412.06464). Adjacent value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int  # tokens that the convolution spans

    @property
    def channels(self) -> int:
        """The convolution's channels are all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def footprint(self) -> Footprint:
        """A token's inputs to the convolution and to the two gates are all that it takes to replay it."""
        state = self.value_heads * self.key_size * self.value_size
        return Footprint(recent=self.channels + 2 * self.value_heads, lookback=self.conv_size - 1, state=state)


Mixer = Attention | GatedDelta


@dataclass(frozen=True)
class Branch:
    """Experts, of which a router chooses a few for each token. A dense MLP is a single one."""

    size: int  # of one expert
    experts: int = 1
    active: int = 1  # for each token
    renormalizes: bool = True  # whether the chosen experts' shares add up to 1, and not those of all


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    branches: tuple[Branch, ...]


class Activation(NamedTuple):
    """A neuron is g * sigmoid(linear * g + cubic * g ** 3) * (u + offset), of its gate g and its up projection u.

    Before that, g is cut off at `limit`, and u at that and at its negative.
    """

    linear: float
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Activation(1.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
