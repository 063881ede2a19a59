"""The engines of a simulation, its clock, and the real draft's answers behind them."""

import os
import random
import time
from dataclasses import replace

import pytest

from tests.support.simulation import VOCAB, checksum_decoder, plain_logits
from triton_ssd.engines.conformance.trial import chains, picks
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.replay.answers import DraftAnswers
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.engines.replay.engines import ReplayDraft, ReplayTarget
from triton_ssd.engines.replay.recording import Costs, Recording, Simulation
from triton_ssd.sampling.rules import Rule
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.growth import expand_once
from triton_ssd.speculation.messages import Outcome

PROMPT = (0,)
SAMPLING = Sampling(1.0, seed=7, processors=ProcessorSettings(prompt_length=len(PROMPT)))
REAL_PASS_SECONDS = 1000


def real_expansion(tokens):
    return Rule(SAMPLING).draft(plain_logits(tokens), len(tokens), ())


def real_picks(tokens, count):
    """What the real draft writes after these tokens."""
    picked = ()
    for _ in range(count):
        picked += (next(iter(real_expansion((*tokens, *picked)).candidates)),)
    return picked


def distinct_paths(count):
    return [divmod(number, VOCAB) for number in range(count)]


@pytest.fixture
def machine_time(monkeypatch):
    """A list that holds the time. Of all that the engines do, only a sleep moves it, and by 1 s too much."""
    now = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds + 1))
    return now


class Pair:
    """A verification takes 9 s and a step 4 s. The real draft's logits depend on every token of a node."""

    def __init__(self, machine_time, file=b"", kv_tokens=4096):
        def run_really(rows):
            self.real_passes.append(self.clock.now() - 1)
            machine_time[0] += REAL_PASS_SECONDS

        self.real_passes, self.clock, self.decoder = [], PausingClock(), checksum_decoder(kv_tokens)
        self.decoder.model.after_storing = run_really
        simulation = Simulation((Recording(PROMPT, SAMPLING, tuple(range(1, 30)), os.fsencode(file)),), Costs(9, 4))
        self.target = ReplayTarget(simulation, 100, self.clock)
        self.draft = ReplayDraft(simulation, 100, self.clock, DraftAnswers(LocalDraft(self.decoder)))
        self.open("a", PROMPT)

    def open(self, sequence, tokens, sampling=SAMPLING):
        for engine in (self.target, self.draft):
            engine.open(sequence, tokens, sampling, 200)

    def expand(self, paths, sequence="a"):
        return self.draft.grow(expand_once({sequence: paths}), lambda: False).expansions.get(sequence, {})


@pytest.fixture
def pair(machine_time):
    return Pair(machine_time)


@pytest.mark.parametrize(("rows", "milliseconds"), [(1, 6.56), (8, 6.83), (32, 7.15), (512, 27.01), (1024, 54.02)])
def test_a_verification_takes_its_time_by_its_rows(pair, rows, milliseconds):
    pair.target.verify({"a": tuple((100 + token,) for token in range(rows - 1))})
    assert pair.target.pass_seconds == pytest.approx(9 * milliseconds / 6.83 + 1)


@pytest.mark.parametrize(("rows", "seconds"), [(1, 3.39), (24, 4), (64, 5.06)])
def test_a_draft_step_takes_its_time_by_its_rows_and_the_real_draft_takes_none(pair, rows, seconds):
    pair.draft.grow(chains({"a": distinct_paths(rows)}, 5), lambda: False)
    assert pair.draft.pass_seconds == pytest.approx(5 * seconds + 1, abs=0.03)
    assert round(pair.clock.paused_seconds) >= 5 * REAL_PASS_SECONDS


def test_the_real_draft_runs_after_the_first_step_and_before_each_later_one(pair):
    pair.draft.grow(chains({"a": distinct_paths(24)}, 3), lambda: False)
    assert pair.real_passes == pytest.approx([4 + 1, 4 + 1, 8 + 1])


def test_the_draft_stops_at_its_next_step(pair):
    grown = pair.draft.grow(chains({"a": [(1, 2)]}, 9), lambda: pair.clock.now() > 11)
    assert picks(grown, "a", (1, 2)) == real_picks((0, 1, 2), 3)


