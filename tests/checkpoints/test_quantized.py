"""Quantized safetensors in the native engine. tests/ecosystem/test_quantizers.py has the writers of AWQ and GPTQ."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support.adapters import beside, tokens_of, write_adapter
from tests.support.models import TOKENS, all_logits, amend, edited, needs_transformers_5, oracle_logits, relative_error
from tests.support.pipeline import decoder, plan
from tests.support.quantized import (
    SCHEMES,
    packed,
    with_exact_activations,
    write_block_fp8,
    write_compressed,
    write_mxfp4,
)
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.tensors import deferred
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.engines.loading import load_decoder
from triton_ssd.errors import StartupError

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a matrix takes several reads."""
    monkeypatch.setattr(deferred, "_BLOCK_VALUES", 1)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_give_the_logits_of_transformers(tiny, tmp_path, scheme):
    folder = write_compressed(tiny(**SIZES), tmp_path / "model", scheme)
    expected = oracle_logits(with_exact_activations(folder, tmp_path / "oracle"), TOKENS)
    assert relative_error(all_logits(decoder(folder)), expected) < 2e-5
    assert 1e-3 < relative_error(expected, oracle_logits(tiny(**SIZES), TOKENS)) < 1
    assert plan(folder, "auto", "auto").dtype == "int8"


def test_each_module_has_the_scheme_that_names_it_also_where_projections_are_joined(tiny, tmp_path):
    mlp = {"targets": ["re:.*mlp.*proj"], **SCHEMES["w4a16-asymmetric"]}
    folder = write_compressed(tiny("phi4", **SIZES | {"intermediate_size": 160}), tmp_path, "fp8-block", mlp=mlp)
    assert relative_error(all_logits(decoder(folder)), oracle_logits(folder, TOKENS)) < 2e-5


def test_inputs_may_belong_to_groups_in_any_order(tiny, tmp_path):
    """Calibration in the order of the activations leaves such a file. Here, each two groups swap their scales."""

    def swap(tensors):
        for name in [name for name in tensors if name.endswith(("weight_scale", "weight_zero_point"))]:
            order = torch.arange(tensors[name].shape[1]) ^ 1
            tensors[name] = tensors[name][:, order]
            tensors[f"{name.rpartition('.')[0]}.weight_g_idx"] = order.repeat_interleave(32).int()

    folder = write_compressed(tiny(**SIZES), tmp_path / "plain", "w4a16-asymmetric")
    assert np.array_equal(all_logits(decoder(edited(folder, tmp_path / "swapped", swap))), all_logits(decoder(folder)))


@needs_transformers_5
@pytest.mark.parametrize(("family", "sizes"), [("llama", {}), ("qwen3-moe", {"moe_intermediate_size": 64})])
def test_fp8_in_blocks_gives_the_logits_of_transformers(tiny, tmp_path, family, sizes):
    folder = write_block_fp8(tiny(family, **SIZES | sizes), tmp_path)
    assert torch.float8_e4m3fn in {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}
    assert relative_error(all_logits(decoder(folder)), oracle_logits(folder, TOKENS)) < 2e-5


@needs_transformers_5
@pytest.mark.parametrize(
    ("family", "block", "suffixes"),
    [
        ("qwen3-next", (4, 8), ("_proj.weight", "in_proj_qkvz.weight", "in_proj_ba.weight")),  # Rows are reordered.
        ("gemma4-moe", (4, 4), ("experts.gate_up_proj", "experts.down_proj")),  # Experts are stacked.
        ("ministral3", None, ("_proj.weight",)),
    ],
)
def test_fp8_is_read_wherever_a_family_keeps_its_rows(tiny, tmp_path, family, block, suffixes):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def dequantize(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            weight = name.removesuffix("_scale_inv")
            tensors[weight] = Fp8Dequantize(None)._dequantize_one(stored[weight], tensors.pop(name))

    folder = write_block_fp8(tiny(family), tmp_path / "model", block, suffixes)
    stored = load_file(folder / "model.safetensors")
    quantized = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]
    assert all(any(name.endswith(suffix) for name in quantized) for suffix in suffixes)
    plain = shutil.copy(tiny(family) / "config.json", edited(folder, tmp_path / "plain", dequantize))
    assert relative_error(all_logits(decoder(folder)), oracle_logits(Path(plain).parent, TOKENS)) < 2e-5


@needs_transformers_5
def test_packed_integers_are_read_where_queries_alternate_with_their_gates(tiny, tmp_path):
    sizes = SIZES | {"num_hidden_layers": 3, "linear_value_head_dim": 16}
    folder = write_compressed(tiny("qwen3.5", **sizes), tmp_path, "w4a16")
    assert relative_error(all_logits(decoder(folder)), oracle_logits(folder, TOKENS)) < 2e-5


