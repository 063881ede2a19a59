"""A model's own Python code runs only when it is asked for."""

import json
import shutil

import pytest

from tests.support.models import oracle_greedy
from tests.support.own_code import ran, write_own_code
from tests.support.pipeline import Pipeline
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.plans import find_target, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer

REFUSAL = "needs Python code of its own.*\n.*--trust-remote-code"


@pytest.fixture
def own_model(tiny, tmp_path):
    return write_own_code(tiny(), tmp_path / "model")


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_model_that_needs_its_code_is_refused_and_none_runs(tiny, own_model, role):
    with pytest.raises(StartupError, match=REFUSAL):
        plan_target(Settings(**{"target": str(tiny()), role: str(own_model)}))
    assert ran(own_model) == []


def test_a_tokenizer_that_needs_its_code_is_refused_and_none_runs(own_model):
    with pytest.raises(StartupError, match=REFUSAL):
        Tokenizer(Checkpoint("own", own_model))
    assert ran(own_model) == []


def test_code_that_transformers_has_made_needless_is_left_alone(tiny, own_model):
    config = json.loads((own_model / "config.json").read_bytes())
    (own_model / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
    shutil.copy(tiny() / "tokenizer.json", own_model)
    shutil.copy(tiny() / "tokenizer_config.json", own_model)
    assert Tokenizer(find_target(Settings(target=str(own_model)))).size == 258
    assert ran(own_model) == []


def test_trusted_code_runs_the_model_and_the_tokenizer(tiny, own_model):
    plan = plan_target(Settings(target=str(own_model), trust_remote_code=True, target_device="cpu", max_context=64))
    tokenizer = Tokenizer(plan.checkpoint)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "a<|end|>"}])
    assert prompt == (257, *b"user\na<|end|>", 256, 257, *b"assistant\n")
    assert Pipeline(load_decoder(plan)).generate(prompt, 4).tokens == oracle_greedy(tiny(), prompt, 4)
    assert ran(own_model) == ["modeling", "tokenization"]
