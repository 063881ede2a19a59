"""Unpacks quantized matrices into float32, some rows at a time.

Only weights are quantized here. What a checkpoint says about activations or KV served another engine's kernels.
AWQ and GPTQ are read by their layouts, since their libraries bring a compiler, kernels and pins of their own.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, Checkpoint
from triton_ssd.checkpoints.tensors.deferred import Deferred, Read, in_memory
from triton_ssd.checkpoints.tensors.packed import gptq_zeros, unpack_bits
from triton_ssd.errors import StartupError

_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>q?weight(_[a-z_]+)?|qzeros|scales|g_idx|(input|output|activation)_[a-z_]+)"
)
# One tensor may hold a part of all experts. Each expert's share of it goes by one of these names.
_STACK = re.compile(r"(?P<experts>.+\.experts)\.(?P<projection>gate_up_proj|down_proj)(?P<part>(_[a-z]+)*)")
_STACKED_PARTS = {"": "weight", "_scale_inv": "weight_scale_inv", "_blocks": "weight_packed", "_scales": "weight_scale"}
_FP4_LEVELS = torch.tensor([sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# The two floats of each byte, that of its low half first. Looking them up as one int64 is five times as fast.
_FP4_PAIRS = torch.cartesian_prod(_FP4_LEVELS, _FP4_LEVELS).flip(1).view(torch.int64).flatten()
_MX_BLOCK = 32  # inputs that share a scale
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies among a word's nibbles
_BY_GROUP = ("weight_scale", "weight_zero_point")  # the parts with a column for each group of inputs

Parts = dict[str, Tensor]  # of one module, by the last part of their names


class _Matrix(NamedTuple):
    outputs: int
    inputs: int
    read: Read
    multiple: int = 32  # A read starts at a multiple of this many rows, and ends at one or with the matrix.


def unpacked(checkpoint: Checkpoint, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, with one `weight` in the place of each quantized module's parts."""
    if not (config := checkpoint.quantization):
        return stored
    tensors = {}
    modules: dict[str, Parts] = {}
    for name, tensor in _unstacked(stored):
        if match := _PART.fullmatch(name):
            modules.setdefault(match["module"], {})[match["part"]] = tensor
        else:
            tensors[name] = tensor
    for module, parts in modules.items():
        if _is_plain(parts):
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            continue
        try:
            matrix = _METHODS[config["quant_method"]](config, module, parts)
        except (KeyError, ValueError) as error:
            found = ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in parts.items())
            cause = f"{checkpoint.name} does not store {module} as its quantization_config says. It has {found}."
            raise StartupError(cause, DOWNLOAD_AGAIN) from error
        tensors[f"{module}.weight"] = Deferred.of(matrix[:2], torch.float32, partial(_read_aligned, matrix))
    return tensors


