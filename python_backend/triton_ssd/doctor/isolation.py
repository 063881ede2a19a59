"""Examines an engine in a process of its own, as Triton runs it.

There it can choose its GPUs before CUDA starts, gives all of its memory back, and may crash or hang without taking
the report with it.
"""

import faulthandler
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, NamedTuple

from triton_ssd.config.memory import less_memory
from triton_ssd.doctor.conformity import ModelUnderTest, run_checks
from triton_ssd.doctor.findings import Finding, Status, failure
from triton_ssd.engines.planning.devices import confine_process
from triton_ssd.engines.planning.preflight import REHEARSALS
from triton_ssd.serve.triton.process import ending_with_us

_POLL_SECONDS = 0.2
_LAST_LINES, _LAST_BYTES = 12, 2**16


class Step(NamedTuple):
    """What the engine's process is doing, until it sends another step. A step without a name says that it is done."""

    name: str = ""
    seconds: int | None = None  # how long it may then stay silent


def examine_engine(model: ModelUnderTest) -> Iterator[Finding]:
    return _in_own_process(_examine, model)


def rehearse_engine(model: ModelUnderTest) -> Iterator[Finding]:
    """Tries all that a load does before it reads weights, if the engine has a way to."""
    if model.plan.engine in REHEARSALS:
        yield from _in_own_process(_rehearse, model)


def _in_own_process(work: Callable[[ModelUnderTest, Connection], None], model: ModelUnderTest) -> Iterator[Finding]:
    with tempfile.TemporaryFile() as output, _started(output) as (process, connection):
        connection.send((work, model))
        step = Step("starts")
        try:
            while step.name:
                if isinstance(message := _receive(connection, process, step.seconds), Finding):
                    yield message
                else:
                    step = message
        except TimeoutError:
            process.send_signal(signal.SIGUSR1)  # for its stack
            time.sleep(_POLL_SECONDS)
            detail = f"a call took over {step.seconds} s{_output_tail(output)}"
            remedy = f"On a slow or busy machine, raise --{model.role}-timeout. Otherwise: {model.remedy()}"
            yield Finding(Status.FAILED, step.name, detail, remedy)
        except (EOFError, ConnectionError):
            code = process.wait()
            how = f"was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            remedy = less_memory(model.plan.dtype) if code == -signal.SIGKILL else model.remedy()
            yield Finding(Status.FAILED, step.name, f"the engine's process {how}{_output_tail(output)}", remedy)


@contextmanager
def _started(output: IO[bytes]) -> Iterator[tuple["subprocess.Popen[bytes]", Connection]]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module.main({theirs.fileno()})"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # It imports what this process does.
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that an engine's own workers can be killed with it
            preexec_fn=ending_with_us(signal.SIGKILL),
        )
    try:
        with ours:
            yield process, ours
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _receive(connection: Connection, process: "subprocess.Popen[bytes]", seconds: int | None) -> Finding | Step:
    started = time.monotonic()
    while not connection.poll(_POLL_SECONDS):
        if process.poll() is not None and not connection.poll():  # A worker that it forked may hold the pipe open.
            raise EOFError
        if seconds and time.monotonic() - started > seconds:
            raise TimeoutError
    message: Finding | Step = connection.recv()
    return message


def _output_tail(output: IO[bytes]) -> str:
    """Python's dump of a stack starts with the innermost call, and any other output ends with what matters."""
    size = os.fstat(output.fileno()).st_size
    text = os.pread(output.fileno(), _LAST_BYTES, max(0, size - _LAST_BYTES)).decode(errors="replace")
    before, _, stack = text.partition("Stack (most recent call first):")
    lines = [line for line in before.splitlines() if line.strip()][-_LAST_LINES:]
    lines += [line for line in stack.splitlines() if line.startswith("  File")][:_LAST_LINES]
    return "".join(f"\n{line}" for line in lines)


def main(descriptor: int) -> None:
    """The engine's process."""
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # The stream handler gets what an engine's workers print, which a failure then quotes.
    logging.getLogger("triton_ssd").handlers = [_Warnings(connection), logging.StreamHandler()]
    work, model = connection.recv()
    work(model, connection)
    connection.send(Step())


def _rehearse(model: ModelUnderTest, connection: Connection) -> None:
    for name, step in REHEARSALS[model.plan.engine](model.plan):
        subject = f"the {model.role} {name}"
        connection.send(Step(subject))
        try:
            detail = step()
        except Exception as error:
            connection.send(model.with_alternative(failure(subject, error)))
            return
        connection.send(Finding(Status.OK, subject, str(detail or "")))


def _examine(model: ModelUnderTest, connection: Connection) -> None:
    started = time.monotonic()
    cores = model.plan.placement.cores
    confine_process(cores.affinity(*cores.all))
    step = Step("loads")
    connection.send(step)
    try:
        engine = model.load(model.plan)
    except Exception as error:
        if isinstance(error, MemoryError) or "memory" in str(error).lower():
            remedy = less_memory(model.plan.dtype)
        else:
            remedy = f"Check that the model's files are whole. If so: {model.remedy()}"
        connection.send(failure(step.name, error, remedy))
        return
    connection.send(Finding(Status.OK, step.name, f"in {time.monotonic() - started:.0f} s"))

    def begin(name: str) -> None:
        nonlocal step
        step = Step(name, model.timeout)
        connection.send(step)

    for finding in run_checks(model, model.trial(engine, on_call=lambda: connection.send(step)), begin):
        connection.send(finding)
    begin("shuts down")
    engine.shutdown()


class _Warnings(logging.Handler):
    """An engine warns when it falls back on a slower way."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send(Finding(Status.WARNING, "the engine says", record.getMessage()))
