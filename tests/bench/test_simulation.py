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
from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.measure import Job
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.bench.simulation import parse_costs, record
from triton_ssd.cli.main import app
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.conformance.trial import chains, picks
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.engines.local import LocalDraft, LocalTarget
from triton_ssd.engines.replay import Costs, Recording, ReplayDraft, ReplayTarget, Simulation
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.growth import expand_once
from triton_ssd.speculation.messages import Outcome

LENGTH = 24
GPUS = Costs(0.015, 0.0016)
JOBS = [Job("abcabcabcab", LENGTH), Job("Once", LENGTH), Job("Once", LENGTH, temperature=0.7, seed=3)]


@pytest.fixture(scope="module")
def settings(tiny, sibling):
    return Settings(target=str(tiny()), draft=str(sibling(tiny())), dtype="float32")


@pytest.fixture(scope="module")
def takes(settings):
    return record(settings, JOBS, LENGTH, lambda text: None)


def pipelines(settings, takes, **config):
    """The real pair's, and the one that replays it, on one modelled clock."""
    real = LocalTarget(decoder(settings.target)), LocalDraft(decoder(settings.draft, role="draft"))
    pairs = real, replayed(Simulation(takes, GPUS))
    return (Clocked(*pair, GPUS, end_tokens=frozenset({END_TOKEN}), max_context=256, **config) for pair in pairs)


@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_replay_has_the_text_and_the_acceptance_of_the_real_pair(settings, takes, lookahead):
    """A chain in `sd` leaves the text only where the round ends, so nodes off the text can decide nothing."""
    chain = {"mode": Mode.SD, "proposal": "chain", "lookahead": lookahead, "confidence": 0, "long_match": 0}
    real, replay = ([each.accepted for each in side.play(takes)] for side in pipelines(settings, takes, **chain))
    assert all(0 < accepted < LENGTH - 1 for accepted in real)  # so the comparison says something
    assert replay == real


@pytest.mark.default_pair
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_replay_gives_the_default_pairs_tokens_a_round_within_3_percent(temperature):
    settings, prompts = Settings(), load_prompts([], 12)
    jobs = [Job(from_user(prompt), 96, temperature, seed) for seed, prompt in enumerate(prompts)]
    takes = record(settings, jobs, 96, print)
    real = load_target(plan_target(settings)), load_draft(replace(plan_draft(settings), shortlists=False))
    sides = (Clocked(*pair, GPUS, mode=Mode.SSD) for pair in (real, replayed(Simulation(takes, GPUS))))
    rounds = [sum(each.rounds - 1 for each in side.play(takes)) for side in sides]
    tokens = sum(len(take.text) - 1 for take in takes)
    print(f"\nTokens a round: {tokens / rounds[0]:.3f} with the real pair, {tokens / rounds[1]:.3f} replayed")
    assert rounds[1] == pytest.approx(rounds[0], rel=0.03)


def test_prompt_lookup_needs_no_recording_of_a_draft(takes):
    target, _ = replayed(Simulation(tuple(replace(take, candidates=()) for take in takes), GPUS))
    assert len(Clocked(target, None, GPUS).play(takes)) == len(takes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": (1, 2)}, "no recording of that prompt"),
        ({"sampling": Sampling(0.7, seed=4)}, "no recording of that prompt"),
        ({"max_tokens": LENGTH + 9}, f"recording ends after {LENGTH} tokens"),
    ],
)
def test_what_was_not_recorded_is_an_error_and_never_made_up(settings, takes, change, message):
    _, replay = pipelines(settings, takes)
    with pytest.raises(GenerationError, match=message):
        replay.run_one(replace(Request(takes[0].prompt, LENGTH), **change))


