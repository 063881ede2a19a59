"""What a plan must know of the kernels without importing them: which ones this CPU can run, and how they pad."""

from llvmlite import binding

HEAD_MULTIPLE = 64  # An attention head is padded with zeros to this, which is the four vectors of `_mix_values`.
STATE_MULTIPLE = 32  # The values of a recurrent head are padded to this, which is the two vectors of `_recur`.

_BASELINE = ("avx2", "fma", "f16c")
_FEATURES = {"avx512-vnni": (*_BASELINE, "avx512f", "avx512bw", "avx512vnni"), "avx2": _BASELINE}


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def instruction_sets() -> list[str]:
    """The fastest first. LLVM is asked because it compiles the kernels, and checks the system's support too."""
    features = binding.get_host_cpu_features()
    return [name for name, needed in _FEATURES.items() if all(features.get(feature) for feature in needed)]
