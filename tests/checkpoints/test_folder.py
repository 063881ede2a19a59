import json
import shutil

import pytest

from triton_ssd.checkpoints.drafts import default_draft
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.errors import StartupError


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("huggingfacetb/SmolLM2-360M", "HuggingFaceTB/SmolLM2-135M"),
        ("meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
        ("Qwen/Qwen3-32B", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-Next-80B-A3B-Thinking", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3.8-27B", "Qwen/Qwen3.5-0.8B"),
        ("Qwen/Qwen3.5-35B-A3B-Base", "Qwen/Qwen3.5-0.8B-Base"),
        ("Qwen/Qwen3.5-0.8B", "ngram"),
        ("gpt2", "distilbert/distilgpt2"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "ngram"),
        ("/models/Qwen/Qwen3-32B", "ngram"),
    ],
)
def test_a_known_family_has_a_draft_and_any_other_gets_ngrams(target, draft):
    assert default_draft(target) == draft


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("config.json", "has no config.json"),
        ("model*", "lacks weights"),
        ("model-00002*", "lacks model-00002"),
        ("tokenizer.json", "lacks a tokenizer"),
    ],
)
def test_an_incomplete_folder_names_what_it_lacks(tiny, tmp_path, removed, message):
    shutil.copytree(tiny(shard_size="40KB"), tmp_path / "model", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(StartupError, match=message):
        find_model(str(tmp_path / "model"), None, with_tokenizer=True)


@pytest.mark.parametrize("text", ["{", "{}"])
def test_a_broken_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=r"config\.json"):
        find_model(str(tmp_path), None, with_tokenizer=True)


def test_end_tokens_come_from_both_of_the_models_files(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert Checkpoint("model", tmp_path).end_tokens == {0, 7, 8}


@pytest.mark.parametrize(("installed", "old_keys"), [("4.57.3", {}), ("4.57.3", {"rope_theta": 5e5}), ("5.17.0", {})])
def test_transformers_4_refuses_a_rotation_that_it_would_skip(tiny, tmp_path, monkeypatch, installed, old_keys):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}} | old_keys
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("triton_ssd.checkpoints.rope_spelling.version", lambda name: installed)
    if installed == "4.57.3" and not old_keys:
        with pytest.raises(StartupError, match=r"rope_parameters .* Transformers 4\.57\.3"):
            find_model(str(folder), None, with_tokenizer=True)
    else:
        assert find_model(str(folder), None, with_tokenizer=True).config == config
