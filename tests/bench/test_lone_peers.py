"""The peers that have the GPUs to themselves, as far as that needs no vLLM."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests.support.models import amend, needs_transformers_5
from tests.support.openai_server import answer, openai_server
from tests.support.pipeline import plan
from triton_ssd.bench import benchmark
from triton_ssd.bench.measure import Label, Run, measure
from triton_ssd.bench.peers.openai import open_endpoints
from triton_ssd.bench.peers.vllm import last_error, plain_arguments, speculation
from triton_ssd.bench.report import Report, as_json
from triton_ssd.bench.server import BenchServer
from triton_ssd.cli.bench import benchmark_flags, lineup_flags
from triton_ssd.cli.main import app
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd_client import ServerError

AR = Label("ar")
# What a program that reads the JSON of the releases may look for.
KEYS = "format_version models simulated paused_share complete reused_prompts machine versions warnings results tasks"
KEYS += " concurrency comparisons contexts second_turn runs"
ROW_KEYS = "name mode lookahead overrides dtype temperature clients task requests output_tokens prompt_tokens"
ROW_KEYS += " cached_tokens equal_outputs decode_tokens_per_second total_tokens_per_second repeats speedup simulated"
ROW_KEYS += " first_token_seconds first_token_percentiles inter_token_percentiles tokens_per_round acceptance_rate"
ROW_KEYS += " hit_rate bubble_ratio"


def quiet(text):
    pass


@pytest.mark.parametrize(
    ("engine", "modes", "lookaheads", "loads"),
    [
        ("vllm", "ar,sd,ssd,auto", None, [("vllm", None), ("vllm-draft", None)]),
        ("vllm", "ar,sd,ssd,auto", "3,7", [("vllm", None), ("vllm-draft", 3), ("vllm-draft", 7)]),
        ("vllm", "ar,ssd,vllm", None, [("vllm", None)]),
        ("vllm", "sd,ssd", None, []),
        ("trtllm", "ar,vllm-draft,gateway", None, [("vllm-draft", None), ("trtllm", None)]),
        ("native", "ar,transformers", None, []),
        ("native", "trtllm,vllm", None, [("vllm", None), ("trtllm", None)]),
    ],
)
def test_each_lone_peer_has_a_load_of_its_own(engine, modes, lookaheads, loads):
    lineup = lineup_flags(modes, lookaheads).with_baselines(engine)
    assert [(*each.names, each.lookahead) for each in lineup.alone()] == loads
    assert set(lineup.peers.beside_server().names) == {"gateway", "transformers"} & set(modes.split(","))


def contender(label, answers=100):
    """An answer's token is its prompt's number. It fails after so many."""
    left = iter(range(answers))

    def run(job):
        if next(left, None) is None:
            raise ServerError("It died.")
        return Run(0, [1, 2], [job.seed] * 2)

    return SimpleNamespace(label=label, concurrent=True, run=run)


@pytest.mark.parametrize(("answers", "cause"), [(0, "It is refused. Its log: here"), (3, "It died.")])
def test_a_peer_that_fails_says_why_and_loses_no_other_result(tiny, monkeypatch, answers, cause):
    @contextmanager
    def loaded_peers(server, config):
        assert config.clients == 2
        if config.names == ["vllm"] and not answers:
            raise StartupError("It is refused.", "Its log: here")
        yield [contender(Label(*config.names), answers if config.names == ["vllm"] else 100)]

    monkeypatch.setattr(benchmark, "loaded_peers", loaded_peers)
    server = BenchServer(SimpleNamespace(plans=[plan(tiny())], settings=Settings()), client=None)
    timing = benchmark_flags(num_prompts=2, clients="2")
    waves = list(measure([contender(AR)], timing.workload.waves(server.tokenizer), 2, quiet))
    report = Report({"models": []}, [AR], complete=True, waves=waves)
    worked = [timing.run_alone(report, server, config, quiet) for config in lineup_flags("vllm,vllm-draft").alone()]
    assert worked == [False, True]
    found = json.loads(json.dumps(as_json(report)))
    assert [(row["name"], row["equal_outputs"]) for row in found["concurrency"]] == [("ar", 4), ("vllm-draft", 4)] * 2
    assert (found["failed_peers"], found["ran_alone"]) == ({"vllm": cause}, ["vllm-draft"])
    assert found["warnings"] == [f"vllm is left out. {cause}"]
    assert found["format_version"] == 1
    assert set(KEYS.split()) <= found.keys() and set(ROW_KEYS.split()) <= found["results"][0].keys()


def test_a_missing_vllm_is_found_before_a_server_starts(tmp_path):
    flags = ["--target=./nowhere", "--modes=ar,vllm-draft", f"--vllm-python={tmp_path}/none"]
    error = CliRunner().invoke(app, ["bench", *flags]).exception
    assert isinstance(error, StartupError) and "scripts/setup vllm" in str(error)


def test_a_server_of_the_user_may_be_called_vllm_unless_that_peer_is_named_too():
    with openai_server(answer("a")) as server:
        with open_endpoints([f"vllm={server.url}"], None, peers=[]) as (endpoint,):
            assert endpoint.name == "vllm"
        with pytest.raises(StartupError, match="is taken"), open_endpoints([f"vllm={server.url}"], None, ["vllm"]):
            pass


def test_plain_vllm_keeps_its_own_defaults_and_has_the_options_of_the_user(tiny):
    served = plan(tiny())
    served = replace(served, placement=replace(served.placement, gpu=0, further_gpus=(1,)), options={"seed": 3})
    arguments = plain_arguments(served, Settings(), clients=100)
    ours = {"async_scheduling", "speculative_config", "logits_processors", "worker_extension_cls"}
    assert not arguments.keys() & {*ours, "max_num_batched_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization"}
    expected = {"seed": 3, "max_num_seqs": 100, "tensor_parallel_size": 2, "max_model_len": served.max_context}
    assert expected.items() <= arguments.items() and arguments["trust_remote_code"] is False
    assert plain_arguments(served, Settings.parse({"kv-memory": "2GB"}), 1)["kv_cache_memory_bytes"] == 10**9


@pytest.mark.parametrize(
    ("family", "layers", "method"),
    [
        ("llama", {}, "draft_model"),
        pytest.param("qwen3.5", {"mtp_num_hidden_layers": 1}, "mtp", marks=needs_transformers_5),
        ("llama", {"num_nextn_predict_layers": 1}, "mtp"),
        ("llama", {"num_nextn_predict_layers": 0}, "draft_model"),
    ],
)
def test_a_target_with_mtp_layers_drafts_with_those_on_vllm(tiny, tmp_path, family, layers, method):
    amend((folder := shutil.copytree(tiny(family), tmp_path / "model")) / "config.json", **layers)
    assert speculation(plan(folder), [plan(tiny(family))], 3)["method"] == method


def test_vllm_is_not_given_the_base_of_an_adapter_as_the_draft(tiny):
    draft = SimpleNamespace(checkpoint=SimpleNamespace(name="tuned", adapter=object(), is_gguf=False))
    with pytest.raises(StartupError, match="tuned is one"):
        speculation(plan(tiny()), [draft], 3)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "(EngineCore pid=7) ERROR 01-01 08:00:00 [core.py:9] Traceback (most recent call last):\n"
            "(EngineCore pid=7) ERROR 01-01 08:00:00 [core.py:9]     raise ValueError(message)\n"
            "(EngineCore pid=7) ERROR 01-01 08:00:00 [core.py:9] torch.OutOfMemoryError: no room\n"
            "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above.\n",
            "torch.OutOfMemoryError: no room",
        ),
        (
            "(APIServer pid=5) core.ValidationError: 1 validation error\n(APIServer pid=5)   Value error, too large\n",
            "core.ValidationError: 1 validation error Value error, too large",
        ),
        (
            "usage:\nmain.py: error: unrecognized arguments: --x\n",
            "main.py: error: unrecognized arguments: --x",
        ),
        ("(APIServer pid=5) WARNING 01-01 08:00:00 [cuda.py:9] ImportError: optional\n", ""),
    ],
)
def test_the_cause_is_found_in_the_log(log, cause):
    assert last_error(log) == cause
