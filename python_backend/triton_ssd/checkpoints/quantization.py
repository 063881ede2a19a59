"""Which schemes of a `quantization_config` we can unpack. `tensors/quantized.py` does it."""

from collections.abc import Iterator
from typing import Any

_COMPRESSED = ("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
_GPTQ_FORMATS = ("gptq", "gptq_v2")

# By `quant_method`: the options that change the layout, with their values that we know. Any may be left out.
_LAYOUTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "compressed-tensors": {"format": (*_COMPRESSED, "mixed-precision"), "transform_config": ()},
    "fp8": {"fmt": ("e4m3",), "scale_fmt": ("float",)},
    "fbgemm_fp8": {},
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",)},
    "gptq": {
        "bits": (2, 3, 4, 8),
        "checkpoint_format": _GPTQ_FORMATS,
        "format": _GPTQ_FORMATS,
        "pack_dtype": ("int32",),
        "is_marlin_format": (),
        "adapter": (),
    },
}


def unreadable_scheme(quantization: dict[str, Any]) -> str | None:
    """What we do not know of it, if anything."""
    if not quantization:
        return None
    if (method := quantization.get("quant_method")) not in tuple(_LAYOUTS):
        return f"quant_method = {method!r:.60}"
    for key, value, known in _options(method, quantization):
        if value and (value.lower() if isinstance(value, str) else value) not in known:
            return f"{method} with {key} = {value!r:.60}"
    return None


def _options(method: str, quantization: dict[str, Any]) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    for key, known in _LAYOUTS[method].items():
        yield key, quantization.get(key), known
    for group in (quantization.get("config_groups") or {}).values():
        yield "format", group.get("format") if isinstance(group, dict) else None, _COMPRESSED
    yield "sparsity", (quantization.get("sparsity_config") or {}).get("format"), ("dense",)
