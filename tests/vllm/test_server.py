"""The whole server with its target on two ranks of vLLM. The tests share one, and the last of them ends it."""

import json
import os
import signal
from contextlib import closing
from ipaddress import ip_address
from itertools import islice, takewhile
from pathlib import Path

import jsonschema
import psutil
import pytest
import torch

from tests.support.commands import TIMEOUT, wait_until
from tests.support.models import CONTEXT, TOKENS, oracle_generate, oracle_logits
from tests.support.own_code import ran, write_needless_code
from tests.support.pipeline import CLASSICAL, Pipeline, decoder
from tests.support.processes import shared_memory_of
from tests.support.serving import PROMPT, greedy
from tests.support.vllm.serving import serve_on_vllm
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.settings import Sampling
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Client, ClientError

pytestmark = pytest.mark.vllm

MODES = ("ar", "sd", "ssd", "auto")
KEYS = ("one-tenants-key-0123456789", "another-tenants-key-0123456789")
LENGTH, LOOKAHEAD, PLACES = 24, 3, 4
# Each of these would stop vLLM, if it got them.
STRAY = {"GLOO_SOCKET_IFNAME": "absent0", "VLLM_DP_SIZE": "2", "VLLM_USE_MODELSCOPE": "1"}


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(head_dim=32)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("sérver")


@pytest.fixture(scope="module")
def server(target, sibling, scratch):
    own = write_needless_code(target, scratch / "módel")
    env = STRAY | {"STAND_IN_AUDIT": str(scratch / "audit"), "TRITON_SSD_API_KEY": KEYS[0]}
    (keys := scratch / "keys").write_text(KEYS[1])
    settings = {"target": own, "draft": sibling(target), "target_device": "cuda:0-1", "lookahead": LOOKAHEAD}
    with closing(serve_on_vllm(scratch, env=env, api_key_file=keys, max_sequences=PLACES, **settings)) as started:
        started.key = KEYS[0]
        yield started.wait_for("Ready")


@pytest.fixture(scope="module")
def prompt(target):
    return Tokenizer(Checkpoint("tiny", target)).encode(PROMPT)


@pytest.fixture(scope="module")
def native(target, sibling):
    return Pipeline(decoder(target), decoder(sibling(target), role="draft"), lookahead=LOOKAHEAD, **CLASSICAL)


def processes_of_vllm(server):
    return server.stub("target").children(recursive=True)


def find(server, victim):
    words = {"child": "launcher.py", "worker 0": "Worker_TP0", "worker 1": "Worker_TP1"}[victim]
    return next(each for each in processes_of_vllm(server) if words in " ".join(each.cmdline()))


def assert_logprobs(entries, expected, tokens):
    """`expected` is [position, vocabulary]."""
    assert [entry.id for entry in entries] == list(tokens)
    own = [row[token].item() for row, token in zip(expected, tokens, strict=True)]
    assert [entry.logprob for entry in entries] == pytest.approx(own, abs=1e-3)
    assert [[top.id for top in entry.top_logprobs] for entry in entries] == expected.topk(2).indices.tolist()


def oracle_logprobs(target, tokens):
    return torch.tensor(oracle_logits(target, tokens)).log_softmax(-1)


def test_every_mode_at_once_gives_transformers_tokens(server, target):
    options = {"max_tokens": LENGTH, "ignore_eos": True, "lookup_answers": False}
    answers = [server.start_request(each, mode=mode, **options) for mode in MODES for each in ("grpc", "http")]
    assert [answer.result(TIMEOUT).token_ids for answer in answers] == [greedy(target, LENGTH)] * len(answers)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.75, "top_k": 50, "top_p": 0.875, "seed": 2**64 - 1}])
@pytest.mark.parametrize(("mode", "depth"), [("ar", LOOKAHEAD), ("sd", LOOKAHEAD), ("ssd", 1)])
def test_it_picks_and_accepts_as_native_does_with_chains(server, native, prompt, mode, depth, sampling):
    """After a hit, `ssd` proposes as deep a chain as the draft has had time for. That is at least one token."""
    ours = server.generate(mode=mode, max_tokens=LENGTH, num_draft_tokens=depth, speculation=CLASSICAL, **sampling)
    reference = native.generate(prompt, LENGTH, mode=mode, lookahead=depth, sampling=Sampling(**sampling))
    assert ours.token_ids == reference.tokens
    counts = [(each.stats.rounds, each.stats.drafted, each.stats.accepted) for each in (ours, reference)]
    assert counts[0] == counts[1]
    assert mode == "ar" or 0 < ours.stats.accepted < ours.stats.drafted


