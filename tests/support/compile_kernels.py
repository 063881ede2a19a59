"""Compiles the CUDA path's kernels for an H100, on any machine, and prints each one's name and shared memory.

The interpreter takes code that the compiler refuses. Run as a program, since a process has only one of the two.
"""

import os
import sys

from tests.support.gpu import InterpretedQueue, on_gpu

del os.environ["TRITON_INTERPRET"]


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)


def main(folder):
    import torch
    from triton.runtime import JITFunction, driver

    from tests.support.pipeline import plan
    from triton_ssd.engines.loading import load_decoder

    def compile_only(kernel, *arguments, warmup, launch=JITFunction.run, **options):
        print(kernel.fn.__name__, launch(kernel, *arguments, warmup=True, **options).metadata.shared)

    driver.set_active(Driver())
    JITFunction.run = compile_only
    torch.mm = lambda *matrices, **options: None  # A CPU has no product of bfloat16 into float32.
    InterpretedQueue.capture = lambda queue, work: (work.args[-1] == 1 and work(), work)[1]
    load_decoder(on_gpu(plan(folder, dtype="bfloat16")))


if __name__ == "__main__":
    main(sys.argv[1])
