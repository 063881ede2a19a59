"""GGUF files of the families whose layers are not all Llama's."""

from functools import cache

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.gguf_checks import assert_same_model, found, setting
from tests.support.gguf_files import write_gguf
from tests.support.gguf_sources import AS_RELEASED, with_predictor
from tests.support.models import RECURRENT, edited, needs_transformers_5, write_model
from triton_ssd.checkpoints.tensors.deferred import Deferred, in_memory
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.errors import StartupError

pytestmark = needs_transformers_5

FAMILIES = ["smollm3", "granite4", "granite4-moe", "ministral3", "gemma4", "gemma4-moe", "gemma4-e", "gpt-oss"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    @cache
    def folder(family):
        return write_model(tmp_path_factory.mktemp(family), family, **AS_RELEASED.get(family, {}))

    return folder


def rounded(tensor, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.contiguous().numpy(), kind), kind))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unquantized_file_is_the_model_that_it_was_made_from(released, tmp_path, family):
    assert_same_model(write_gguf(released(family), tmp_path / "model.gguf"), released(family))


@pytest.mark.parametrize("family", RECURRENT)
def test_a_hybrid_is_read_without_its_layer_that_predicts_a_further_token(released, tmp_path, family):
    file = write_gguf(with_predictor(released(family), tmp_path / "source"), tmp_path / "model.gguf")
    assert "blk.3.nextn.eh_proj.weight" in (tensor.name for tensor in gguf.GGUFReader(file).tensors)
    assert_same_model(file, released(family))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-e"])
def test_fused_attention_is_taken_apart_by_each_layers_own_sizes(released, tmp_path, family):
    assert_same_model(write_gguf(released(family), tmp_path / "model.gguf", fused=True), released(family))


def test_an_earlier_file_of_qwen_3_5_has_a_period_for_its_layers_and_their_inputs_apart(tiny, tmp_path):
    change = setting(**{"attention.recurrent_layers": None, "full_attention_interval": 2})
    assert_same_model(write_gguf(tiny("qwen3.5"), tmp_path / "model.gguf", amend=change, merged=False), tiny("qwen3.5"))


def test_an_earlier_file_of_qwen_3_next_has_the_inputs_as_transformers_has(released, tmp_path):
    def change(writer):
        for name, tensor in load_file(released("qwen3-next") / "model.safetensors").items():
            if "in_proj_qkvz" in name:
                layer = f"blk.{name.split('.')[2]}"
                del writer.tensors[0][f"{layer}.attn_qkv.weight"], writer.tensors[0][f"{layer}.attn_gate.weight"]
                writer.add_tensor(f"{layer}.ssm_in.weight", tensor.numpy())

    assert_same_model(write_gguf(released("qwen3-next"), tmp_path / "model.gguf", amend=change), released("qwen3-next"))


def test_an_earlier_file_of_smollm3_leaves_every_fourth_layer_unturned(tmp_path):
    source = write_model(tmp_path / "source", "smollm3", num_hidden_layers=4, no_rope_layer_interval=4)
    change = setting(**{"attention.rope_pattern": None})
    assert_same_model(write_gguf(source, tmp_path / "model.gguf", amend=change), source)


def test_an_earlier_file_of_gpt_oss_does_not_say_that_its_ramp_is_not_rounded(tiny, tmp_path):
    source = tiny("gpt-oss", rope_theta=100.0, **AS_RELEASED["gpt-oss"])  # With this base, the ramp spans some pairs.
    change = setting(**{"rope.scaling.yarn_truncate": None})
    assert_same_model(write_gguf(source, tmp_path / "model.gguf", amend=change), source)


def test_the_experts_of_gpt_oss_are_unpacked_from_mxfp4(tiny, tmp_path):
    def round_experts(tensors):
        tensors |= {name: rounded(each.mT, "MXFP4").mT.contiguous() for name, each in tensors.items() if each.ndim == 3}

    source = tiny("gpt-oss", hidden_size=64, intermediate_size=96, **AS_RELEASED["gpt-oss"])
    file = write_gguf(source, tmp_path / "model.gguf", "MXFP4")
    assert_same_model(file, edited(source, tmp_path / "rounded", round_experts))


