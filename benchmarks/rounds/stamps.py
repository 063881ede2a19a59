"""Notes when functions run, in any process, by the clock that all share. vLLM's interpreter imports this too."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

VARIABLE = "STAND_IN_STAMPS"  # a folder
ENDS = "ends"  # a named pipe in it. As a step ends, it gets a line with the time at which that began.


class Span(NamedTuple):
    name: str
    start: float
    end: float

    @property
    def seconds(self):
        return self.end - self.start


spans = []


def stamp(owner, method, name, saves=False):
    """If it `saves`, the spans so far are written before it starts."""
    function = getattr(owner, method)

    def stamped(*arguments, **options):
        if saves:
            save()
        start = time.perf_counter()
        result = function(*arguments, **options)
        end = time.perf_counter()
        spans.append((name, start, end))
        return result

    setattr(owner, method, stamped)


def save():
    with Path(os.environ[VARIABLE], str(os.getpid())).open("a") as file:
        file.writelines(f"{json.dumps(span)}\n" for span in spans)
    spans.clear()


def saved(folder):
    """The spans of each process."""
    return [[Span(*json.loads(line)) for line in file.read_text().splitlines()] for file in Path(folder).glob("[0-9]*")]


def stamp_vllm():
    """The spans are saved within vLLM's step, and so in none of the times that are reported."""
    from vllm.distributed import GroupCoordinator
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    from tests.support.host_sampler import HostSampler
    from triton_ssd.engines.external.worker import Leader
    from triton_ssd.engines.vllm import core, hooks

    stamp(core.Core, "step", "our step")
    stamp(EngineCore, "step", "vLLM's step")
    stamp(Scheduler, "schedule", "schedule", saves=True)
    stamp(Leader, "send", "report")
    stamp(hooks._Rank, "begin", "begin", saves=True)
    stamp(hooks._Rank, "sample", "sample")
    stamp(HostSampler, "pick", "kernels")
    stamp(GroupCoordinator, "broadcast_object", "broadcast")
    step, ends = core.Core.step, os.open(Path(os.environ[VARIABLE], ENDS), os.O_WRONLY)

    def step_and_tell(*arguments):
        stepped = step(*arguments)
        os.write(ends, f"{spans[-1][1]}\n".encode())
        return stepped

    core.Core.step = step_and_tell
