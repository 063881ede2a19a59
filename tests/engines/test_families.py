"""What the families of the native engine read of a config and of the weights. test_native.py compares their logits."""

import inspect
import json
import re
import shutil

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PretrainedConfig,
)

from tests.support.adapters import beside, tokens_of, write_adapter
from tests.support.models import (
    CONTEXT,
    CPU_ONLY,
    END_TOKEN,
    NATIVE_FAMILIES,
    RECURRENT,
    TOKENS,
    all_logits,
    amend,
    edited,
    needs_transformers_5,
    oracle_logits,
    relative_error,
    write_model,
)
from tests.support.pipeline import decoder, plan
from tests.support.published import PUBLISHED
from tests.support.wrappers import WRAPPED, write_wrapped
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.architecture import Architecture, count_weights
from triton_ssd.engines.native.cpu.matrix import EXPERT, ROWS
from triton_ssd.engines.native.families import FAMILIES, WRAPPERS
from triton_ssd.engines.native.layers import Footprint
from triton_ssd.engines.native.rope import rotation_tables
from triton_ssd.engines.native.support import INERT_KEYS, SHARED_SWITCHES, missing_feature
from triton_ssd.text.chat.tokenizer import Tokenizer

SET_BY_TRANSFORMERS = {"auto_map", "position_embedding_type"}
UNCOUNTED = re.compile(r"\.(gate|router|shared_expert_gate|conv1d)\.|_bias$")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}


def test_every_family_has_a_tiny_model():
    assert {model_type for model_type, _ in NATIVE_FAMILIES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_no_key_that_a_class_reads_goes_unnoticed(tiny, family, monkeypatch):
    """One that it declares is noticed where it is not the default. Any other must be known by name."""
    config, read = AutoConfig.from_pretrained(tiny(family)), set()
    declared = {*inspect.signature(type(config)).parameters, *inspect.signature(PretrainedConfig).parameters}

    def noting(config, key, get=PretrainedConfig.__getattribute__):
        if "transformers/models/" in inspect.currentframe().f_back.f_code.co_filename:
            read.add(key)
        return get(config, key)

    def is_derived(key):
        """What a property reads is noted in its turn."""
        return hasattr(PretrainedConfig, key) or isinstance(getattr(type(config), key, None), property)

    monkeypatch.setattr(PretrainedConfig, "__getattribute__", noting)
    AutoModelForCausalLM.from_config(config)(torch.tensor([TOKENS[:3]]), use_cache=False)
    monkeypatch.undo()
    keys = (
        {config.attribute_map.get(key, key) for key in read if not key.startswith("_") and not is_derived(key)}
        - declared
        - SET_BY_TRANSFORMERS
    )
    assert "hidden_size" in read
    assert not {key for key in keys if not FAMILIES[config.model_type].reads(key)} - INERT_KEYS - {*SHARED_SWITCHES}


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_the_weights_are_counted_from_the_config(tiny, family):
    checkpoint = plan(tiny(family)).checkpoint
    stored = {name: each.shape for name, each in stored_tensors(checkpoint).items() if not UNCOUNTED.search(name)}
    if checkpoint.text_config.get("attention_k_eq_v"):  # A device loads that matrix for both.
        stored["values"] = stored["model.layers.1.self_attn.k_proj.weight"]
    assert count_weights(checkpoint.text_config).total == sum(
        np.prod(each) for each in stored.values() if len(each) > 1
    )


@pytest.mark.parametrize("family", RECURRENT)
def test_a_tiny_model_remembers_through_its_recurrent_layers_alone(tmp_path, family):
    """Otherwise no test would notice a stale state. Two convolutions reach back 6 tokens, and no attention is left."""
    folder = write_model(tmp_path, family, num_hidden_layers=2, layer_types=["linear_attention"] * 2)
    tokens, other = TOKENS[:100], (TOKENS[0] ^ 1, *TOKENS[1:100])
    logits, changed = all_logits(decoder(folder), tokens), all_logits(decoder(folder), other)
    assert relative_error(changed[-1], logits[-1]) > 1e-3
    assert relative_error(changed, oracle_logits(folder, other)) < 1e-5


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt-oss", {"swiglu_limit": 100.0}),
        ("gpt-oss", {"swiglu_alpha": 1.0}),
        ("gpt-oss", {"sliding_window": 8}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4-e", {"sliding_window": 7}),
        ("smollm3", {"no_rope_layers": [0, 1]}),
        ("smollm3", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5}),
        ("granite4", {"position_embedding_type": None}),
        ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.0}}),
        ("qwen3.5", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}}),
        ("qwen3-next", {"norm_topk_prob": True}),
    ],
)
def test_a_setting_moves_the_logits_as_it_moves_those_of_transformers(tiny, tmp_path, family, changes):
    folder = amend(shutil.copytree(tiny(family), tmp_path / "model") / "config.json", **changes)
    logits = all_logits(decoder(folder))
    assert relative_error(logits, oracle_logits(folder, TOKENS)) < 1e-5
    assert relative_error(logits, oracle_logits(tiny(family), TOKENS)) > 0.01


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "is_causal = False"),
        ("gemma4", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config with intermediate_size"),
        ("gemma4-e", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input = 200"),
        ("gemma4-e", {"num_kv_shared_layers": 5}, "num_kv_shared_layers = 5"),
        ("gemma4-moe", {"moe_intermediate_size": None}, "moe_intermediate_size = None"),
        ("qwen3-next", {"decoder_sparse_step": 2}, "decoder_sparse_step = 2"),
        ("qwen3-next", {"num_experts": 0}, "experts = 0"),
        ("smollm3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
    ],
)
def test_what_a_family_can_be_and_the_engine_cannot_is_named(tiny, tmp_path, family, changes, named):
    shutil.copy(tiny(family) / "config.json", tmp_path)
    checkpoint = Checkpoint("model", amend(tmp_path / "config.json", **changes))
    assert named in missing_feature(checkpoint, CONTEXT, on_gpu=False)


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_a_gpu_takes_the_families_that_it_has_kernels_for(tiny, family):
    obstacle = missing_feature(Checkpoint("model", tiny(family)), CONTEXT, on_gpu=True)
    assert obstacle.endswith("on a GPU") if family in CPU_ONLY else obstacle is None


@needs_transformers_5
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_as_it_is_published_runs_natively_and_has_the_size_in_its_name(tmp_path, name):
    config, billions = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(name, tmp_path)
    assert missing_feature(checkpoint, checkpoint.own_context, on_gpu=False) is None
    assert count_weights(checkpoint.text_config).total / 1e9 == pytest.approx(billions, rel=0.02)
    assert all(table.angles.isfinite().all() for table in rotation_tables(Architecture.read(checkpoint, 8)).values())


def test_a_window_is_kept_apart_unless_it_covers_the_context(tiny):
    checkpoint = Checkpoint("model", tiny("gemma4-e"))
    sliding, full = 2 * (2 * 2 * 12), 2 * 2 * 24  # The last two layers store nothing.
    assert Architecture.read(checkpoint, 7).footprint == Footprint(token=full, recent=sliding, lookback=5)
    assert Architecture.read(checkpoint, 6).footprint == Footprint(token=full + sliding)


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_family_runs_from_within_its_wrapper(tiny, tmp_path, wrapper):
    folder, expected = write_wrapped(tiny(WRAPPED[wrapper][0]), tmp_path / "wrapped", wrapper)
    further = {"mtp.fc.weight": torch.ones(2, 2), "mtp.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)}
    folder = edited(folder, tmp_path / "published", lambda tensors: tensors.update(further))
    assert relative_error(all_logits(decoder(folder)), expected) < 1e-5
    tokenizer = Tokenizer(find_model(str(folder), None, with_tokenizer=True))
    assert tokenizer.has_chat_template
    assert tokenizer.end_tokens == {END_TOKEN}


def test_every_wrapper_has_a_tiny_model():
    assert WRAPPED.keys() == WRAPPERS


def test_layers_that_share_kv_may_have_projections_for_it_all_the_same(tiny, tmp_path):
    def with_spares(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.4.self_attn.{name}.weight"] = 2 * tensors[f"model.layers.1.self_attn.{name}.weight"]

    folder = edited(tiny("gemma4-e"), tmp_path, with_spares)
    assert np.array_equal(all_logits(decoder(folder)), all_logits(decoder(tiny("gemma4-e"))))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3.5", ["q_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "up_proj"]),
        ("qwen3-next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]),
        ("gemma4", "all-linear"),  # One update reaches both keys and values.
        ("gemma4-e", ["k_proj", "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_input_gate"]),
        ("granite4", "all-linear"),
        ("gpt-oss", ["q_proj", "o_proj"]),
    ],
)
def test_an_adapter_is_merged_before_rows_are_rearranged(tiny, tmp_path, family, targets):
    expected = write_adapter(tiny(family), tmp_path / "adapter", target_modules=targets)
    both = beside(tiny(family), tmp_path / "adapter", tmp_path / "both")
    assert relative_error(all_logits(decoder(both), tokens_of()), expected) < 2e-5