@pytest.mark.parametrize("size", [64, 16])
def test_the_embeddings_of_layers_are_unpacked_also_where_a_block_spans_two_layers(tmp_path, size):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    source = write_model(tmp_path / "source", "gemma4-e", hidden_size_per_layer_input=size, **layers)
    name = "model.embed_tokens_per_layer.weight"
    stored = stored_tensors(found(write_gguf(source, tmp_path / "model.gguf", "Q8_0")))
    assert torch.equal(stored[name], rounded(load_file(source / "model.safetensors")[name], "Q8_0"))


def test_any_rows_of_a_quantized_hybrid_are_read_alone_and_in_their_original_order(tiny, tmp_path):
    """A block of out_proj spans two value heads, so its columns can only be reordered once they are unpacked."""
    source = tiny("qwen3.5", hidden_size=64, linear_value_head_dim=16)
    stored = stored_tensors(found(write_gguf(source, tmp_path / "model.gguf", "Q8_0")))
    original = load_file(source / "model.safetensors")
    assert stored.keys() == original.keys()
    assert all(isinstance(tensor, Deferred) for tensor in stored.values())

    @settings(max_examples=150, deadline=None, derandomize=True)
    @given(st.sampled_from(sorted(name for name in stored if "linear_attn" in name)), st.data())
    def check(name, data):
        start = data.draw(st.integers(0, len(stored[name]) - 1))
        rows = slice(start, data.draw(st.integers(start + 1, len(stored[name]))))
        torch.testing.assert_close(in_memory(stored[name][rows]), original[name][rows], atol=0.004, rtol=0)

    check()


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3.5", "attention.recurrent_layers", [True, False]),
        ("qwen3.5", "attention.head_count_kv", [0, 2, 0]),
        ("qwen3.5", "block_count", 2**30),
        ("qwen3.5", "ssm.time_step_rank", 5),
        ("qwen3.5", "prism.hadamard.version", 1),
        ("qwen3.5-moe", "expert_gating_func", 2),
        ("gemma4", "attention.sliding_window_pattern", [False, True]),
        ("gemma4", "rope.dimension_count", 6),
        ("gemma4", "rope.dimension_count_swa", 6),
        ("gemma4", "rope.scaling.factor", 2.0),
        ("gemma4-e", "attention.head_count_kv", [2, 1, 2, 2, 1]),
        ("gemma4-e", "attention.kv_source_map", [0] * 5),
        ("gemma4-e", "feed_forward_length", [100, 100, 200, 200, 200]),
        ("gpt-oss", "rope.freq_base_swa", 10.0),
        ("gpt-oss", "swiglu_clamp_exp", 3.0),
    ],
)
def test_a_setting_that_the_family_cannot_have_is_refused_by_name(tiny, tmp_path, family, key, value):
    with pytest.raises(StartupError, match=f"has {key} = .*not supported"):
        found(write_gguf(tiny(family), tmp_path / "model.gguf", amend=setting(**{key: value})))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("rope_freqs.weight", [1.0] * 3 + [8.0] * 9, r"has rope_freqs.weight = \[1.0, "),
        ("blk.0.ffn_up_exps.scale", [1.0] * 6, "has the tensor blk.0.ffn_up_exps.scale"),
        ("blk.0.ssm_a", [1.0], "has the tensor blk.0.ssm_a"),
    ],
)
def test_a_tensor_that_gemma_4_cannot_have_is_refused_by_name(tiny, tmp_path, name, values, message):
    def change(writer):
        writer.tensors[0].pop(name, None)
        writer.add_tensor(name, np.array(values, np.float32))

    with pytest.raises(StartupError, match=message):
        found(write_gguf(tiny("gemma4-moe"), tmp_path / "model.gguf", amend=change))
