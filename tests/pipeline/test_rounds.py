"""What happens in a round, on models that count, so that every outcome is known in advance."""

import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.markov import count, counting, never_close
from tests.support.pipeline import Pipeline
from tests.support.simulation import Simulation
from triton_ssd.pipeline.observer import Ending, Summary
from triton_ssd.pipeline.request import Request
from triton_ssd.speculation.messages import Mode

K = 4


def recording(pipeline, role):
    calls, worker = [], getattr(pipeline, role)
    setattr(pipeline, role, lambda call: calls.append(call) or worker(call))
    return calls


def figures(stats):
    return stats.rounds, stats.drafted, stats.accepted, stats.cache_hits, stats.cache_misses


@pytest.mark.parametrize(
    ("mode", "draft", "expected"),
    [
        (Mode.AR, counting(), (21, 0, 0, 0, 0)),
        (Mode.SD, counting(), (5, 16, 16, 0, 0)),
        (Mode.SSD, counting(), (5, 16, 16, 3, 0)),
        (Mode.SSD, counting(step=2), (21, 70, 0, 18, 0)),  # always rejected, but its second choice is right
        (Mode.SSD, never_close(), (21, 70, 0, 0, 18)),
    ],
)
def test_the_figures_of_a_request(mode, draft, expected):
    answer = Pipeline(counting(), draft, mode=mode).generate((0,), 21)
    assert answer.tokens == count(1, 21)
    assert figures(answer.stats) == expected


def test_a_request_overrides_the_servers_mode_and_lookahead():
    pipeline = Pipeline(counting(), counting(), mode=Mode.AR)
    assert figures(pipeline.generate((0,), 21, mode=Mode.SD, lookahead=9).stats) == (3, 18, 18, 0, 0)
    assert pipeline.generate((0,), 21).stats.drafted == 0


def test_the_draft_works_while_the_target_verifies():
    pipeline = Pipeline(counting(), counting())
    target, draft, meeting = pipeline.target, pipeline.draft, threading.Barrier(2, timeout=10)
    met = []

    def verify(call):
        if call.updates and call.updates[0].round in (1, 2):
            met.append(meeting.wait())
        return target(call)

    def draft_ahead(call):
        if not call.target_idle and call.updates[0].round in (1, 2):
            meeting.wait()
        return draft(call)

    pipeline.target, pipeline.draft = verify, draft_ahead
    assert pipeline.generate((0,), 21).stats.cache_hits == 3
    assert len(met) == 2


@pytest.mark.parametrize(("mode", "waited_for", "in_parallel"), [(Mode.SSD, 1, 4), (Mode.SD, 4, 1), (Mode.AR, 0, 0)])
def test_the_target_waits_for_a_draft_call_only_on_the_fallback(mode, waited_for, in_parallel):
    pipeline = Pipeline(counting(), counting(), mode=mode)
    calls = recording(pipeline, "draft")
    pipeline.generate((0,), 21)
    idle = [call.target_idle for call in calls if call.stems]
    assert (idle.count(True), idle.count(False)) == (waited_for, in_parallel)


@pytest.mark.parametrize(("mode", "expected"), [(Mode.SSD, [True, False, False]), (Mode.SD, [True] * 3)])
def test_the_target_borrows_cores_only_when_no_branch_is_being_drafted(mode, expected):
    pipeline = Pipeline(counting(), counting(), mode=mode)
    calls = recording(pipeline, "target")
    pipeline.generate((0,), 21)
    assert [call.draft_idle for call in calls if call.updates][:3] == expected


def test_an_early_outcome_stops_the_losing_branches_and_still_hits():
    pipeline = Pipeline(counting(), counting(step=2))
    draft, lengths = pipeline.draft, []

    def slow_draft(call):
        if call.target_idle or call.updates[0].round != 1:
            return draft(call)
        deadline = time.monotonic() + 10
        while pipeline.mailbox.winners(call.number) is None and time.monotonic() < deadline:
            time.sleep(0.001)
        reply = draft(call)
        lengths.extend(len(proposal.tokens) for proposal in reply.proposals)
        return reply

    pipeline.draft = slow_draft
    assert pipeline.generate((0,), 21).stats.cache_misses == 0
    assert sorted(lengths) == [0] * 7 + [K + 1]