@pytest.mark.parametrize("mode", ["ssd", "auto"])
def test_where_time_sets_a_chains_depth_it_accepts_all_that_the_draft_has_right(server, target, sibling, prompt, mode):
    answer = server.generate(mode=mode, max_tokens=LENGTH, speculation=CLASSICAL, return_timeline=True)
    drafts_picks = oracle_logits(sibling(target), prompt + answer.token_ids)[len(prompt) - 1 : -1].argmax(1)
    is_right, position, expected = (drafts_picks == answer.token_ids).tolist(), 1, 0
    for event in answer.stats.timeline:
        if event.name == "verify":
            accepted = len(list(takewhile(bool, is_right[position:][: int(event.details["drafted"])])))
            position, expected = position + accepted + 1, expected + accepted
    assert (answer.token_ids, position) == (greedy(target, LENGTH), LENGTH)
    assert answer.stats.accepted == expected
    assert expected > 0 or mode == "auto"  # which may find that drafting does not pay


def test_auto_with_chains_samples_as_native_does(server, native, prompt):
    ours = server.generate(mode="auto", max_tokens=LENGTH, speculation=CLASSICAL, temperature=1, seed=3)
    assert ours.token_ids == native.generate(prompt, LENGTH, mode="ar", sampling=Sampling(1.0, seed=3)).tokens


def test_a_penalty_acts_as_in_transformers(server, target, prompt):
    expected = oracle_generate(target, prompt, LENGTH, repetition_penalty=2.0)
    assert expected != greedy(target, LENGTH)
    assert server.generate(max_tokens=LENGTH, repetition_penalty=2, speculation=CLASSICAL).token_ids == expected


def test_a_json_schema_holds_over_the_openai_port(server):
    properties = {"side": {"enum": ["left", "right"]}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "side", "schema": schema}}
    reply = server.openai(KEYS[0]).chat.completions.create(
        model="any", messages=[{"role": "user", "content": "Which?"}], response_format=form, max_tokens=200, seed=1
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), schema)


def test_logprobs_are_transformers_also_for_accepted_tokens(server, target, prompt):
    answer = server.generate(max_tokens=LENGTH, return_log_probs=True, top_logprobs=2, speculation=CLASSICAL)
    expected = oracle_logprobs(target, prompt + answer.token_ids)[len(prompt) - 1 : -1]
    assert answer.stats.accepted > 0
    assert_logprobs(answer.logprobs, expected, greedy(target, LENGTH))


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (40, 2), (CONTEXT - 1, 0), (CONTEXT - 1, 1)])
def test_a_prompt_is_scored_as_by_transformers(server, target, length, max_tokens):
    tokens = (TOKENS * 2)[:length]
    answer = server.generate(prompt=tokens, max_tokens=max_tokens, return_prompt_log_probs=True, top_logprobs=2)
    assert len(answer.token_ids) == max_tokens
    assert_logprobs(answer.prompt_logprobs[1:], oracle_logprobs(target, tokens)[:-1], tokens[1:])


def test_a_cached_prefix_serves_only_its_own_tenant(server, target):
    tokens, answers = TOKENS[::-1][:100], []
    for key in (KEYS[0], KEYS[0], KEYS[1], KEYS[1]):
        with Client(server.url("grpc"), timeout=TIMEOUT, api_key=key) as client:
            answers.append(client.generate(tokens, max_tokens=3, ignore_eos=True))
    assert [answer.stats.cached_tokens for answer in answers] == [0, 96, 0, 96]  # in whole blocks
    assert {answer.token_ids for answer in answers} == {oracle_generate(target, tokens, 3)}


def test_a_cancel_frees_its_place(server, target):
    """More requests leave than vLLM has places, so one that it kept would stop the last."""
    with server.client() as client:
        for _ in range(PLACES + 1):
            with closing(client.stream(PROMPT, mode="ar", max_tokens=200, ignore_eos=True)) as pieces:
                assert len(list(islice(pieces, 1))) == 1
    server.wait_until_idle()
    assert server.metric("ssd_requests_total", finish_reason="cancelled") == PLACES + 1
    assert server.generate(max_tokens=6).token_ids == greedy(target, 6)


