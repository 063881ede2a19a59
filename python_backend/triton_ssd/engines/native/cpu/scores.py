"""Small projections that stay in float32 whatever the dtype, since a rounding of them would change too much.

A near tie in a router would swap a whole expert, and an error in a recurrent layer's decay compounds with every token.
"""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.jit import Floats, kernel
from triton_ssd.engines.native.cpu.memory import empty
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, four_totals, load, splat

TOGETHER = 4  # outputs. They are padded to a multiple of this.
_TASKS_PER_THREAD = 2


class Scorer(NamedTuple):
    weights: Floats  # [padded output, padded hidden]
    biases: Floats  # [padded output]


NO_SCORER = Scorer(empty(2), empty(1))


@kernel
def score_rows(worker: Worker, scorer: Scorer, inputs: Floats, rows: int, out: Floats) -> None:
    """One stage: out[:rows] = inputs[:rows] @ weights.T + biases."""
    sets = len(scorer.biases) // TOGETHER
    tasks = min(sets, worker.threads * _TASKS_PER_THREAD)
    while take_task(worker, tasks):
        task = current_task(worker)
        for first in range(sets * task // tasks * TOGETHER, sets * (task + 1) // tasks * TOGETHER, TOGETHER):
            for row in range(rows):
                _score_together(scorer, first, inputs[row], out[row])


@kernel
def _score_together(scorer: Scorer, output: int, values: Floats, out: Floats) -> None:
    weights, size = scorer.weights[output], len(values)
    first = second = third = fourth = splat(0.0)
    for index in range(0, size, WIDTH):
        value = load(values, index)
        first = fma(value, load(weights, index), first)
        second = fma(value, load(weights, size + index), second)
        third = fma(value, load(weights, 2 * size + index), third)
        fourth = fma(value, load(weights, 3 * size + index), fourth)
    totals = four_totals(first, second, third, fourth)
    for index in range(TOGETHER):
        out[output + index] = totals[index] + scorer.biases[output + index]
