"""What the stores of a native decoder take in bytes, as its device lays them out."""

from dataclasses import replace

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE, STATE_MULTIPLE, round_up
from triton_ssd.engines.native.layers import FLOAT32_BYTES, Attention, Footprint, GatedDelta, Mixer
from triton_ssd.engines.planning.capacity import StoreCosts


def cpu_costs(arch: Architecture, value_bytes: int, rotations: int) -> StoreCosts:
    """With `longrope` there are stores for each of two `rotations`, and the second reads a text in large steps."""
    layers = [_bytes_on_cpu(layer.mixer, value_bytes) for layer in arch.layers]
    return StoreCosts(*Footprint.total(layers * rotations), places_every_token=rotations > 1)


def gpu_costs(arch: Architecture, value_bytes: int) -> StoreCosts:
    """The recurrent layers also share a workspace, with one layer's inputs for each place."""
    inputs = [layer.mixer.footprint.recent for layer in arch.layers if isinstance(layer.mixer, GatedDelta)]
    workspace = Footprint(recent=max(inputs, default=0) * FLOAT32_BYTES)
    return StoreCosts(*Footprint.total([arch.footprint.in_bytes(value_bytes), workspace]))


def _bytes_on_cpu(mixer: Mixer, value_bytes: int) -> Footprint:
    if isinstance(mixer, Attention):
        return replace(mixer, head_size=round_up(mixer.head_size, HEAD_MULTIPLE)).footprint.in_bytes(value_bytes)
    padded = replace(mixer, value_size=round_up(mixer.value_size, STATE_MULTIPLE))
    return mixer.footprint._replace(state=padded.footprint.state).in_bytes(FLOAT32_BYTES)
