"""`bench` with the real `vllm serve` as its peer."""

import ipaddress
import json
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from tests.support.commands import TIMEOUT, Command
from tests.support.models import oracle_greedy
from tests.support.pipeline import plan
from tests.support.trtllm import FOR_COMMANDS
from tests.support.vllm.engine import PYTHON
from triton_ssd.bench.measure import Job
from triton_ssd.bench.peers import PeerConfig, loaded_peers
from triton_ssd.bench.server import BenchServer
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError

pytestmark = pytest.mark.vllm

OWN_CODE = """
import sys
from transformers import LlamaConfig
if "vllm" in sys.modules:
    raise ValueError("ran in vLLM")
class C(LlamaConfig):
    model_type = "own"
"""


def watch(command):
    """Until it ends: each address that a peer listened on, and which servers were up together."""
    addresses, together, deadline = set(), set(), time.monotonic() + 2 * TIMEOUT
    while command.process.poll() is None and time.monotonic() < deadline:
        servers = set()
        for process in command.descendants():
            with suppress(psutil.Error):
                line = " ".join(process.info["cmdline"] or ())
                if "--model-repository" in line:
                    servers.add("ours")
                if "vllm.entrypoints" in line:
                    servers.add(line.split()[-1])
                    for each in (process, *process.children(recursive=True)):
                        addresses |= {own.laddr.ip for own in each.net_connections() if own.status == "LISTEN"}
        together.add(frozenset(servers))
        time.sleep(1)
    return addresses, together - {frozenset()}


@pytest.fixture(scope="module")
def done(tiny, sibling, tmp_path_factory):
    """It names no peer, and the user has a key for a vLLM of their own."""
    folder, target = tmp_path_factory.mktemp("bench"), tiny(head_dim=32)
    (folder / "prompts.txt").write_text("One\nTwo\n")
    pair = ("--target", target, "--draft", sibling(target), "--draft-device=cpu", "--dtype=float32")
    engine = ("--target-engine=vllm", "--vllm-python", PYTHON, "--max-context=128", "--lookahead=2")
    sizes = ("--modes=ar,ssd", "--lookaheads=2", "--prompts=prompts.txt", "--num-prompts=1", "--clients=2")
    sizes += ("--max-tokens=5", "--repeats=1", "--json=out.json")
    command = Command(folder, "bench", *pair, *engine, *sizes, env=FOR_COMMANDS | {"VLLM_API_KEY": "theirs"})
    command.addresses, command.together = watch(command)
    assert command.finish().process.returncode == 0, command.stderr
    command.report = json.loads((folder / "out.json").read_text())
    return command


def test_both_peers_come_by_default_and_give_our_tokens_from_a_cold_start(done):
    assert (done.report["failed_peers"], done.report["warnings"], done.report["complete"]) == ({}, [], True)
    rows = [(row["name"], row["gpus"], row["equal_outputs"]) for row in done.report["concurrency"]]
    names = ("ar", "ssd K=2", "vllm", "vllm-draft K=2")
    assert rows == [(name, 1, clients) for clients in (1, 2) for name in names]
    assert {(row["prompt_tokens"], row["cached_tokens"]) for row in done.report["results"]} == {(21, 0)}
    assert "ssd K=2 on 1 GPU has" in done.stdout


def test_each_server_has_the_gpus_to_itself(done):
    assert sorted(map(len, done.together)) == [1, 1, 1]
    assert done.report["ran_alone"] == ["vllm", "vllm-draft K=2"] and "took no turns" in done.stdout
    assert done.leftovers() == []


def test_a_peer_listens_only_on_loopback(done):
    assert done.addresses and all(ipaddress.ip_address(each).is_loopback for each in done.addresses)


def on_another_engine(tmp_path, target, *drafts, gpus=(0,)):
    """A stopped server whose target ran on `native`."""
    plans = [plan(each) for each in (target, *drafts)]
    plans[0] = replace(plans[0], placement=replace(plans[0].placement, gpu=gpus[0], further_gpus=gpus[1:]))
    settings, log = Settings(vllm_python=str(PYTHON)), SimpleNamespace(path=tmp_path / "log")
    return BenchServer(SimpleNamespace(plans=plans, settings=settings, log=log), client=None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("with_draft", [False, True], ids=["ngram", "draft"])
def test_it_speculates_on_two_gpus_with_its_own_defaults_and_our_end_tokens(tiny, tmp_path, with_draft):
    target = tiny(head_dim=32)
    server = on_another_engine(tmp_path, target, *[target] * with_draft, gpus=(0, 1))
    prompt = "Once upon a time, " * 3
    text = oracle_greedy(target, server.tokenizer.encode(prompt), 12)
    with loaded_peers(server, PeerConfig(["vllm-draft"], lookahead=3)) as (peer,):
        first, second = (peer.run(Job(prompt, 12, ignore_eos=True)) for _ in range(2))
        assert (first.tokens, second.tokens, second.cached_tokens) == (list(text), list(text), 0)
        assert peer.run(Job(prompt, 12, temperature=2.0, ignore_eos=True)).tokens != list(text)
        ending = replace(peer, end_tokens=frozenset(text[3:4])).run(Job(prompt, 100))
        assert ending.tokens == list(text[: text.index(text[3]) + 1])
        metrics = peer.endpoint.http.get("http://vllm/metrics").text.splitlines()
    counted = "accepted" if with_draft else "draft"
    (line,) = (line for line in metrics if line.startswith(f"vllm:spec_decode_num_{counted}_tokens_total"))
    assert float(line.split()[-1]) > 0 and peer.label.gpus == 2


@pytest.mark.exhaustive
def test_a_draft_that_vllm_refuses_fails_with_its_reason(tiny, tmp_path):
    server = on_another_engine(tmp_path, tiny(head_dim=32), tiny(head_dim=32, vocab_size=320))
    with (
        pytest.raises(StartupError, match="Draft model vocab_size=320"),
        loaded_peers(server, PeerConfig(["vllm-draft"])),
    ):
        pass


@pytest.mark.exhaustive
@pytest.mark.parametrize("trusted", [False, True])
def test_the_code_of_a_checkpoint_runs_only_if_it_is_trusted(tiny, tmp_path, monkeypatch, trusted):
    server = on_another_engine(tmp_path, folder := shutil.copytree(tiny(head_dim=32), tmp_path / "model"))
    assert server.tokenizer  # It is read before the config changes.
    served = server.plans[0]
    server.plans[0] = replace(served, checkpoint=replace(served.checkpoint, remote_code=trusted))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}))
    (folder / "own.py").write_text(OWN_CODE)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    cause = "vLLM did not start: .*" + ("ran in vLLM" if trusted else "contains custom code")
    with pytest.raises(StartupError, match=cause), loaded_peers(server, PeerConfig(["vllm"])):
        pass