def test_a_recording_is_kept_until_something_that_it_depends_on_changes(settings, takes, tmp_path):
    def recorded(settings=settings, jobs=JOBS[:1], length=LENGTH):
        steps = []
        record(settings, jobs, length, steps.append)
        return [step.split()[2] for step in steps]

    both = ["target's", "draft's"]
    assert record(settings, JOBS, LENGTH, pytest.fail) == takes
    assert recorded(jobs=[replace(JOBS[2], seed=4)], length=3) == both
    assert recorded(jobs=[replace(JOBS[2], seed=5)], length=3) == both
    assert recorded(length=3) == both
    assert (
        recorded(settings.model_copy(update={"dtype": Dtype.BFLOAT16, "draft_dtype": Dtype.BFLOAT16}), length=3) == both
    )
    copied = settings.model_copy(update={"draft": str(shutil.copytree(settings.draft, tmp_path / "draft"))})
    assert (recorded(copied, length=3), recorded(copied, length=3)) == (["draft's"], [])
    os.utime(tmp_path / "draft" / "model.safetensors")
    assert recorded(copied, length=3) == ["draft's"]


def test_a_damaged_recording_is_made_again(settings, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = record(settings, JOBS[:1], 3, lambda text: None)
    files = list(tmp_path.rglob("*.msgpack"))
    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
    assert (len(files), record(settings, JOBS[:1], 3, lambda text: None)) == (2, first)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--simulate=15,1.6 --acceptance=rejection", "cannot be replayed"),
        ("--simulate=15,1.6 --modes=sd,transformers", "--simulate replays only"),
        ("--simulate=15,1.6 --contexts=400", "--simulate replays only"),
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


@pytest.fixture
def engines(monkeypatch):
    """On a clock that only sleeping moves, and always by 1 s too much. The draft is always right, and 90% sure."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds + 1))
    text = tuple(range(1, 30))
    take = Recording((0,), Sampling(), text, tuple({token: 0.9, 99: token / 1000} for token in text))
    simulation = Simulation((take,), parse_costs(" 9000, 4000.0"))
    pair = ReplayTarget(simulation, 100), ReplayDraft(simulation, 100)
    for engine in pair:
        engine.open("a", (0,), Sampling(processors=ProcessorSettings(prompt_length=1)), 30)
    return pair


@pytest.mark.parametrize(("rows", "milliseconds"), [(1, 6.56), (8, 6.83), (32, 7.15), (512, 27.01), (1024, 54.02)])
def test_a_verification_takes_its_time_by_its_rows(engines, rows, milliseconds):
    engines[0].verify({"a": tuple((100 + token,) for token in range(rows - 1))})
    assert engines[0].pass_seconds == pytest.approx(9 * milliseconds / 6.83 + 1)


@pytest.mark.parametrize(("rows", "seconds"), [(1, 3.39), (24, 4), (64, 5.06)])
def test_a_draft_step_takes_its_time_by_its_rows(engines, rows, seconds):
    engines[1].grow(chains({"a": [(100 + token,) for token in range(rows)]}, 5), lambda: False)
    assert engines[1].pass_seconds == pytest.approx(5 * seconds + 1, abs=0.03)


def test_the_draft_stops_at_its_next_step(engines):
    grown = engines[1].grow(chains({"a": [(1, 2)]}, 9), lambda: time.perf_counter() > 10)
    assert picks(grown, "a", (1, 2)) == (3, 4, 5)


def test_nodes_off_the_text_have_the_probabilities_of_positions_nearby(engines):
    paths = [(*range(1, 15), wrong) for wrong in range(100, 200)]
    nodes = engines[1].grow(expand_once({"a": paths}), lambda: False).expansions["a"]
    assert {round(1000 * each.candidates[99]) for each in nodes.values()} == set(range(8, 25))


def test_a_sequence_that_was_preempted_goes_on_where_it_was(engines):
    for engine in engines:
        engine.open("b", (0, 1, 2, 3), Sampling(processors=ProcessorSettings(prompt_length=1), cache_salt="any"), 30)
    assert engines[0].verify({"b": ((3,), (4, 9))}) == {"b": Outcome((4, 5))}
    assert picks(engines[1].grow(chains({"b": [()]}, 2), lambda: False), "b") == (4, 5)
