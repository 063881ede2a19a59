"""The native decoder's logits."""

import json
import shutil
from dataclasses import replace
from itertools import cycle, islice, product

import numpy as np
import pytest
import torch

from benchmarks.quality import Q4_0, measure_quality
from tests.support.models import (
    MIXTURES,
    NATIVE_FAMILIES,
    TOKENS,
    all_logits,
    amend,
    edited,
    needs_transformers_5,
    oracle_logits,
    relative_error,
)
from tests.support.pipeline import decoder, plan
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.cpu.formats import FLOATS, WeightFormat
from triton_ssd.engines.native.cpu.model import CpuModel
from triton_ssd.engines.planning.devices import Cores, Machine, Placement
from triton_ssd.errors import StartupError

# In Transformers, noise of 1% on the weights moves these tiny models' logits at least 1.8 times as far as Llama's.
SENSITIVE = ("qwen3.5-moe", "qwen3-next", "gemma4-e")


def adding(*names):
    return lambda tensors: tensors.update({name: torch.ones(3) for name in names})


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.06), ("int8", 0.08), ("int4", 0.5)]
)
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_logits_are_those_of_transformers(tiny, tmp_path, family, dtype, tolerance):
    folder = tiny(family)
    if (family, dtype) == ("gpt-oss", "float16"):  # In Transformers too, that rounding swaps an early token's expert.
        folder = edited(folder, tmp_path, lambda all: all.update({name: all[name].half() for name in all}))
    if family in SENSITIVE and dtype in ("int8", "int4"):
        tolerance *= 1.8
    logits = all_logits(decoder(folder, dtype=dtype))
    errors = relative_error(logits, expected := oracle_logits(folder, TOKENS))
    if family in MIXTURES and dtype != "float32":  # In a few rows, a rounding decides between two experts.
        errors = np.quantile(list(map(relative_error, logits, expected)), 0.75)
    assert errors < tolerance


def test_a_long_prompt_is_read_in_several_passes(tiny, monkeypatch):
    monkeypatch.setattr(CpuModel, "max_rows", 40)
    model = decoder(tiny("mistral"))
    context = model.open(TOKENS)
    (logits,) = model.logits([Query(context, (), 2)])
    context.close()
    assert relative_error(logits, oracle_logits(tiny("mistral"), TOKENS)[-2:]) < 1e-5


