"""The `tritonserver` process and its stubs, which must all end with ours."""

import ctypes
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import psutil

from triton_ssd.processes.exits import zombie_exit_code
from triton_ssd.serve.triton.stubs import SHARED_MEMORY, Stub, find_stubs, is_alive

_PR_SET_PDEATHSIG = 1
_KILL_SECONDS = 10
_REAP_SECONDS = 2


def ending_with_us(by: signal.Signals = signal.SIGTERM) -> Callable[[], object]:
    """A `preexec_fn`, after which a child gets that signal when the thread that started it ends, even by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, by)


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

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def stubs(self) -> dict[str, Stub]:
        return find_stubs(self._children(recursive=True))  # The tritonserver on the PATH may be a script.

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
