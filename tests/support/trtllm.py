"""Puts the stand-in for TensorRT-LLM in the place of the package."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.planning.plan import plan_engine
from triton_ssd.engines.trtllm import environment

STAND_IN = Path(__file__).parent / "stand_in"
ROOT = STAND_IN.parents[2]
FOR_COMMANDS = {"PYTHONPATH": os.pathsep.join(map(str, (STAND_IN, ROOT, ROOT / "python_backend", ROOT / "client")))}
ON_REAL_MPI = FOR_COMMANDS | {
    "STAND_IN_MPI": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

HAS_MPI = bool(shutil.which("orted"))  # Open MPI 4, as in NVIDIA's image
needs_mpi = pytest.mark.skipif(not HAS_MPI, reason="needs Open MPI 4 on the PATH")


def prefills(trial):
    """How many tokens of prompts the stand-in has read, in each step that read any."""
    return [read for read, _ in trial.engine._session._llm.steps if read]


def on_stand_in(monkeypatch, plan, gpus=(0,), dtype=Dtype.AUTO, **options):
    """The same model on the trtllm engine. The process is free to claim other GPUs after the test."""
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setattr(environment, "_claimed", [])
    for name in ("CUDA_VISIBLE_DEVICES", *environment._MPI_PLACEMENT):
        monkeypatch.setenv(name, "")
    placement = replace(plan.placement, gpu=gpus[0], further_gpus=gpus[1:])
    return plan_engine(
        plan.checkpoint, EngineName.TRTLLM, dtype, placement, replace(plan.capacity, lookahead=4), options
    )
