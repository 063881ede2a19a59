"""What happens in a round, on models that count, so that every outcome is known in advance."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.support.markov import MarkovDecoder, counting
from tests.support.pipeline import Pipeline
from triton_ssd.errors import GenerationError, RequestError
from triton_ssd.pipeline.request import Request
from triton_ssd.speculation.messages import Mode, VerifyReply

K = 4


def count(first, length):
    return tuple(range(first, first + length))


def never_close():
    """Neither its proposals nor its guesses are ever right."""
    return MarkovDecoder(30 * np.roll(np.eye(100), 50, axis=1))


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


def test_the_bubble_is_the_time_with_no_target_call():
    def bubble_with_slow(role):
        pipeline = Pipeline(counting(), counting(), mode=Mode.SD)
        worker = getattr(pipeline, role)
        setattr(pipeline, role, lambda call: time.sleep(0.1) or worker(call))
        return pipeline.generate((0,), 21).stats.bubble_ratio

    assert 0 <= bubble_with_slow("target") < 0.5 < bubble_with_slow("draft") <= 1


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("length", range(1, 2 * K + 3))
def test_a_stop_is_exact_wherever_in_a_proposal_it_falls(mode, length):
    pipeline = Pipeline(counting(), counting(), mode=mode, end_tokens=frozenset({length}))
    stopped, cut = pipeline.generate((0,), 50), pipeline.generate((0,), length, ignore_eos=True)
    assert (stopped.tokens, stopped.finish_reason) == (count(1, length), "stop")
    assert (cut.tokens, cut.finish_reason) == (count(1, length), "length")


def test_no_branch_is_drafted_for_an_outcome_that_ends_the_request():
    pipeline = Pipeline(counting(), counting(step=2), end_tokens=frozenset({6}))
    calls = recording(pipeline, "draft")
    pipeline.generate((0,), 50)
    stems = [stem.tokens for call in calls for stem in call.stems if stem.tokens]
    assert stems
    assert all(tokens[-1] != 6 for tokens in stems)


def test_an_answer_ends_at_the_context():
    answer = Pipeline(counting(), counting(), max_context=12).generate((0, 1), 50)
    assert (answer.tokens, answer.finish_reason) == (count(2, 10), "length")


@pytest.mark.parametrize("length", [0, 12])
def test_a_prompt_that_leaves_no_room_is_refused(length):
    with pytest.raises(RequestError, match=f"the prompt has {length} tokens; allowed are 1 to 11"):
        Pipeline(counting(), max_context=12).generate(count(0, length), 5)


def test_ngrams_draft_from_the_prompt():
    answer = Pipeline(counting()).generate((*count(0, 30), 0), 21)
    assert answer.tokens == count(1, 21)
    assert figures(answer.stats) == (5, 16, 16, 0, 0)


@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_callee_that_disagrees_about_a_sequence_gets_it_again(role):
    pipeline = Pipeline(counting(), counting())
    worker, opened = getattr(pipeline, role), []

    def confused_once(call):
        opened.extend(update.round for update in call.updates if update.opens)
        if call.updates and call.updates[0].round == 2 and len(opened) == 1:
            call = replace(call, updates=(replace(call.updates[0], length=99),))
        return worker(call)

    setattr(pipeline, role, confused_once)
    assert pipeline.generate((0,), 40).tokens == count(1, 40)
    assert len(opened) == 2


def test_a_stale_reply_is_dropped():
    pipeline = Pipeline(counting(), counting())
    target, replies = pipeline.target, []

    def stutter(call):
        replies.append(target(call))
        return replies[1] if len(replies) == 3 else replies[-1]

    pipeline.target = stutter
    assert pipeline.generate((0,), 40).tokens == count(1, 40)


@pytest.mark.parametrize("broken", [lambda call: 1 / 0, lambda call: VerifyReply(())])
def test_a_broken_target_fails_the_request_and_not_the_scheduler(broken):
    pipeline = Pipeline(counting(), counting())
    target = pipeline.target
    pipeline.target = lambda call: broken(call) if any(each.tail == (9,) for each in call.updates) else target(call)
    with pytest.raises(GenerationError):
        pipeline.generate((9,), 5)
    assert pipeline.generate((0,), 5).tokens == count(1, 5)


def test_one_sequences_failure_touches_no_other():
    target, draft = counting(), counting()
    target.table[7] = draft.table[53] = np.nan
    pipeline = Pipeline(target, draft)
    requests = [Request((0,), 20), Request((0,), 7), Request((50,), 20), Request((100,), 20)]
    nan, just_short, nan_in_draft, unknown_token = pipeline.run(*map(pipeline.answer, requests))
    assert "not finite" in str(nan)
    assert "outside the target's 100 ids" in str(unknown_token)
    assert (just_short.tokens, nan_in_draft.tokens) == (count(1, 7), count(51, 20))
