"""A config that Transformers 5 saved, and that someone then edited as a model card says."""

import json
import shutil

import pytest

from tests.support.adapters import write_adapter
from tests.support.models import (
    TOKENS,
    all_logits,
    amend,
    needs_transformers_5,
    oracle_logits,
    relative_error,
    write_model,
)
from tests.support.pipeline import decoder
from triton_ssd.checkpoints.hub import download, find_model
from triton_ssd.errors import StartupError

pytestmark = needs_transformers_5

THETA = 5e5
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


def found(name):
    return find_model(str(name), None, with_tokenizer=True)


def by_hand(source, tmp_path, **changes):
    return amend(shutil.copytree(source, tmp_path / "model") / "config.json", **changes)


@pytest.mark.parametrize(
    ("family", "saved", "key"),
    [
        ("qwen3", {"rope_scaling": None}, "rope_type"),
        ("qwen3", {"rope_scaling": None}, "type"),
        ("llama3-rope", {}, "rope_type"),
        ("gemma3", {}, "type"),
    ],
)
def test_yarn_that_is_added_by_hand_scales_the_models_own_theta(tiny, tmp_path, family, saved, key):
    folder = by_hand(tiny(family, rope_theta=THETA, **saved), tmp_path, rope_scaling={key: "yarn", **YARN})
    before, checkpoint = (folder / "config.json").read_bytes(), found(folder)
    meant = write_model(tmp_path / "meant", family, rope_theta=THETA, rope_scaling={"rope_type": "yarn", **YARN})
    expected = oracle_logits(meant, TOKENS)
    for engine in ("native", "transformers"):
        assert relative_error(all_logits(decoder(checkpoint.folder, engine)), expected) < 2e-5, engine
    assert relative_error(oracle_logits(folder, TOKENS), expected) > 0.01  # as Transformers reads the same file
    assert (folder / "config.json").read_bytes() == before


@pytest.fixture
def extended(tiny, tmp_path):
    return by_hand(tiny(rope_theta=THETA), tmp_path, rope_scaling={"rope_type": "yarn", **YARN})


def rope_of(checkpoint):
    rope = checkpoint.text_config["rope_parameters"]
    return rope["rope_theta"], rope["factor"]


def test_a_further_edit_is_read_and_sets_the_context(extended):
    assert found(extended).own_context == 1024
    amend(extended / "config.json", rope_scaling={"rope_type": "yarn", **YARN, "factor": 2.0})
    assert (rope_of(found(extended)), found(extended).own_context) == ((THETA, 2.0), 512)


def test_it_holds_on_the_hub_and_under_an_adapter(extended, local_hub, tiny, tmp_path):
    local_hub.add("open/extended", extended)
    write_adapter(tiny(), tmp_path / "adapter")
    amend(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="open/extended")
    for name in (tmp_path / "adapter", "open/extended"):
        checkpoint = download(found(name))
        assert rope_of(checkpoint) == (THETA, 4.0)
        assert all(file.is_file() for file in checkpoint.weight_files)
    assert checkpoint.folder.name == local_hub.repos["open/extended"]["main"][0]  # which `serve` pins as the revision


def test_a_share_of_each_head_that_turns_is_kept_too(tiny, tmp_path):
    long_rope = {"type": "longrope", "short_factor": [1.0] * 3, "long_factor": [2.0] * 3}
    folder = by_hand(tiny("phi4"), tmp_path, rope_scaling=long_rope)
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("partial_rotary_factor", None)
    (folder / "config.json").write_text(json.dumps(config))
    assert found(folder).text_config["rope_parameters"]["partial_rotary_factor"] == 0.5


@pytest.mark.parametrize(
    "changes", [{}, {"rope_scaling": None}, {"rope_theta": THETA, "rope_scaling": {"type": "yarn"}}]
)
def test_a_config_that_loses_nothing_is_read_where_it_lies(tiny, tmp_path, changes):
    assert found(folder := by_hand(tiny(rope_theta=THETA), tmp_path, **changes)).folder == folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 1e4}, r"rope_theta = 10000\.0 .* 500000\.0 within rope_parameters"),
        ({"rope_parameters": {"rope_type": "yarn", **YARN}}, "no rope_theta"),
    ],
)
def test_a_theta_that_is_in_doubt_is_named(tiny, tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        found(by_hand(tiny(rope_theta=THETA), tmp_path, **changes))
