"""A draft or a target that fails, hangs or talks nonsense, and sequences that break things."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.markov import count, counting
from tests.support.pipeline import spell
from tests.support.simulation import CALL_SECONDS, Simulation
from triton_ssd.errors import GenerationError, RequestError, UnavailableError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import Outcome, VerifyReply
from triton_ssd.speculation.tree import Tree

LONG = Request((0,), 250)
LONG_ANSWER = tuple(token % 100 for token in count(1, 250))


def break_between(simulation, role, start, end, spoil):
    """`spoil` gets the good reply."""
    worker = getattr(simulation, role)
    setattr(simulation, role, lambda call: spoil(worker(call)) if start <= simulation.now < end else worker(call))


def hang_between(simulation, hung_role, start, end):
    def seconds(role, call):
        return end - simulation.now if role == hung_role and start <= simulation.now < end else CALL_SECONDS[role]

    simulation.seconds = seconds


def every_node(candidates, forced=False):
    def spoil(reply):
        said = Expansion(candidates, forced=forced)
        expansions = {name: dict.fromkeys(own, said) for name, own in reply.result.expansions.items()}
        return replace(reply, result=replace(reply.result, expansions=expansions))

    return spoil


def log(caplog):
    return [record.getMessage().partition(",")[0] for record in caplog.records]


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply: 1 / 0,
        lambda reply: None,
        every_node({1: 0.9, 2: 0.9}),
        every_node({1: 0.9, 2: -0.1}),
        every_node({}),
        every_node({1: float("nan")}),
        every_node({2**31: 1.0}, forced=True),
    ],
    ids=["error", "no reply", "more than certain", "negative", "no candidate", "NaN", "no token id"],
)
def test_a_broken_draft_is_left_out_probed_with_backoff_and_taken_back(caplog, spoil, mode):
    simulation = Simulation(counting(), counting(), mode=mode)
    break_between(simulation, "draft", 5, 60, spoil)
    sent = []
    simulation.seconds = lambda role, call: (role == "draft" and sent.append(simulation.now)) or CALL_SECONDS[role]
    answer, status = simulation.run(simulation.answer(LONG), simulation.at(30, simulation.scheduler.status))
    assert (answer.tokens, answer.stats.cache_misses <= 1) == (LONG_ANSWER, True)
    assert status.draft_down
    assert not simulation.scheduler.status().draft_down
    assert log(caplog) == ["the draft is down", "the draft is back"]
    gaps = [after - before for before, after in pairwise(when for when in sent if 5 <= when < 60)]
    assert 3 < len(gaps) < 12
    assert gaps[0] < 1 < 10 <= gaps[-1] < 11
    assert [len(path) for path in simulation.proposals[-2]] == [4]
    assert ("ar",) in simulation.observer.events["fell_back"]


def test_a_draft_may_propose_any_tokens_at_all():
    simulation = Simulation(counting(), counting(), mode=Mode.SD)
    break_between(simulation, "draft", 0, 1e9, every_node({-5: 0.6, 10**6: 0.4}))
    assert simulation.generate((0,), 20).tokens == count(1, 20)


def test_a_hung_draft_costs_one_timeout_and_gets_no_other_call(caplog):
    draft = counting()
    simulation = Simulation(counting(), draft, max_sequences=50)
    hang_between(simulation, "draft", 0, 5000)
    late = (simulation.at(20 + index, simulation.timed(Request((index,), 10))) for index in range(50))
    (first, ended), *others = simulation.run(simulation.timed(Request((0,), 10)), *late)
    assert (first.tokens, ended) == (count(1, 10), 1 + 10 + 9)
    for index, (answer, ended) in enumerate(others):
        assert (answer.tokens, ended <= 20 + index + 11) == (count(index + 1, 10), True)
    assert len(simulation.calls["draft"]) == 1
    assert simulation.scheduler.status().draft_down == "no answer within 10 s"

    (status,) = simulation.run(simulation.at(5001, simulation.scheduler.status))  # with no request to help it
    assert (status.draft_down, draft.usage().in_use) == ("", 0)
    assert simulation.generate((0,), 21).stats.accepted == 16
    assert log(caplog) == ["the draft is down", "the draft is back"]


def test_a_draft_that_is_slow_on_every_chunk_of_a_prompt_still_gets_through_it():
    draft = counting()
    simulation = Simulation(counting(), draft, prefill_chunk=16)

    def seconds(role, call):
        return 12 if role == "draft" and call.request.frontiers and draft.usage().in_use < 64 else CALL_SECONDS[role]

    simulation.seconds = seconds
    answer = simulation.generate(count(0, 64), 150)
    assert answer.tokens == LONG_ANSWER[63:213]
    assert answer.stats.accepted > 100


def test_a_call_that_hangs_for_ever_does_not_keep_the_process_from_exiting():
    program = """if True:
        import asyncio, threading
        from triton_ssd.pipeline.rpc import ThreadCallee

        async def main():
            callee = ThreadCallee("draft", lambda call: threading.Event().wait())
            await asyncio.wait([callee(None)], timeout=0.05)
            callee.close()

        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize("start", [0, 5], ids=["from the start", "midway"])
