"""Which schemes of a `quantization_config` we can unpack. `tensors/quantized.py` does it."""

import re
from collections.abc import Iterator
from typing import Any

_COMPRESSED = ("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
_GPTQ_FORMATS = ("gptq", "gptq_v2")

# By `quant_method`: the options that change the layout, with their values that we know. Any may be left out.
_LAYOUTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "compressed-tensors": {"format": (*_COMPRESSED, "mixed-precision"), "transform_config": ()},
    "fp8": {"fmt": ("e4m3",), "scale_fmt": ("float",)},
    "fbgemm_fp8": {},
    "mxfp4": {},
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",)},
    "gptq": {
        "bits": (2, 3, 4, 8),
        "checkpoint_format": _GPTQ_FORMATS,
        "format": _GPTQ_FORMATS,
        "pack_dtype": ("int32",),
        "is_marlin_format": (),
        "adapter": (),
        "rotation": (),
    },
}


def unreadable_scheme(quantization: dict[str, Any]) -> str | None:
    if not quantization:
        return None
    if (method := quantization.get("quant_method")) not in tuple(_LAYOUTS):
        return f"quant_method = {method!r:.60}"
    for key, value, known in _options(method, quantization):
        if value and (value.lower() if isinstance(value, str) else value) not in known:
            return f"{method} with {key} = {value!r:.60}"
    return None


def gptqmodel_release(quantization: dict[str, Any]) -> tuple[int, ...] | None:
    return _release_in(str((quantization.get("meta") or {}).get("quantizer")))


def _release_in(text: str) -> tuple[int, ...] | None:
    found = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", text, re.IGNORECASE)
    return tuple(map(int, found.groups())) if found else None


def is_gptq_v2(quantization: dict[str, Any]) -> bool:
    """Whether the zeros are stored as they are. The first format stores them lowered."""
    return "gptq_v2" in (quantization.get("checkpoint_format"), quantization.get("format"))


def lowers_by_word(release: tuple[int, ...] | None) -> bool:
    """Whether that GPTQModel has its own way to store 3-bit zeros. AutoGPTQ and later releases lower each by one."""
    return release is not None and release < (7,)


def misread_by(quantization: dict[str, Any], installed: str) -> str | None:
    """What Transformers would load with that version of GPTQModel, and get wrong."""
    if quantization.get("rotation"):
        return "its rotation"
    reader, writer = _release_in(f"gptqmodel:{installed}"), gptqmodel_release(quantization)
    has_lowered_3_bits = quantization.get("bits") == 3 and not is_gptq_v2(quantization)
    if has_lowered_3_bits and lowers_by_word(reader) != lowers_by_word(writer):
        return "its 3-bit zeros"
    return None


def _options(method: str, quantization: dict[str, Any]) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    for key, known in _LAYOUTS[method].items():
        yield key, quantization.get(key), known
    for group in (quantization.get("config_groups") or {}).values():
        yield "format", group.get("format") if isinstance(group, dict) else None, _COMPRESSED
    yield "sparsity", (quantization.get("sparsity_config") or {}).get("format"), ("dense",)
