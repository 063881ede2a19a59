"""Our names and our arguments against vLLM's own `EngineArgs`, and what it then loads."""

import fnmatch
import json
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.support.models import VOCAB_SIZE, oracle_greedy
from tests.support.pipeline import plan
from tests.support.vllm.engine import PYTHON, on_vllm
from triton_ssd.engines.conformance.trial import TargetTrial, Terms
from triton_ssd.engines.loading import load_target
from triton_ssd.engines.vllm import installation
from triton_ssd.engines.vllm.arguments import engine_arguments
from triton_ssd.engines.vllm.process import ProcessGroup
from triton_ssd.engines.vllm.support import FIXED, SETTINGS, checked_options
from triton_ssd.errors import StartupError

pytestmark = pytest.mark.vllm

ASK = """
import dataclasses, json, sys
from vllm import EngineArgs
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import ModelRegistry

ours = json.loads(sys.argv[1])
config = EngineArgs(**ours).create_engine_config()
unasked = EngineArgs(**ours | {"async_scheduling": None}).create_engine_config()
print(json.dumps({
    "arguments": [field.name for field in dataclasses.fields(EngineArgs)],
    "architectures": list(ModelRegistry.get_supported_archs()),
    "methods": QUANTIZATION_METHODS,
    "without float16": list(_FLOAT16_NOT_SUPPORTED_MODELS),
    "async": [each.scheduler_config.async_scheduling for each in (config, unasked)],
    "context": config.model_config.max_model_len,
}))
"""


@pytest.fixture(scope="module")
def ours(tiny, tmp_path_factory):
    """For a model that has its context only from YaRN, which was added to its config by hand."""
    folder = shutil.copytree(tiny(head_dim=32), tmp_path_factory.mktemp("yarn") / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    (folder / "config.json").write_text(json.dumps(config))
    return engine_arguments(on_vllm(plan(folder, "transformers")))


@pytest.fixture(scope="module")
def real(ours):
    group = ProcessGroup(PYTHON, ["-c", ASK, json.dumps(ours)], (0,), stdout=subprocess.PIPE)
    try:
        return json.loads(group.leader.communicate(timeout=280)[0].splitlines()[-1])
    finally:
        group.stop()


def test_the_catalog_reads_what_vllm_has(real):
    assert installation.argument_names(PYTHON) == set(real["arguments"])
    assert installation.quantization_methods(PYTHON) == set(real["methods"])
    assert installation.types_without_float16(PYTHON) == set(real["without float16"])
    assert {"LlamaForCausalLM", "Qwen3_5ForConditionalGeneration", "GptOssForCausalLM"} <= installation.architectures(
        PYTHON
    )
    assert installation.architectures(PYTHON) <= set(real["architectures"])


def test_every_reserved_name_exists_and_of_ours_only_the_memory_can_be_changed(ours, real):
    assert [pattern for pattern in (*SETTINGS, *FIXED) if not fnmatch.filter(real["arguments"], pattern)] == []
    changed = {}
    for name in ours:
        with suppress(StartupError):
            changed |= checked_options({name: 1}, PYTHON)
    assert changed.keys() == {"gpu_memory_utilization", "kv_cache_memory_bytes"}


def test_async_scheduling_is_off_only_because_we_say_so(real):
    assert real["async"] == [False, True]


def test_vllm_takes_a_context_that_yarn_has_extended(real):
    assert real["context"] == 64


@pytest.mark.exhaustive
def test_it_loads_our_weights_alone_and_with_kv_for_less_than_the_context(tiny, tmp_path, caplog):
    folder = shutil.copytree(model := tiny(head_dim=32), tmp_path / "model [1]")
    for stale in ("consolidated.safetensors", "z-old.safetensors"):
        shutil.copy(tiny(head_dim=32, seed=5) / "model.safetensors", folder / stale)
    target = load_target(planned := on_vllm(plan(folder), num_gpu_blocks_override=4))
    try:
        assert target.usage().total == 3 * 32  # It keeps one block empty.
        assert "KV for only 96 tokens" in caplog.text
        trial = TargetTrial(target, Terms(VOCAB_SIZE, planned.capacity, 4))
        assert trial.plain(trial.prompt, 10) == oracle_greedy(model, trial.prompt, 10)
    finally:
        target.shutdown()
