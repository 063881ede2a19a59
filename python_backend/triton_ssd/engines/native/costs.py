"""What the stores of a native decoder take in bytes, as its device lays them out."""

from dataclasses import replace

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE
from triton_ssd.engines.native.layers import Attention, GatedDelta, Mixer
from triton_ssd.engines.planning.capacity import StoreCosts

_FLOAT32 = 4
_STATE_MULTIPLE = 32  # The CPU's kernels pad the values of a state's head to this.


def cpu_costs(shape: Architecture, value_bytes: int, rotations: int) -> StoreCosts:
    """With `longrope` there are stores for each of two `rotations`, and the second reads a text in large steps."""
    costs = _summed([_on_cpu(layer.mixer, value_bytes) for layer in shape.layers] * rotations)
    return costs._replace(places_every_token=rotations > 1)


def gpu_costs(shape: Architecture, value_bytes: int) -> StoreCosts:
    """The recurrent layers also share a workspace, with one layer's inputs for each place."""
    mixers = [layer.mixer for layer in shape.layers]
    shared = max((mixer.footprint.recent for mixer in mixers if isinstance(mixer, GatedDelta)), default=0)
    return _summed([*(_in_bytes(mixer, value_bytes) for mixer in mixers), StoreCosts(0, shared * _FLOAT32)])


def _on_cpu(mixer: Mixer, value_bytes: int) -> StoreCosts:
    if isinstance(mixer, Attention):
        return _in_bytes(replace(mixer, head_size=_round_up(mixer.head_size, HEAD_MULTIPLE)), value_bytes)
    padded = replace(mixer, value_size=_round_up(mixer.value_size, _STATE_MULTIPLE))
    return _in_bytes(mixer, _FLOAT32)._replace(state=padded.footprint.state * _FLOAT32)


def _in_bytes(mixer: Mixer, value_bytes: int) -> StoreCosts:
    token, recent, reach, state = mixer.footprint
    return StoreCosts(token * value_bytes, recent * value_bytes, reach, state * _FLOAT32)


def _summed(costs: list[StoreCosts]) -> StoreCosts:
    token, recent, reach, state, _ = zip(*costs, strict=True)
    return StoreCosts(sum(token), sum(recent), max(reach), sum(state))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
