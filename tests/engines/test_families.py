"""What the families of the native engine read of a config, and what mixtures of experts read of their weights."""

import inspect
import json

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    PretrainedConfig,
)

from tests.support.models import NATIVE_FAMILIES, TOKENS, all_logits, edited, oracle_logits, relative_error
from tests.support.pipeline import decoder, plan
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.engines.decoder import Query
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.native.architecture import count_weights
from triton_ssd.engines.native.cpu.matrix import EXPERT, ROWS
from triton_ssd.engines.native.families import FAMILIES
from triton_ssd.engines.native.support import INERT_KEYS, SHARED_SWITCHES

SET_BY_TRANSFORMERS = {"auto_map", "position_embedding_type"}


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

    monkeypatch.setattr(PretrainedConfig, "__getattribute__", noting)
    AutoModelForCausalLM.from_config(config)(torch.tensor([TOKENS[:3]]), use_cache=False)
    monkeypatch.undo()
    keys = (
        {key for key in read if not key.startswith("_") and not hasattr(PretrainedConfig, key)}
        - declared
        - SET_BY_TRANSFORMERS
    )
    assert "hidden_size" in read
    assert not {key for key in keys if not FAMILIES[config.model_type].reads(key)} - INERT_KEYS - {*SHARED_SWITCHES}


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_the_weights_are_counted_from_the_config(tiny, family):
    checkpoint = plan(tiny(family)).checkpoint
    matrices = [each.shape for name, each in stored_tensors(checkpoint).items() if len(each.shape) > 1]
    routers = 2 * 48 * checkpoint.text_config.get("num_local_experts", checkpoint.text_config.get("num_experts", 0))
    assert count_weights(checkpoint.text_config).total == sum(map(np.prod, matrices)) - routers


def test_gemma_3_runs_without_its_tower_for_images(tiny, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = json.loads((tiny("gemma3") / "config.json").read_bytes()) | {"tie_word_embeddings": True}
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4)
    model = Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(AutoModelForCausalLM.from_pretrained(tiny("gemma3")).model.state_dict())
    model.save_pretrained(tmp_path)
    assert relative_error(all_logits(decoder(tmp_path)), oracle_logits(tmp_path, TOKENS)) < 1e-5


def test_the_shares_of_qwen_are_renormalized_if_its_config_says_so(tiny):
    folder = tiny("qwen3-moe", norm_topk_prob=True)
    assert relative_error(all_logits(decoder(folder)), oracle_logits(folder, TOKENS)) < 1e-5


def test_experts_may_be_stored_as_transformers_holds_them(tiny, tmp_path):
    def as_held(tensors):
        tensors.clear()
        tensors.update(AutoModelForCausalLM.from_pretrained(tiny("mixtral")).state_dict())

    assert np.array_equal(
        all_logits(decoder(edited(tiny("mixtral"), tmp_path, as_held))), all_logits(decoder(tiny("mixtral")))
    )


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_pass_multiplies_each_expert_that_its_rows_choose_once_and_no_other(tiny, rows):
    folder = tiny("qwen3-moe", num_hidden_layers=1)
    reference = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS[:rows]]), output_router_logits=True)
    experts, counts = reference.router_logits[0].topk(3).indices.unique(return_counts=True)
    model = load_decoder(plan(folder))
    model.logits([Query(model.open(TOKENS[:rows]), (), rows)])
    groups = [(group[EXPERT], group[ROWS]) for group in model._model._buffers.routing.groups if group[ROWS]]
    assert groups == list(zip(experts.tolist(), counts.tolist(), strict=True))
