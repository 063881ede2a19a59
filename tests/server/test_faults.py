"""Processes that die or hang, and requests that outstay their time."""

import itertools
import signal
import time

import pytest

from tests.support.commands import TIMEOUT, wait_until
from tests.support.pipeline import CLASSICAL
from tests.support.serving import ENDLESS, LONG_CONTEXT, ROOM, greedy
from triton_ssd_client import ClientError, ServerError, UnavailableError

KINDS = list(itertools.product(("grpc", "http"), (True, False)))  # the protocol, and whether it streams
SIGNALS = {"died": signal.SIGKILL, "hung": signal.SIGSTOP}
HANG_SECONDS = 5


@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
@pytest.mark.parametrize("fault", SIGNALS)
@pytest.mark.parametrize("victim", ["target", "orchestrator", "preprocessing", "postprocessing", "Triton"])
def test_a_fault_ends_every_request_and_the_server(serve, tiny, record_property, victim, fault, busy):
    started = serve(target=tiny(**LONG_CONTEXT), max_sequences=3, target_timeout=HANG_SECONDS, **ROOM).wait_for("Ready")
    answers = [started.start_request(*kind, **ENDLESS) for kind in KINDS if busy]
    started.wait_for_requests(len(answers))
    started.log.unlink()  # which must not disturb it
    process = started.stub("target").parent() if victim == "Triton" else started.stub(victim)
    process.send_signal(SIGNALS[fault])
    since, states = time.monotonic(), []
    answers += [started.start_request(*kind, **ENDLESS) for kind in KINDS if busy]
    for answer in answers:
        answer.add_done_callback(lambda _: record_property("seconds_to_an_error", round(time.monotonic() - since, 1)))
    wait_until(lambda: states.append(started.health()) or states[-1] is None)
    assert all(isinstance(answer.exception(TIMEOUT), ClientError) for answer in answers)
    late = [answer.exception() for answer in answers[len(KINDS) :]]  # They never ran, so a balancer may try them again.
    assert [error for error in late if not isinstance(error, UnavailableError)] == []
    cause = f"{victim} {fault}" if victim == "Triton" else f"{victim} model {fault}"
    if cause == "Triton died":  # Nothing is left to stop, so /health is gone at once.
        started.assert_failed_cleanly("died unexpectedly")
    else:
        assert next(state for state in reversed(states) if state)[:2] == (503, "failed")
        started.assert_failed_cleanly(cause, *["ended by SIGKILL"] * (fault == "died"))
    record_property("seconds_to_exit", round(time.monotonic() - since, 1))


def test_a_dead_draft_restarts_the_server_if_asked_to_and_draining_has_an_end(serve, tiny):
    started = serve(draft=tiny(), on_draft_failure="restart", drain_timeout=2).wait_for("Ready")
    with started.paused("target"):
        answers = [started.start_request(*kind) for kind in KINDS]
        started.wait_for_requests(len(answers))
        started.stub("draft").kill()
        assert started.wait_for_health("draining") == (503, "draining", "restarting")
        for answer in answers:
            with pytest.raises(UnavailableError, match="restarting, and the request did not finish in 2 s"):
                answer.result(TIMEOUT)
    started.wait_for_health("loading")
    started.wait_for_health("ready")
    answer = started.generate(speculation=CLASSICAL)
    assert (answer.token_ids, answer.stats.acceptance_rate) == (greedy(tiny()), 1)
    started.close()
    started.assert_stopped_cleanly()


def test_the_deadline_ends_requests_and_tritons_death_ends_serve(serve, tiny):
    started = serve(target=tiny(**LONG_CONTEXT), request_timeout=2, **ROOM).wait_for("Ready")
    answers = [started.start_request(*kind, **ENDLESS) for kind in KINDS]
    for answer in answers:
        with pytest.raises(ServerError, match="deadline of 2 s"):
            answer.result(TIMEOUT)
    started.wait_until_idle()
    started.triton.send_signal(signal.SIGUSR1)
    started.assert_failed_cleanly("Triton died unexpectedly", "ended by SIGUSR1")
    assert "memory" not in started.stderr
