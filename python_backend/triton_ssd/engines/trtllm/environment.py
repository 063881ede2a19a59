"""TensorRT-LLM has no argument for its GPUs. It starts its workers through MPI, and they inherit our environment."""

import os
from importlib import import_module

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
_MPI_SETTINGS = "PMIX_MCA_"

_claimed: list[int] = []


def import_trtllm(gpus: tuple[int, ...]) -> None:
    """The import starts CUDA and MPI, so these are its GPUs for the rest of the process."""
    _claim(gpus)
    try:
        import_module("tensorrt_llm")
    except (ImportError, OSError, RuntimeError) as error:  # It needs CUDA's and MPI's libraries, and its own torch.
        raise StartupError(
            f"The package tensorrt_llm is installed, but cannot be imported: {error!s:.300}",
            f"Use the GPU image, which is built on {IMAGE}.",
        ) from error


def _claim(gpus: tuple[int, ...]) -> None:
    if _claimed:
        if tuple(_claimed) != gpus:
            raise StartupError(
                f"This process has started TensorRT-LLM on the GPUs {_claimed}, and cannot move it to {list(gpus)}.",
                "Load each model in a process of its own.",
            )
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # Our indices count within it.
    names = [visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    for name in list(os.environ):
        if name.startswith(_MPI_JOB) and not name.startswith(_MPI_SETTINGS):
            del os.environ[name]
    _claimed.extend(gpus)