@pytest.mark.parametrize(("fault", "within"), [("dies", 3), ("hangs", 121)])
def test_a_target_that_is_down_ends_every_request_and_refuses_new_ones(caplog, fault, within, start):
    target, draft = counting(), counting()
    simulation = Simulation(target, draft, max_sequences=2)
    if fault == "dies":
        break_between(simulation, "target", start, 500, lambda reply: 1 / 0)
    else:
        hang_between(simulation, "target", start, 500)
    *results, (refusal, when), status, after = simulation.run(
        *(simulation.timed(LONG) for _ in range(5)),
        simulation.at(200, simulation.timed(LONG)),
        simulation.at(200, simulation.scheduler.status),
        simulation.at(520, simulation.answer(LONG)),
    )
    cause = {"dies": "division by zero", "hangs": "no answer within 120 s"}[fault]
    running = 2 if start else 0  # Before its first call has come back, the target has been given no request.
    kinds = [GenerationError] * running + [UnavailableError] * (5 - running)
    assert [type(error) for error, _ in results] == kinds
    for error, ended in results:
        assert (str(error), ended <= start + within) == (f"the target is down: {cause}", True)
    assert (type(refusal), when) == (UnavailableError, 200)
    assert (status.target_down, status.running, status.waiting, status.draft_kv.in_use) == (cause, 0, 0, 0)
    assert (after.tokens, simulation.overlaps) == (LONG_ANSWER, 0)
    assert log(caplog) == ["the target is down", "the target is back"]


def test_a_target_that_answers_empty_calls_but_can_run_no_pass_is_down():
    target = counting()
    target.logits = lambda queries: 1 / 0
    simulation = Simulation(target)
    with pytest.raises(GenerationError, match="the target is down"):
        simulation.generate((0,), 5)
    assert simulation.run(simulation.at(100, simulation.scheduler.status))[0].target_down
    del target.logits
    assert not simulation.run(simulation.at(120, simulation.scheduler.status))[0].target_down


def test_one_failed_call_to_the_target_fails_nobody():
    simulation = Simulation(counting(), counting())
    break_between(simulation, "target", 4, 5, lambda reply: 1 / 0)
    answers = simulation.run(*(simulation.answer(Request((start,), 40)) for start in (0, 20, 40)))
    assert [answer.tokens for answer in answers] == [count(start + 1, 40) for start in (0, 20, 40)]
    assert all(answer.stats.preemptions for answer in answers)


