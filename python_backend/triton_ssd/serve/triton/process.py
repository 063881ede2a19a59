"""The `tritonserver` process and its stubs, in each of which the Python backend runs one model. All end with ours."""

import ctypes
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

import psutil

from triton_ssd.processes.exits import zombie_exit_code

SHARED_MEMORY = Path("/dev/shm")
_ALLOCATION_HEADER_BYTES = 16
_TESTED_VERSIONS = ("2.51.0",)  # In another Triton, the health flag may lie elsewhere in its private memory.
_PAUSED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_PR_SET_PDEATHSIG = 1
_KILL_SECONDS = 10
_REAP_SECONDS = 2


def ending_with_us(by: signal.Signals = signal.SIGTERM) -> Callable[[], object]:
    """A `preexec_fn`, after which a child gets that signal when the thread that started it ends, even by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, by)


class Stub:
    def __init__(self, process: psutil.Process) -> None:
        self.process = process
        _, model_file, region, _, _, _, _, control_block, *_ = process.cmdline()
        self.model = Path(model_file).parent.parent.name
        self._health_flag = (SHARED_MEMORY / region, int(control_block) + _ALLOCATION_HEADER_BYTES)

    @property
    def alive(self) -> bool:
        return is_alive(self.process)

    @property
    def has_paused_worker(self) -> bool:
        """An idle stub goes on beating, although a process of its engine is stopped."""
        return any(_status(worker) in _PAUSED for worker in self._workers)

    @cached_property
    def _workers(self) -> list[psutil.Process]:
        """The processes that its engine started as it loaded."""
        with suppress(psutil.NoSuchProcess):
            return self.process.children(recursive=True)
        return []

    def mark_healthy_if_paused(self, triton_version: str) -> None:
        """Keep Triton waiting for a stub that SIGSTOP or a debugger holds. Call this several times a second.

        During a call, Triton clears a flag in the stub's shared memory every second, and a thread of the stub sets
        it again. If it stays clear, Triton abandons the call and frees its messages. A stub that then wakes reads
        and answers them all the same, and the whole server aborts. So we set the flag in its place, and a pause is
        only a slow call. It is the first byte of the backend's IPCControlShm.
        """
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            if triton_version in _TESTED_VERSIONS and self.process.status() in _PAUSED:
                region, offset = self._health_flag
                with region.open("r+b") as memory:
                    os.pwrite(memory.fileno(), b"\1", offset)


class TritonProcess:
    def __init__(self, command: list[str], environment: dict[str, str], log: IO[bytes]) -> None:
        """The thread that calls this must outlive the server: Linux signals it when that thread ends."""
        self.name = f"triton_ssd_{secrets.token_hex(8)}"  # of the server, and the start of its shared memory's names
        self.stub_exit_code: int | None = None  # of the latest that `has_dead_stub` saw to have failed
        self._dead_since: dict[int, float] = {}
        self._process = subprocess.Popen(
            [*command, f"--id={self.name}", f"--backend-config=python,shm-region-prefix-name={self.name}_"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for us, and the group can be killed as one.
            preexec_fn=ending_with_us(),
        )
        self.pid = self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def stubs(self) -> dict[str, Stub]:
        """The living stubs by model. Parents come first, so a stub's own fork is not taken for it."""
        stubs: dict[str, Stub] = {}
        for process in self._children(recursive=True):  # The tritonserver on the PATH may be a script.
            with suppress(psutil.NoSuchProcess, ValueError):  # dead, or no stub
                stub = Stub(process)
                stubs.setdefault(stub.model, stub)
        return stubs

    def has_dead_stub(self) -> bool:
        """Triton neither reaps nor restarts one, and waits for ever if it was loading.

        It also runs short commands, which it does reap. So only a child that stays dead counts.
        """
        now = time.monotonic()
        dead = [child.pid for child in self._children(recursive=False) if not is_alive(child)]
        self._dead_since = {pid: self._dead_since.get(pid, now) for pid in dead}
        self.stub_exit_code = next(filter(None, map(zombie_exit_code, dead)), self.stub_exit_code)
        return any(now - since > _REAP_SECONDS for since in self._dead_since.values())

    def stop(self, grace_seconds: float) -> None:
        """It also waits for the guard of an engine's own processes, which ends only when those have freed the GPUs."""
        descendants = self._children(recursive=True)  # These include MPI's processes, which leave the session.
        try:
            if grace_seconds:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace_seconds)
        finally:  # also after a second Ctrl-C
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            for region in SHARED_MEMORY.glob(f"{self.name}_*"):
                region.unlink(missing_ok=True)
            deadline = time.monotonic() + _KILL_SECONDS
            while any(map(is_alive, descendants + self._session())) and time.monotonic() < deadline:
                time.sleep(0.02)

    def _session(self) -> list[psutil.Process]:
        """The processes that Triton has started, also those whose parent has died."""
        members = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.NoSuchProcess):
                if os.getsid(pid) == self.pid:
                    members.append(psutil.Process(pid))
        return members

    def _children(self, recursive: bool) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children(recursive) if self.exit_code is None else []
        except psutil.NoSuchProcess:
            return []


def is_alive(process: psutil.Process) -> bool:
    return _status(process) != psutil.STATUS_ZOMBIE


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
