"""The software and the machine, whatever the models."""

import errno
import math
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

import psutil
from llvmlite import binding
from packaging.requirements import Requirement

from triton_ssd.config.preparation import check_temporary_folder
from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.doctor.findings import Finding, Status, guarded
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.planning.devices import Device, Machine
from triton_ssd.errors import StartupError
from triton_ssd.processes.cgroups import memory_limit
from triton_ssd.serve.ports import PORTS, listen
from triton_ssd.serve.triton.process import SHARED_MEMORY
from triton_ssd.serve.triton.runtime import find_runtime

_BUNDLED_SERVER = "nvidia-pytriton"  # which a tritonserver on the PATH replaces
_OPTIONAL_PACKAGES = (_BUNDLED_SERVER, "triton", "tensorrt-llm")
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OMP_WAIT_POLICY"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "TMPDIR"),
    *("TRITON_SSD_VLLM_PYTHON", "VLLM_TARGET_DEVICE", "VLLM_WORKER_MULTIPROC_METHOD"),
)
_PRIVATE_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HTTPS_PROXY", "https_proxy")  # Only that they are set is shown.
_GPU_FIELDS = "index,name,compute_cap,memory.free,memory.total,driver_version"
_DRIVER_SECONDS = 30
_LEAST_SHARED_BYTES = 2**25  # Each model starts with 1 MiB, and grows with the requests that it holds.
_PARALLEL_SHARED_BYTES = 2**29  # for each GPU of a model on several, whose ranks talk through it too


def software(settings: Settings) -> Iterator[Finding]:
    yield Finding(Status.OK, "system", f"{platform.platform()}, Python {platform.python_version()}")
    yield from guarded("packages", _packages())
    yield from guarded("tritonserver", _server_program())
    shown = settings.given() | ({"api_key": "(set)"} if settings.api_key else {})
    given = [f"--{flag_name(name)} {value}" for name, value in shown.items()]
    yield Finding(Status.OK, "settings", " ".join(given) or "the defaults")
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    variables += [f"{name} is set" for name in _PRIVATE_VARIABLES if name in os.environ]
    yield Finding(Status.OK, "environment", ", ".join(variables) or "nothing of note")


def machine(settings: Settings) -> Iterator[Finding]:
    yield from guarded("processor", _processor())
    yield from guarded("GPUs", _gpus())
    yield from guarded("memory", _memory())
    yield from guarded("shared memory", _shared_memory(settings))
    yield from guarded("temporary folder", _temporary_folder())
    yield from guarded("ports", _ports(settings))


def _packages() -> Iterator[Finding]:
    listed = map(Requirement, metadata.requires("triton-ssd") or ()) if _version("triton-ssd") else ()
    applying = (each for each in listed if not each.marker or each.marker.evaluate({"extra": ""}))
    needed = [each for each in applying if each.name != _BUNDLED_SERVER]
    versions = {name: _version(name) for name in ("triton-ssd", *(each.name for each in needed), *_OPTIONAL_PACKAGES)}
    yield Finding(Status.OK, "packages", ", ".join(f"{name} {found}" for name, found in versions.items() if found))
    if not needed:
        yield Finding(Status.SKIPPED, "requirements", "triton-ssd runs from its source, without being installed")
    for each in needed:
        remedy = f"Run `pip install '{each.name}{each.specifier}'`."
        if (found := versions[each.name]) is None:
            yield Finding(Status.FAILED, each.name, "it is not installed", remedy)
        elif not each.specifier.contains(found, prereleases=True):
            yield Finding(Status.WARNING, each.name, f"{found} is outside {each.specifier}", remedy)


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _server_program() -> Iterator[Finding]:
    runtime = find_runtime()
    yield Finding(Status.OK, "tritonserver", f"that of {_BUNDLED_SERVER}" if runtime.bundle else str(runtime.program))


