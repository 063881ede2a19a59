"""Runs work on a client's schema in other processes, which are kept for the next schema unless they pass a limit.

A short schema can have millions of alternatives, or overflow llguidance's stack, and no thread can be stopped.
"""

import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_PROCESSES = 4
_CPU_SECONDS = 4  # Real schemas take milliseconds.
_MEMORY_BYTES = 2**31
_STACK_BYTES = 2**20  # less than any thread has that will compile the rules again
_KEPT_BYTES = 2**27  # A process that holds more after a call is not kept.
# The timer, a full stack and a failed allocation. Any other signal, such as the OOM killer's, says nothing of the call.
_LIMIT_SIGNALS = signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT
LIMITS = f"{_CPU_SECONDS} s of a core, 2 GB and 1 MB of stack"

_threads = ThreadPoolExecutor(_PROCESSES, "sandbox")
_idle: LifoQueue[subprocess.Popen[bytes]] = LifoQueue()


class OverLimitError(Exception):
    """The call needs more than LIMITS."""


def submit(function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """The future raises the function's own error, OverLimitError, or OSError if the process fails in another way."""
    return _threads.submit(_call, function, arguments)


def _call(function: Callable[..., Result], arguments: tuple[object, ...]) -> Any:
    process = _living_process()
    assert process.stdin and process.stdout
    try:
        pickle.dump((function, arguments), process.stdin)
        process.stdin.flush()
        result, raised, keep = pickle.load(process.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
        process.communicate()
        if -process.returncode in _LIMIT_SIGNALS:
            raise OverLimitError from error
        raise OSError(f"the process for schemas ended with the code {process.returncode}") from error
    if keep:
        _idle.put(process)
    else:
        process.communicate()  # It ends when its input is closed.
    if raised:
        raise raised
    return result


def _living_process() -> subprocess.Popen[bytes]:
    with suppress(Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            process.communicate()
        return process
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def _serve() -> None:
    """Runs calls until its input is closed, which also happens when the server dies."""
    import psutil

    limits = {resource.RLIMIT_DATA: _MEMORY_BYTES, resource.RLIMIT_STACK: _STACK_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        # This timer kills the process. It counts only the process's own use of a core, so load refuses no schema.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            outcome: tuple[object, Exception | None] = function(*arguments), None
        except (RecursionError, MemoryError):
            signal.raise_signal(signal.SIGPROF)
        except Exception as error:
            outcome = None, error
        signal.setitimer(signal.ITIMER_PROF, 0)  # Otherwise it could fire while the next call is read.
        keep = psutil.Process().memory_info().rss <= _KEPT_BYTES
        pickle.dump((*outcome, keep), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
