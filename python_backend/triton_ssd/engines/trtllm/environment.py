"""Imports TensorRT-LLM for a model's GPUs, and tries whether MPI can start its workers.

It has no argument for its GPUs. It spawns one MPI worker for each, and those inherit our environment.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from importlib import import_module
from types import ModuleType

from triton_ssd.engines.external.support import visible_devices
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm.support import IMAGE
from triton_ssd.errors import StartupError

# What a launcher such as mpirun says about the job that the server is in. Our workers are a job of their own.
_MPI_JOB = (
    "OMPI_COMM_WORLD_",
    "OMPI_UNIVERSE_",
    "OMPI_FIRST_",
    "OMPI_APP_",
    "OMPI_MCA_orte_",
    "ORTE_",
    "PMI_",
    "PMIX_",
)
_MPI_SETTINGS = ("PMIX_MCA_", "PMIX_INSTALL_PREFIX")
# Open MPI would want a physical core for each worker and one for us, and pin every model's first worker to the same.
_MPI_PLACEMENT = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_hwloc_base_binding_policy": "none"}
# A worker imports it as it loads, and with it packages that `import tensorrt_llm` does without, such as openai.
_WORKER_MODULE = "tensorrt_llm._torch.pyexecutor.py_executor_creator"
_IDLE_WORKER = "from mpi4py import MPI; MPI.Comm.Get_parent().Disconnect()"
_SPAWN_SECONDS = 120

_claimed: list[int] = []


def import_trtllm(gpus: tuple[int, ...]) -> None:
    """The import starts CUDA and MPI, so these stay its GPUs for the rest of the process."""
    _claim(gpus)
    try:
        import_module("tensorrt_llm")
        import_module(_WORKER_MODULE)
    except (ImportError, OSError, RuntimeError) as error:  # It needs CUDA's and MPI's libraries, and its own torch.
        raise StartupError(
            f"The package tensorrt_llm is installed, but cannot be imported: {error!s:.300}",
            f"Use the GPU image, which is built on {IMAGE}.",
        ) from error


def import_loader(plan: EnginePlan) -> ModuleType:
    import_trtllm(plan.placement.gpus)
    return import_module("triton_ssd.engines.trtllm.loading")


def rehearse(plan: EnginePlan) -> Iterator[tuple[str, Callable[[], object]]]:
    def imports() -> None:
        import_loader(plan)

    yield "imports TensorRT-LLM", imports
    yield "starts MPI workers", lambda: try_workers(len(plan.placement.gpus))


def try_workers(count: int) -> None:
    """Spawns that many idle workers, since TensorRT-LLM would wait for ever for workers that MPI cannot start."""
    from tensorrt_llm import mpi_comm

    def spawn() -> None:
        try:
            done.set_result(mpi_comm().Spawn(sys.executable, ["-P", "-c", _IDLE_WORKER], count).Disconnect())
        except Exception as error:
            done.set_exception(error)

    done: Future[None] = Future()
    threading.Thread(target=spawn, daemon=True).start()  # `Spawn` never returns if a process dies as it starts.
    try:
        done.result(_SPAWN_SECONDS)
    except Exception as error:
        cause = str(error) or f"none had answered after {_SPAWN_SECONDS} s"
        raise StartupError(
            f"MPI cannot start TensorRT-LLM's workers: {cause:.300}",
            "Its own output says why, in the server's log. Check the OMPI_MCA_ variables, and start without mpirun.",
        ) from error


def _claim(gpus: tuple[int, ...]) -> None:
    if _claimed:
        if tuple(_claimed) != gpus:
            raise StartupError(
                f"This process has started TensorRT-LLM on the GPUs {_claimed}, and cannot move it to {list(gpus)}.",
                "Load each model in a process of its own.",
            )
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices(gpus)
    for name in list(os.environ):
        if name.startswith(_MPI_JOB) and not name.startswith(_MPI_SETTINGS):
            del os.environ[name]
    os.environ.update(_MPI_PLACEMENT)
    _claimed.extend(gpus)