def test_shards_load_like_one_file(tiny):
    sharded = tiny(shard_size="40KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert np.array_equal(all_logits(decoder(sharded)), all_logits(decoder(tiny())))


@needs_transformers_5
def test_the_config_spelling_of_transformers_4_means_the_same(tiny, tmp_path):
    shutil.copytree(tiny("llama3-rope"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(all_logits(decoder(tmp_path)), all_logits(decoder(tiny("llama3-rope"))))


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_single_file_wins_over_a_stale_index_as_in_transformers(tiny, tmp_path, engine):
    shutil.copytree(tiny(seed=1, shard_size="40KB"), tmp_path, dirs_exist_ok=True)
    shutil.copy(tiny() / "model.safetensors", tmp_path)
    assert relative_error(all_logits(decoder(tmp_path, engine)), oracle_logits(tiny(), TOKENS)) < 1e-5


def test_a_tied_pair_may_be_stored_as_the_head(tiny, tmp_path):
    edited(tiny("smollm2"), tmp_path, lambda all: all.update({"lm_head.weight": all.pop("model.embed_tokens.weight")}))
    assert np.array_equal(all_logits(decoder(tmp_path)), all_logits(decoder(tiny("smollm2"))))


def test_transformers_skips_tensors_that_are_no_part_of_the_decoder(tiny, tmp_path):
    harmless = "v_head.summary.weight", "model.layers.0.self_attn.masked_bias", "model.layers.2.eh_proj.weight"
    folder = edited(tiny(num_nextn_predict_layers=1), tmp_path, adding(*harmless))
    assert relative_error(all_logits(decoder(folder, "transformers")), oracle_logits(tiny(), TOKENS)) < 1e-5


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_stored_head_wins_over_tying(tiny, tmp_path, engine):
    tied = amend(shutil.copytree(tiny(), tmp_path / "tied") / "config.json", tie_word_embeddings=True)
    assert relative_error(all_logits(decoder(tied, engine)), oracle_logits(tiny(), TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("engine", "edit", "message"),
    [
        ("native", lambda tensors: tensors.pop("model.norm.weight"), r"norm.weight of shape \[48\], but has none"),
        ("native", lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"but has \[3\]"),
        ("native", lambda tensors: tensors.update({"model.gate": torch.ones(3)}), "does not account for: gate"),
        ("transformers", lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        ("transformers", adding("model.layers.2.mlp.up_proj.weight"), "does not account for: model.layers.2"),
        ("transformers", adding("model.layers.0.mlp.up_proj.bias"), "does not account for: .*up_proj.bias"),
        ("transformers", adding("model.layers.0.mlp.up_proj.weight_scale"), "does not account for: .*weight_scale"),
        ("transformers", adding("model.layers.0.self_attn.q_norm.weight"), "does not account for: .*q_norm"),
        ("transformers", adding("lm_head.bias"), "does not account for: lm_head.bias"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tiny, tmp_path, engine, edit, message):
    with pytest.raises(StartupError, match=message):
        load_decoder(plan(edited(tiny(), tmp_path, edit), engine))


@pytest.mark.parametrize("dtype", ["float32", "int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "granite-moe", "gemma4-e", "gpt-oss", "qwen3-next"])
def test_a_nan_reaches_the_logits_of_its_own_sequence_only(tiny, tmp_path, family, dtype):
    edited(tiny(family), tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(np.nan))
    model = decoder(tmp_path, dtype=dtype)
    spoiled, clean = model.logits([Query(model.open((1, 9, 2)), ()), Query(model.open((1, 8, 2)), ())])
    assert np.isnan(spoiled).all()
    assert np.isfinite(clean).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stored", [WeightFormat.BFLOAT16, WeightFormat.FLOAT16])
def test_weights_of_16_bits_stay_as_they_are_stored_and_lose_nothing(tiny, tmp_path, stored, dtype):
    edited(tiny(), tmp_path, lambda all: all.update({name: all[name].to(FLOATS[stored]) for name in all}))
    model = load_decoder(plan(tmp_path, dtype=dtype))
    assert model._model._model.layers[0].branches[0].down.format == model._model._head.matrix.format == stored
    assert relative_error(all_logits(model), oracle_logits(tmp_path, TOKENS)) < (1e-5 if dtype == "float32" else 2e-3)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *product(["gemma3", "mistral", "qwen3", "qwen3-moe"], ["int4", "int8", "bfloat16", "float16", "float32"]),
        *product(["gemma4-moe", "gemma4-e", "gpt-oss", "qwen3-next"], ["int8", "float32"]),
    ],
)
class TestARowIsReproducibleBitForBit:
    @pytest.fixture
    def model(self, tiny, family, dtype):
        return decoder(tiny(family), dtype=dtype)

    @pytest.mark.parametrize("threads", [2, 7])
    def test_on_more_threads(self, model, tiny, family, dtype, threads):
        cores = tuple(islice(cycle(Machine.detect().cores), threads))
        threaded = load_decoder(replace(plan(tiny(family), dtype=dtype), placement=Placement(Cores(cores))))
        assert all(np.array_equal(all_logits(threaded), all_logits(model)) for _ in range(8))

    @pytest.mark.parametrize("chunk", [1, 3, 8, 9, 70])
    def test_in_chunks_of_any_size(self, model, chunk):
        context, rows = model.open(TOKENS[:1]), [all_logits(model, TOKENS[:1])]
        for start in range(1, len(TOKENS), chunk):
            part = TOKENS[start : start + chunk]
            rows += model.logits([Query(context, part, len(part))])
            context.commit(part)
        context.close()
        assert np.array_equal(np.concatenate(rows), all_logits(model))

    def test_on_a_prefix_that_another_sequence_left(self, model):
        expected, first = all_logits(model)[100:], model.open((*TOKENS[:70], 1, 2, 3), "two turns")
        model.logits([Query(first, (), 0)])
        first.commit(())
        first.close()
        second = model.open((), "two turns")
        reused = second.reuse(TOKENS)
        second.commit(TOKENS[reused:])
        (logits,) = model.logits([Query(second, (), 50)])
        second.close()
        assert reused == 64
        assert np.array_equal(logits, expected)

    def test_among_other_rows_and_in_scattered_slots(self, model):
        context, neighbour, rows = model.open(TOKENS[:5]), model.open((7,)), []
        for start in range(5, 100, 5):
            winner = TOKENS[start : start + 5]
            queries = [Query(context, (1, 2, 3)), Query(neighbour, winner), Query(context, (*winner[:2], 4, 5))]
            rows.append(model.logits([*queries, Query(context, winner, 5)])[-1])
            context.commit(winner)
            neighbour.commit(winner[:3])
        context.close()
        neighbour.close()
        assert np.array_equal(np.concatenate(rows), all_logits(model)[5:100])


@pytest.mark.real_models
def test_int8_stays_close_to_float32_on_a_real_model_and_int4_as_close_as_q4_0():
    """A guard on the schemes. The default target has stricter bounds, in tests/server/test_default_pair.py."""
    measured = measure_quality("HuggingFaceTB/SmolLM2-360M-Instruct", load_prompts([], 6), 48, ["int8", "int4", Q4_0])
    quality = measured["int8"]["answers"]
    assert quality.positions > 200
    assert quality.top1_agreement >= 0.94
    assert quality.mean_kl <= 0.008
    assert measured["int4"]["answers"].mean_kl <= measured[Q4_0]["answers"].mean_kl