def _unstacked(stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each quantized expert becomes a module of its own, so that no read unpacks a whole stack."""
    for name, tensor in stored.items():
        match = _STACK.fullmatch(name)
        if not match or match["part"] not in _STACKED_PARTS or (not match["part"] and tensor.dtype.itemsize > 1):
            yield name, tensor
            continue
        for index in range(len(tensor)):
            yield f"{match['experts']}.{index}.{match['projection']}.{_STACKED_PARTS[match['part']]}", tensor[index]


def _is_plain(parts: Parts) -> bool:
    """Gemma 4's towers have modules that hold nothing but bounds for their inputs and outputs."""
    if parts.keys() == {"weight"}:
        return parts["weight"].dtype.itemsize > 1
    return all(part.startswith(("input_", "output_")) for part in parts)


def _read_aligned(matrix: _Matrix, rows: slice) -> Tensor:
    first = rows.start // matrix.multiple * matrix.multiple
    last = min(matrix.outputs, math.ceil(rows.stop / matrix.multiple) * matrix.multiple)
    return matrix.read(slice(first, last))[rows.start - first : rows.stop - first]


def _scaled(rows: slice, numerator: int, denominator: int) -> slice:
    """The entries for these rows, in a tensor that has `numerator` entries for every `denominator` rows."""
    return slice(rows.start * numerator // denominator, math.ceil(rows.stop * numerator / denominator))


def _fp8(config: dict[str, Any], module: str, parts: Parts) -> _Matrix:
    """There is one scale for the matrix, for each output, or for each block. `weight_scale_inv` too is a factor."""
    weight, scale = parts["weight"], parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"]
    outputs, inputs = weight.shape
    height, width = config.get("weight_block_size") or (1 if len(scale) == outputs else outputs, inputs)
    grid = math.ceil(outputs / height), math.ceil(inputs / width)
    if math.prod(scale.shape) != math.prod(grid):
        raise ValueError("the scales do not fit")

    def read(rows: slice) -> Tensor:
        scales = scale.float().view(grid)[torch.arange(rows.start, rows.stop) // height]
        return weight[rows].float() * scales.repeat_interleave(width, dim=1)[:, :inputs]

    return _Matrix(outputs, inputs, read, multiple=1)


def _mxfp4(config: dict[str, Any], module: str, parts: Parts) -> _Matrix:
    """Floats of four bits, as [output, block, byte]. A block's scale is 2 ** (its stored exponent - 127)."""
    packed, exponents = parts["weight_packed"], parts["weight_scale"]
    outputs, blocks = exponents.shape
    if packed.shape != (outputs, blocks, _MX_BLOCK // 2) or {packed.dtype, exponents.dtype} != {torch.uint8}:
        raise ValueError("the parts do not fit")

    def read(rows: slice) -> Tensor:
        pairs = _FP4_PAIRS.index_select(0, packed[rows].flatten().int())
        levels = pairs.view(torch.float32).view(-1, blocks, _MX_BLOCK)
        return levels.mul_(torch.exp2(exponents[rows].float() - 127)[..., None]).flatten(1)

    return _Matrix(outputs, blocks * _MX_BLOCK, read, multiple=1)


def _awq(config: dict[str, Any], module: str, parts: Parts) -> _Matrix:
    """`qweight` is [input, output / 8], `qzeros` [group, output / 8] and `scales` [group, output]."""
    words, zero_words, scales = parts["qweight"], parts["qzeros"], parts["scales"]
    groups, outputs = scales.shape
    inputs = len(words)
    if words.shape[1] * 8 != outputs or inputs % groups:
        raise ValueError("the parts do not fit")

    def levels(packed: Tensor, rows: slice) -> Tensor:
        nibbles: Tensor = unpack_bits(packed[:, _scaled(rows, 1, 8)], 4).unflatten(1, (-1, 8))
        return nibbles[..., _AWQ_ORDER].view(groups, -1, rows.stop - rows.start).float()

    def read(rows: slice) -> Tensor:
        steps: Tensor = levels(words, rows).sub_(levels(zero_words, rows))
        return steps.mul_(scales[:, None, rows]).flatten(0, 1).T

    return _Matrix(outputs, inputs, read)


def _gptq(config: dict[str, Any], module: str, parts: Parts) -> _Matrix:
    """`qweight` is [input * bits / 32, output], `qzeros` [group, output * bits / 32] and `scales` [group, output]."""
    words, zero_words, scales = parts["qweight"], parts["qzeros"], parts["scales"]
    outputs = scales.shape[1]
    bits = zero_words.shape[1] * 32 // outputs  # A module may have its own.
    if bits not in (2, 3, 4, 8) or words.shape[1] != outputs:
        raise ValueError("the parts do not fit")
    inputs = len(words) * 32 // bits

    def read(rows: slice) -> Tensor:
        groups = parts["g_idx"].long() if "g_idx" in parts else torch.arange(inputs) * len(scales) // inputs
        columns = _scaled(rows, bits, 32)
        zeros = gptq_zeros(config, module, zero_words[:, columns], bits, columns.start)
        return unpack_bits(words[:, rows].T, bits).float().sub_(zeros.T[:, groups]).mul_(scales[:, rows].T[:, groups])

    return _Matrix(outputs, inputs, read)


def _compressed_tensors(config: dict[str, Any], module: str, parts: Parts) -> _Matrix:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group = _group_of(module, config["config_groups"].values())
    # The library no longer reads `weight_g_idx`, which names each input's group. So each input becomes a group.
    regrouped = {"group_size": 1} if "weight_g_idx" in parts else {}
    scheme = QuantizationScheme(targets=[module], weights=group["weights"] | {"actorder": None} | regrouped)
    compressor = BaseCompressor.get_value_from_registry(group.get("format") or config["format"])
    outputs, inputs = _compressed_shape(parts)
    height = (group["weights"].get("block_structure") or [1])[0]
    bits = group["weights"]["num_bits"]
    if "weight_scale" not in parts:
        raise ValueError("it has no scale")

    def rows_of(part: str, rows: slice) -> Tensor:
        """That part as it would be if the matrix had only these rows."""
        if part == "weight_shape":
            return torch.tensor([rows.stop - rows.start, inputs])
        if part == "weight_zero_point" and "weight_packed" in parts:
            rows = _scaled(rows, bits, 32)
        elif part != "weight":
            rows = _scaled(rows, 1, height)
        tensor = in_memory(parts[part] if len(parts[part]) == 1 else parts[part][rows])
        if part.endswith("scale"):
            tensor = tensor.float()
        return tensor[:, parts["weight_g_idx"].long()] if "weight_g_idx" in parts and part in _BY_GROUP else tensor

    def read(rows: slice) -> Tensor:
        state = {part: rows_of(part, rows) for part in parts if part.startswith("weight") and part != "weight_g_idx"}
        weight: Tensor = compressor.decompress(state, scheme)["weight"]
        return weight.float()

    return _Matrix(outputs, inputs, read, multiple=math.lcm(32, height))


def _compressed_shape(parts: Parts) -> list[int]:
    if "weight_shape" in parts:
        return parts["weight_shape"].tolist()
    if "weight_packed" in parts:  # floats of four bits
        return [len(parts["weight_packed"]), 2 * parts["weight_packed"].shape[1]]
    return list(parts["weight"].shape)


def _group_of(module: str, groups: Any) -> dict[str, Any]:
    """The config group for a module. Its name, or a pattern for it, wins over its class."""
    kind = "Embedding" if "embed_tokens" in module else "Linear"
    quantized = [group for group in groups if group.get("weights")]
    by_name = [group for group in quantized if any(_matches(target, module) for target in group["targets"])]
    by_class = [group for group in quantized if kind in group["targets"]]
    if not (found := by_name or by_class):
        raise KeyError(module)
    return dict(found[0])


def _matches(target: str, module: str) -> bool:
    return bool(re.match(target.removeprefix("re:"), module)) if target.startswith("re:") else target == module


_METHODS: dict[str, Callable[[dict[str, Any], str, Parts], _Matrix]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
}
