"""What the trtllm engine lets TensorRT-LLM see of a checkpoint, and what it tries before TensorRT-LLM reads it."""

import json
import shutil
import sys
import tempfile
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import VOCAB_SIZE, needs_transformers_5, oracle_greedy
from tests.support.own_code import ran, write_own_code
from tests.support.pipeline import plan
from tests.support.trtllm import STAND_IN, on_stand_in
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.conformance.trial import TargetTrial, Terms
from triton_ssd.engines.loading import load_target
from triton_ssd.engines.trtllm import environment
from triton_ssd.engines.trtllm.staging import staged
from triton_ssd.errors import StartupError

PROMPT = tuple(range(10, 31))
OWN_CONFIG = {"auto_map": {"AutoConfig": "modeling.OwnConfig"}}


@pytest.fixture
def folder(tiny, tmp_path):
    """A Llama that also names code of its own, as many models do from before Transformers had them."""
    written = write_own_code(tiny(), tmp_path / "model")
    shutil.copy(tiny() / "config.json", written)
    return written


@pytest.fixture
def run(folder, tiny, monkeypatch):
    """Loads the folder, checks what it says, and returns the dtype that it ran in."""

    def loaded(dtype=Dtype.AUTO, remote_code=False):
        model = replace(plan(tiny()), checkpoint=Checkpoint("model", folder, remote_code=remote_code))
        engine = load_target(engine_plan := on_stand_in(monkeypatch, model, dtype=dtype))
        try:
            trial = TargetTrial(engine, Terms(VOCAB_SIZE, engine_plan.capacity, own_loop=True))
            assert trial.plain(PROMPT, 3) == oracle_greedy(tiny(), PROMPT, 3)
            assert engine._session._llm.dtype == getattr(torch, engine_plan.dtype)
            return engine_plan.dtype
        finally:
            engine.shutdown()

    return loaded


def amend(folder, changes, name="config.json"):
    config = json.loads((folder / "config.json").read_text())
    stored = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
    (folder / name).write_text(json.dumps(stored | changes))


@pytest.mark.parametrize("trusted", [False, True])
def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(run, folder, trusted):
    """Its tokenizer is loaded to make a tokenizer.json for grammars."""
    amend(folder, OWN_CONFIG)
    run(remote_code=trusted)
    assert ran(folder) == ["modeling", "tokenization"] * trusted


def test_a_config_that_stands_in_for_the_first_is_amended_too(run, folder):
    amend(folder, OWN_CONFIG | {"dtype": "float32"}, "config.4.0.0.json")
    amend(folder, {"configuration_files": ["config.4.0.0.json"]})
    run()
    assert ran(folder) == []


def test_no_file_that_it_is_shown_is_code_or_names_any(folder):
    """Its models for images and sound also load the processor and the tokenizer, and trust those too."""
    on_hub = {"auto_map": {"AutoProcessor": "someone/else--processing.Own"}}
    amend(folder, {"text_config": on_hub | {"torch_dtype": "float32"}})
    for name in ("processor_config.json", "preprocessor_config.json", "hf_quant_config.json"):
        (folder / name).write_text(json.dumps({"size": 1} | ({} if "quant" in name else on_hub)))
    (folder / "package.json").mkdir()
    before = {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    with staged(Checkpoint("model", folder), Dtype.FLOAT16) as shown:
        files = {file.name: file.read_bytes() for file in shown.iterdir()}
    assert files.keys() == {file.name for file in before if file.suffix != ".py"}
    assert [name for name, content in files.items() if b"auto_map" in content] == []
    assert json.loads(files["config.json"])["text_config"] == {"dtype": "float16", "torch_dtype": "float16"}
    assert json.loads(files["preprocessor_config.json"]) == {"size": 1}
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        ({"dtype": "bfloat16"}, Dtype.FLOAT16, Dtype.FLOAT16),
        ({"torch_dtype": "float16"}, Dtype.BFLOAT16, Dtype.BFLOAT16),
        ({}, Dtype.FLOAT16, Dtype.FLOAT16),
        ({"torch_dtype": "float16"}, Dtype.AUTO, Dtype.FLOAT16),
        ({"dtype": "float32"}, Dtype.AUTO, Dtype.BFLOAT16),
    ],
)
def test_it_runs_in_the_dtype_of_the_plan(run, folder, stored, asked, expected):
    amend(folder, stored)
    assert run(asked) == expected


@needs_transformers_5
@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5", "nemotron_h", "granitemoehybrid", "mamba2", "jamba"])
def test_a_model_with_recurrent_layers_is_refused(model_type, tiny, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(StartupError, match="has recurrent layers"):
        on_stand_in(monkeypatch, replace(plan(tiny()), checkpoint=Checkpoint("hybrid", tmp_path)))


def test_float32_is_refused_by_name(run):
    with pytest.raises(StartupError, match="in float32: the trtllm engine has only bfloat16 and float16"):
        run(Dtype.FLOAT32)


def test_weights_that_an_earlier_save_left_in_the_folder_are_not_loaded(run, folder, tmp_path, monkeypatch):
    amend(folder, {})
    stale = {name: tensor.flip(0) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(stale, folder / "old-00001-of-00002.safetensors")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    run()
    assert list(temporary.glob("triton-ssd-*")) == []


def test_a_workers_own_error_is_passed_on(run, monkeypatch):
    def fail(folder):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr("tensorrt_llm._torch.pyexecutor.py_executor_creator.load_model", fail)
    with pytest.raises(RuntimeError, match="TensorRT-LLM failed: CUDA out of memory"):
        run()


def test_a_package_that_only_a_worker_imports_is_named(run, monkeypatch):
    """As openai 1.107.3 is, which NVIDIA's image has."""
    monkeypatch.delattr("openai.types.responses.response_content_part_added_event.PartReasoningText")
    for name in ("tensorrt_llm.serve.responses_utils", "tensorrt_llm._torch.pyexecutor.py_executor_creator"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(StartupError, match="cannot be imported: cannot import name 'PartReasoningText'"):
        run()


@pytest.mark.parametrize(("hangs", "cause"), [(False, "MPI_ERR_SPAWN"), (True, "none had answered")])
def test_workers_that_mpi_cannot_start_fail_the_load(run, monkeypatch, hangs, cause):
    def spawn(*arguments):
        over.wait(60 * hangs)
        raise RuntimeError("MPI_ERR_SPAWN: could not spawn processes")

    over = threading.Event()
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr("tensorrt_llm._utils.COMM_WORLD", SimpleNamespace(Spawn=spawn))
    monkeypatch.setattr(environment, "_SPAWN_SECONDS", 0.1 if hangs else 60)
    with pytest.raises(StartupError, match=f"MPI cannot start TensorRT-LLM's workers: {cause}"):
        run()
    over.set()
