"""`auto` against the fixed modes, on machines that exist only in simulated time."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pytest

from tests.support.clocked import Clocked
from tests.support.markov import MarkovDecoder
from tests.support.pipeline import CLASSICAL
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.telemetry import catalog
from triton_ssd.pipeline.telemetry.publisher import gauges
from triton_ssd.sampling.settings import Sampling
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
        """On a Markov chain a guess is always what the draft says, so with guesses any draft would be a fast one."""
        engines = LocalTarget(target()), draft_decoder and LocalDraft(draft_decoder)
        super().__init__(*engines, machine, machine.crowding, max_context=256, guesses=False, **controls)
        self._salts = map(str, count())

    def request(self, prompt, length, **options):
        """All texts run along one cycle, so lookup would be always right if it saw the earlier answers."""
        return Request(prompt, length, Sampling(cache_salt=next(self._salts)), **options)

    def move_to(self, machine):
        self.costs, self.crowding = machine, machine.crowding

    def speed(self, clients=1, each=3, prompt=lambda start: (start,)):
        async def client(number):
            for turn in range(each):
                await self.answer(self.request(prompt((37 * number + 211 * turn) % 700), 120))

        start = self.now
        assert not any(self.run(*map(client, range(clients))))
        return clients * each * 120 / (self.now - start)

    def mostly(self, rounds=30):
        return Counter(mode for mode, *_ in self.observer.events["proposed"][-rounds:]).most_common(1)[0][0]


class Noisy(Bench):
    """Its verifications scatter by 5% and drift, and one in 50 stalls. The draft's prefills take their time."""

    def __init__(self, machine, seed):
        super().__init__(machine, draft(0.8))
        self._random, self._drift = np.random.default_rng(seed), 0.0

    def _seconds(self, role, call):
        seconds = super()._seconds(role, call)
        if role == "target":
            self._drift = 0.95 * self._drift + self._random.normal(0, 0.01)
            return seconds * (1 + self._drift + self._random.normal(0, 0.05)) * (1 + (self._random.random() < 0.02))
        prompts = sum(len(update.tail) for update in call.updates if update.opens)
        prefill = prompts and self.costs.drafting(prompts)
        self._reply = replace(self._reply, pass_seconds=self._reply.pass_seconds + prefill)
        return seconds + prefill

    def wave(self, lengths, mode, first=0):
        """The seconds of a wave, in which each client wants so many tokens. No prompt holds any of its answer."""
        starts = [(first + 53 * client) % 800 for client in range(len(lengths))]
        prompts = [(*range(999, 900, -1), start) for start in starts]
        start = self.now
        answers = self.run(
            *(self.answer(self.request(*each, mode=mode)) for each in zip(prompts, lengths, strict=True))
        )
        assert [len(answer.tokens) for answer in answers] == lengths
        return self.now - start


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
    machine = Machine((0.015, 128), (0.003, 128))  # Waiting after every miss pays at 1 client, and not at 12.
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


def test_a_speed_that_is_only_a_prior_is_not_shown():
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


@pytest.mark.parametrize(
    ("machine", "clients", "waves"),
    [(ONE_CPU, 1, 8), (ONE_CPU, 4, 4), (ONE_CPU, 16, 2), (Machine((0.007, 32), (0.0018, 16)), 4, 16)],
    ids=["one client", "four clients", "heavy load", "two devices"],
)
def test_auto_keeps_up_in_short_waves_between_those_of_other_modes(machine, clients, waves):
    bench, seconds, modes = Noisy(machine, seed=clients), Counter(), list(Mode)
    for mode in modes:
        bench.wave([12], mode)
    for wave in range(waves):
        for mode in modes[wave % 4 :] + modes[: wave % 4]:
            seconds[mode] += bench.wave([64 - 2 * client for client in range(clients)], mode, first=211 * wave)
    assert 0.97 * seconds.pop(Mode.AUTO) < min(seconds.values())


@pytest.mark.parametrize(("more_tokens", "drafts"), [(2, False), (100, True)])
def test_the_draft_catches_up_at_the_end_of_a_wave_only_if_enough_tokens_are_left(more_tokens, drafts):
    bench = Noisy(ONE_CPU, seed=0)
    bench.wave([60], Mode.AUTO)
    bench.calls["draft"].clear()
    bench.wave([10] * 14 + [10 + more_tokens] * 2, Mode.AUTO)
    assert sum(update.opens for call in bench.calls["draft"] for update in call.updates) == 2 * drafts


def test_auto_drafts_ahead_while_another_request_slows_the_target_anyway():
    bench = Bench(ONE_CPU, draft(0.8))
    bench.speed(clients=2, each=1)
    assert bench.mostly() == Mode.SD
    bench.observer.events["proposed"].clear()
    bench.run(bench.answer(bench.request((0,), 60)), bench.answer(bench.request((300,), 160, mode=Mode.SSD)))
    modes = [mode for mode, *_ in bench.observer.events["proposed"]]
    assert Mode.SD not in modes and modes[:20] == [Mode.SSD] * 20
