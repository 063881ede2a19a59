"""Answers, in the child, what `doctor` asks before any weights are loaded."""

import ctypes
from contextlib import suppress

import torch
import vllm
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.usage.usage_lib import UsageContext

from triton_ssd.engines.vllm.messages import Configure, Inspect, Installed


def answer(question: Inspect | Configure) -> Installed | str:
    load_general_plugins()
    if isinstance(question, Inspect):
        return Installed(vllm.__version__, str(torch.__version__), torch.version.cuda, _drivers_cuda(), count_gpus())
    config = vllm.EngineArgs(**question.arguments).create_engine_config(UsageContext.LLM_CLASS)
    return str(config.model_config.architecture)


def count_gpus() -> int:
    """torch alone would count the GPUs even under a driver that is too old for it."""
    return torch.cuda.device_count() if current_platform.is_cuda_alike() and torch.cuda.is_available() else 0


def _drivers_cuda() -> tuple[int, int] | None:
    """Asks the library that this process gets, which may be a container's own for forward compatibility."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None
