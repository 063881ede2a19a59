"""The trtllm engine on its stand-in, beyond test_conformance.py: how it drives TensorRT-LLM, and how it fails."""

import importlib
import logging
import os
import stat
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.commands import wait_until
from tests.support.models import CONTEXT, VOCAB_SIZE, oracle_greedy
from tests.support.pipeline import CAPACITY, Pipeline, decoder, plan
from tests.support.trtllm import STAND_IN, on_stand_in
from triton_ssd.bench.measure import Job
from triton_ssd.bench.peers import PeerConfig, loaded_peers
from triton_ssd.bench.server import BenchServer
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.conformance import target as target_checks
from triton_ssd.engines.conformance.trial import GREEDY, DraftTrial, TargetTrial, Terms, with_wrong_token
from triton_ssd.engines.external import sampler
from triton_ssd.engines.external.link import Link, StepOutput, connect
from triton_ssd.engines.interface import Prefilling
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.engines.native.cuda.sampler import DeviceSampler
from triton_ssd.engines.planning import devices
from triton_ssd.engines.trtllm import environment
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import Outcome

PROMPT = tuple(range(10, 31))
HOOKS = "triton_ssd.engines.trtllm.hooks"

both_methods = pytest.mark.parametrize("public", [False, True], ids=["hooks", "public-api"])


@pytest.fixture
def start(tiny, monkeypatch):
    def trial(role="target", folder=None, gpus=(0,), capacity=CAPACITY, **options):
        engine_plan = on_stand_in(monkeypatch, plan(folder or tiny(), capacity=capacity), gpus, **options)
        load, kind = {"target": (load_target, TargetTrial), "draft": (load_draft, DraftTrial)}[role]
        engine = load(engine_plan)
        engines.callback(engine.shutdown)
        return kind(engine, Terms(VOCAB_SIZE, engine_plan.capacity, own_loop=True))

    with ExitStack() as engines:
        yield trial


@pytest.fixture
def text(tiny):
    return oracle_greedy(tiny(), PROMPT, 30)


def llm(trial):
    """With its records cleared."""
    found = trial.engine._session._llm
    found.submitted.clear()
    found.steps.clear()
    return found


def test_a_sequence_is_one_request_and_a_round_is_one_decode_step(start, text):
    target = start()
    seen = llm(target)
    target.open("a", PROMPT)
    assert target.outcome("a") == Outcome(text[:1])
    assert [target.outcome("a", text[at : at + 4]) for at in (1, 6)] == [Outcome(text[1:6]), Outcome(text[6:11])]
    assert (len(seen.submitted), seen.steps) == (1, [(len(PROMPT), 0), (0, 1), (0, 1)])


def test_the_fan_method_and_the_draft_send_a_request_for_each_row_and_node_over_a_cached_prefix(start):
    target, draft, prompt = start(public_api_only=True), start("draft"), PROMPT * 4
    target.open("a", prompt)
    target.outcome("a")
    draft.open("a", prompt)
    draft.propose({"a": [()]}, 1)
    records = llm(target), llm(draft)
    target.outcome("a", (1, 2, 3, 4))
    draft.propose({"a": [(token,) for token in range(5)]}, 5)
    for seen in records:
        assert len(seen.submitted) == 5
        assert sum(read for read, _ in seen.steps) < 5 * 32


def test_a_release_that_ignores_our_proposals_is_refused(start, monkeypatch):
    def forget(_, batch):
        for request in batch.generation_requests:
            request.py_draft_tokens = [0] * 4

    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr("tensorrt_llm._torch.speculative.drafter.Drafter.pad_draft_tokens_for_cuda_graph", forget)
    with pytest.raises(StartupError, match="does not verify proposals"):
        start()


def test_the_padding_of_a_short_proposal_is_never_accepted(start):
    target, zeros = start(), Sampling(processors=ProcessorSettings(logit_bias=((0, 100.0),)))
    target.open("a", PROMPT, zeros, room=7)
    outcomes = [target.outcome("a", proposal) for proposal in ((), (0,), (), (0, 0))]
    assert outcomes == [Outcome((0,) * (accepted + 1)) for accepted in (0, 1, 0, 2)]


@both_methods
def test_an_outcome_tells_what_the_grammar_forces_next(start, public):
    target = start(public_api_only=public)
    processors = ProcessorSettings(grammar="start: /1234[5-9]/", prompt_length=len(PROMPT))
    target.open("a", PROMPT, Sampling(processors=processors))
    assert [target.outcome("a", proposal).forced for proposal in ((), (17, 99), ())] == [(17, 18, 19), (19,), ()]


