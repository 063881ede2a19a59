"""Compiles the CUDA path's kernels on any machine: `python -m tests.support.compile_kernels FOLDER [DTYPE [CARD]]`.

CARD is a compute capability, by default the 90 of an H100. For each launch of a pass, it prints the kernel's name, its
shared memory, and a thread's registers and bytes of stack, which is where registers spill to.

The interpreter takes code that the compiler refuses. Run as a program, since a process has only one of the two.
"""

import os
import re
import subprocess
import sys
import tempfile
from functools import cache

from tests.support.gpu import InterpretedQueue, on_gpu

del os.environ["TRITON_INTERPRET"]


class Driver:
    def __init__(self, card):
        self.card = card

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.card, 32)


@cache
def registers_and_stack(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()


def main(folder, dtype="bfloat16", card="90"):
    import torch
    from triton.runtime import JITFunction, driver

    from tests.support.pipeline import plan
    from triton_ssd.engines.loading import load_decoder

    def compile_only(kernel, *arguments, warmup, launch=JITFunction.run, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        print(kernel.fn.__name__, compiled.metadata.shared, *registers_and_stack(compiled.asm["cubin"]))

    driver.set_active(Driver(int(card)))
    JITFunction.run = compile_only
    torch.mm = lambda *matrices, **options: None  # A CPU has no product of bfloat16 into float32.
    InterpretedQueue.processors = 132
    InterpretedQueue.capture = lambda queue, work: (work.args[-1] == 1 and work(), work)[1]
    load_decoder(on_gpu(plan(folder, dtype=dtype)))


if __name__ == "__main__":
    main(*sys.argv[1:])
