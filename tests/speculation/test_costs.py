from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_ssd.speculation.costs import MEMORY, Cost, Curve


@given(st.dictionaries(st.integers(1, 200), st.floats(1e-3, 1), min_size=1))
def test_any_times_make_a_rising_curve_that_is_never_above_them(times):
    curve = Curve.through(sorted(times.items()))
    values = [curve(rows) for rows in range(1, 500)]
    assert min(values) > 0
    assert all(after >= before - 1e-9 for before, after in pairwise(values))
    assert all(curve(rows) <= seconds + 1e-9 for rows, seconds in times.items())


def on_a_cpu(rows):
    return max(0.06, 0.01 * rows)


@given(st.dictionaries(st.integers(1, 200), st.floats(1e-3, 1), min_size=1), st.floats(0, 2))
def test_the_rows_within_a_time_are_the_most_that_fit(times, seconds):
    curve = Curve.through(sorted(times.items()))
    rows = curve.rows_within(seconds)
    assert not rows or curve(rows) <= seconds
    assert rows == curve.most_rows or curve(rows + 1) > seconds


@pytest.mark.parametrize("slowdown", [1, 1.8])
def test_the_bend_and_the_slowdown_are_found_through_noise_and_hiccups(slowdown):
    cost, random = Cost(prior_seconds=1), np.random.default_rng(0)
    for now in range(300):
        rows, overlapped = int(random.integers(1, 20)), now % 3 == 2
        noise = random.uniform(0.97, 1.03) * (5 if now % 37 == 0 else 1)
        cost.add(rows, noise * on_a_cpu(rows) * slowdown**overlapped, overlapped, now)
        cost.refresh(now)
    alone, overlapped = cost.curve(False), cost.curve(True)
    assert [alone(rows) for rows in (1, 6, 12, 30)] == pytest.approx([0.06, 0.06, 0.12, 0.3], rel=0.08)
    assert overlapped(6) / alone(6) == pytest.approx(slowdown, rel=0.08)


def test_one_time_is_not_believed_and_old_ones_are_forgotten():
    cost, measured = Cost(prior_seconds=1), []
    for now in (1000, 1001):
        cost.add(4, 0.1, False, now)
        cost.refresh(now)
        measured.append(cost.is_measured)
    cost.refresh(1000 + MEMORY)
    assert [*measured, cost.is_measured] == [False, True, False]
