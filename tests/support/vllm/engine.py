"""Plans for the vllm engine in the tests' own process."""

from dataclasses import replace
from pathlib import Path

from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.planning.plan import plan_engine

PYTHON = Path(__file__).with_name("python")
VLLM_PYTHON = Path(__file__).parents[3] / ".venv-vllm/bin/python"  # the real one, which that runs


def on_vllm(plan, gpus=(0,), dtype=Dtype.FLOAT32, python=PYTHON, **options):
    placement = replace(plan.placement, gpu=gpus[0], further_gpus=gpus[1:])
    capacity = replace(plan.capacity, lookahead=4)
    return plan_engine(plan.checkpoint, EngineName.VLLM, dtype, placement, capacity, options, str(python))