@needs_transformers_5
def test_mxfp4_gives_the_logits_of_what_transformers_unpacks(tiny, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def dequantize(tensors):
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
            tensors[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32)

    source = tiny("gpt-oss", hidden_size=96, intermediate_size=96)  # As published, the last projection is square.
    folder = write_mxfp4(source, tmp_path / "model")
    plain = shutil.copy(source / "config.json", edited(folder, tmp_path / "plain", dequantize))
    assert relative_error(all_logits(decoder(folder)), oracle_logits(Path(plain).parent, TOKENS)) < 2e-5
    assert max(len(tensor.shape) for tensor in stored_tensors(Checkpoint("model", folder)).values()) == 2


def test_mxfp4_without_its_scales_is_refused(tiny, tmp_path):
    folder = write_mxfp4(tiny("gpt-oss", hidden_size=96, intermediate_size=96), tmp_path / "model")
    edited(folder, tmp_path / "cut", lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(StartupError, match=r"does not store model.layers.1.mlp.experts.0.down_proj as"):
        load_decoder(plan(tmp_path / "cut"))


@needs_transformers_5
def test_a_towers_bounds_are_no_quantized_module(tiny, tmp_path):
    folder = write_block_fp8(tiny(**SIZES), tmp_path / "model")
    bounds = {f"model.audio_tower.q_proj.{name}": torch.tensor(1.0) for name in ("input_max", "output_min")}
    with_tower = edited(folder, tmp_path / "tower", lambda tensors: tensors.update(bounds))
    assert np.array_equal(all_logits(decoder(with_tower)), all_logits(decoder(folder)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([("awq", 4), *((form, bits) for form in ("gptq", "gptq_v2") for bits in (2, 3, 4, 8))]),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 2**16)),
    st.lists(st.integers(0, 96), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_any_rows_of_awq_and_gptq_are_the_levels_less_their_zero_times_their_scale(tmp_path_factory, form, sizes, rows):
    (layout, bits), (groups, outputs, seed), folder = form, sizes, tmp_path_factory.mktemp("packed")
    random, inputs, outputs = torch.Generator().manual_seed(seed), 32 * groups, 32 * outputs
    levels = torch.randint(2**bits, (inputs, outputs), generator=random)
    zeros = torch.randint(int(layout == "gptq"), 2**bits, (groups, outputs), generator=random)
    scales, group_of = torch.rand(groups, outputs, generator=random).half(), torch.arange(inputs) // 32
    if layout == "awq":
        order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        parts, config = {"qweight": packed(levels[:, order], 4), "qzeros": packed(zeros[:, order], 4)}, {}
    else:
        group_of, config = group_of[torch.randperm(inputs, generator=random)], {"checkpoint_format": layout}
        parts = {"qweight": packed(levels.T, bits).T, "qzeros": packed(zeros - int(layout == "gptq"), bits)}
        parts["g_idx"] = group_of.int()
    stored = {f"linear.{name}": part.contiguous() for name, part in (parts | {"scales": scales}).items()}
    save_file(stored, folder / "model.safetensors")
    quantization = {"quant_method": layout.removesuffix("_v2"), "bits": bits, **config}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    weight = stored_tensors(Checkpoint("packed", folder))["linear.weight"]
    expected, rows = ((levels - zeros[group_of]) * scales[group_of].float()).T, slice(rows[0] % 32, 32 + rows[1])
    assert torch.equal(weight[rows], expected[rows])


def test_biases_of_zeros_and_scales_for_kv_change_nothing(tiny, tmp_path):
    spare = {
        "model.layers.0.mlp.up_proj.bias": torch.zeros(100),
        "model.layers.0.self_attn.kv_scale": torch.tensor(2.0),
    }
    folder = edited(tiny(), tmp_path, lambda tensors: tensors.update(spare))
    assert np.array_equal(all_logits(decoder(folder)), all_logits(decoder(tiny())))


def test_an_adapter_is_merged_into_a_quantized_base(tiny, tmp_path):
    base = write_compressed(tiny(**SIZES), tmp_path / "base", "w4a16")
    plain = shutil.copytree(tiny(**SIZES), tmp_path / "plain")
    weights = {name: tensor.clone() for name, tensor in stored_tensors(Checkpoint("base", base)).items()}
    save_file(weights, plain / "model.safetensors")
    expected = write_adapter(plain, tmp_path / "adapter")
    both = beside(base, tmp_path / "adapter", tmp_path / "both")
    assert relative_error(all_logits(decoder(both), tokens_of()), expected) < 2e-5
    with pytest.raises(StartupError, match="only the native engine unpacks"):
        plan(both, "transformers")


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8", "compressed-tensors"])
def test_weights_without_their_scales_are_refused(tiny, tmp_path, method):
    name = "model.layers.0.mlp.up_proj.weight"
    edited(tiny(), tmp_path, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    amend(tmp_path / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(StartupError, match=r"does not store model.layers.0.mlp.up_proj as .* weight \[100, 48\]"):
        load_decoder(plan(tmp_path))


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with version = 'gemv'"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "format = 'gptq_p'"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation = 'hadamard'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_another_layout_is_not_taken_for_a_known_one(tiny, tmp_path, quantization, named):
    folder = amend(shutil.copytree(tiny(), tmp_path / "model") / "config.json", quantization_config=quantization)
    assert named in plan(folder, "auto").obstacle
