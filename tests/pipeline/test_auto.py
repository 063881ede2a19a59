"""`auto` against the fixed modes, on machines that exist only in simulated time."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.support.clocked import Clocked
from tests.support.markov import MarkovDecoder
from tests.support.pipeline import CLASSICAL
from triton_ssd.engines.local import LocalDraft, LocalTarget
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.telemetry import catalog
from triton_ssd.pipeline.telemetry.publisher import gauges
from triton_ssd.speculation.config import Fallback, Mode

VOCAB = 1000


@dataclass(frozen=True)
class Machine:
    """A pass takes its first time for up to that many rows, and more in proportion beyond."""

    verification: tuple[float, int]
    step: tuple[float, int]
    crowding: float = 1.0  # how much slower each model is while the other works

    def verifying(self, rows):
        return self.verification[0] * max(1, rows / self.verification[1])

    def drafting(self, rows):
        return self.step[0] * max(1, rows / self.step[1])


class Mixture(Machine):
    """Its first rows cost the most, as they bring most of the experts. Measured with granite-3.1-1b-a400m on a CPU."""

    def verifying(self, rows):
        return self.verification[0] * np.interp(rows, (1, 3, 6, 16, 256), (1, 1.65, 1.9, 3.1, 32))


TWO_GPUS = Machine((0.015, 128), (0.0016, 24))
ONE_CPU = Machine((0.060, 6), (0.006, 4), crowding=2.0)


def target():
    return MarkovDecoder(10 * np.roll(np.eye(VOCAB), 1, axis=1))


def draft(right):
    """Is right after that share of the tokens. Where it is wrong, its second choice is right three times in five."""
    table, random = target().table, np.random.default_rng(0)
    for token in np.flatnonzero(random.random(VOCAB) > right):
        table[token] = 0
        table[token, [token - 7, (token + 1) % VOCAB if random.random() < 0.6 else token - 9]] = 10, 9.5
    return MarkovDecoder(table)


def quoting(start):
    """A prompt that holds its whole answer."""
    return (*range(start, start + 125), start)


class Bench(Clocked):
    def __init__(self, machine, draft_decoder, **controls):
        engines = LocalTarget(target()), draft_decoder and LocalDraft(draft_decoder)
        super().__init__(*engines, machine, machine.crowding, max_context=256, **controls)

    def move_to(self, machine):
        self.costs, self.crowding = machine, machine.crowding

    def speed(self, clients=1, each=3, prompt=lambda start: (start,)):
        async def client(number):
            for turn in range(each):
                await self.answer(Request(prompt((37 * number + 211 * turn) % 700), 120))

        start = self.now
        assert not any(self.run(*map(client, range(clients))))
        return clients * each * 120 / (self.now - start)

    def mostly(self, rounds=30):
        return Counter(mode for mode, *_ in self.observer.events["proposed"][-rounds:]).most_common(1)[0][0]


@pytest.mark.parametrize(
    ("machine", "clients", "mode"),
    [(TWO_GPUS, 1, Mode.SSD), (ONE_CPU, 1, Mode.SD), (ONE_CPU, 16, Mode.AR)],
    ids=["two devices", "one device", "heavy load"],
)
def test_auto_finds_the_mode_and_is_about_as_fast_as_the_best_fixed_one(machine, clients, mode):
    each = 6 if clients == 1 else 1
    auto = Bench(machine, draft(0.8))
    auto.speed(clients, each=1)
    speed = auto.speed(clients, each)
    fixed = [{"mode": Mode.AR}, {"mode": Mode.SD}, {"mode": Mode.SD, "lookahead": 3}, {"mode": Mode.SSD}]
    assert speed > 0.97 * max(Bench(machine, draft(0.8), **controls).speed(clients, each) for controls in fixed)
    assert auto.mostly(60 * clients) == mode


@pytest.mark.parametrize("right", [0.3, 0.8])
def test_auto_sizes_proposals_where_a_further_row_brings_further_experts(right):
    machine = Mixture((0.025, 1), (0.004, 4), crowding=2.0)
    auto = Bench(machine, draft(right))
    auto.speed(each=1)
    fixed = [{"mode": Mode.AR}, *({"mode": Mode.SD, "lookahead": depth, **CLASSICAL} for depth in (1, 4))]
    assert auto.speed(each=2) > 0.97 * max(Bench(machine, draft(right), **each).speed(each=1) for each in fixed)


@pytest.mark.parametrize("machine", [TWO_GPUS, ONE_CPU])
def test_a_useless_draft_costs_little_and_is_taken_up_again_once_it_is_good(machine):
    decoder = MarkovDecoder(np.random.default_rng(0).normal(0, 1, (VOCAB, VOCAB)))
    auto, plain = Bench(machine, decoder), Bench(machine, None, mode=Mode.AR).speed(each=1)
    assert auto.speed(each=5) > 0.95 * plain
    decoder.table[:] = draft(0.8).table
    auto.speed(each=3)
    assert auto.speed(each=2) > 1.8 * plain


def test_auto_changes_its_mind_when_the_draft_gets_a_device_of_its_own():
    auto = Bench(replace(TWO_GPUS, crowding=2.5), draft(0.8))
    auto.speed()
    assert auto.mostly() == Mode.SD
    auto.move_to(TWO_GPUS)
    auto.speed(each=22)
    assert auto.mostly() == Mode.SSD


def test_a_slow_start_does_not_mislead_auto_for_long():
    auto = Bench(Machine((0.150, 6), (0.015, 4)), draft(0.8))
    auto.generate((0,), 20)
    auto.move_to(ONE_CPU)
    auto.speed(each=3)
    assert auto.mostly() == Mode.SD


def test_auto_keeps_to_what_the_user_set():
    auto = Bench(TWO_GPUS, draft(0.8), lookahead=3, branches=2, fallback=Fallback.REDRAFT, long_match=0)
    auto.speed()
    assert max(len(path) for call in auto.rounds for path in call.proposals[0]) == 3
    assert {each.width for call in auto.calls["draft"] for each in call.request.frontiers.values()} == {2}
    assert set(auto.observer.events["fell_back"]) == {(Fallback.REDRAFT,)}


@pytest.mark.parametrize(("clients", "waits"), [(1, True), (12, False)])
def test_the_auto_fallback_stops_waiting_for_the_draft_in_a_large_batch(clients, waits):
    machine = Machine((0.015, 128), (0.0007, 128))
    bench = Bench(machine, draft(0.8), mode=Mode.SSD, lookahead=5, fallback=Fallback.AUTO)
    bench.speed(clients, each=2)
    ((kind,), _), *_ = Counter(bench.observer.events["fell_back"]).most_common()
    assert (kind in (Fallback.REDRAFT, Fallback.SHORT)) == waits


@pytest.mark.parametrize("has_draft", [True, False])
def test_auto_copies_from_the_prompt_where_that_pays(has_draft):
    auto, plain = (Bench(ONE_CPU, draft(0.8) if has_draft else None, long_match=least) for least in (None, 0))
    assert auto.speed(prompt=quoting) > 1.3 * plain.speed(prompt=quoting)


def test_auto_counts_copying_when_sd_and_ssd_otherwise_tie():
    machine = replace(ONE_CPU, crowding=1.3)
    auto, copying = Bench(machine, draft(0.8)), Bench(machine, None, mode=Mode.SD, lookahead=16)
    auto.speed()
    assert auto.speed(each=12, prompt=quoting) > 0.9 * copying.speed(prompt=quoting)


def test_a_request_says_what_was_chosen_and_why():
    auto = Bench(TWO_GPUS, draft(0.8))
    auto.speed()
    choice = auto.generate((0,), 50).stats.choice
    assert choice.startswith("ssd, lookahead")
    assert all(part in choice for part in ("branches", "batch 1, acceptance 0.", "tokens/s: ar ", ", sd ", ", ssd "))
    assert auto.generate((0,), 50, mode=Mode.SD).stats.choice == ""


def test_a_speed_that_is_only_a_hope_is_not_shown():
    auto = Bench(TWO_GPUS, draft(0.8))

    def shown():
        return [gauges(auto.scheduler.status())[catalog.FORECAST(mode)] for mode in ("ar", "sd", "ssd")]

    assert auto.generate((0,), 3).stats.choice.endswith("tokens/s: not measured)")
    assert shown() == [0, 0, 0]
    speed = auto.speed()
    plain, turns, both = shown()
    assert (round(plain), plain < turns < both, 0.5 * speed < both < 1.2 * speed) == (round(1 / 0.016), True, True)


def test_trying_another_mode_takes_ever_fewer_rounds():
    auto = Bench(TWO_GPUS, draft(0.8))
    auto.speed(each=15)
    modes = [mode for mode, *_ in auto.observer.events["proposed"]]
    assert len(modes) > 250
    assert 0 < modes[100:].count(Mode.SD) <= 3
