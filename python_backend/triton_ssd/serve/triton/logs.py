"""The log file that Triton, the models and the front door all write to."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from platformdirs import user_log_path

from triton_ssd.engines.planning.devices import has_gpu_driver
from triton_ssd.processes.log_lines import DOOR, LogLine, marked, parse_line

_KEPT_LOGS = 20
MAX_LOG_BYTES = 2**26
_SIGNS_OF_ERROR = "error while loading|not found|unrecognized option|Fatal Python error|LLVM ERROR|terminate called"
_TRITON_ERROR = re.compile(rf"^(?:E\d{{4}} [^\]]*\] |[Ee]rror: |(?![IW]\d{{4}} )(?=.*(?:{_SIGNS_OF_ERROR})))(.*)")
_ABOUT_GPUS = re.compile(r"CUDA|NVML|DCGM|GPU|pinned", re.IGNORECASE)
_KEPT_ERRORS = 3

Report = Callable[[LogLine], None]


class ServerLog:
    def __init__(self) -> None:
        self._file = _new_log_file()
        self.path = Path(self._file.name)
        # Everyone writes through this, since another server may remove the file's name while this one runs.
        self.writer = self.path.open("ab", buffering=0)
        self._rest = b""
        self._has_gpu = has_gpu_driver()
        self.triton_errors: list[str] = []  # the first few that have been read

    def new_lines(self) -> list[LogLine]:
        *whole, self._rest = (self._rest + self._read()).split(b"\n")
        lines = [parse_line(line.decode(errors="replace")) for line in whole]
        new = [match[1][:300] for line in lines if not line.model and (match := _TRITON_ERROR.match(line.text))]
        # Without a GPU, Triton always complains of CUDA. With one, such errors count, but crowd out no others.
        about_gpus = [error for error in self.triton_errors + new if self._has_gpu and _is_about_gpus(error)]
        others = [error for error in self.triton_errors + new if not _is_about_gpus(error)]
        self.triton_errors = others[:_KEPT_ERRORS] + about_gpus[:_KEPT_ERRORS]
        return lines

    def write(self, level: int, text: str) -> None:
        """Adds a line of the front door's. A full disk must not fail the request that it tells of."""
        with suppress(OSError):
            self.writer.write(f"{marked(level, DOOR, text)}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        """An empty log is removed, so that starts which fail early do not push out the logs that tell something."""
        if not os.fstat(self._file.fileno()).st_size:
            self.path.unlink(missing_ok=True)
        self.writer.close()
        self._file.close()

    def _read(self) -> bytes:
        """A full log is copied aside and emptied, because Triton and its stubs keep appending to the same file."""
        data = self._file.read()
        if self._file.tell() > MAX_LOG_BYTES:
            # If the copy fails, as on a full disk, emptying the log matters all the more.
            with suppress(OSError), self.path.with_suffix(".old.log").open("wb") as old:
                read = self._file.tell()
                self._file.seek(0)
                shutil.copyfileobj(self._file, old)
                self._file.seek(read)
                data += self._file.read()  # what came in during the copy
            self._file.truncate(0)
            self._file.seek(0)
        return data


def _is_about_gpus(error: str) -> bool:
    """A path or a flag that the error quotes may have any name, such as /envs/cuda12."""
    return any(_ABOUT_GPUS.search(word) for word in error.split() if "/" not in word and "--" not in word)


def _new_log_file() -> IO[bytes]:
    prefix = time.strftime("triton-%Y%m%d-%H%M%S-")
    try:
        folder = user_log_path("triton-ssd", ensure_exists=True)
        for old in sorted(folder.glob("triton-*.log"), key=lambda log: log.stat().st_mtime)[:-_KEPT_LOGS]:
            old.unlink()
        return tempfile.NamedTemporaryFile(prefix=prefix, suffix=".log", dir=folder, delete=False)
    except OSError:  # no home to write to
        return tempfile.NamedTemporaryFile(prefix=prefix, suffix=".log", delete=False)
