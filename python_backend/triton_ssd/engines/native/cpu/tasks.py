"""Shares the stages of a pass between threads, without leaving compiled code.

Every thread runs the whole pass. In each stage it works through its own share of the tasks, which keeps its stream
of weights unbroken, and then takes what is left of the others' shares. So a thread that starts late, or never, holds
nobody up. A task's result does not depend on who ran it.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from triton_ssd.engines.native.cpu.jit import inlined, intrinsic, kernel
from triton_ssd.engines.native.cpu.vectors import call_llvm

_LINE = 8  # Counters lie a cache line apart.
_STAGE, _TASK, _SHARES_DONE, _UNREPORTED = range(4)
_SPINS_BEFORE_YIELD = 500


class Worker(NamedTuple):
    thread: int
    threads: int
    board: NDArray[np.int64]  # [stage, the tasks taken of each share and then all those finished, _LINE], shared
    state: NDArray[np.int64]  # this thread's own, indexed by _STAGE and the rest


def new_workers(threads: int, stages: int) -> list[Worker]:
    board = np.zeros((stages, threads + 1, _LINE), np.int64)
    return [Worker(thread, threads, board, np.zeros(2 * _LINE, np.int64)) for thread in range(threads)]


@inlined
def current_task(worker: Worker) -> int:
    return int(worker.state[_TASK])


@kernel
def take_task(worker: Worker, tasks: int) -> bool:
    """Finish the current task and take a free one. When none is left, wait for the stage to end."""
    thread, threads, board, state = worker
    counters, finished = board[state[_STAGE]], threads * _LINE
    while state[_SHARES_DONE] < threads:
        share = (thread + state[_SHARES_DONE]) % threads
        first, last = tasks * share // threads, tasks * (share + 1) // threads
        state[_TASK] = first + _add(counters, share * _LINE, 1) if first < last else last
        if state[_TASK] < last:
            state[_UNREPORTED] += 1
            return True
        state[_SHARES_DONE] += 1
        if state[_UNREPORTED] and _add(counters, finished, state[_UNREPORTED]) + state[_UNREPORTED] == tasks:
            break
        state[_UNREPORTED] = 0
    spins = 0
    while _read(counters, finished) < tasks:
        spins += 1
        _pause()
        if spins > _SPINS_BEFORE_YIELD:  # The thread that we wait for may need this core.
            _yield_core()
    state[_STAGE] += 1
    state[_SHARES_DONE] = state[_UNREPORTED] = 0
    return False


def _emit_counter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _add(_: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Returns the count before."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _emit_counter(context, builder, signature, arguments), arguments[2], "acq_rel")

    return types.int64(counters, types.intp, types.int64), emit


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
