"""Runs another program with its output in a log, and leaves none of its processes behind."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from triton_ssd.serve.triton.process import ending_with_us, is_alive

_POLL_SECONDS = 0.1
_LISTING_SECONDS = 0.5  # Listing processes takes time from what is measured.
_KILL_SECONDS = 10
_OUR_PYTHON = ("PYTHONPATH", "PYTHONHOME")  # would mix our packages with its own
_SIGN_OF_ERROR = re.compile(r"error|exception|failed", re.IGNORECASE)


class ProgramError(Exception):
    """The message is the line of its log that says most."""


@dataclass(frozen=True)
class Program:
    command: Sequence[str | Path]
    log: Path
    folder: Path | None = None  # to run it in
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, wait: Callable[[], object] = lambda: time.sleep(_POLL_SECONDS)) -> None:
        """`wait` is called again and again until the program ends. It may raise, to end it early."""
        with tempfile.TemporaryDirectory(prefix="triton-ssd-") as scratch:
            process = self._start(scratch)
            processes: set[psutil.Process] = {process}  # An orphan cannot be traced, so we keep track of them.
            try:
                due = 0.0
                while process.poll() is None:
                    if time.monotonic() > due:
                        processes = _with_descendants(processes)
                        due = time.monotonic() + _LISTING_SECONDS
                    wait()
            finally:
                _kill(processes)
                process.wait()
        if process.returncode < 0:
            raise ProgramError(f"it was ended by signal {-process.returncode}.")
        if process.returncode:
            raise ProgramError(last_complaint(self.log))

    def _start(self, scratch: str) -> psutil.Popen:
        inherited = {name: value for name, value in os.environ.items() if name not in _OUR_PYTHON}
        with self.log.open("ab") as output:
            return psutil.Popen(
                self.command,
                cwd=self.folder,
                env={**inherited, "TMPDIR": scratch, **self.variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for us.
                preexec_fn=ending_with_us(),
            )


def last_complaint(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or ["it gave no reason."]
    return next(filter(_SIGN_OF_ERROR.search, reversed(lines)), lines[-1]).strip()[:300]


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    living = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            living |= {process, *process.children(recursive=True)}
    return living


def _kill(processes: set[psutil.Process]) -> None:
    """Kills them one by one, because Model Analyzer gives perf_analyzer a session of its own."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()  # so that it starts no other
    processes = _with_descendants(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _KILL_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
