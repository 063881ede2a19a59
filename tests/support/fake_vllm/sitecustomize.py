"""With this folder on its path, our child runs without vLLM. It has workers and shared memory, but no model.

Its arguments say how the load goes. Without a `fault`, it never ends.
"""

import json
import logging
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from types import ModuleType


def work(fault):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        if fault == "a worker raises":
            raise RuntimeError("loading failed") from MemoryError("CUDA out of memory.\nTried to allocate 2 GiB")
        if fault == "a worker is killed":
            os.kill(os.getpid(), signal.SIGKILL)
    except RuntimeError:
        logging.getLogger("vllm.v1.executor.multiproc_executor").exception("WorkerProc hit an exception.")
    time.sleep(600)


class Core:
    def __init__(self, start):
        fault = start.arguments.get("fault")
        self._memory, context = SharedMemory(create=True, size=1), multiprocessing.get_context("fork")
        workers = [
            context.Process(target=work, args=(fault * rank if fault else "",), name=f"VllmWorker-{rank}")
            for rank in range(2)
        ]
        for worker in workers:
            worker.start()
        print(f"error: libfoo not found, in a request that says [triton-ssd CRITICAL target] {self._memory.name}")
        if fault == "a worker is killed":
            workers[1].join()
            raise RuntimeError("See stack trace for root cause.")
        if fault == "it raises":
            raise TypeError("EngineArgs.__init__() got an unexpected keyword argument 'speed'")
        if fault == "it crashes":
            os.kill(os.getpid(), signal.SIGBUS)
        if fault != "none":
            time.sleep(600)
        self.loaded = {"child": os.getpid(), "worker": workers[1].pid, "environment": dict(os.environ)}

    def step(self, _):
        time.sleep(600)


def answer(question):
    from triton_ssd.engines.vllm.messages import Inspect, Installed

    if isinstance(question, Inspect):
        return Installed("0.36.0", "2.14.0", "13.0", *json.loads(os.environ["FAKE_DRIVER_AND_GPUS"]))
    raise ValueError("Model architectures ['LlamaForCausalLM'] are not supported for now.")


for name, member in (("core", Core), ("survey", answer)):
    sys.modules[f"triton_ssd.engines.vllm.{name}"] = module = ModuleType(name)
    setattr(module, member.__name__, member)
