"""Puts the stand-in for TensorRT-LLM in the place of the package."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tests.support.gpu import HAS_GPU
from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, TOP_N
from triton_ssd.engines.plan import plan_engine
from triton_ssd.engines.trtllm import environment, picking
from triton_ssd.sampling.sampler import pick_token, rank_tokens

STAND_IN = Path(__file__).parent / "stand_in"
FOR_COMMANDS = {"PYTHONPATH": f"{STAND_IN}{os.pathsep}{STAND_IN.parents[2]}"}


class HostSampler:
    """`DeviceSampler` in numpy, since its kernels take seconds in the interpreter. test_cuda.py compares the two."""

    def __init__(self, queue, max_rows):
        self.results = torch.zeros(max_rows, 2 * (1 + TOP_N))

    def prepare(self, samplings, positions):
        self._rows = list(zip(samplings, positions, strict=True))

    def pick(self, logits, cuts, ranks):
        assert logits.is_contiguous()
        assert cuts == any(sampling.cuts for sampling, _ in self._rows)
        for result, row, (sampling, position) in zip(self.results.numpy(), logits.numpy(), self._rows, strict=False):
            token = pick_token(row, sampling, position)
            result[0] = NO_TOKEN if token is None else token
            if ranks and token is not None:
                beliefs = rank_tokens(row, sampling, position, token, TOP_N)
                best = np.resize([token, *sorted(beliefs, key=beliefs.get, reverse=True)], 1 + TOP_N)
                result[:] = [*best, *map(beliefs.get, best)]


def sample_on_host():
    if not HAS_GPU:
        picking.DeviceSampler = HostSampler


def on_stand_in(monkeypatch, plan, gpus=(0,), **options):
    """The same model on the trtllm engine. The process is free to claim other GPUs after the test."""
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(environment, "_claimed", [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    placement = replace(plan.placement, gpu=gpus[0], further_gpus=gpus[1:])
    return plan_engine(
        plan.checkpoint, EngineName.TRTLLM, plan.dtype, placement, replace(plan.capacity, lookahead=4), options
    )
