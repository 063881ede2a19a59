"""Lets a small kernel start before the one before it ends, on GPUs that can (programmatic dependent launch).

A pass is hundreds of kernels of a few microseconds, of which their start and their first loads are a good part.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_options(tensor: torch.Tensor) -> dict[str, bool]:
    early = tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) >= (9, 0)
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Before this, a kernel may read only the plan and the weights, and write nothing."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
