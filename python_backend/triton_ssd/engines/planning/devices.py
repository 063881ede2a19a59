"""Where each model runs, and how it borrows the other's cores while that one is idle."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from triton_ssd.errors import StartupError
from triton_ssd.processes.cgroups import core_quota

_DEVICE = re.compile(r"(cpu|cuda)(?::(\d{1,4}(?:-\d{1,4})?(?:,\d{1,4}(?:-\d{1,4})?)*))?")
_DRAFT_SHARE = 4  # Left to choose, the draft gets one core in this many.

_other_is_idle = ContextVar("other_is_idle", default=True)


@dataclass(frozen=True)
class Device:
    kind: str
    indices: tuple[int, ...] = ()  # cores or GPUs; none means any

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _DEVICE.fullmatch(text.replace(" ", "").lower())
        spans = [span.split("-") for span in match[2].split(",")] if match and match[2] else []
        ranges = [range(int(span[0]), int(span[-1]) + 1) for span in spans]
        if not match or not all(ranges):
            raise ValueError("expected a device such as cpu, cpu:0-3, cpu:0,2 or cuda:0")
        return cls(match[1], tuple(sorted({index for indices in ranges for index in indices})))


@dataclass(frozen=True)
class Cores:
    own: tuple[int, ...]
    borrowed: tuple[int, ...] = ()  # the other model's, to be used only while it is idle
    # Under a CPU quota, the cores above only count threads, which may run on any of these. If they were pinned, the
    # servers of all containers on a host would crowd onto its first cores.
    roaming: tuple[int, ...] = ()

    @property
    def all(self) -> tuple[int, ...]:
        return self.own + self.borrowed

    @property
    def usable(self) -> tuple[int, ...]:
        return self.all if _other_is_idle.get() else self.own

    def affinity(self, *cores: int) -> set[int]:
        return set(self.roaming or cores)


@dataclass(frozen=True)
class Placement:
    cores: Cores
    gpu: int | None = None
    further_gpus: tuple[int, ...] = ()  # for tensor parallelism

    @property
    def gpus(self) -> tuple[int, ...]:
        return () if self.gpu is None else (self.gpu, *self.further_gpus)

    @property
    def torch_device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def __str__(self) -> str:
        return f"{'cuda' if self.gpus else 'cpu'}:{','.join(map(str, self.gpus or self.cores.own))}"


@dataclass(frozen=True)
class Machine:
    cores: tuple[int, ...]  # that this process may run on
    gpus: int = 0
    core_quota: int | None = None  # a container's limit on CPU time, in cores

    @classmethod
    def detect(cls) -> Self:
        return cls(tuple(sorted(os.sched_getaffinity(0), key=_physical_core)), _count_gpus(), core_quota())

    def place(self, target: Device | None, draft: Device | None, has_draft: bool) -> tuple[Placement, Placement]:
        """Keep to the devices that were named, and choose the rest."""
        target = target or Device("cuda" if self.gpus else "cpu")
        if not has_draft:
            draft = Device("none")  # Its kind differs from the target's, so it takes nothing from it.
        draft = draft or Device(target.kind)
        for device in (target, draft):
            self._check(device)
        if target == draft == Device("cpu"):
            return self._share_cores()
        first = self._place(target, taken=draft.indices if draft.kind == target.kind else ())
        taken = first.gpus or first.cores.own
        return first, self._place(draft, taken if draft.kind == target.kind else ())

    def _share_cores(self) -> tuple[Placement, Placement]:
        chosen = self._within_quota(self.cores)
        if len(chosen.own) == 1:
            return Placement(chosen), Placement(chosen)
        split = len(chosen.own) - max(1, len(chosen.own) // _DRAFT_SHARE)
        target, draft = chosen.own[:split], chosen.own[split:]
        return Placement(Cores(target, draft, chosen.roaming)), Placement(Cores(draft, target, chosen.roaming))

    def _place(self, device: Device, taken: Collection[int]) -> Placement:
        present = self._present(device)
        free = tuple(index for index in present if index not in taken) or present
        if device.kind == "cuda":
            return Placement(self._within_quota(self.cores), (device.indices or free)[0], device.indices[1:])
        return Placement(Cores(device.indices) if device.indices else self._within_quota(free))

    def _within_quota(self, cores: tuple[int, ...]) -> Cores:
        counted = cores[: self.core_quota]
        return Cores(counted, roaming=cores if counted != cores else ())

    def _present(self, device: Device) -> tuple[int, ...]:
        return tuple(range(self.gpus)) if device.kind == "cuda" else self.cores

    def _check(self, device: Device) -> None:
        present = self._present(device)
        if not present:
            raise StartupError(
                "A cuda device was asked for, but torch finds no GPU.", "Leave the device out, or use cpu."
            )
        if absent := [index for index in device.indices if index not in present]:
            raise StartupError(
                f"{device.kind}:{absent[0]} is not available to this process.",
                f"Choose from {device.kind}:{','.join(map(str, present))}.",
            )


@contextmanager
def other_model(*, idle: bool) -> Iterator[None]:
    """Says for the passes within whether the other model is idle. Outside of any such block, it is."""
    token = _other_is_idle.set(idle)
    try:
        yield
    finally:
        _other_is_idle.reset(token)


@contextmanager
def pinned(cores: Collection[int]) -> Iterator[None]:
    previous = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous)


def confine_process(cores: Collection[int]) -> None:
    """Keep every thread of this process, and those that they start, on these cores."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def has_gpu_driver() -> bool:
    return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))  # Linux, WSL2


def _count_gpus() -> int:
    if not has_gpu_driver():
        return 0  # This saves importing torch.
    import torch

    return torch.cuda.device_count()


def _physical_core(core: int) -> tuple[int, int]:
    """Sorts the hardware threads of one core next to each other, so that they go to the same model."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    numbers = re.findall(r"\d+", siblings.read_text()) if siblings.exists() else []
    return min(map(int, numbers), default=core), core
