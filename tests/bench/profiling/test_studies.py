"""The plan and the files, which need neither a server nor the tools."""

import json
from pathlib import Path

import msgspec
import pytest
import yaml
from typer.testing import CliRunner

from tests.support.commands import as_flags
from triton_ssd.bench.profiling.measure import read_variant, server_settings, set_variant
from triton_ssd.bench.profiling.plan import ProfilePlan, Variant
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.cli.main import app
from triton_ssd.config.repository import write_repository
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.text.chat.tokenizer import Tokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # has the default target's tokenizer and template


@pytest.fixture
def write(tmp_path, tiny):
    def run(*flags):
        usual, named = {"target": tiny(), "output": tmp_path / "out"}, {flag[2:].partition("=")[0] for flag in flags}
        arguments = ["profile", "--files-only", *as_flags({name: usual[name] for name in usual.keys() - named}), *flags]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        return tmp_path / "out"

    return run


def requests(study):
    return json.loads((study / "input.json").read_text())["data"]


def config(study):
    return yaml.safe_load((study / "config.yaml").read_text())


@pytest.mark.real_models
def test_the_checked_in_files_are_those_of_the_defaults(write):
    """To renew them: triton-ssd profile --files-only --output model_analyzer --force"""
    folder = write(f"--target={SMALL}", f"--draft={SMALL}")
    written = {file.relative_to(folder): file.read_text() for file in folder.rglob("*") if file.is_file()}
    assert {name.parts[0] for name in written} == {"load", "sweep"}
    assert {name: (Path(__file__).parents[3] / "model_analyzer" / name).read_text() for name in written} == written


def test_both_models_get_the_same_requests(write, tiny, tmp_path):
    chats = [[{"role": "user", "content": text}] for text in ('"é" \\ {0} <|end|>', "b: #c", "third")]
    (tmp_path / "p.json").write_text(json.dumps(chats))
    flags = ("--clients=2,3", "--num-prompts=1", "--max-tokens=9", "--temperature=0.5")
    folder = write(f"--prompts={tmp_path / 'p.json'}", *flags)
    public, inner = requests(folder / "load"), requests(folder / "sweep")
    assert [json.loads(each.pop("messages")[0]) for each in public] == chats
    fixed = {"ignore_eos": [True], "lookup_answers": [False], "stream": [True]}
    assert public[1] == {"max_tokens": [9], "temperature": [0.5], "seed": [1], **fixed}
    tokens = Tokenizer(Checkpoint("tiny", tiny())).encode_chat
    assert [msgspec.json.decode(*each.popitem()[1], type=Request) for each in inner] == [
        Request(tokens(chat), 9, Sampling(0.5, seed=seed), lookup_answers=False, ignore_eos=True, stream=True)
        for seed, chat in enumerate(chats[:2])
    ]
    counts = [config(folder / name)["perf_analyzer_flags"]["measurement-request-count"] for name in ("load", "sweep")]
    assert counts == [3, 2]


def test_without_a_draft_model_only_the_lookahead_is_swept(write):
    sweep = config(write("--draft=ngram", "--lookaheads=9,2") / "sweep")["profile_models"]["orchestrator"]
    expected = {"mode": {"string_value": ["sd"]}, "lookahead": {"string_value": ["2", "9"]}}
    assert sweep["model_config_parameters"]["parameters"] == expected


def test_only_earlier_studies_are_replaced_and_only_when_forced(write):
    folder = write()
    for name in ("sweep/checkpoint", "notes"):
        (folder / name).touch()
    with pytest.raises(StartupError, match=r"load exists.\nAdd --force"):
        write()
    assert (folder / "sweep/checkpoint").exists()
    write("--force")
    assert [(folder / name).exists() for name in ("sweep/checkpoint", "notes")] == [False, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode=ar", "--mode ar has no lookahead"),
        ("--mode=ssd --draft=ngram", "needs a draft model"),
        ("--mode=sd --draft=a/b --branch-counts=4", "sd has no branches"),
        ("--draft=a/b --branch-counts=65", "cannot be 65.\nUse 1..64, or raise --cache-capacity"),
        ("--clients=1,9", "cannot be 9.\nUse 1..8, or raise --max-sequences"),
        ("--lookaheads=33", "--lookaheads cannot be 33"),
        ("--lookaheads=3;5", "--lookaheads cannot be '3;5'"),
        ("--temperature=0,1", "Give one number"),
        ("--max-tokens=250", "the context holds 256"),
        ("--output=/dev/null/out", "Cannot write"),
    ],
)
def test_what_would_not_be_measured_is_refused(write, tmp_path, flags, message):
    with pytest.raises(StartupError, match=message):
        write(*flags.split())
    assert not (tmp_path / "out").exists()


def test_the_defaults_keep_within_the_settings():
    plan = ProfilePlan.of(Settings(max_sequences=3, cache_capacity=6), [], [2], [])
    assert (plan.clients, plan.swept) == ([1, 2, 3], [Variant("ssd", 2, 4), Variant("ssd", 2, 6)])


@pytest.mark.parametrize(
    ("given", "served"),
    [
        ({}, Variant("ssd", 16, 64)),
        ({"lookahead": 2, "branches": 3}, Variant("ssd", 2, 3)),
        ({"mode": "sd", "branches": 3}, Variant("sd", 16)),
        ({"cache_capacity": 20}, Variant("ssd", 16, 20)),
    ],
)
def test_the_orchestrator_starts_as_served_and_the_engines_have_room_for_the_sweep(tmp_path, given, served):
    plan = ProfilePlan.of(settings := Settings.parse(given), [], [20], [])
    write_repository(server_settings(settings, plan), tmp_path)
    set_variant(plan.served, tmp_path)
    assert read_variant(tmp_path / "orchestrator/config.pbtxt") == served
    assert 'string_value: "20"' in (tmp_path / "draft/config.pbtxt").read_text()
