"""The memory of gated delta layers on a CPU: their small weights, their places and states, and their scratch."""

from collections.abc import Sequence

import numpy as np
import torch

from triton_ssd.engines.native.cpu.delta import BLOCK, Delta, DeltaBuffers
from triton_ssd.engines.native.cpu.delta_walk import count_spares
from triton_ssd.engines.native.cpu.jit import Floats
from triton_ssd.engines.native.cpu.memory import round_up, zeros
from triton_ssd.engines.native.cpu.vectors import WIDTH
from triton_ssd.engines.native.layers import GatedDelta
from triton_ssd.engines.native.sizes import StoreSizes
from triton_ssd.engines.native.tensors import DeltaTensors


def new_delta(mixer: GatedDelta, tensors: DeltaTensors, epsilon: float, sizes: StoreSizes) -> Delta:
    conv = _new_table(mixer.conv_size, mixer.channels)
    conv[:] = _as_array(tensors.conv).T[::-1]
    return Delta(
        key_heads=mixer.key_heads,
        value_heads=mixer.value_heads,
        key_size=mixer.key_size,
        value_size=mixer.value_size,
        epsilon=float(epsilon),
        conv=conv,
        decay_rates=_as_array(tensors.decay_rates),
        decay_biases=_as_array(tensors.decay_biases),
        norm=_as_array(tensors.norm),
        inputs=_new_table(sizes.recent, mixer.footprint.recent),
        states=zeros((sizes.states, mixer.value_heads, _state_size(mixer)), np.float32, sparse=True),
    )


def no_delta() -> Delta:
    """It has the types of a real one, for a layer with another mixer."""
    line, table, cube = (np.empty((0,) * dimensions, np.float32) for dimensions in (1, 2, 3))
    return Delta(0, 0, 0, 0, 0.0, table, line, line, line, table, cube)


def new_delta_buffers(mixers: Sequence[GatedDelta], rows: int, threads: int) -> DeltaBuffers:
    size = max((max(mixer.key_size, mixer.value_size) for mixer in mixers), default=0)
    state_size = max(map(_state_size, mixers), default=0)
    return DeltaBuffers(
        vectors=zeros((threads, 3, round_up(size, BLOCK)), np.float32, sparse=True),
        spares=zeros((threads, count_spares(rows), state_size), np.float32, sparse=True),
    )


def copy_states(deltas: Sequence[Delta], copies: Sequence[tuple[int, int]]) -> None:
    for source, target in copies:
        for delta in deltas:
            delta.states[target] = delta.states[source]


def _new_table(rows: int, columns: int) -> Floats:
    """A whole vector can be loaded from any of its elements on."""
    return zeros((rows * columns + WIDTH,), np.float32, sparse=True)[:-WIDTH].reshape(rows, columns)


def _state_size(mixer: GatedDelta) -> int:
    return mixer.key_size * round_up(mixer.value_size, BLOCK)


def _as_array(tensor: torch.Tensor) -> Floats:
    return np.array(tensor.numpy(), np.float32, order="C")
