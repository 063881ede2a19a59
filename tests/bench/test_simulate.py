"""The recording, and the engines that replay it."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.support.models import CHAT_TEMPLATE, END_TOKEN
from tests.support.pipeline import Pipeline, decoder
from triton_ssd.bench.contenders import Job
from triton_ssd.bench.simulate import parse_costs, record
from triton_ssd.cli.main import app
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.interface import Advice
from triton_ssd.engines.replay import Costs, ReplayDraft, ReplayTarget, Simulation, Take
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling, Shaping
from triton_ssd.speculation.messages import Mode, Outcome, Proposal, Stem

LENGTH = 24
JOBS = [Job("abcabcabcab", LENGTH), Job("Once", LENGTH), Job("Once", LENGTH, temperature=0.7, seed=3)]


@pytest.fixture(scope="module")
def settings(tiny, sibling):
    return Settings(target=str(tiny()), draft=str(sibling(tiny())), dtype="float32")


@pytest.fixture(scope="module")
def takes(settings):
    return record(settings, JOBS, LENGTH, lambda text: None)


def pipelines(settings, takes, kv_tokens=4096, **config):
    """The real pair's, and the one that replays it."""
    models = decoder(settings.target), settings.draft and decoder(settings.draft, role="draft")
    real, replayed = (Pipeline(*models, end_tokens=frozenset({END_TOKEN}), **config) for _ in range(2))
    simulation = Simulation(takes, Costs(0, 0))
    replayed.target = TargetWorker(ReplayTarget(simulation, kv_tokens))
    replayed.draft = DraftWorker(ReplayDraft(simulation, kv_tokens), replayed.mailbox)
    return real, replayed


def figures(pipeline, takes, **options):
    """Of all the takes' requests at once."""
    requests = [Request(take.prompt, LENGTH, take.sampling, **options) for take in takes]
    answers = pipeline.run(*map(pipeline.answer, requests))
    return [(each.tokens, each.stats.drafted, each.stats.accepted, each.stats.cache_hits) for each in answers]


@pytest.mark.parametrize(("mode", "lookahead"), [(Mode.AR, 1), (Mode.SD, 3), (Mode.SSD, 1), (Mode.SSD, 16)])
def test_a_replay_has_the_text_the_acceptance_and_the_hits_of_the_real_pair(settings, takes, mode, lookahead):
    real, replayed = pipelines(settings, takes, branches=6)
    expected = figures(real, takes, mode=mode, lookahead=lookahead)
    assert figures(replayed, takes, mode=mode, lookahead=lookahead) == expected
    assert [tokens for tokens, *_ in expected] == [take.text for take in takes]
    if mode == Mode.SSD:  # The pair is neither always right nor always wrong, so the comparison says something.
        assert all(0 < accepted < drafted and hits for _, drafted, accepted, hits in expected)


def test_ngram_proposals_need_no_rollouts(settings, takes):
    bare = tuple(replace(take, rollouts=()) for take in takes)
    real, replayed = pipelines(settings.model_copy(update={"draft": None}), bare)
    assert figures(replayed, takes, mode=Mode.SD) == figures(real, takes, mode=Mode.SD)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": (1, 2)}, "no recording of that prompt"),
        ({"sampling": Sampling(0.7, seed=4)}, "no recording of that prompt"),
        ({"max_tokens": LENGTH + 9}, f"recording ends after {LENGTH} tokens"),
    ],
)
def test_what_was_not_recorded_is_an_error_and_never_made_up(settings, takes, change, message):
    _, replayed = pipelines(settings, takes)
    with pytest.raises(GenerationError, match=message):
        replayed.run_one(replace(Request(takes[0].prompt, LENGTH), **change))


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
    assert recorded(settings.model_copy(update={"dtype": "bfloat16"}), length=3) == both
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
    assert min(event["args"]["pass_seconds"] for event in verifications) >= 0.007  # A sleep is never short.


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
    take = Take((0,), Sampling(), text, tuple(Proposal((token,), ({token: 0.9, 99: 0.1},)) for token in text))
    simulation = Simulation((take,), parse_costs(" 9000, 4000.0"))
    pair = ReplayTarget(simulation, 100), ReplayDraft(simulation, 100)
    for engine in pair:
        engine.open("a", (0,), Sampling(shaping=Shaping(prompt_length=1)), 30)
    return pair


def test_a_verification_takes_its_time(engines):
    engines[0].verify({"a": (1, 2, 7)}, borrow=False)
    assert engines[0].pass_seconds == 9 + 1


@pytest.mark.parametrize(("branches", "seconds"), [(1, 4), (24, 4), (36, 6)])
def test_a_draft_step_takes_longer_only_above_24_branches(engines, branches, seconds):
    engines[1].draft([Stem("a", (), steps=5)] * branches, lambda: Advice(range(branches), borrow=False))
    assert engines[1].pass_seconds == 5 * seconds + 1


def test_the_draft_drops_the_losers_at_its_next_step(engines):
    stems = [Stem("a", (1, 2), steps=4), *[Stem("a", (50,), steps=9)] * 47]
    winner, loser, *_ = engines[1].draft(stems, lambda: Advice(range(48 if time.perf_counter() < 10 else 1), False))
    assert (winner.tokens, len(loser.tokens), engines[1].pass_seconds) == ((3, 4, 5, 6), 2, 2 * 8 + 2 * 4 + 1)


def test_a_rollout_ends_where_the_draft_grows_unsure(engines):
    (proposal,) = engines[1].draft([Stem("a", (), 9, top_n=1, confidence=0.8)], lambda: Advice({0}, borrow=False))
    assert (proposal, engines[1].pass_seconds) == (Proposal((1, 2, 3), ({1: 0.9}, {2: 0.9}, {3: 0.9})), 3 * 4 + 1)


def test_a_sequence_that_was_preempted_goes_on_where_it_was(engines):
    for engine in engines:
        engine.open("b", (0, 1, 2, 3), Sampling(shaping=Shaping(prompt_length=1), cache_salt="any"), 30)
    assert engines[0].verify({"b": (4, 9)}, borrow=False) == {"b": Outcome(1, 5)}
    assert engines[1].draft([Stem("b", (), 2)], lambda: Advice({0}, borrow=False)) == [Proposal((4, 5))]