def _processor() -> Iterator[Finding]:
    found = Machine.detect()
    quota = f" under a quota of {found.core_quota}" if found.core_quota else ""
    kernels = next(iter(instruction_sets()), "none")
    detail = f"{binding.get_host_cpu_name()}, {len(found.cores)} cores{quota}, kernels: {kernels}"
    yield Finding(Status.OK, "processor", detail)


def _gpus() -> Iterator[Finding]:
    """The driver's view is taken from nvidia-smi, so that this process holds no memory on any GPU."""
    seen = Machine.detect().gpus
    listed = []
    if program := shutil.which("nvidia-smi"):
        query = [program, f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_DRIVER_SECONDS, check=False)
        if answer.returncode:
            remedy = "Reinstall NVIDIA's driver and reboot. Give a container `--gpus all`."
            yield Finding(Status.WARNING, "nvidia-smi", (answer.stdout + answer.stderr).strip(), remedy)
        else:
            listed = [line.split(", ") for line in answer.stdout.splitlines() if line]
    for index, name, capability, free, total, driver in listed:
        detail = f"{name}, compute capability {capability}, {free} of {total} free, driver {driver}"
        yield Finding(Status.OK, f"GPU {index}", detail)
    if seen:
        import torch

        yield Finding(Status.OK, "GPUs", f"torch sees {seen}, with CUDA {torch.version.cuda}")
    elif listed:
        remedy = "Install a build of torch for this driver's CUDA, and check CUDA_VISIBLE_DEVICES."
        yield Finding(Status.WARNING, "GPUs", "torch sees none of them, so the models would run on the CPU", remedy)
    else:
        yield Finding(Status.OK, "GPUs", "none")


def _memory() -> Iterator[Finding]:
    memory, limit = psutil.virtual_memory(), memory_limit()
    limited = f", under a limit of {limit / 1e9:.1f} GB" if limit and limit < memory.total else ""
    yield Finding(Status.OK, "memory", f"{memory.available / 1e9:.1f} of {memory.total / 1e9:.1f} GB free{limited}")


def _shared_memory(settings: Settings) -> Iterator[Finding]:
    devices = [Device.parse(name) for name in (settings.target_device, settings.draft_device) if name]
    ranks = max((len(device.indices) for device in devices if device.kind == "cuda"), default=0)
    size = f"{math.ceil(max(ranks, 1) * _PARALLEL_SHARED_BYTES / 2**30)}g"
    remedy = f"Give a container `--shm-size {size}`, or in Kubernetes an emptyDir of medium Memory at /dev/shm."
    try:
        tempfile.TemporaryFile(dir=SHARED_MEMORY).close()
    except OSError as error:
        raise StartupError(f"Cannot write to {SHARED_MEMORY}: {error.strerror}.", remedy) from error
    usage = shutil.disk_usage(SHARED_MEMORY)
    detail = f"{usage.free >> 20} of {usage.total >> 20} MiB free in {SHARED_MEMORY}"
    if usage.free < _LEAST_SHARED_BYTES:
        yield Finding(Status.FAILED, "shared memory", f"{detail}, where Triton passes every request", remedy)
    elif ranks > 1 and usage.total < ranks * _PARALLEL_SHARED_BYTES:
        yield Finding(Status.WARNING, "shared memory", f"{detail}, which is little for tensor parallelism", remedy)
    else:
        yield Finding(Status.OK, "shared memory", detail)


def _temporary_folder() -> Iterator[Finding]:
    yield Finding(Status.OK, "temporary folder", check_temporary_folder())


def _ports(settings: Settings) -> Iterator[Finding]:
    numbers = [getattr(settings, name) for name in PORTS]
    free = []
    if len(set(numbers)) < len(numbers):
        raise StartupError(f"Two of the ports {numbers} are the same.", "Give each a number of its own.")
    for name, number in zip(PORTS, numbers, strict=True):
        try:
            listen(settings, name).close()
            free.append(str(number))
        except StartupError as error:
            if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
                raise
            yield Finding(Status.WARNING, "ports", error.cause, error.remedy)  # It may be this very server.
    if free:
        yield Finding(Status.OK, "ports", f"{', '.join(free)} free on {settings.host}")
