"""Stubs: the processes in which Triton's Python backend runs the models, one in each."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from triton_ssd.processes.exits import zombie_exit_code

SHARED_MEMORY = Path("/dev/shm")
_ALLOCATION_HEADER_BYTES = 16
_TESTED_VERSIONS = ("2.51.0",)  # In another Triton, the health flag may lie elsewhere in its private memory.
_PAUSED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Stub:
    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        _, model_file, region, _, _, _, _, control_block, *_ = process.cmdline()
        self.model = Path(model_file).parent.parent.name
        self._health_flag = (SHARED_MEMORY / region, int(control_block) + _ALLOCATION_HEADER_BYTES)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return is_alive(self._process)

    @property
    def exit_code(self) -> int | None:
        return zombie_exit_code(self.pid)

    @property
    def has_paused_worker(self) -> bool:
        """An idle stub goes on beating, although a process of its engine is stopped."""
        return any(_status(worker) in _PAUSED for worker in self._workers)

    @cached_property
    def _workers(self) -> list[psutil.Process]:
        """The processes that its engine started as it loaded."""
        with suppress(psutil.NoSuchProcess):
            return self._process.children(recursive=True)
        return []

    def mark_healthy_if_paused(self, triton_version: str) -> None:
        """Keep Triton waiting for a stub that SIGSTOP or a debugger holds. Call this several times a second.

        During a call, Triton clears a flag in the stub's shared memory every second, and a thread of the stub sets
        it again. If it stays clear, Triton abandons the call and frees its messages. A stub that then wakes reads
        and answers them all the same, and the whole server aborts. So we set the flag in its place, and a pause is
        only a slow call. It is the first byte of the backend's IPCControlShm.
        """
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            if triton_version in _TESTED_VERSIONS and self._process.status() in _PAUSED:
                region, offset = self._health_flag
                with region.open("r+b") as memory:
                    os.pwrite(memory.fileno(), b"\1", offset)


def find_stubs(descendants: list[psutil.Process]) -> dict[str, Stub]:
    """The living stubs by model. Parents come first in `descendants`, so a stub's own fork is not taken for it."""
    stubs: dict[str, Stub] = {}
    for process in descendants:
        with suppress(psutil.NoSuchProcess, ValueError):  # dead, or no stub
            stub = Stub(process)
            stubs.setdefault(stub.model, stub)
    return stubs


def is_alive(process: psutil.Process) -> bool:
    return _status(process) != psutil.STATUS_ZOMBIE


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE
