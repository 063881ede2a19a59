"""The manual's examples, on a tiny pair in place of the default one, and on free ports in place of the usual ones."""

import json
import re
import subprocess
import sys
import tomllib
from contextlib import closing
from itertools import pairwise

import pytest

from tests.docs.markdown import PAGES, USUAL_ADDRESS, examples, on
from tests.docs.shell import shell_examples
from tests.support.commands import TIMEOUT, as_flags, free_ports, parsed_settings
from tests.support.serving import Serve
from triton_ssd.config.settings import Settings

SHELL = shell_examples()
OURS = [example for example in SHELL if example.program == "triton-ssd"]
# Flags for GPUs, more cores, an open network or another server. Such a command is only parsed.
NEEDS_MORE = re.compile(r"cuda:|cpu:0-5|--host |--openai ")
ECOSYSTEM = re.compile(r"litellm|llama_index|langchain")  # Those programs run in tests/ecosystem.
TALKING = ("generate", "chat")
SMALL = ["--num-prompts=3", "--max-tokens=8"]
SMALLER = {"bench": SMALL, "tune": [*SMALL, "--force"], "profile": [*SMALL, "--clients=1", "--lookaheads=2"]}
FILES = {
    **dict.fromkeys(["mine.jsonl", "gsm8k.jsonl", "humaneval.jsonl", "mtbench.jsonl"], '"Count."\n"Sing."\n' * 8),
    **dict.fromkeys(["settings.toml", "triton-ssd.toml"], 'mode = "sd"'),
    "sky.txt": "Why is the sky blue?\n",
}


def blocks(language):
    found = [(block, page.name) for page in PAGES for block in examples(page, language) if not ECOSYSTEM.search(block)]
    # One starts a server of its own, on a real model.
    return [
        pytest.param(block, id=name, marks=pytest.mark.real_models if "local_server" in block else ())
        for block, name in found
    ]


@pytest.fixture(scope="module")
def pair(tiny, sibling):
    target = tiny(max_position_embeddings=4096)
    return {"target": target, "draft": sibling(target)}


@pytest.fixture(scope="module")
def server(pair, tmp_path_factory):
    with closing(Serve(tmp_path_factory.mktemp("serve"), **pair, mode="auto", max_context=256)) as serve:
        yield serve.wait_for("Ready")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


def with_flags(arguments, *flags):
    """In place of the example's own of the same names, and before those for Triton."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    names = {flag.partition("=")[0] for flag in flags}
    valued = {flag.partition("=")[0] for flag in flags if "=" in flag}
    pairs = pairwise(["", *arguments[:end]])
    kept = [word for before, word in pairs if word.partition("=")[0] not in names and before not in valued]
    return [*kept, *flags, *arguments[end:]]


@pytest.mark.parametrize("block", blocks("toml"))
def test_a_settings_file_is_valid(block):
    assert Settings.parse(tomllib.loads(block)).given()


@pytest.mark.parametrize("example", OURS, ids=str)
def test_a_command_has_valid_flags(example):
    assert isinstance(parsed_settings(example.arguments), Settings)


@pytest.mark.parametrize(
    "example",
    [each for each in SHELL if each.program == "curl" and any(map(USUAL_ADDRESS.search, each.arguments))],
    ids=str,
)
def test_a_request_is_answered(example, server):
    curl = ["curl", "--fail-with-body", "--noproxy", "*", *(on(server, each) for each in example.arguments)]
    answer = subprocess.run(curl, capture_output=True, text=True, timeout=TIMEOUT)
    assert (answer.returncode, bool(answer.stdout)) == (0, True), answer.stdout
    events = re.findall(r"^(?:data: )?(\{.*)", answer.stdout, re.MULTILINE)
    assert [event for event in map(json.loads, events) if "error" in event] == []


@pytest.mark.parametrize("block", blocks("python"))
def test_a_program_runs(block, server):
    program = subprocess.run([sys.executable, "-c", on(server, block)], capture_output=True, text=True, timeout=TIMEOUT)
    assert (program.returncode, bool(program.stdout)) == (0, True), program.stderr


@pytest.mark.parametrize("example", [each for each in OURS if each.arguments[0] in TALKING], ids=str)
def test_a_command_gets_an_answer(example, server, command):
    done = command(*example.arguments, f"--grpc-port={server.ports['grpc']}").finish("Hello\n")
    assert (done.process.returncode, "tokens/s" in done.stderr) == (0, True), done.stderr


def runnable():
    """Examples that differ only in their models are one and the same on the tiny pair."""
    found = (each for each in OURS if each.arguments[0] not in TALKING)
    found = (each for each in found if not NEEDS_MORE.search(" ".join(each.arguments)))
    return list({tuple(with_flags(each.arguments, "--target=", "--draft=")): each for each in found}.values())


@pytest.mark.parametrize("example", runnable(), ids=str)
def test_a_command_runs_to_its_end(example, pair, command):
    name = example.arguments[0]
    ports = as_flags(free_ports())
    further = {"serve": ports, "doctor": ports} | SMALLER
    started = command(*with_flags(example.arguments, *as_flags(pair), *further.get(name, [])))
    if name == "serve":
        started.wait_for("Ready").process.terminate()
    assert started.finish().process.returncode == 0, started.stderr
