"""The recording, and the engines that replay it."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.support.clocked import Clocked, replayed
from tests.support.models import CHAT_TEMPLATE, END_TOKEN
from tests.support.pipeline import decoder
from triton_ssd.bench import simulation
from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.measure import Job
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.bench.simulation import parse_costs, record
from triton_ssd.cli.main import app
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.replay.answers import DraftAnswers, load_answers
from triton_ssd.engines.replay.recording import Costs, Simulation
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode, Spread

LENGTH = 24
GPUS = Costs(0.00683, 0.00179)
JOBS = [Job("abcabcabcab", LENGTH), Job("Once", LENGTH), Job("Once", LENGTH, temperature=0.7, seed=3)]


@pytest.fixture(scope="module")
def settings(tiny, sibling):
    return Settings(target=str(tiny()), draft=str(sibling(tiny())), dtype="float32")


@pytest.fixture(scope="module")
def recordings(settings):
    return record(settings, JOBS, LENGTH, lambda text: None)


def pipelines(settings, recordings, **config):
    """The real pair's, and the one that replays it, on one modelled clock."""
    real = LocalTarget(decoder(settings.target)), LocalDraft(decoder(settings.draft, role="draft"))
    answers = DraftAnswers(LocalDraft(decoder(settings.draft, role="draft")))
    pairs = real, replayed(Simulation(recordings, GPUS), answers)
    return (Clocked(*pair, GPUS, end_tokens=frozenset({END_TOKEN}), max_context=256, **config) for pair in pairs)


@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_replay_has_the_text_and_the_acceptance_of_the_real_pair(settings, recordings, lookahead):
    chain = {"mode": Mode.SD, "proposal": "chain", "lookahead": lookahead, "confidence": 0, "long_match": 0}
    real, replay = (
        [each.accepted for each in side.play(recordings)] for side in pipelines(settings, recordings, **chain)
    )
    assert all(0 < accepted < LENGTH - 1 for accepted in real)  # so the comparison says something
    assert replay == real


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
@pytest.mark.parametrize("clients", [1, 3])
def test_a_replay_proposes_the_very_trees_of_the_real_pair(settings, recordings, mode, clients):
    """Wrong branches compete for rows and steps, so this holds only if they too have the real draft's candidates."""
    real, replay = pipelines(settings, recordings, mode=mode, spread=Spread.GEOMETRIC)
    for side in (real, replay):
        side.play(recordings, clients)
    proposals = [call.proposals for call in real.rounds]
    assert any(len(proposal) > 1 for own in proposals for proposal in own)  # so there are wrong branches
    assert len(proposals) < len(recordings) * LENGTH / clients
    assert [call.proposals for call in replay.rounds] == proposals


@pytest.mark.default_pair
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_replay_gives_the_default_pairs_tokens_a_round_within_3_percent(temperature, mode):
    settings, prompts = Settings(), load_prompts([], 12)
    jobs = [Job(from_user(prompt), 96, temperature, seed) for seed, prompt in enumerate(prompts)]
    recordings = record(settings, jobs, 96, print)
    real = load_target(plan_target(settings)), load_draft(replace(plan_draft(settings), shortlists=False))
    replay = replayed(Simulation(recordings, GPUS), load_answers(plan_draft(settings)))
    sides = (Clocked(*pair, GPUS, mode=mode) for pair in (real, replay))
    rounds = [sum(each.rounds - 1 for each in side.play(recordings)) for side in sides]
    tokens = sum(len(recording.text) - 1 for recording in recordings)
    print(f"\nTokens a round: {tokens / rounds[0]:.3f} with the real pair, {tokens / rounds[1]:.3f} replayed")
    assert rounds[1] == pytest.approx(rounds[0], rel=0.03)


def test_prompt_lookup_needs_no_recording_of_a_draft(recordings):
    target, _ = replayed(Simulation(tuple(replace(each, answers_file=b"") for each in recordings), GPUS))
    assert len(Clocked(target, None, GPUS).play(recordings)) == len(recordings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": (1, 2)}, "no recording of that prompt"),
        ({"sampling": Sampling(0.7, seed=4)}, "no recording of that prompt"),
        ({"max_tokens": LENGTH + 9}, f"recording ends after {LENGTH} tokens"),
    ],
)
def test_what_was_not_recorded_is_an_error_and_never_made_up(settings, recordings, change, message):
    _, replay = pipelines(settings, recordings)
    with pytest.raises(GenerationError, match=message):
        replay.run_one(replace(Request(recordings[0].prompt, LENGTH), **change))


