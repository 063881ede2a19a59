"""Shares the stages of a pass between threads, without leaving compiled code.

Every thread runs the whole pass, and takes whichever tasks of each stage are still free. So a thread that
starts late, or never, holds nobody up. A task's result does not depend on who ran it.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from triton_ssd.engines.native.int8.jit import intrinsic, kernel
from triton_ssd.engines.native.int8.vectors import call_llvm

_TAKEN, _FINISHED, _COUNTERS = 0, 8, 16  # a cache line each
_STAGE, _BUSY, _TASK = 0, 1, 2
_SPINS_BEFORE_YIELD = 500


class Worker(NamedTuple):
    """One thread's view of a pass."""

    thread: int
    threads: int
    board: NDArray[np.int64]  # [stage, counter], shared
    state: NDArray[np.int64]  # this thread's stage, whether it holds a task, and which


def new_workers(threads: int, stages: int) -> list[Worker]:
    board = np.zeros((stages, _COUNTERS), np.int64)
    return [Worker(thread, threads, board, np.zeros(_COUNTERS, np.int64)) for thread in range(threads)]


@kernel
def current_task(worker: Worker) -> int:
    return int(worker.state[_TASK])


@kernel
def take_task(worker: Worker, tasks: int) -> bool:
    """Finish the current task and take a free one. When none is left, wait for the stage to end."""
    counters = worker.board[worker.state[_STAGE]]
    if worker.state[_BUSY]:
        _increment(counters, _FINISHED)
    worker.state[_TASK] = _increment(counters, _TAKEN)
    worker.state[_BUSY] = worker.state[_TASK] < tasks
    if worker.state[_BUSY]:
        return True
    spins = 0
    while _read(counters, _FINISHED) < tasks:
        spins += 1
        _pause()
        if spins > _SPINS_BEFORE_YIELD:  # The thread that we wait for may need this core.
            _yield_core()
    worker.state[_STAGE] += 1
    return False


def _emit_counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _increment(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.atomic_rmw("add", _emit_counter(context, builder, *call), ir.IntType(64)(1), "acq_rel")

    return types.int64(counters, types.intp), emit


@intrinsic
def _read(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(_emit_counter(context, builder, *call), "acquire", 8)

    return types.int64(counters, types.intp), emit


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, *call: Any) -> None:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.none(), emit


_yield_core = types.ExternalFunction("sched_yield", types.int32())
