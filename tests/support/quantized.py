"""Quantized copies of a model, from the writers of compressed-tensors and of Transformers."""

import json
import shutil
from types import SimpleNamespace

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from tests.support.models import amend, edited

_TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
SCHEMES = {
    "fp8-tensor": {"weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}},
    "fp8-dynamic": {
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        "input_activations": {"type": "float", **_TOKENS},
    },
    "fp8-block": {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [64, 32]}},
    "w8a8": {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": _TOKENS},
    "w8a16": {"weights": {"num_bits": 8, "strategy": "channel"}},
    "w4a16": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}},
    "w4a16-asymmetric": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}},
}


@torch.no_grad()
def write_compressed(source, folder, scheme, **further_groups):
    model = AutoModelForCausalLM.from_pretrained(source)
    groups = {"all": {"targets": ["Linear"], **SCHEMES[scheme]}, **further_groups}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if name not in tied}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    return folder


def _observe(module):
    """Scales from the extremes of each block."""
    grid = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.unflatten(1, (grid[1], -1)).unflatten(0, (grid[0], -1))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))


def packed(fields, bits):
    """Each row as one long number, cut into words from its lowest bits on."""
    numbers = [sum(int(field) << bits * index for index, field in enumerate(row)) for row in fields]
    data = b"".join(number.to_bytes(len(fields[0]) * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(fields), -1)


def with_exact_activations(source, folder):
    """The same file of weights, for an oracle that would otherwise round the activations too."""
    config = json.loads((source / "config.json").read_bytes())["quantization_config"]
    for group in config["config_groups"].values():
        group["input_activations"] = None
    return amend(shutil.copytree(source, folder) / "config.json", quantization_config=config)


def write_block_fp8(source, folder, block=(32, 64), suffixes=("_proj.weight",)):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=["lm_head"])
    writer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(suffixes)]:
            tensors.update(writer.convert({name: [tensors[name]]}))

    return amend(edited(source, folder, quantize) / "config.json", quantization_config=config.to_dict())


def write_mxfp4(source, folder):
    """Random experts in the published layout of gpt-oss. Every byte is a valid pair of weights."""
    random = torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=random, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, generator=random, dtype=torch.uint8)

    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return amend(edited(source, folder, quantize) / "config.json", quantization_config=config)
