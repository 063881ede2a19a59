"""The policy alone, on rounds whose tokens and times follow from their mode."""

import random
from collections import Counter

import pytest

from triton_ssd.speculation.auto import Round, Workload
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.costs import MEMORY
from triton_ssd.speculation.policy import Policy

STEP_SECONDS = 0.005


class Server:
    """A tree has 3 nodes. In `sd` the target waits for 40% of a verification. It has `free_rows` rows for 50 ms."""

    def __init__(self, slowdown, free_rows=64, noise=0.0, seed=0):
        self.policy, self.slowdown, self.free_rows = Policy(capacity=64), slowdown, free_rows
        self._noise, self._random, self._unlearnt = noise, random.Random(seed), None

    def plan(self, batch, mode=Mode.AUTO):
        return self.policy.plan(Workload(batch, {mode}, has_draft=True, prefills=False, backlog=0, tokens_left=99))

    def run(self, rounds, batch=1, mode=Mode.AUTO, stall=1, tokens=3):
        """Counts the rounds' modes. As in the scheduler, a round is planned before the last one is learnt from."""
        modes = Counter()
        for _ in range(rounds):
            plan = self.plan(batch, mode)
            if self._unlearnt:
                self.policy.learn_round(*self._unlearnt)
            self._unlearnt = plan, self._round(plan.mode, batch, stall, tokens)
            modes[plan.mode] += 1
        return modes

    def _round(self, mode, batch, stall, mean_tokens):
        rows, tokens = batch, batch
        if mode != Mode.AR:
            rows, tokens = 4 * batch, sum(self._random.randint(1, 2 * mean_tokens - 1) for _ in range(batch))
            self.policy.costs.learn_steps(batch, 1, STEP_SECONDS, STEP_SECONDS + 0.001, mode == Mode.SSD)
        seconds = 0.05 * max(1, rows / self.free_rows) * self._random.lognormvariate(0, self._noise) * stall
        seconds *= self.slowdown if mode == Mode.SSD else 1
        waited = seconds * self._random.uniform(0, 0.8) if mode == Mode.SD else 0
        return Round(mode, batch, tokens, rows, 3, 0.0, seconds + waited, seconds)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("slowdown", "best"), [(1.0, Mode.SSD), (1.8, Mode.SD)])
def test_noisy_times_cost_few_rounds_in_the_wrong_mode(slowdown, best, seed):
    server = Server(slowdown, noise=0.1, seed=seed)
    assert server.run(100)[best] >= 85
    assert server.run(1000)[best] >= 980


@pytest.mark.parametrize(("slowdown", "best"), [(1.0, Mode.SSD), (1.8, Mode.SD)])
def test_a_stall_in_any_one_round_does_not_mislead_for_long(slowdown, best):
    for before in range(60):
        server = Server(slowdown)
        server.run(before)
        server.run(1, stall=20)
        assert server.run(60)[best] >= 50, before


def test_a_stall_hardly_changes_the_price_of_time():
    server = Server(slowdown=1.8)
    server.run(50)
    usual = server.plan(1).prices.throughput
    server.run(1, stall=100)
    server.run(2)
    assert server.plan(1).prices.throughput == pytest.approx(usual, rel=0.25)


def test_a_prepared_plan_is_not_used_for_another_workload():
    server = Server(slowdown=1.8)
    usual = Workload(1, {Mode.AUTO}, has_draft=True, prefills=False, backlog=0, tokens_left=2)
    for change in ({"batch": 2}, {"modes": {Mode.AR}}, {"has_draft": False}, {"prefills": True}, {"backlog": 999}):
        server.run(10)
        work = usual._replace(**change)
        assert server.policy.plan(work).work == work


def test_each_load_finds_its_own_slowdown():
    server = Server(slowdown=1.0)
    for _ in range(3):
        server.slowdown = 1.0
        light = server.run(100, batch=1)
        server.slowdown = 2.0
        heavy = server.run(100, batch=8)
    assert (light[Mode.SSD] >= 98, heavy[Mode.SD] >= 98) == (True, True)


def test_a_shrinking_wave_needs_no_trial_at_each_new_size():
    server = Server(slowdown=1.8)
    server.run(30, batch=8)
    assert sum((server.run(4, batch) for batch in range(7, 0, -1)), Counter()) == {Mode.SD: 28}


def test_under_heavy_load_the_draft_runs_only_until_more_rows_are_measured():
    server = Server(slowdown=1.8, free_rows=4)
    assert 385 < server.run(400, batch=16)[Mode.AR] < 400


def test_poor_trees_of_requests_with_a_mode_of_their_own_do_not_count():
    server = Server(slowdown=1.0)
    server.run(30)
    expected = server.plan(1).forecast.speeds
    server.run(60, mode=Mode.SD, tokens=1)
    assert server.plan(1).forecast.speeds == pytest.approx(expected, rel=0.15)


def test_slow_calls_to_the_draft_are_forgotten_while_there_are_none():
    server = Server(slowdown=1.0)
    for _ in range(7):
        server.policy.costs.learn_steps(1, 1, STEP_SECONDS, 1.0, overlapped=False)
    server.run(2, mode=Mode.AR)
    assert server.plan(1).prices.call_seconds == pytest.approx(1, rel=0.01)
    server.run(MEMORY, mode=Mode.AR)
    assert server.plan(1).prices.call_seconds < 0.001


def test_a_new_node_must_pay_for_its_row_even_if_no_node_was_left_out():
    server = Server(slowdown=1.0, free_rows=4)
    for batch in (4, 8, 16):
        server.run(20, batch, Mode.AR)
    assert server.plan(16, Mode.AR).prices.cutoff > 0.98