@pytest.mark.parametrize("place", range(3))
def test_a_sequence_that_breaks_the_whole_pass_fails_alone(place):
    target = counting()
    logits = target.logits

    def fragile(queries):
        return 1 / 0 if any(90 in query.context.tokens for query in queries) else logits(queries)

    target.logits = fragile
    simulation = Simulation(target, counting())
    starts = [0, 20]
    starts.insert(place, 80)
    answers = simulation.run(*(simulation.answer(Request((start,), 40)) for start in starts))
    assert str(answers.pop(place)) == "the target failed on this request: division by zero"
    assert [answer.tokens for answer in answers] == [count(1, 40), count(21, 40)]


def test_a_bad_row_a_bad_token_or_a_failing_detokenizer_touches_no_other_sequence():
    target, draft = counting(), counting()
    target.table[7] = draft.table[53] = np.nan
    simulation = Simulation(target, draft, decode=lambda tokens: 1 / 0 if 85 in tokens else spell(tokens))
    all_banned = Sampling(processors=ProcessorSettings(bad_words=tuple((33, token) for token in range(100))))
    failing = {
        "not finite": Request((0,), 20),
        "bad_words: they ban every token": Request((30,), 20, all_banned),
        "outside the target's 100 ids": Request((100,), 20),
        "could not be made: division by zero": Request((80,), 20),
        "could not be made": Request((85,), 20),
    }
    sound = [Request((0,), 7), Request((50,), 20), Request((0,), 20, stop_words=("7",))]
    results = simulation.run(*map(simulation.answer, (*sound, *failing.values())))
    assert [answer.tokens for answer in results[:3]] == [count(1, 7), count(51, 20), count(1, 7)]
    for cause, error in zip(failing, results[3:], strict=True):
        kind = RequestError if cause.startswith("bad_words") else GenerationError
        assert (type(error), cause in str(error)) == (kind, True)


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_callee_that_disagrees_about_a_sequence_gets_it_again(role):
    simulation = Simulation(counting(), counting())
    worker, opened = getattr(simulation, role), []

    def confused_once(call):
        opened.extend(update.round for update in call.updates if update.opens)
        if call.updates and call.updates[0].round == 2 and len(opened) == 1:
            call = replace(call, updates=(replace(call.updates[0], length=99),))
        return worker(call)

    setattr(simulation, role, confused_once)
    assert simulation.generate((0,), 40).tokens == count(1, 40)
    assert len(opened) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda verdict: replace(verdict, round=verdict.round - 1, outcome=Outcome((77,))),
        lambda verdict: replace(verdict, outcome=Outcome((76, 77))),
        lambda verdict: replace(verdict, outcome=Outcome(())),
    ],
    ids=["stale", "impossible", "empty"],
)
def test_a_verdict_that_does_not_fit_the_round_is_dropped(spoil):
    simulation = Simulation(counting(), counting())
    break_between(simulation, "target", 4, 5, lambda reply: replace(reply, verdicts=(spoil(*reply.verdicts),)))
    assert simulation.generate((0,), 40).tokens == count(1, 40)
    assert sum(call.updates[0].opens for call in simulation.rounds) == 2


def test_a_target_that_keeps_losing_a_sequence_halfway_through_it_fails_it():
    simulation = Simulation(counting(), prefill_chunk=4)
    target = simulation.target
    simulation.target = lambda call: (
        target(call) if all(update.opens for update in call.updates) else VerifyReply((), target(call).kv)
    )
    with pytest.raises(GenerationError, match="lost the request twice"):
        simulation.generate(count(0, 20), 5)


def test_a_bug_in_a_round_leaves_no_client_waiting(monkeypatch):
    simulation = Simulation(counting(), counting(), max_sequences=1)
    advance = Tree.advance
    monkeypatch.setattr(Tree, "advance", lambda *args: 1 / 0 if simulation.now == 2 else advance(*args))
    running, queued = simulation.run(*(simulation.answer(Request((0,), 20)) for _ in range(2)))
    assert (str(running), queued.tokens) == ("the round failed: division by zero", count(1, 20))
    assert not asyncio.all_tasks(simulation.loop)