def test_the_shares_of_qwen_are_renormalized_if_its_config_says_so(tiny):
    folder = tiny("qwen3-moe", norm_topk_prob=True)
    assert relative_error(all_logits(decoder(folder)), oracle_logits(folder, TOKENS)) < 1e-5


@pytest.mark.parametrize("family", ["mixtral", "qwen3.5-moe", "granite4-moe"])
def test_experts_may_be_stored_as_transformers_holds_them(tiny, tmp_path, family):
    def as_held(tensors):
        held = AutoModelForCausalLM.from_pretrained(tiny(family)).state_dict()
        assert held.keys() != tensors.keys()
        tensors.clear()
        tensors.update(held)

    assert np.array_equal(
        all_logits(decoder(edited(tiny(family), tmp_path, as_held))), all_logits(decoder(tiny(family)))
    )


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_pass_multiplies_each_expert_that_its_rows_choose_once_and_no_other(tiny, rows):
    folder = tiny("qwen3-moe", num_hidden_layers=1)
    reference = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS[:rows]]), output_router_logits=True)
    experts, counts = reference.router_logits[0].topk(3).indices.unique(return_counts=True)
    model = load_decoder(plan(folder))
    model.logits([Query(model.open(TOKENS[:rows]), (), rows)])
    (branch,) = model._model._model.layers[0].branches
    groups = [(group[EXPERT], group[ROWS]) for group in branch.buffers.routing.groups if group[ROWS]]
    assert groups == list(zip(experts.tolist(), counts.tolist(), strict=True))
