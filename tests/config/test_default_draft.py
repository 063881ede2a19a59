"""The draft of a target that has no known name."""

import json
import logging
import shutil

import pytest

from tests.support.adapters import write_adapter
from tests.support.models import amend, needs_transformers_5
from tests.support.shapes import GEMMA_31B, GRANITE_3B, QWEN_0_8B, QWEN_2B, QWEN_27B
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config import drafts, memory
from triton_ssd.config.drafts import family_draft, with_draft, with_draft_elsewhere
from triton_ssd.config.plans import plan_target
from triton_ssd.config.preparation import prepare_models
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError

KEYS = "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}


@pytest.mark.parametrize(
    ("sizes", "more", "chats", "draft"),
    [
        (("llama", 49152, 960, 2560, 32, 15), {"num_key_value_heads": 5}, True, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (("llama", 49154, 2048, 8192, 24, 32), {}, False, "HuggingFaceTB/SmolLM2-135M"),
        (("llama", 49152, 576, 1536, 30, 9), {"num_key_value_heads": 3}, True, "ngram"),
        (("llama", 128256, 3072, 8192, 28, 24), {"num_key_value_heads": 8}, True, "meta-llama/Llama-3.2-1B-Instruct"),
        (("llama", 32000, 4096, 11008, 32, 32), {}, True, "ngram"),
        (("qwen2", 152064, 3584, 18944, 28, 28), {"num_key_value_heads": 4}, True, "Qwen/Qwen2.5-0.5B-Instruct"),
        (("qwen3_moe", 151936, 2048, 6144, 48, 32), EXPERTS, True, "Qwen/Qwen3-0.6B"),
        (("gemma3_text", 262208, 2560, 10240, 34, 8), {}, True, "google/gemma-3-270m-it"),
    ],
)
def test_a_family_is_known_by_its_config(tmp_path, sizes, more, chats, draft):
    (tmp_path / "config.json").write_text(json.dumps(dict(zip(KEYS, sizes, strict=True)) | more))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "x" * chats}))
    assert family_draft(Checkpoint("folder", tmp_path)) == draft


@needs_transformers_5
@pytest.mark.parametrize(
    ("config", "draft"),
    [
        (QWEN_27B, "Qwen/Qwen3.5-0.8B"),
        ({"model_type": "qwen3_5_moe"}, "Qwen/Qwen3.5-0.8B"),  # The defaults are those of the 35B.
        (QWEN_2B, "ngram"),
        (QWEN_0_8B, "ngram"),
        ({"model_type": "qwen3_next"}, "Qwen/Qwen3-0.6B"),
        (GRANITE_3B, "ibm-granite/granite-4.0-350m-base"),
        (GRANITE_3B | {"layer_types": ["mamba"] * 39 + ["attention"]}, "ngram"),
        (GEMMA_31B, "ngram"),
        ({"model_type": "smollm3"}, "ngram"),
        ({"model_type": "gpt_oss"}, "ngram"),
        ({"model_type": "ministral3"}, "ngram"),
    ],
)
def test_a_newer_family_gets_a_draft_only_where_one_is_open_and_much_smaller(tmp_path, config, draft):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert family_draft(Checkpoint("folder", tmp_path)) == draft


@pytest.fixture
def lineage(local_hub, monkeypatch):
    """Makes a model of the hub the draft of every tiny Llama."""
    return lambda name: monkeypatch.setattr(drafts, "_LINEAGES", [drafts._Lineage(("llama",), 258, name, "", 1)])


def test_a_folder_and_an_adapter_get_the_draft_of_their_family(lineage, local_hub, tiny, tmp_path):
    lineage("open/target")
    write_adapter(tiny(), tmp_path / "adapter")
    assert with_draft_elsewhere(Settings.parse({"target": str(tiny())})).draft == "open/target"
    assert "open/target/model.safetensors" not in local_hub.downloads
    for target in (tiny(), tmp_path / "adapter"):
        settings, (_, draft) = prepare_models(Settings.parse({"target": str(target)}), print)
        assert settings.draft == draft.checkpoint.name == "open/target"
        assert not draft.checkpoint.pending


def test_a_draft_that_the_user_names_is_kept_and_its_faults_are_errors(lineage, tiny):
    lineage("open/target")
    assert with_draft(Settings.parse({"target": str(tiny()), "draft": "ngram"}), print).draft_model is None
    with pytest.raises(StartupError, match="is gated"):
        prepare_models(Settings.parse({"target": str(tiny()), "draft": "gated/draft"}), print)
    with pytest.raises(StartupError, match="cpu:9999"):
        with_draft(Settings.parse({"target": str(tiny()), "draft_device": "cpu:9999"}), print)


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        ("gated/draft", "is gated"),
        ("open/absent", "neither a folder"),
        ("open/other", "tokenizers differ"),
        ("open/target", "GB of memory"),
    ],
)
def test_a_draft_that_cannot_be_had_gives_way_to_ngram_and_says_why(
    lineage, local_hub, tiny, tmp_path, monkeypatch, draft, cause
):
    other = json.loads((tiny() / "tokenizer.json").read_bytes())["model"]
    other["vocab"] = {piece: 255 - token for piece, token in other["vocab"].items()}
    local_hub.add("open/other", amend(shutil.copytree(tiny(), tmp_path / "other") / "tokenizer.json", model=other))
    settings, lines = Settings.parse({"target": str(tiny())}), []
    room = memory.memory_needed([plan_target(settings)])
    monkeypatch.setattr(memory, "memory_limit", lambda: room)
    lineage(draft)
    settings, plans = prepare_models(settings, lambda *line: lines.append(line))
    assert (settings.draft_model, len(plans), lines[0][1]) == (None, 1, logging.WARNING)
    assert f"Using ngram in the place of the draft {draft}. " in lines[0][0]
    assert cause in lines[0][0]


def test_a_draft_that_the_kv_memory_has_no_room_for_gives_way_too(lineage, tiny):
    lineage("open/target")
    settings, lines = Settings.parse({"target": str(tiny())}), []
    settings = Settings.parse({"target": str(tiny()), "kv_memory": 3 * plan_target(settings).store_costs.token})
    assert with_draft(settings, lambda line, _: lines.append(line)).draft == "ngram"
    assert "--kv-memory of" in lines[0]


def test_an_export_needs_no_target_on_this_machine():
    settings = Settings.parse({"target": "/models/only-in-the-container"})
    assert with_draft_elsewhere(settings) == settings
