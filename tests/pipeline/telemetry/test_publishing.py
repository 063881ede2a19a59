import logging
import threading
from collections import defaultdict
from dataclasses import replace
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import wait_until
from triton_ssd.pipeline.request import Stats
from triton_ssd.pipeline.telemetry import catalog
from triton_ssd.pipeline.telemetry.publisher import HitRateWatch, Publisher, request_line
from triton_ssd.pipeline.telemetry.recorder import MAX_SAMPLES, Ending, Recorder, Status, Summary
from triton_ssd.speculation.config import Fallback, Mode
from triton_ssd.speculation.messages import KvUsage

STATUS = Status(2, 5, "", "", KvUsage(100, 30, 20), KvUsage(), 4)
STATS = Stats(rounds=3, decode_seconds=2.0, queue_seconds=0.5, cached_tokens=4)
SUMMARY = Summary("a", Mode.SSD, Ending.STOP, prompt_tokens=7, output_tokens=5, seconds=3.0, stats=STATS)


class Calls(list):
    """What one series was told."""

    increment = set = observe = list.append


@pytest.fixture
def port():
    return defaultdict(Calls)


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def publisher(recorder, port):
    return Publisher(recorder, lambda: STATUS, port.__getitem__)


def test_many_events_make_one_update_and_none_make_none(recorder, publisher, port):
    publisher.publish()
    after_a_first_round = {catalog.DRAFTED_AT, catalog.ACCEPTED_AT, catalog.CHOSEN, catalog.FORECAST}
    assert {series.metric for series in port} == {*catalog.METRICS} - after_a_first_round - {catalog.API_REQUESTS}
    for _ in range(2):
        port.clear()
        for _ in range(1000):
            recorder.cache_queried(hit=True)
            recorder.fell_back(Fallback.REDRAFT)
            recorder.evicted(7)
            recorder.preempted()
            recorder.round_ended(2.0, 0.25, 0.5)
        publisher.publish()
        publisher.publish()
        assert {series: calls for series, calls in port.items() if calls} == {
            catalog.HITS(): [1000],
            catalog.FALLBACKS("redraft"): [1000],
            catalog.EVICTIONS(): [7000],
            catalog.PREEMPTIONS(): [1000],
            catalog.ROUNDS(): [1000],
            catalog.ROUND_SECONDS(): [2000],
            catalog.BUBBLE_SECONDS("verifier"): [250],
            catalog.BUBBLE_SECONDS("speculator"): [500],
        }


def test_tokens_are_counted_by_position(recorder):
    for drafted, accepted in [(3, 3), (3, 1), (2, 0), (4, 2)]:
        recorder.verified(drafted, accepted)
    totals = recorder.totals()
    assert [totals.get(catalog.DRAFTED_AT(position)) for position in range(5)] == [4, 4, 3, 1, None]
    assert [totals.get(catalog.ACCEPTED_AT(position)) for position in range(5)] == [3, 2, 1, 0, None]
    assert [totals[metric()] for metric in (catalog.PROPOSALS, catalog.DRAFTED, catalog.ACCEPTED)] == [4, 12, 6]


def test_a_refused_request_is_counted_but_not_timed(recorder, publisher, port):
    recorder.ended(SUMMARY)
    recorder.ended(replace(SUMMARY, ending=Ending.UNAVAILABLE, output_tokens=0, stats=Stats()))
    publisher.publish()
    assert port[catalog.REQUESTS("stop")] == port[catalog.REQUESTS("unavailable")] == [1]
    assert (port[catalog.PROMPT_TOKENS()], port[catalog.CACHED_TOKENS()]) == ([7], [4])
    assert port[catalog.QUEUE_TIME()] == port[catalog.TOKEN_TIME()] == [0.5]
    assert port[catalog.REQUEST_TIME()] == [3]


def test_gauges_follow_the_status(recorder, port):
    statuses = iter([STATUS, replace(STATUS, draft_down="hung", waiting=0), STATUS])
    publisher = Publisher(recorder, statuses.__next__, port.__getitem__)
    for _ in range(3):
        publisher.publish()
    assert (port[catalog.DRAFT_UP()], port[catalog.TARGET_UP()]) == ([1, 0, 1], [1])
    assert (port[catalog.WAITING()], port[catalog.RUNNING()]) == ([5, 0, 5], [2])
    assert [port[catalog.KV_TOKENS("target", state)] for state in ("in_use", "reusable", "free")] == [[30], [20], [50]]


def test_a_stuck_port_holds_up_no_round_and_costs_bounded_memory(recorder, port):
    stuck, released = threading.Event(), threading.Event()

    def instrument(series):
        if threading.current_thread().name == "metrics":
            stuck.set()
            released.wait()
        return port[series]

    publisher = Publisher(recorder, lambda: STATUS, instrument)
    publisher.start()
    assert stuck.wait(60)
    for _ in range(10 * MAX_SAMPLES):
        recorder.next_tokens(2, 0.01)
    released.set()
    publisher.stop()
    assert sum(port[catalog.OUTPUT_TOKENS()]) == 20 * MAX_SAMPLES
    assert len(port[catalog.INTER_TOKEN_TIME()]) == MAX_SAMPLES


def test_a_failing_port_is_logged_once_and_loses_no_count_or_line(recorder, port, caplog):
    failures = iter([False, True, True, True])

    def instrument(series):
        if series == catalog.REQUESTS("stop") and next(failures, False):
            raise RuntimeError("no answer")
        return port[series]

    caplog.set_level(logging.INFO, "triton_ssd")
    publisher = Publisher(recorder, lambda: STATUS, instrument)
    publisher.start()
    recorder.ended(SUMMARY)
    wait_until(lambda: port[catalog.REQUESTS("stop")] == [0, 1])
    publisher.stop()
    assert sorted(record.levelname for record in caplog.records) == ["ERROR", "INFO"]


@given(st.text())
def test_any_id_stays_one_field_of_one_line(label):
    plain, line = (request_line(0, replace(SUMMARY, label=text)) for text in ("x", label))
    assert line.isascii() and line.isprintable() and "[" not in line
    assert [line.count(mark) for mark in " ="] == [plain.count(mark) for mark in " ="]
    assert unquote(line.split(" ")[2]) == f"id={label or '-'}"


@pytest.mark.parametrize(
    ("hits_of_100", "warnings"),
    [([59, 59], 0), ([59] * 3, 1), ([10] * 20, 1), ([60] * 20, 0), ([0, 0, 90] * 9, 0), ([100] * 50 + [50] * 3, 1)],
)
def test_only_a_lasting_low_hit_rate_gets_a_warning_and_only_one(caplog, hits_of_100, warnings):
    watch, hits, outcomes = HitRateWatch(), 0, 0
    for count in hits_of_100:
        for index in range(100):
            hits, outcomes = hits + (index < count), outcomes + 1
            watch.check(hits, outcomes)
    assert len(caplog.messages) == warnings
    assert all("--branches" in message and f"was {hits_of_100[-1]}%" in message for message in caplog.messages)
