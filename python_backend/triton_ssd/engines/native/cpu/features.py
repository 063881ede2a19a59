"""Which kernels this CPU can run."""

from llvmlite import binding

HEAD_MULTIPLE = 64  # The kernels pad each head with zeros to this: the four vectors that `mix_values` spans.

_BASELINE = ("avx2", "fma", "f16c")
_FEATURES = {"avx512-vnni": (*_BASELINE, "avx512f", "avx512bw", "avx512vnni"), "avx2": _BASELINE}


def instruction_sets() -> list[str]:
    """The fastest first. LLVM is asked because it compiles the kernels, and checks the system's support too."""
    features = binding.get_host_cpu_features()
    return [name for name, needed in _FEATURES.items() if all(features.get(feature) for feature in needed)]
