"""A small process that clears up after a group of others, also when their owner dies by SIGKILL.

It runs this file as a script, with the standard library alone, and needs nothing of a process that hangs or is stopped.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from glob import glob
from pathlib import Path

_KILL_SECONDS = 30  # A process that holds much of a GPU's memory takes long to end.
_POLL_SECONDS = 0.02
# This process of Python's removes the shared memory and the semaphores of the others once they are gone, and then ends.
_TRACKER = b"multiprocessing.resource_tracker"


class Guard:
    """It acts once it is released, or its owner dies. The group then has `grace_seconds` to end by itself."""

    def __init__(self, folder: str, grace_seconds: float = 0) -> None:
        """The folder is removed after the group."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).resolve(), Path(folder).absolute(), str(grace_seconds)],
            cwd=folder,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,  # What kills the owner's group must spare it.
        )
        self.short_folder = f"/proc/{self._process.pid}/cwd"  # a name in ASCII, which leaves room in a socket's path

    def watch(self, group: int, *patterns: str) -> None:
        """Files that match the patterns are removed too."""
        self._send(json.dumps([group, patterns]))

    def release(self) -> None:
        self._send("")

    def close(self) -> None:
        """Returns when all is gone."""
        self.release()
        self._process.communicate()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # The guard has done its work and ended.
            self._process.stdin.write(f"{line}\n".encode())


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the process's name, which may hold any character. The first is its state."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _members(group: int) -> list[int]:
    members = []
    for pid in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):
            # A process that is ending shows as a zombie while its other threads still hold its memory.
            fields = stat_fields(pid)
            state, its_group, threads = fields[0], int(fields[2]), int(fields[17])
            if its_group == group and (state != b"Z" or threads > 1):
                members.append(pid)
    return members


def _end(group: int, grace_seconds: float) -> None:
    kill_at = time.monotonic() + grace_seconds
    while (members := _members(group)) and time.monotonic() < kill_at + _KILL_SECONDS:
        if time.monotonic() >= kill_at:
            for pid in members:
                with suppress(OSError):
                    is_tracker = _TRACKER in Path(f"/proc/{pid}/cmdline").read_bytes()
                    os.kill(pid, signal.SIGCONT if is_tracker else signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def main(folder: str, grace_seconds: float) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # A service manager sends them to every process.
        signal.signal(number, signal.SIG_IGN)
    if order := sys.stdin.readline().strip():
        group, patterns = json.loads(order)
        sys.stdin.readline()
        _end(group, grace_seconds)
        for pattern in patterns:
            for file in glob(pattern):  # noqa: PTH207
                Path(file).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