def test_a_proposal_is_cut_to_the_loaded_lookahead(start, text):
    target = start()
    target.open("a", PROMPT)
    target.outcome("a")
    assert target.verify({"a": text[1:9]}) == {"a": Outcome(text[1:6])}


@both_methods
def test_the_ranks_of_a_padded_model_follow_the_first(start, text, public):
    """The stand-in gives the others wrong logits, and checks at its shutdown that they kept the same tokens."""
    target, draft = (start(role, gpus=(1, 3), public_api_only=public) for role in ("target", "draft"))
    assert (target.plain(PROMPT, 5), draft.plain(PROMPT, 5)) == (text[:5], text[:5])
    assert (llm(target).args.tensor_parallel_size, os.environ["CUDA_VISIBLE_DEVICES"]) == (2, "1,3")
    target_checks.keeps_sequences_apart_as_they_join_and_leave_a_batch(target)


@pytest.mark.parametrize("gpus", [(0,), (0, 1)])
def test_a_failed_step_fails_the_call_on_every_rank_and_the_next_one_works(start, text, monkeypatch, gpus):
    target = start(gpus=gpus)
    with monkeypatch.context() as patch:
        patch.setattr(sampler.RowSampler, "pick", lambda *_: 1 / 0)
        target.open("a", PROMPT)
        with pytest.raises(RuntimeError, match="sampling failed: ZeroDivisionError"):
            target.outcome("a")
    assert target.plain(PROMPT, 3) == text[:3]


def test_a_drafter_that_tires_of_waiting_changes_no_token(start, text, monkeypatch):
    target = start()
    seen = llm(target)
    target.open("a", PROMPT, room=30)
    said = (target.outcome("a").bonus,)
    with monkeypatch.context() as patch:
        patch.setattr("triton_ssd.engines.trtllm.worker.WAIT_SECONDS", 0.01)
        said += (target.outcome("a").bonus,)
        wait_until(lambda: len(seen.steps) > 4)
    while len(said) < 26:
        proposal = with_wrong_token(target, text[len(said) :][:4], len(said) % 5)
        said += target.outcome("a", proposal).tokens
    assert said == text[: len(said)]


def test_a_sequence_waits_for_kv_that_another_has_reserved(start, text):
    target = start(kv_cache_config={"max_tokens": 128})
    target.open("a", PROMPT)
    target.open("b", PROMPT)
    rounds = [target.verify({"a": (), "b": ()}) for _ in range(4)]
    assert rounds == [{"a": Outcome((token,)), "b": Prefilling()} for token in text[:4]]
    target.close("a")
    assert target.outcome("b") == Outcome(text[:1])


def test_a_sequence_that_outgrows_the_real_kv_cache_fails_with_the_cause(start):
    target = start(kv_cache_config={"max_tokens": 32})
    target.open("a", PROMPT)
    *outcomes, error = (target.verify({"a": ()})["a"] for _ in range(8))
    assert all(isinstance(each, Outcome) for each in outcomes)
    assert isinstance(error, GenerationError)
    assert "at 28 of 85 tokens; its KV cache may be smaller" in str(error)


def test_an_aborted_sequence_leaves_no_kv_to_reuse(start, tiny):
    target, prompt = start(), PROMPT * 3
    target.open("a", prompt)
    target.outcome("a")
    target.close("a")
    assert target.decode((7,), 3, GREEDY) == oracle_greedy(tiny(), (7,), 3)  # By now the abort has taken effect.
    assert target.decode(prompt, 3, GREEDY) == oracle_greedy(tiny(), prompt, 3)


def test_the_target_reuses_prefixes_when_asked_to(start):
    target = start(kv_cache_config={"enable_block_reuse": True})
    assert target_checks.reuses_a_first_turn_only_under_the_same_salt(target) == 64


def test_the_samplers_own_kernels_pick_the_same(start, monkeypatch):
    sampling = Sampling(1.0, seed=3, processors=ProcessorSettings(1.5, prompt_length=len(PROMPT)))
    expected = start().plain(PROMPT, 4, sampling)
    monkeypatch.setattr(sampler, "DeviceSampler", DeviceSampler)
    for module in ("external.proof", "trtllm.loading"):
        monkeypatch.setattr(f"triton_ssd.engines.{module}.WARM_UPS", ())  # The cuts' kernels are the slowest.
    target = start()
    target.open("a", PROMPT, sampling, room=4)
    assert target.outcome("a", expected[:3]) == Outcome(expected)
    draft = start("draft")
    draft.open("a", PROMPT, sampling)
    assert draft.propose({"a": [()]}, 2) == [expected[:2]]


