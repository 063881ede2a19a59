"""How a process ended, in words."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from triton_ssd.processes.guard import stat_fields

_VMSTAT = Path("/proc/vmstat")
_RECENT_SECONDS = 10
_EXIT_CODE_FIELD = 49  # in /proc/PID/stat, after the process's name


def zombie_exit_code(pid: int) -> int | None:
    """The code of a process that its parent has not waited for. As in `subprocess`, a signal is negative."""
    with suppress(OSError, IndexError, ValueError):
        fields = stat_fields(pid)
        if fields[0] == b"Z":
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD]))
    return None


class Exits:
    """SIGKILL alone is no sign of a lack of memory. The kernel's count of its own kills is."""

    def __init__(self) -> None:
        self._kills, self._last_kill = _oom_kills(), -float("inf")

    def watch(self) -> None:
        """Call this every few seconds at least."""
        if (kills := _oom_kills()) != self._kills:
            self._kills, self._last_kill = kills, time.monotonic()

    def explain(self, code: int | None) -> list[str]:
        """A sentence, and then a remedy if there is one."""
        if code is None:
            return []
        if code >= 0:
            return [f"It exited with code {code}."]
        self.watch()
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        if code == -signal.SIGKILL and time.monotonic() - self._last_kill < _RECENT_SECONDS:
            remedy = "Free some memory, lower --kv-memory, or choose smaller models."
            return [f"It was ended by {name}, just as the kernel killed a process for lack of memory.", remedy]
        return [f"It was ended by {name}."]


def _oom_kills() -> list[str]:
    with suppress(OSError):
        return re.findall(r"^oom_kill (\d+)$", _VMSTAT.read_text(), re.MULTILINE)
    return []
