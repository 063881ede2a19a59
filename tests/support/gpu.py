"""The native engine's CUDA path. Without a GPU, the very same code runs uncaptured, in Triton's interpreter."""

import os
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from triton_ssd.engines.native.cuda import queue

HAS_GPU = torch.cuda.is_available()


class InterpretedQueue(queue.Queue):
    processors = 2
    _interpreter = threading.RLock()  # It keeps the running program's id in a global.

    def __init__(self, device):
        patch_once_per_launch()
        self.device = torch.device("cpu")

    @contextmanager
    def active(self):
        with self._interpreter, torch.inference_mode(), np.errstate(all="ignore"):
            yield

    def capture(self, work):
        return work

    def staged(self, values):
        return torch.from_numpy(values)

    def peek(self, values):
        return self.download(values).copy

    def download(self, results):
        return results.numpy().copy()


@cache
def patch_once_per_launch():
    """The interpreter patches the whole language anew at each call within a kernel, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton
    queue.Queue = InterpretedQueue


def new_queue():
    return queue.Queue(torch.device("cuda:0"))


def on_gpu(plan):
    return replace(plan, placement=replace(plan.placement, gpu=0))