def test_the_pipeline_gives_the_native_engines_text(start, tiny, sibling):
    samplings = [
        GREEDY,
        Sampling(0.8, 20, 0.9, 1),
        Sampling(1.0, seed=2, processors=ProcessorSettings(1.2, 0.3)),
        GREEDY,
        GREEDY,
    ]
    requests = [Request(PROMPT * (1 + at % 3), 8 + at, each) for at, each in enumerate(samplings)]
    alone = Pipeline(decoder(tiny()), mode=Mode.AR)
    requests[3] = replace(requests[3], stop_tokens=alone.run_one(requests[3]).tokens[5:6])
    pipeline = Pipeline(decoder(tiny()), decoder(tiny(), role="draft"), branches=2, max_sequences=3)
    capacity = replace(CAPACITY, sequences=3, prefill_chunk=32)
    pipeline.target = TargetWorker(start(capacity=capacity).engine)
    pipeline.draft = DraftWorker(start("draft", sibling(tiny()), capacity=capacity).engine, pipeline.stop_flag)
    modes = [Mode.SSD, Mode.SSD, Mode.SD, Mode.SSD, Mode.AR]
    answers = pipeline.run(*(pipeline.answer(replace(each, mode=modes[at])) for at, each in enumerate(requests)))
    assert [each.tokens for each in answers] == [alone.run_one(request).tokens for request in requests]
    assert sum(each.stats.accepted for each in answers) > 0


def test_the_plain_llm_of_bench_has_no_speculation_and_stops_at_an_end_token(tiny, monkeypatch):
    engine_plan = on_stand_in(monkeypatch, plan(tiny()))
    server = BenchServer(SimpleNamespace(plans=[engine_plan], settings=Settings()), client=None)
    text = oracle_greedy(tiny(), server.tokenizer.encode("Once"), 8)
    monkeypatch.setattr("triton_ssd.config.memory.free_gpu_memory", lambda gpus: [2_500_000_000])
    with loaded_peers(server, PeerConfig(["trtllm"])) as (peer,):
        assert peer.llm.args.kv_cache_config.max_tokens > 10 * engine_plan.capacity.kv_tokens  # the whole GPU
        assert (peer.llm.args.speculative_config, peer.llm.args.disable_overlap_scheduler) == (None, False)
        assert peer.run(Job("Once", 8, ignore_eos=True)).tokens == list(text)
        assert peer.run(Job("Once", 8, temperature=5.0, ignore_eos=True)).tokens != list(text)
        ending = replace(peer, end_tokens=frozenset(text[3:4])).run(Job("Once", 100))
        assert ending.tokens == list(text[: text.index(text[3]) + 1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("tensorrt_llm.__version__", "1.3.0"), "its version is 1.3.0"),
        (("tensorrt_llm._torch.speculative.drafter.Drafter.__init__", lambda self, most: None), "takes ('most',)"),
        (("tensorrt_llm._torch.pyexecutor.model_engine.PyTorchModelEngine", object), "_execute_logit_post_processors"),
    ],
)
def test_without_the_hooks_it_warns_and_takes_the_fan_method(start, text, monkeypatch, caplog, change, cause):
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(*change)
    monkeypatch.delitem(sys.modules, HOOKS, raising=False)
    with caplog.at_level(logging.WARNING):
        target = start()
    assert "the fan method" in caplog.text
    assert cause in caplog.text
    assert (llm(target).args.speculative_config, target.plain(PROMPT, 2)) == (None, text[:2])


