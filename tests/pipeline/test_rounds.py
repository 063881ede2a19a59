"""What happens in a round, on models that count, so that every outcome is known in advance."""

import threading
from dataclasses import replace

import pytest

from tests.support.markov import count, counting, never_close
from tests.support.pipeline import CLASSICAL, Pipeline
from tests.support.simulation import Simulation
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.telemetry.recorder import Ending, Summary
from triton_ssd.speculation.config import Fallback, Mode, ProposalShape

K = 4


def recording(pipeline, role):
    calls, worker = [], getattr(pipeline, role)
    setattr(pipeline, role, lambda call: calls.append(call) or worker(call))
    return calls


def figures(stats):
    return stats.rounds, stats.drafted, stats.accepted, stats.cache_hits, stats.cache_misses


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(Mode.AR, (21, 0, 0, 0, 0)), (Mode.SD, (5, 16, 16, 0, 0)), (Mode.SSD, (5, 16, 16, 3, 0))],
)
def test_the_figures_of_a_request(mode, expected):
    answer = Simulation(counting(), counting(), mode=mode).generate((0,), 21)
    assert answer.tokens == count(1, 21)
    assert figures(answer.stats) == expected


def test_a_second_choice_is_a_hit_after_a_chain_and_is_accepted_in_a_tree():
    """This draft's pick is always wrong, and its second choice right."""
    tree, chain = (
        Simulation(counting(), counting(step=2), proposal=shape).generate((0,), 21).stats for shape in ProposalShape
    )
    assert (chain.rounds, chain.accepted, chain.cache_hits, chain.cache_misses) == (21, 0, 18, 0)
    assert tree.accepted >= 8


def test_a_useless_draft_never_hits():
    stats = Simulation(counting(), never_close()).generate((0,), 21).stats
    assert (stats.rounds, stats.accepted, stats.cache_hits, stats.cache_misses) == (21, 0, 0, 18)


def test_a_target_that_cannot_verify_trees_gets_chains():
    target = counting()
    target.runs_trees = False
    simulation = Simulation(target, counting(step=2))
    assert simulation.generate((0,), 21).tokens == count(1, 21)
    assert max(map(len, simulation.proposals)) == 1


def test_no_node_is_expanded_twice_however_many_rounds_it_is_kept():
    draft, expanded = counting(step=2), []
    logits = draft.logits
    draft.logits = lambda queries: (
        expanded.extend(tuple(each.tokens_from(0)) for each in queries if each.count) or logits(queries)
    )
    Simulation(counting(), draft).generate((0,), 40)
    assert len(set(expanded)) == len(expanded) > 200


def test_a_request_overrides_the_servers_mode_and_lookahead():
    simulation = Simulation(counting(), counting(), mode=Mode.AR).warmed_up(mode=Mode.SD, lookahead=9)
    assert figures(simulation.generate((0,), 21, mode=Mode.SD, lookahead=9).stats) == (3, 18, 18, 0, 0)
    assert simulation.generate((0,), 21).stats.drafted == 0


def test_the_draft_works_while_the_target_verifies():
    pipeline = Pipeline(counting(), counting(), **CLASSICAL)
    pipeline.stop_flag.is_set = lambda call: False  # Otherwise a hit would depend on which thread is faster.
    target, draft, meeting = pipeline.target, pipeline.draft, threading.Barrier(2, timeout=10)
    met = []

    def verify(call):
        if call.updates and call.updates[0].round in (1, 2):
            met.append(meeting.wait())
        return target(call)

    def draft_ahead(call):
        if not call.target_idle and call.updates and call.updates[0].round in (1, 2):
            meeting.wait()
        return draft(call)

    pipeline.target, pipeline.draft = verify, draft_ahead
    stats = pipeline.generate((0,), 21).stats
    assert (stats.accepted, stats.cache_misses) == (stats.drafted, 0)
    assert stats.cache_hits >= 3  # A slower draft gives shorter proposals, and so more rounds.
    assert len(met) == 2


@pytest.mark.parametrize(("mode", "waited_for", "in_parallel"), [(Mode.SSD, 0, 4), (Mode.SD, 4, 0), (Mode.AR, 0, 0)])
def test_the_mode_says_when_the_tree_grows(mode, waited_for, in_parallel):
    simulation = Simulation(counting(), counting(), mode=mode)
    simulation.generate((0,), 21)
    assert [len(simulation.draft_requests(idle)) for idle in (True, False)] == [waited_for, in_parallel]


@pytest.mark.parametrize(("mode", "expected"), [(Mode.SSD, [True, False, False]), (Mode.SD, [True] * 3)])
def test_the_target_borrows_cores_only_when_the_draft_rests(mode, expected):
    pipeline = Pipeline(counting(), counting(), mode=mode)
    calls = recording(pipeline, "target")
    pipeline.generate((0,), 21)
    assert [call.draft_idle for call in calls if call.updates][:3] == expected