@pytest.mark.parametrize("seed", range(5))
def test_every_node_gets_what_the_real_draft_says_there(machine_time, tmp_path, seed):
    """Few tokens, so that the nodes come again: after a commit, in a later request, and in another server."""
    rng = random.Random(seed)

    def tokens(least, most):
        return tuple(rng.choices(range(2), k=rng.randint(least, most)))

    for _ in range(3):
        pair = Pair(machine_time, tmp_path / "answers")
        for _ in range(3):
            pair.draft.close("a")
            pair.open("a", text := PROMPT + tokens(0, 2))
            for _ in range(4):
                paths = {tokens(0, 4) for _ in range(6)}
                assert pair.expand(paths) == {path: real_expansion(text + path) for path in paths}
                pair.draft.extend("a", committed := tokens(1, 2))
                text += committed


def test_a_real_draft_that_is_short_of_kv_takes_several_calls(machine_time):
    pair, paths = Pair(machine_time, kv_tokens=96), distinct_paths(40)
    assert pair.expand(paths) == {path: real_expansion(PROMPT + path) for path in paths}
    assert len(pair.real_passes) > 1


def test_a_node_that_the_real_draft_cannot_run_gets_nothing(pair):
    assert list(pair.expand([(1,), (VOCAB,)])) == [(1,)]


def test_a_prompt_without_a_recording_gets_nothing(pair):
    pair.open("b", (5,))
    pair.draft.extend("b", (1,))
    assert pair.expand([()], "b") == {}


def test_the_real_draft_runs_once_for_a_node_whatever_has_been_committed(machine_time, tmp_path):
    first, second = (Pair(machine_time, tmp_path / "josé") for _ in range(2))
    (expansion,) = first.expand([(3, 4)]).values()
    second.draft.extend("a", (3,))
    assert (second.expand([(4,)]), second.real_passes) == ({(4,): expansion}, [])


def test_the_real_draft_frees_closed_sequences(pair):
    pair.expand(distinct_paths(20))
    pair.draft.close("a")
    pair.open("b", PROMPT)
    pair.expand([()], "b")
    assert 0 < pair.decoder.usage().in_use < 20


def test_a_damaged_file_of_answers_is_begun_again(machine_time, tmp_path):
    (file := tmp_path / "answers").write_bytes(b"no database" * 100)
    first, second = Pair(machine_time, file), Pair(machine_time, file)
    assert first.expand([()]) == second.expand([()]) == {(): real_expansion(PROMPT)}
    assert (len(first.real_passes), len(second.real_passes)) == (1, 0)


def test_answers_that_cannot_be_kept_cost_only_a_warning(machine_time, tmp_path, caplog):
    pair = Pair(machine_time, tmp_path / "no folder" / "answers")
    for path in ((), (1,)):
        assert pair.expand([path]) == {path: real_expansion(PROMPT + path)}
    assert caplog.text.count("cannot keep the draft's answers") == 1


def test_a_sequence_that_was_preempted_goes_on_where_it_was(pair):
    pair.open("b", (0, 1, 2, 3), replace(SAMPLING, cache_salt="any"))
    assert pair.target.verify({"b": ((3,), (4, 9))}) == {"b": Outcome((4, 5))}
    assert picks(pair.draft.grow(chains({"b": [()]}, 2), lambda: False), "b") == real_picks((0, 1, 2, 3), 2)


def test_a_pause_stops_the_clock_for_all_that_share_its_file(machine_time, tmp_path):
    pausing, other = PausingClock.create(tmp_path / "clock"), PausingClock.open(tmp_path / "clock")
    for paused_seconds in (5, 10):
        before = other.now()
        with pausing.paused():
            machine_time[0] += 5
            assert (other.now(), other.paused_seconds) == (before, paused_seconds)
        machine_time[0] += 2
        assert (other.now(), other.paused_seconds) == (before + 2, paused_seconds)


def test_a_wait_lasts_longer_by_a_pause_within_it(machine_time, monkeypatch):
    clock, pauses = PausingClock(), [3]

    def sleep(seconds):
        paused = pauses.pop() if pauses else 0
        with clock.paused():
            machine_time[0] += paused
        machine_time[0] += seconds - paused

    monkeypatch.setattr(time, "sleep", sleep)
    clock.wait_until(11)
    assert (clock.now(), machine_time[0]) == (11, 14)
