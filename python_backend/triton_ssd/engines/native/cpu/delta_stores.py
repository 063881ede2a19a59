"""The memory of gated delta layers on a CPU: their small weights, their places and states, and their scratch."""

from collections.abc import Sequence

import numpy as np

from triton_ssd.engines.native.cpu.delta import BLOCK, Delta, DeltaBuffers
from triton_ssd.engines.native.cpu.delta_walk import count_spares
from triton_ssd.engines.native.cpu.jit import Floats
from triton_ssd.engines.native.cpu.loader import as_floats
from triton_ssd.engines.native.cpu.memory import empty, round_up, zeros
from triton_ssd.engines.native.cpu.vectors import WIDTH
from triton_ssd.engines.native.layers import GatedDelta
from triton_ssd.engines.native.sizes import StoreSizes
from triton_ssd.engines.native.tensors import DeltaTensors

NO_DELTA = Delta(0, 0, 0, 0, 0.0, empty(2), empty(1), empty(1), empty(1), empty(2), empty(3))


def new_delta(mixer: GatedDelta, tensors: DeltaTensors, epsilon: float, sizes: StoreSizes) -> Delta:
    conv = _new_table(mixer.conv_size, mixer.channels)
    conv[:] = as_floats(tensors.conv).T[::-1]
    return Delta(
        key_heads=mixer.key_heads,
        value_heads=mixer.value_heads,
        key_size=mixer.key_size,
        value_size=mixer.value_size,
        epsilon=float(epsilon),
        conv=conv,
        decay_rates=as_floats(tensors.decay_rates),
        decay_biases=as_floats(tensors.decay_biases),
        norm=as_floats(tensors.norm),
        inputs=_new_table(sizes.recent, mixer.footprint.recent),
        states=zeros((sizes.states, mixer.value_heads, _state_size(mixer)), np.float32, sparse=True),
    )


def new_delta_buffers(mixer: GatedDelta, rows: int, threads: int) -> DeltaBuffers:
    return DeltaBuffers(
        vectors=zeros((threads, 3, round_up(max(mixer.key_size, mixer.value_size), BLOCK)), np.float32, sparse=True),
        spares=zeros((threads, count_spares(rows), _state_size(mixer)), np.float32, sparse=True),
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
