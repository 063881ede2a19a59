"""A request's timeline, on a clock that the test drives: a call takes the target 1 s and the draft 0.25 s."""

from dataclasses import replace

import pytest

from tests.support.markov import counting, never_close
from tests.support.simulation import Simulation
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.telemetry import timeline
from triton_ssd.speculation.config import Mode

ASKING = Request((0,), 11, mode=Mode.SSD, lookahead=4, timeline=True)


def simulated(draft):
    return Simulation(counting(), draft)


def lane(chunk, name):
    return [(event.name, event.start, event.end) for event in chunk.stats.timeline if event.lane == name]


def test_in_ssd_the_draft_works_during_a_verification_and_a_hit_leaves_no_bubble():
    answer = simulated(counting()).run_one(ASKING)
    assert lane(answer, "target") == [("prefill", 1, 2), ("verify", 2, 3), ("verify", 3, 4)]
    assert lane(answer, "draft")[:2] == [("prefill", 1, 1.25), ("branches", 2, 2.25)]
    assert lane(answer, "cache") == [("hit", 3, None)]
    assert [event.details["nodes"] for event in answer.stats.timeline if event.name == "verify"] == [4, 4]


def test_in_sd_the_models_take_turns():
    answer = simulated(counting()).run_one(replace(ASKING, mode=Mode.SD))
    assert lane(answer, "target")[1:] == [("verify", 2.25, 3.25), ("verify", 3.5, 4.5)]
    assert lane(answer, "draft")[1:] == [("draft", 2, 2.25), ("draft", 3.25, 3.5)]
    assert lane(answer, "cache") == []


@pytest.mark.parametrize("draft", [counting(), never_close()])
def test_a_timeline_adds_up_to_its_own_requests_stats_whatever_runs_beside_it(draft):
    simulation, other = simulated(draft), Request((50,), 40, mode=Mode.SSD, lookahead=7)
    own, others = simulation.run(simulation.answer(ASKING), simulation.answer(other))
    events, stats = own.stats.timeline, own.stats
    totals = [sum(event.details.get(name, 0) for event in events) for name in ("drafted", "accepted", "tokens")]
    assert totals == [stats.drafted, stats.accepted, len(own.tokens)]
    names = [event.name for event in events]
    assert (names.count("hit"), names.count("miss")) == (stats.cache_hits, stats.cache_misses)
    assert max(event.details.get("drafted", 0) for event in events) in (3, 4)
    assert others.stats.timeline == ()


def test_a_request_that_does_not_ask_makes_no_event(monkeypatch):
    monkeypatch.setattr(timeline, "Event", None)
    assert len(simulated(counting()).run_one(replace(ASKING, timeline=False)).tokens) == 11


def test_a_long_requests_timeline_is_cut(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 5)
    answer = simulated(counting()).run_one(replace(ASKING, max_tokens=50))
    assert (len(answer.tokens), len(answer.stats.timeline)) == (50, 5)
