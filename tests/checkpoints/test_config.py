"""A config means what it means to Transformers."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.models import amend
from tests.support.own_code import ran, write_own_code
from tests.support.pipeline import plan
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer

SPARSE_GEMMA = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34}}


def described(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint("model", folder)


@pytest.mark.parametrize(
    ("config", "vocab_size", "context", "kv_values"),
    [
        (SPARSE_GEMMA, 262208, 131072, 34 * 4 * 256),
        ({"model_type": "llama"}, 32000, 2048, 32 * 32 * 128),
        ({"model_type": "mistral", "num_hidden_layers": 2}, 32000, 131072, 2 * 8 * 128),
        ({"model_type": "gpt2", "n_positions": 500}, 50257, 500, 12 * 12 * 64),
        ({"model_type": "bloom", "n_embed": 32}, 250880, 10**6, 2 * 8 * 4),
        ({"model_type": "mpt", "max_seq_len": 300}, 50368, 300, 24 * 16 * 128),
        ({"model_type": "xglm", "attention_heads": 8}, 256008, 2048, 24 * 8 * 128),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}}, 151936, 131072, 32 * 32 * 128),
    ],
)
def test_defaults_and_other_names_are_those_of_the_family(tmp_path, config, vocab_size, context, kv_values):
    checkpoint = described(tmp_path, config)
    assert (checkpoint.vocab_size, checkpoint.context_within(10**6)) == (vocab_size, context)
    assert checkpoint.context_within(100) == 100
    assert plan(tmp_path, "transformers").store_costs.token == kv_values * 2 * 4


def test_an_end_token_is_never_a_familys_default(tmp_path):
    assert described(tmp_path, {"model_type": "llama"}).end_tokens == set()


def test_a_config_is_read_without_importing_transformers_and_only_once(tmp_path):
    described(tmp_path, SPARSE_GEMMA)
    program = """
import pathlib, subprocess, sys
from triton_ssd.checkpoints.folder import Checkpoint
if sys.argv[2] == "again":
    subprocess.run = None
print(Checkpoint("model", pathlib.Path(sys.argv[1])).vocab_size, {"torch", "transformers"} & sys.modules.keys())
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    for time in ("first", "again"):
        command = [sys.executable, "-c", program, tmp_path, time]
        assert subprocess.check_output(command, env=environment, text=True, timeout=120) == "262208 set()\n"


def test_a_config_that_has_changed_is_read_again(tmp_path):
    assert [described(tmp_path, {"model_type": "llama", "vocab_size": n}).vocab_size for n in (5, 6)] == [5, 6]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma3", "text_config": 3}, r"Transformers cannot read .*config\.json"),
        ({"model_type": "mistral3", "text_config": {"model_type": "newer"}}, r"(?s)newer.*upgrade"),
        ({"model_type": "unheard_of"}, "does not know the model_type .* 'unheard_of'"),
    ],
)
def test_a_config_that_transformers_cannot_read_is_refused(tmp_path, config, message):
    described(tmp_path, config)
    with pytest.raises(StartupError, match=message):
        plan(tmp_path, "auto")


@pytest.mark.parametrize("trusted", [False, True])
def test_an_entry_of_auto_map_may_name_the_origin_of_the_tokenizer(tiny, tmp_path, trusted):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    amend(folder / "config.json", auto_map={"AutoTokenizer": "Xenova/gpt-4o"})
    assert Tokenizer(find_model(str(folder), None, with_tokenizer=True, remote_code=trusted)).size == 258
    assert plan(folder, "auto").engine == "native"


def test_an_own_architecture_is_not_taken_for_the_family_that_it_builds_on(tiny, tmp_path):
    own = write_own_code(tiny(), tmp_path / "own")
    amend(own / "config.json", model_type="llama", architectures=["OwnModel"])
    with pytest.raises(StartupError, match="--trust-remote-code"):
        find_model(str(own), None, with_tokenizer=False)
    assert ran(own) == []