def test_a_recording_is_kept_until_something_that_it_depends_on_changes(settings, recordings, tmp_path):
    known = {each.answers_file for each in recordings}

    def renewed(settings=settings, jobs=JOBS[:1], length=LENGTH):
        steps = []
        (recording,) = record(settings, jobs, length, steps.append)
        parts = {"text": bool(steps), "answers": recording.answers_file not in known}
        known.add(recording.answers_file)
        return [name for name, is_new in parts.items() if is_new]

    both = ["text", "answers"]
    assert record(settings, JOBS, LENGTH, pytest.fail) == recordings
    assert renewed(jobs=[replace(JOBS[2], seed=4)], length=3) == both
    assert renewed(jobs=[replace(JOBS[2], seed=5)], length=3) == both
    assert renewed(length=3) == ["text"]
    assert (
        renewed(settings.model_copy(update={"dtype": Dtype.BFLOAT16, "draft_dtype": Dtype.BFLOAT16}), length=3) == both
    )
    copied = settings.model_copy(update={"draft": str(shutil.copytree(settings.draft, tmp_path / "draft"))})
    assert (renewed(copied, length=3), renewed(copied, length=3)) == (["answers"], [])
    os.utime(tmp_path / "draft" / "model.safetensors")
    assert renewed(copied, length=3) == ["answers"]


def test_a_damaged_recording_is_made_again(settings, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = record(settings, JOBS[:1], 3, lambda text: None)
    (file,) = tmp_path.rglob("*.msgpack")
    file.write_bytes(file.read_bytes()[:-1])
    assert record(settings, JOBS[:1], 3, lambda text: None) == first


def test_the_folder_is_private_and_drops_what_was_used_longest_ago(settings, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(simulation, "_KEPT_BYTES", 2500)
    record(settings, JOBS[:1], 3, lambda text: None)
    (text,) = tmp_path.rglob("*.msgpack")
    for age in (1, 2, 3):
        (file := text.with_name(f"{age}.sqlite")).write_bytes(bytes(1000))
        os.utime(file, (0, time.time() - 100 * age))
    record(settings, JOBS[:1], 3, pytest.fail)
    assert {file.name for file in text.parent.iterdir()} == {text.name, "1.sqlite", "2.sqlite"}
    assert text.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--simulate=6.83,1.79 --acceptance=rejection", "cannot be replayed"),
        ("--simulate=6.83,1.79 --modes=sd,transformers", "--simulate replays only"),
        ("--simulate=6.83,1.79 --contexts=400", "--simulate replays only"),
        ("--timeline=trace.txt", "--timeline cannot be trace.txt"),
        ("--timeline=no/trace.json", "Cannot write"),
        ("--timeline=trace.json --modes=transformers", "the server's own modes"),
    ],
)
def test_a_wrong_flag_is_refused_before_a_model_is_looked_for(flags, message):
    error = CliRunner().invoke(app, ["bench", "--target=./nowhere", *flags.split()]).exception
    assert isinstance(error, StartupError) and message in str(error)


def test_bench_replays_through_a_real_server_and_says_that_it_did(command, settings, tmp_path):
    pair = ("--target", settings.target, "--draft", settings.draft, "--dtype=float32")
    sizes = ("--num-prompts=2", "--max-tokens=12", "--repeats=1", "--temperatures=0,0.7", "--clients=2")
    files = ("--json=out.json", "--timeline=trace.json")
    # The recording is of no use unless it renders each prompt as the server does.
    (tmp_path / "chat.jinja").write_text("{{ greeting }}" + CHAT_TEMPLATE)
    chat = ("--chat-template=chat.jinja", '--chat-template-kwargs={"greeting": "Hello"}')
    done = command("bench", *pair, *sizes, *files, *chat, "--modes=sd,ssd,auto", "--simulate=7,0.5").finish()
    report = json.loads((tmp_path / "out.json").read_text())
    label = "7 ms a verification, 0.5 ms a draft step"
    assert (done.process.returncode, done.leftovers()) == (0, [])
    assert label in done.stdout and label in report["simulated"]
    assert 0 < report["paused_share"] < 1 and f"{report['paused_share']:.0%} of the run" in done.stdout
    assert {row["mode"] for row in report["results"]} == {"sd", "ssd", "auto"}

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    titles = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert titles == [f"{mode} (simulated: {label})" for mode in ("sd", "ssd", "auto")]
    verifications = [event for event in events if event["name"] == "verify"]
    assert min(event["args"]["pass_seconds"] for event in verifications) >= 0.0067  # A sleep is never short.


@pytest.mark.parametrize("text", ["", "15", "15,1.6,2", "15,0", "-1,2", "nan,1", "inf,1", "15ms,2"])
def test_costs_that_are_not_two_times_are_refused(text):
    with pytest.raises(StartupError, match="--simulate cannot be"):
        parse_costs(text)
