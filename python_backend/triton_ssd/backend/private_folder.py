"""A folder that only the models of one server share. It holds their secret and the stop flag.

Triton lets any client call any model, so draft, target and postprocessing refuse a call made without the secret.
"""

import fcntl
import json
import mmap
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from triton_ssd.errors import StartupError
from triton_ssd.processes.guard import stat_fields
from triton_ssd.speculation.stop_flag import STOP_FLAG_BYTES, StopFlag

SECRET_BYTES = 32

Value = TypeVar("Value", int, str)


class PrivateFolder:
    def __init__(self) -> None:
        # Every stub is a child of the server, so this name needs no setting, even under a stock tritonserver.
        # A container that restarts gives its server the same pid again, and must not find what was agreed before.
        server = os.getppid()
        self._path = Path(tempfile.gettempdir(), f"triton-ssd-{os.getuid()}-{server}-{_start_ticks(server)}")
        self._path.mkdir(mode=0o700, exist_ok=True)
        status = self._path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise StartupError(f"{self._path} is not private to this user.", "Remove it, or set TMPDIR.")
        self._user = self._path / f"{os.getpid()}.user"
        self._user.touch()
        with (self._path / "shared").open("a+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # Models load at the same time, and the first one writes.
            if os.fstat(file.fileno()).st_size == 0:
                os.write(file.fileno(), secrets.token_bytes(SECRET_BYTES) + bytes(STOP_FLAG_BYTES))
            shared = memoryview(mmap.mmap(file.fileno(), 0))
            fcntl.lockf(file, fcntl.LOCK_UN)
        self.secret, self.stop_flag = bytes(shared[:SECRET_BYTES]), StopFlag(shared[SECRET_BYTES:])

    def agree(self, name: str, find: Callable[[], list[Value]]) -> list[Value]:
        """What the first model to ask has found. The others wait for it."""
        with (self._path / name).open("a+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_size == 0:
                json.dump(find(), file)
            file.seek(0)
            return list(json.load(file))

    def leave(self) -> None:
        """Models can be reloaded one at a time, so only the last to go removes the folder."""
        self._user.unlink(missing_ok=True)
        if not any(self._path.glob("*.user")):
            shutil.rmtree(self._path, ignore_errors=True)


def _start_ticks(pid: int) -> int:
    """They count from the boot. psutil goes by the wall clock, which may be set between the loads of two models."""
    return int(stat_fields(pid)[19])
