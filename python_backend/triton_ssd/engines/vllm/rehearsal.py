"""All that a load does before it reads weights. Run as a program, it only imports, which needs no GPU."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.vllm.arguments import engine_arguments
from triton_ssd.engines.vllm.installation import check_installation, find_python
from triton_ssd.engines.vllm.messages import Configure, Inspect, Installed
from triton_ssd.engines.vllm.process import MORE_SHARED_MEMORY, NEWER_DRIVER, Child
from triton_ssd.errors import StartupError

_SHARED_MEMORY = Path("/dev/shm")
_QUEUE_BYTES = 240 << 20  # A worker's queue has 10 chunks of 24 MiB. vLLM wants them free, and touches few.


def rehearse(plan: EnginePlan) -> Iterator[tuple[str, Callable[[], str]]]:
    assert plan.interpreter
    python, gpus = plan.interpreter, plan.placement.gpus
    with closing(Child(python, gpus)) as child:
        installed = cache(partial(child.prepare, Inspect()))
        yield "imports vLLM", lambda: _describe(python, installed())
        yield "sees its GPUs in vLLM's interpreter", lambda: _check_gpus(installed(), len(gpus))
        if len(gpus) > 1:
            yield "has shared memory for vLLM's queues", _check_shared_memory
        if all(file.is_file() for file in plan.checkpoint.weight_files):  # vLLM may read their headers for this.
            yield "has a model and options that vLLM takes", lambda: child.prepare(Configure(engine_arguments(plan)))


def _describe(python: Path, installed: Installed) -> str:
    return f"{installed.vllm} in {python}, with torch {installed.torch}"


def _check_gpus(installed: Installed, wanted: int) -> str:
    built = f"torch is built for CUDA {installed.cuda}" if installed.cuda else "torch is built without CUDA"
    driver = installed.drivers_cuda
    supported = f"the driver has CUDA {driver[0]}.{driver[1]}" if driver else "there is no driver"
    versions = f"{built}, and {supported}"
    if installed.gpus >= wanted:
        return f"{installed.gpus}; {versions}"
    remedy = "Check CUDA_VISIBLE_DEVICES and VLLM_TARGET_DEVICE, give a container `--gpus all`, or reinstall vLLM."
    if installed.cuda and driver and driver[0] < int(installed.cuda.partition(".")[0]):
        remedy = NEWER_DRIVER
    raise StartupError(f"vLLM can use {installed.gpus} of its {wanted} GPUs: {versions}.", remedy)


def _check_shared_memory() -> str:
    free = shutil.disk_usage(_SHARED_MEMORY).free
    detail = f"{free >> 20} MiB are free in {_SHARED_MEMORY}"
    if free < _QUEUE_BYTES:
        raise StartupError(f"{detail}, and vLLM needs {_QUEUE_BYTES >> 20} MiB for several GPUs.", MORE_SHARED_MEMORY)
    return detail


def _import(python: Path) -> str:
    check_installation(python)
    with closing(Child(python, gpus=())) as child:
        return _describe(python, child.prepare(Inspect()))


if __name__ == "__main__":  # the last step of an image's build
    try:
        print(f"vLLM {_import(find_python(None))}")
    except StartupError as error:
        sys.exit(f"error: {error}")