def test_no_branch_is_drafted_for_an_outcome_that_ends_the_request():
    pipeline = Pipeline(counting(), counting(step=2), end_tokens=frozenset({6}))
    calls = recording(pipeline, "draft")
    pipeline.generate((0,), 50)
    stems = [stem.tokens for call in calls for stem in call.stems if stem.tokens]
    assert stems
    assert all(tokens[-1] != 6 for tokens in stems)


def test_ngrams_draft_from_the_prompt():
    answer = Pipeline(counting()).generate((*count(0, 30), 0), 21)
    assert answer.tokens == count(1, 21)
    assert figures(answer.stats) == (5, 16, 16, 0, 0)


def test_one_sequences_miss_keeps_anothers_hit():
    draft = counting()
    draft.table[50:] = never_close().table[50:]
    simulation = Simulation(counting(), draft, branches=32)
    lucky, unlucky = simulation.run(*(simulation.answer(Request((start,), 21)) for start in (0, 50)))
    assert figures(lucky.stats) == (5, 16, 16, 3, 0)
    assert figures(unlucky.stats) == (21, 70, 0, 0, 18)
    assert [len(call.stems) for call in simulation.calls["draft"] if call.target_idle][:4] == [2, 1, 1, 1]


@pytest.mark.parametrize("mode", [Mode.AR, Mode.SD, Mode.SSD])
def test_only_the_call_that_opens_a_sequence_has_its_prompt_and_settings(mode):
    simulation = Simulation(counting(), counting(), prefill_chunk=16)
    simulation.generate(count(0, 60), 30, mode=mode)
    for calls in filter(None, simulation.calls.values()):
        first, *later = (update for call in calls for update in call.updates)
        assert (first.tail, first.sampling.shaping.prompt_length) == (count(0, 60), 60)
        assert later
        assert all(update.sampling is None and len(update.tail) <= K + 1 for update in later)


def test_the_observer_hears_of_every_round():
    simulation = Simulation(counting(), counting(step=2), branches=2, lookahead=2)
    stats = simulation.generate((0,), 6, label="mine").stats
    events = simulation.observer.events
    assert events["verified"] == [(2, 0), (2, 0), (2, 0), (1, 0)]
    assert events["fell_back"] == [("redraft",)] * (1 + stats.cache_misses)
    assert Counter(events["looked_up"]) == Counter({(True,): stats.cache_hits, (False,): stats.cache_misses})
    drafted_ahead = sum(bool(stem.tokens) for call in simulation.calls["draft"] for stem in call.stems)
    assert sum(branches for (branches,) in events["evicted"]) == drafted_ahead - stats.cache_hits > 0
    assert events["first_token"] == [(pytest.approx(stats.queue_seconds + stats.prefill_seconds),)]
    assert [tokens for tokens, _ in events["next_tokens"]] == [1] * 5
    assert sum(seconds for _, seconds in events["next_tokens"]) == pytest.approx(stats.decode_seconds)
    assert len(events["round_ended"]) == 5
    (summary,) = simulation.observer.summaries
    assert summary == Summary("mine", Mode.SSD, Ending.LENGTH, 1, 6, summary.seconds, stats)


@pytest.mark.parametrize(
    ("mode", "bubbles", "overhead"),
    [(Mode.AR, (0, 1), 0.1), (Mode.SD, (0.25, 1), 0.15), (Mode.SSD, (0, 0.75), 0.15)],
)
def test_a_rounds_time_is_split_into_bubbles_passes_and_overhead(monkeypatch, mode, bubbles, overhead):
    simulation = Simulation(counting(), counting(), mode=mode)  # A call takes the target 1 s and the draft 0.25 s.
    monkeypatch.setattr(time, "perf_counter", simulation.loop.time)
    target, draft = simulation.target, simulation.draft
    simulation.target = lambda call: replace(target(call), pass_seconds=0.9)
    simulation.draft = lambda call: replace(draft(call), pass_seconds=0.2)
    stats = simulation.generate((0,), 51).stats
    assert simulation.observer.events["round_ended"][3] == (1 + bubbles[0], *bubbles)
    assert stats.bubble_ratio == pytest.approx(bubbles[0] / (1 + bubbles[0]), abs=0.03)  # `ssd` redrafts once.
    assert stats.overhead_seconds == pytest.approx(overhead * (stats.rounds - 1))
    assert (stats.queue_seconds, stats.prefill_seconds) == (1, 1)  # The first call asks for the size of the KV store.
