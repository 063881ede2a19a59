"""GGUF files, from the format's own writer."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoModelForCausalLM

from tests.support.gguf_checks import assert_same_model, found, setting
from tests.support.gguf_files import write_gguf
from tests.support.gguf_sources import AS_RELEASED
from tests.support.hub import TOKEN
from tests.support.models import (
    END_TOKEN,
    SWITCH,
    TOKENS,
    all_logits,
    needs_transformers_5,
    oracle_logits,
    relative_error,
    write_model,
)
from tests.support.pipeline import decoder, plan
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.checkpoints.gguf.choice import choose
from triton_ssd.checkpoints.gguf.tokenizer import StoredTokenizer
from triton_ssd.checkpoints.hub import download, find_model
from triton_ssd.checkpoints.tensors import deferred
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer

pytestmark = needs_transformers_5

SIZES = {"hidden_size": 64, "intermediate_size": 96}
FAMILIES = ["llama3-rope", "llama-biases", "smollm2", "qwen2", "qwen3", "granite", "gemma3", "phi4"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}  # as the tiny qwen3 has it
YARN_GAIN = 1 + 0.1 * np.log(4)


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return write_gguf(tiny(**SIZES), tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")


@pytest.mark.parametrize("family", [*FAMILIES, "mixtral", "qwen3-moe", "granite-moe"])
def test_an_unquantized_file_is_the_model_that_it_was_made_from(tiny, tmp_path, family, monkeypatch):
    monkeypatch.setattr(deferred, "_BLOCK_VALUES", 1)  # A block then ends within a head of qwen3.
    source = tiny(family, **AS_RELEASED.get(family, {}))
    assert_same_model(write_gguf(source, tmp_path / "model.gguf"), source)


@pytest.mark.parametrize("family", ["llama-biases", "granite", "qwen2", "qwen3-moe"])
def test_fused_tensors_are_taken_apart(tiny, tmp_path, family):
    source = tiny(family, **AS_RELEASED.get(family, {}))
    assert_same_model(write_gguf(source, tmp_path / "model.gguf", fused=True), source)


@pytest.mark.parametrize("keys", [{"beta_fast": 8.0, "beta_slow": 2.0}, {"attention_factor": 1.3}, {"truncate": False}])
def test_the_further_keys_of_yarn_are_honoured(tiny, tmp_path, keys):
    source = write_model(tmp_path / "source", "qwen3", rope_scaling=YARN | keys)
    assert_same_model(write_gguf(source, tmp_path / "model.gguf"), source)
    assert relative_error(oracle_logits(source, TOKENS), oracle_logits(tiny("qwen3"), TOKENS)) > 1e-3


@pytest.mark.parametrize(
    ("keys", "gain"),
    [
        ({}, YARN_GAIN),
        ({"attn_factor": 0.5}, YARN_GAIN / 2),
        ({"yarn_log_multiplier": 1.0}, 1),
        ({"yarn_attn_factor": 1 / YARN_GAIN}, 1),
    ],
)
def test_the_gain_of_yarn_has_several_spellings(tiny, tmp_path, keys, gain):
    change = setting(**{f"rope.scaling.{key}": value for key, value in keys.items()})
    config = found(write_gguf(tiny("qwen3"), tmp_path / "model.gguf", amend=change)).text_config
    assert config["rope_parameters"]["attention_factor"] == pytest.approx(gain)


@pytest.mark.parametrize(
    ("slides", "keys"),
    [
        ([False] * 6, {"attention.sliding_window": None}),
        ([False] * 6, {"attention.sliding_window": 0}),
        ([True, False] * 3, {"attention.sliding_window_pattern": 2}),
        ([False, True] * 3, {"attention.sliding_window_pattern": [False, True] * 3}),
    ],
)
def test_gemma_3_has_the_windows_that_its_file_names_and_no_others(tmp_path, slides, keys):
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    source = write_model(tmp_path / "source", "gemma3", **AS_RELEASED["gemma3"] | {"layer_types": kinds})
    assert_same_model(write_gguf(source, tmp_path / "model.gguf", amend=setting(**keys)), source)


def test_a_setting_may_be_listed_for_each_layer(tiny, tmp_path):
    """Dense Granite 4 is converted as a hybrid that has only layers of attention."""
    keys = {"attention.head_count_kv": [2, 2], "feed_forward_length": [100, 100], "expert_count": 0}
    change = setting(**keys, **{"rope.scaling.finetuned": True})
    assert_same_model(write_gguf(tiny("granite"), tmp_path / "model.gguf", amend=change), tiny("granite"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.head_count_kv", [2, 1]),
        ("attention.causal", False),
        ("attention.rope_pattern", [True, False]),
        ("attention.temperature_scale", 0.1),
        ("attention.head_count_kv", [2, 2, 2]),
        ("attention.clamp_kqv", 8.0),
        ("attention.shared_kv_layers", 1),
        ("hidden_activation", "relu"),
        ("rope.dimension_count", 6),
        ("rope.scaling.finetuned", False),
        ("rope.scaling.type", "novel"),
        ("rope.scaling.attn_factor", 2.0),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused_by_name(tiny, tmp_path, key, value):
    with pytest.raises(StartupError, match=f"has {key} = .*not supported"):
        found(write_gguf(tiny("granite"), tmp_path / "model.gguf", amend=setting(**{key: value})))


def test_the_defaults_for_sampling_come_along(tiny, tmp_path):
    def change(writer):
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_int32("general.sampling.top_k", 20)

    defaults = found(write_gguf(tiny(), tmp_path / "model.gguf", amend=change)).read_json("generation_config.json")
    assert (defaults["temperature"], defaults["top_k"]) == (0.6, 20)


def test_both_rotations_of_longrope_are_kept(tiny, tmp_path):
    logits = all_logits(decoder(found(write_gguf(tiny("phi3"), tmp_path / "model.gguf")).folder))
    assert relative_error(logits[:SWITCH], oracle_logits(tiny("phi3"), TOKENS[:SWITCH])) < 2e-5
    assert relative_error(logits[SWITCH:], oracle_logits(tiny("phi3"), TOKENS)[SWITCH:]) < 2e-5


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
def test_the_logits_are_those_of_transformers_on_the_same_file(tiny, tmp_path, kind):
    file = write_gguf(tiny(**SIZES), tmp_path / "model.gguf", kind)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    expected = oracle(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert relative_error(all_logits(decoder(found(file).folder)), expected) < 2e-5


def test_a_model_in_parts_is_found_by_any_of_them_and_by_its_folder(tiny, tmp_path, file):
    write_gguf(tiny(**SIZES), tmp_path / "model.gguf", "Q8_0", split_max_tensors=8)
    parts, expected = sorted(tmp_path.iterdir()), all_logits(decoder(found(file).folder))
    assert len(parts) == 3
    assert all(np.array_equal(all_logits(decoder(found(name).folder)), expected) for name in (parts[1], tmp_path))
    parts[2].unlink()
    with pytest.raises(StartupError, match=f"lacks its part {parts[2].name}"):
        found(parts[0])


def test_a_model_that_is_there_both_whole_and_in_parts_is_taken_whole():
    files = ["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf"]
    assert choose("m", files, "Q4_0").files == files[2:]


BESIDE = [
    *("M-Q4_K_M", "dflash-M-Q4_K_M", "mtp-M-Q4_K_M", "MTP/M-Q4_K_M", "M-UD-Q4_K_M", "M-IQ4_K_M", "M-imatrix-Q4_K_M"),
    *("imatrix", "M.imatrix", "mmproj-M-F16", "BF16/M-BF16-00001-of-00001", "M-UD-Q2_K_XL", "M-imatrix-Q3_K"),
    *("ple-M-Q4_K_M", "no-ple-M-Q4_K_M", "M.mmproj-Q4_K_M"),
]


@pytest.mark.parametrize(
    ("tag", "meant"),
    [
        ("Q4_K_M", "M-Q4_K_M"),
        ("m-q4_k_m.gguf", "M-Q4_K_M"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M"),
        ("Q2_K_XL", "M-UD-Q2_K_XL"),
        ("Q3_K", "M-imatrix-Q3_K"),
        ("BF16", "BF16/M-BF16-00001-of-00001"),
        *((name, name) for name in BESIDE),
    ],
)
def test_a_tag_means_the_model_and_a_whole_name_its_own_file(tag, meant):
    files = [f"{name}.gguf" for name in BESIDE]
    assert choose("m", files, tag).files == [f"{meant}.gguf"]


def test_a_folder_may_hold_what_goes_with_its_one_model(file, tmp_path):
    shutil.copy(file, tmp_path)
    for name in ("imatrix", "mmproj-F16", "mtp-tiny-Q8_0", "dflash-tiny-Q8_0"):
        (tmp_path / f"{name}.gguf").touch()
    assert [each.name for each in found(tmp_path).weight_files] == [file.name]


def test_a_variant_in_the_cache_is_not_taken_for_the_model_itself(local_hub, file, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    for name in ("tiny-Q8_0.gguf", "tiny-UD-Q8_0.gguf"):
        shutil.copy(file, folder / name)
    local_hub.add("open/variants", folder)
    download(found("open/variants:UD-Q8_0"))
    assert [each.name for each in found("open/variants:Q8_0").weight_files] == ["tiny-Q8_0.gguf"]


def test_a_file_that_is_replaced_is_read_anew(tiny, tmp_path, file):
    assert found(copy := shutil.copy(file, tmp_path)).text_config["hidden_size"] == 64
    assert found(write_gguf(tiny(), copy)).text_config["hidden_size"] == 48


def test_it_brings_its_template_and_its_end_token_and_runs_in_int8(tiny, file):
    chat = [{"role": "user", "content": "h\u00e9 <b>"}]
    ours, original = Tokenizer(found(file)), Tokenizer(found(tiny(**SIZES)))
    assert ours.encode_chat(chat) == original.encode_chat(chat)
    assert ours.end_tokens == {END_TOKEN}
    assert plan(found(file).folder, "auto", "auto").dtype == "int8"


@pytest.mark.real_models
def test_a_real_vocabulary_splits_text_as_the_original_does(real, tiny, tmp_path):
    original = real("HuggingFaceTB/SmolLM2-135M-Instruct")
    source = shutil.copytree(tiny(), tmp_path / "source", ignore=shutil.ignore_patterns("*token*", "chat*"))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(original.folder / name, source)
    ours, theirs = Tokenizer(found(write_gguf(source, tmp_path / "model.gguf", pre="smollm"))), Tokenizer(original)
    for text in [*load_prompts([], 100), "In 2026,  1234567 \u732b\n\n\t<|im_end|> it's"]:
        chat = [{"role": "user", "content": text}]
        assert ours.encode_chat(chat) == theirs.encode_chat(chat)


def test_a_vocabulary_of_sentencepiece_splits_text_as_that_library_does(tmp_path):
    options = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "remove_extra_whitespaces": False}
    options |= {"normalization_rule_name": "identity", "model_prefix": tmp_path / "pieces", "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(prompts := load_prompts([], 100)), **options)
    theirs = SentencePieceProcessor(str(tmp_path / "pieces.model"))
    tests = {2: theirs.is_unknown, 3: theirs.is_control, 6: theirs.is_byte, 1: lambda _: True}
    ids = range(len(theirs))
    own = {
        "model": "llama",
        "bos_token_id": 1,
        "tokens": [*map(theirs.id_to_piece, ids)],
        "scores": [*map(theirs.get_score, ids)],
    }
    own["token_type"] = [next(kind for kind, test in tests.items() if test(index)) for index in ids]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"general.architecture": "llama"}
    ours = StoredTokenizer("model", metadata).tokenizer()

    @settings(max_examples=100, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from([*" ".join(prompts).split()[:200], *"   \n\u732b"]), min_size=1).map("".join))
    def check(text):
        assert (tokens := ours.encode(text).ids) == [1, *theirs.encode(text)]
        assert ours.decode(tokens) == text

    check()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_a_file_that_is_cut_anywhere_is_refused(file, tmp_path_factory, data):
    size = data.draw(st.integers(4, 7000) | st.integers(4, file.stat().st_size - 32))
    (cut := tmp_path_factory.mktemp("cut") / "model.gguf").write_bytes(file.read_bytes()[:size])
    with pytest.raises(StartupError, match="cut short"):
        found(cut)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda writer: writer.add_string("general.architecture", "mamba"),
            "architecture 'mamba'. Only models of llama",
        ),
        (
            lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, np.float32)),
            "tensor blk.0.attn_sinks",
        ),
        (lambda writer: writer.add_type("adapter"), "is a GGUF adapter"),
        (lambda writer: writer.add_tokenizer_pre("novel"), "tokenizer.ggml.pre = 'novel'"),
        (lambda writer: writer.add_tokenizer_model("rwkv"), "unknown kind 'rwkv'"),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "lacks or misstates 'block_count'"),
        (lambda writer: setattr(writer.tensors[0]["output.weight"], "dtype", 200), "in the unknown type 200"),
        (lambda writer: setattr(writer.tensors[0]["output.weight"], "dtype", gguf.GGMLQuantizationType.I32), "I32"),
    ],
)
def test_what_cannot_be_read_is_named(tiny, tmp_path, change, message):
    with pytest.raises(StartupError, match=message):
        found(write_gguf(tiny(), tmp_path / "model.gguf", amend=change))


@pytest.fixture
def repository(local_hub, tiny, file, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    shutil.copy(file, folder)
    write_gguf(tiny("llama3-rope"), folder / "tiny.F16.gguf", "F16", split_max_tensors=12)
    local_hub.add("gated/tiny-GGUF", folder, extra_files=("tiny-Q4_K_M.gguf", "tiny-IQ4_K_M.gguf", "mmproj-F16.gguf"))
    return local_hub


@pytest.mark.parametrize("ranges", [True, False])
def test_a_tag_names_a_model_on_the_hub_which_is_known_before_it_is_downloaded(repository, tiny, monkeypatch, ranges):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    repository.serves_ranges = ranges
    checkpoint = found("gated/tiny-GGUF:f16")
    assert (len(checkpoint.pending), plan(checkpoint.folder).max_context) == (2, 256)
    assert not any(file.is_file() for file in download(checkpoint, weights=False).weight_files)
    logits = all_logits(decoder(download(checkpoint).folder))
    assert relative_error(logits, oracle_logits(tiny("llama3-rope"), TOKENS)) < 0.01
    repository.requests.clear()
    for revision in (None, checkpoint.folder.name):
        again = find_model("gated/tiny-GGUF:F16", revision, with_tokenizer=True)
        assert (again.folder, again.pending, repository.requests) == (checkpoint.folder, (), [])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated/tiny-GGUF", r"only GGUF files.\nAdd a colon .*tiny-Q8_0"),
        ("gated/tiny-GGUF:Q2_K", r"no GGUF model for Q2_K.\n.*tiny-IQ4_K_M, tiny-Q4_K_M, tiny-Q8_0, tiny.F16\.$"),
        ("gated/tiny-GGUF:K_M", "several GGUF models"),
        ("gated/tiny-GGUF:Q4_K_M", r"is gated.\n.*gated/tiny-GGUF, "),
        ("open/target:Q4_K_M", "has no GGUF file"),
        ("open/absent:Q4_K_M", "neither a folder nor a model"),
    ],
)
def test_a_name_that_fits_no_one_model_is_told_the_choices(repository, name, message):
    with pytest.raises(StartupError, match=message):
        found(name)
