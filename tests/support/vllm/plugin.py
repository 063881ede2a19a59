"""Makes vLLM on a CPU act as it does on a GPU. It loads this as a plugin, in each of its processes."""

import gc
import os
import sys
from functools import cache

from vllm import EngineArgs
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

from benchmarks.rounds import stamps
from tests.support.vllm import delta, interpreter, kernels, switches

MOST_KV_BYTES = 64 << 20


@cache
def install():
    gc.freeze()  # vLLM collects garbage many times as it loads, and its modules are none.
    interpreter.install()
    kernels.install()
    delta.install()
    add_the_options_of_a_cpu()
    keep_the_choices_of_a_gpu()
    ask_for_kernels()
    registry._run_in_subprocess = lambda inspect: inspect()  # That process only spares CUDA, and imports vLLM again.
    if "triton_ssd" in sys.modules:  # Otherwise this is plain vLLM.
        from tests.support import gpu, host_sampler
        from triton_ssd.engines.vllm import survey

        survey.count_gpus = lambda: 4
        host_sampler.sampler.Queue = gpu.InterpretedQueue
        host_sampler.sample_on_host()
        if switches.VARIABLE in os.environ:
            from tests.support.vllm import switched

            switched.install(switches.Switches())
        if stamps.VARIABLE in os.environ:
            stamps.stamp_vllm()


def add_the_options_of_a_cpu():
    create = EngineArgs.create_engine_config

    def create_for_a_cpu(arguments, *rest, **options):
        arguments.enforce_eager = True
        arguments.compilation_config.custom_ops = ["none"]
        arguments.block_size = arguments.block_size or 32  # The default is larger, and a tiny context would have few.
        arguments.kv_cache_memory_bytes = min(arguments.kv_cache_memory_bytes or MOST_KV_BYTES, MOST_KV_BYTES)
        return create(arguments, *rest, **options)

    EngineArgs.create_engine_config = create_for_a_cpu


def ask_for_kernels():
    """On a GPU, vLLM asks whether it can download FlashInfer's. site/sitecustomize.py refuses and notes any attempt."""
    if "STAND_IN_AUDIT" in os.environ:
        from sitecustomize import note
        from vllm.utils.flashinfer import has_nvidia_artifactory

        note(f"asked for kernels: {has_nvidia_artifactory()}")


def keep_the_choices_of_a_gpu():
    """The CPU's platform turns async scheduling off, gives even a single worker a process, and always spawns them."""
    update, variable = CpuPlatform.check_and_update_config, "VLLM_WORKER_MULTIPROC_METHOD"
    start_method = os.environ.get(variable, "fork")

    def update_the_rest(config):
        scheduler, parallel = config.scheduler_config, config.parallel_config
        chosen = scheduler.async_scheduling, parallel.distributed_executor_backend
        update(config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = chosen
        os.environ[variable] = start_method

    CpuPlatform.check_and_update_config = staticmethod(update_the_rest)