def test_an_early_outcome_stops_the_draft_after_one_step():
    simulation = Simulation(counting(), counting())
    draft, steps = simulation.draft, []
    simulation.draft = lambda call: (reply := draft(call), call.target_idle or steps.append(reply.result.steps))[0]
    simulation.seconds = lambda role, call: {"target": 1.0, "draft": 1.5}[role]
    assert simulation.generate((0,), 21).tokens == count(1, 21)
    assert (max(steps), simulation.overlaps) == (1, 0)


def test_tokens_are_streamed_after_the_next_call_but_the_first_and_the_last_wait_for_no_draft():
    simulation = Simulation(counting(), counting(), fallback=Fallback.NGRAM)  # So the next call is the target's.
    simulation.seconds = lambda role, call: {"target": 1.0, "draft": 1.5}[role]

    async def arrivals():
        chunks = simulation.scheduler.generate(Request((0,), 12, stream=True))
        return [(simulation.now, len(simulation.rounds)) async for _ in chunks]

    (((first, _), *between, (last, rounds)),) = simulation.run(arrivals())
    assert first == 2  # The target's first call only finds out its size.
    assert [sent for _, sent in between] == list(range(3, rounds + 1)) != []
    assert last == between[-1][0] + 1


def test_an_end_token_is_neither_proposed_nor_expanded():
    draft, expanded = counting(step=2), set()
    logits = draft.logits
    draft.logits = lambda queries: expanded.update(*(q.suffix for q in queries)) or logits(queries)
    simulation = Simulation(counting(), draft, end_tokens=frozenset({6}))
    assert simulation.generate((0,), 50).tokens == count(1, 6)
    proposed = {token for proposal in simulation.proposals for path in proposal for token in path}
    assert {5, 7} <= proposed & expanded and 6 not in proposed | expanded


def test_lookup_needs_no_draft():
    answer = Simulation(counting()).generate((*count(0, 30), 0), 21)
    assert answer.tokens == count(1, 21)
    assert answer.stats.accepted == answer.stats.drafted >= 14


def test_a_request_that_always_misses_costs_the_other_no_wait():
    draft = counting()
    draft.table[50:] = never_close().table[50:]
    simulation = Simulation(counting(), draft, fallback=Fallback.AR).warmed_up(40)
    lucky, unlucky = simulation.run(*(simulation.answer(Request((start,), 21)) for start in (0, 50)))
    assert figures(lucky.stats) == (5, 16, 16, 3, 0)
    assert (lucky.stats.bubble_ratio, unlucky.stats.accepted, unlucky.stats.cache_misses) == (0, 0, 18)


@pytest.mark.parametrize("mode", [Mode.AR, Mode.SD, Mode.SSD])
def test_only_the_call_that_opens_a_sequence_has_its_prompt_and_settings(mode):
    simulation = Simulation(counting(), counting(), prefill_chunk=16)
    simulation.generate(count(0, 60), 30, mode=mode)
    for calls in filter(None, simulation.calls.values()):
        first, *later = (update for call in calls for update in call.updates)
        assert (first.tail, first.sampling.processors.prompt_length) == (count(0, 60), 60)
        assert later
        assert all(update.sampling is None and len(update.tail) <= K + 1 for update in later)


def test_the_observer_hears_of_every_round():
    simulation = Simulation(counting(), counting(step=2), branches=2, lookahead=2, proposal=ProposalShape.CHAIN)
    draft, grown = simulation.draft, []
    simulation.draft = lambda call: (reply := draft(call), grown.extend(reply.result.expansions.values()))[0]
    stats = simulation.generate((0,), 6, label="mine").stats
    events = simulation.observer.events
    assert events["verified"] == [(2, 0), (2, 0), (2, 0), (1, 0)]
    assert events["proposed"] == [(Mode.SSD, nodes, False) for nodes in (2, 2, 2, 1, 0)]
    assert (events["fell_back"], events["cache_queried"], stats.cache_hits) == ([], [(True,)] * 3, 3)
    assert sum(nodes for (nodes,) in events["evicted"]) == sum(map(len, grown)) - 5 > 0  # Five were on the text.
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
def test_a_rounds_time_is_split_into_bubbles_passes_and_overhead(mode, bubbles, overhead):
    simulation = Simulation(counting(), counting(), mode=mode)  # A call takes the target 1 s and the draft 0.25 s.
    target, draft, simulation.step_seconds = simulation.target, simulation.draft, None
    simulation.target = lambda call: replace(target(call), pass_seconds=0.9)
    simulation.draft = lambda call: replace(draft(call), pass_seconds=0.2)
    stats = simulation.generate((0,), 51).stats
    assert simulation.observer.events["round_ended"][3] == (1 + bubbles[0], *bubbles)
    assert stats.bubble_ratio == pytest.approx(bubbles[0] / (1 + bubbles[0]), abs=1e-9)
    assert stats.overhead_seconds == pytest.approx(overhead * (stats.rounds - 1))
    assert (stats.queue_seconds, stats.prefill_seconds) == (1, 1)  # The first call asks for the size of the KV store.
