"""The limits that a container or systemd sets on this process, in cgroup version 1 or 2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit() -> int | None:
    """In bytes."""
    return min((limit for (limit,) in _read("memory.max", "memory.limit_in_bytes")), default=None)


def core_quota() -> int | None:
    """CPU time, in whole cores."""
    quotas = _read("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((math.ceil(quota / period) for quota, period in quotas if quota > 0), default=None)


def _read(version_2_file: str, *version_1_files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our group and for each above it that sets them."""
    for line in _OWN.read_text().splitlines() if _OWN.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        files = version_1_files if controllers else (version_2_file,)
        for folder in (_ROOT / controllers / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # another controller, or "max"
                yield [int(number) for file in files for number in (folder / file).read_text().split()]