def test_options_reach_the_llm_and_a_shared_gpu_is_divided(start):
    options = {"cuda_graph_config": {"enable_padding": True}, "kv_cache_config": {"dtype": "fp8"}}
    args = llm(start(capacity=replace(CAPACITY, memory_share=0.5, prefill_chunk=100), **options)).args
    assert args.scheduler_config.context_chunking_policy == "EQUAL_PROGRESS"
    assert (args.cuda_graph_config, args.kv_cache_config.dtype) == ({"enable_padding": True}, "fp8")
    assert (args.kv_cache_config.free_gpu_memory_fraction, args.max_seq_len) == (0.45, CONTEXT)
    assert args.max_num_tokens == 100 + args.max_batch_size * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuda_grpah_config": {}}, "invalid argument: cuda_grpah_config"),
        ({"kv_cache_config": {"dtyp": "fp8"}}, "invalid argument: dtyp"),
        ({"kv_cache_config": "fp8"}, "kv_cache_config cannot be 'fp8'"),
        ({"kv_cache_config": {"tokens_per_block": "64"}}, "tokens_per_block cannot be '64'"),
        ({"public_api_only": "no"}, "public_api_only cannot be 'no'"),
        ({"max_seq_len": 9}, "Use --max-context"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size cannot be changed"),
    ],
)
def test_a_wrong_option_is_named(start, options, message):
    with pytest.raises(StartupError, match=message):
        start(**options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target-device": "cuda:2-4"}, "cuda:4 is not available"),
        ({"draft-device": "cuda:7"}, "cuda:7 is not available"),
        ({"target-device": "cuda:0-1", "target-tensor-parallel": 4}, "is 4, but the target is on cuda:0,1"),
        ({"draft-tensor-parallel": 2}, "is 2, but the draft is on cuda:1"),
        ({"target-device": "cuda:0-2"}, "4 attention heads .* cannot be divided"),
        ({"target-device": "cpu"}, "needs a GPU"),
        ({"target-device": "cuda:0-1", "target-engine": "native"}, "only the engines trtllm and vllm spread"),
        ({"dtype": "int8"}, "in int8"),
    ],
)
def test_a_wrong_setup_is_refused_by_the_plan(tiny, monkeypatch, settings, message):
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(devices, "_count_gpus", lambda: 4)
    pair = {"target": str(tiny()), "draft": str(tiny()), "target-engine": "trtllm", "draft-engine": "trtllm"}
    with pytest.raises(StartupError, match=message):
        plan_target(Settings.parse(pair | settings))


def test_two_models_on_one_gpu_share_its_memory(tiny, monkeypatch):
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(devices, "_count_gpus", lambda: 1)
    settings = Settings.parse({"target": str(tiny()), "draft": str(tiny("qwen3")), "target-engine": "trtllm"})
    target, draft = (each(settings).capacity.memory_share for each in (plan_target, plan_draft))
    assert 0 < target < draft
    assert target + draft == pytest.approx(1)


def test_a_missing_or_broken_package_is_named(tiny, monkeypatch, tmp_path):
    engine_plan = on_stand_in(monkeypatch, plan(tiny()))
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(StartupError, match=r"needs the package tensorrt_llm 1\.2\.1, which is not installed"):
        on_stand_in(monkeypatch, plan(tiny()))
    (tmp_path / "tensorrt_llm.py").write_text("raise ImportError('libmpi.so.40: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["tensorrt_llm"]
    with pytest.raises(StartupError, match=r"cannot be imported: libmpi\.so\.40"):
        load_target(engine_plan)


def test_the_environment_is_ready_before_the_import(tiny, monkeypatch):
    on_stand_in(monkeypatch, plan(tiny()))
    importlib.import_module("tensorrt_llm")
    monkeypatch.delitem(sys.modules, "tensorrt_llm")
    job, kept = (
        ("OMPI_COMM_WORLD_RANK", "OMPI_MCA_orte_hnp_uri", "PMIX_RANK", "PMI_FD"),
        ("OMPI_MCA_btl", "PMIX_MCA_gds", "PMIX_INSTALL_PREFIX"),
    )
    for name in job + kept:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, GPU-5f2a,3")
    environment.import_trtllm((1, 2))
    seen = sys.modules["tensorrt_llm"].ENVIRONMENT
    assert (seen["CUDA_VISIBLE_DEVICES"], seen.keys() & {*job, *kept}) == ("GPU-5f2a,3", {*kept})
    with pytest.raises(StartupError, match="cannot move it"):
        environment.import_trtllm((0,))


def test_the_socket_is_private_under_any_tmpdir_and_a_dead_worker_shows(tmp_path, monkeypatch):
    (deep := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    link, (other, _open) = Link("TensorRT-LLM"), Pipe()
    assert stat.S_IMODE(Path(link.folder).stat().st_mode) == 0o700
    with connect(link.folder) as worker:
        worker.send({1: StepOutput(1, None)})
        assert (link.receive(other), list(deep.iterdir())) == ({1: StepOutput(1, None)}, [])
    with pytest.raises(ConnectionError, match="TensorRT-LLM's worker has died"):
        link.receive(other)
    link.close()