def test_every_listener_is_on_loopback_or_in_a_private_folder(server):
    sockets = [each for process in processes_of_vllm(server) for each in process.net_connections("all") if each.laddr]
    hosts = [ip_address(each.laddr.ip) for each in sockets if not isinstance(each.laddr, str)]
    paths = {each.laddr for each in sockets if isinstance(each.laddr, str)}
    assert (bool(hosts), [host for host in hosts if not host.is_loopback]) == (True, [])
    assert {Path(path).parent.stat().st_mode & 0o777 for path in paths} == {0o700}


def test_it_reaches_for_no_other_host_and_runs_no_code_of_the_checkpoint(server, scratch):
    assert set((scratch / "audit").read_text().splitlines()) == {"listening", "asked for kernels: False"}
    assert ran(scratch / "módel") == []


def test_a_worker_has_neither_the_key_nor_tritons_libraries(server):
    variables = find(server, "worker 1").environ()
    assert [name for name, value in variables.items() if KEYS[0] in value or "pytriton" in value] == []
    assert (variables["VLLM_NO_USAGE_STATS"], variables["PATH"].endswith(os.environ["PATH"])) == ("1", True)


def test_its_output_is_in_the_log_and_not_on_the_terminal(server):
    line = "Initializing a V1 LLM engine"
    assert (line in server.log.read_text(), line in server.stderr) == (True, False)


def test_a_worker_that_is_killed_while_idle_ends_the_server_and_leaves_nothing(server):
    memory = shared_memory_of(processes_of_vllm(server))
    find(server, "worker 1").kill()
    server.assert_failed_cleanly("the target model is down: vLLM's worker 1 died.", "It was ended by SIGKILL.")
    assert (server.stdout, len(memory) > 2, [file for file in memory if file.exists()]) == ("", True, [])


@pytest.fixture
def own_server(target, tmp_path):
    """With the shared memory of its vLLM, which must be gone after the test."""
    started, memory = [], set()

    def start(env=None, **settings):
        started.append(serve_on_vllm(tmp_path, env=env, target=target, **{"target_device": "cuda:0-1"} | settings))
        memory.update(shared_memory_of(processes_of_vllm(started[0].wait_for("Ready"))))
        return started[0]

    yield start
    started[0].close()
    assert [file for file in memory if file.exists()] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("victim", "number", "busy", "words"),
    [
        ("worker 0", signal.SIGKILL, True, "vLLM's worker 0 died.\nIt was ended by SIGKILL."),
        ("worker 1", signal.SIGTERM, False, "vLLM's worker 1 died.\nIt exited with code 0."),
        ("child", signal.SIGKILL, True, "vLLM's process died.\nIt was ended by SIGKILL."),
        ("worker 1", signal.SIGSTOP, True, "the target model hung for 5 s"),
        ("child", signal.SIGSTOP, False, "the target model hung for 5 s"),
    ],
)
def test_any_fault_ends_the_requests_and_the_server(own_server, victim, number, busy, words):
    started = own_server(target_timeout=5)
    answers = [started.start_request(mode="ar", max_tokens=200, ignore_eos=True)] if busy else []
    started.wait_for_requests(len(answers))
    find(started, victim).send_signal(number)
    started.assert_failed_cleanly(words)
    assert all(isinstance(answer.exception(TIMEOUT), ClientError) for answer in answers)


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["serve", "Triton", "stub"])
def test_nothing_outlives_a_killed_owner_while_vllm_hangs_in_a_step(own_server, victim):
    started = own_server()
    find(started, "worker 1").suspend()
    started.start_request()
    started.wait_for_requests(1)
    owners = {"serve": psutil.Process(started.process.pid), "Triton": started.triton, "stub": started.stub("target")}
    owners[victim].kill()
    if victim == "serve":
        wait_until(lambda: not started.descendants(), timeout=60)
    assert started.finish().leftovers() == []


@pytest.mark.exhaustive
def test_a_restart_for_the_draft_replaces_vllm_too_and_a_stop_is_quiet(own_server, target):
    started = own_server({"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, draft=target, on_draft_failure="restart")
    earlier = processes_of_vllm(started)
    started.stub("draft").kill()
    started.wait_for_health("loading")
    started.wait_for_health("ready")
    assert [each for each in earlier if each in started.descendants()] == []
    assert started.generate(speculation=CLASSICAL, max_tokens=LENGTH).token_ids == greedy(target, LENGTH)
    started.process.terminate()
    started.assert_stopped_cleanly()
    assert "Traceback" not in started.log.read_text().rpartition("Initializing a V1 LLM engine")[2]
