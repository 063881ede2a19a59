"""Chooses the target's engine where `auto` depends on what is installed.

The orchestrator must know the choice, and has neither the devices nor the model's config. So it is made before a
model repository is written.
"""

import logging
from contextlib import suppress

from triton_ssd.config.drafts import Report
from triton_ssd.config.plans import find_target, placements
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.planning.devices import Device
from triton_ssd.engines.vllm.installation import check_installation, find_python, named_python
from triton_ssd.engines.vllm.support import why_unfit, why_wanted
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import Acceptance


def with_engine(settings: Settings, report: Report) -> Settings:
    """The settings with vllm as their engine, if `auto` takes it. Otherwise the plan chooses among our own."""
    if settings.target_engine == EngineName.AUTO and _takes_vllm(settings, report):
        settings = settings.replace(target_engine=EngineName.VLLM)
    if settings.target_engine == EngineName.VLLM and (name := named_python(settings.vllm_python)):
        # Triton's models have another PATH and working folder.
        settings = settings.replace(vllm_python=str(find_python(name)))
    return settings


def with_engine_elsewhere(settings: Settings, report: Report) -> Settings:
    """Like `with_engine`, for a server on another machine. That may have devices and a model which this one lacks."""
    device = Device.parse(settings.target_device or "cuda")
    gpus = max(len(device.indices), settings.target_tensor_parallel or 1) if device.kind == "cuda" else 0
    if settings.target_engine == EngineName.AUTO and gpus > 1:  # `auto` has no other engine for several GPUs.
        report(f"Engine: vllm for {settings.target}, because it is given {gpus} GPUs.", logging.INFO)
        return settings.replace(target_engine=EngineName.VLLM)
    with suppress(StartupError, OSError):
        if find_python(settings.vllm_python).exists():
            return with_engine(settings, report)
    return settings


def _takes_vllm(settings: Settings, report: Report) -> bool:
    placement = placements(settings)[0]
    if not placement.gpus:
        return False
    target = find_target(settings)
    if not (reason := why_wanted(target, placement)):
        return False
    python = find_python(settings.vllm_python)
    lacking = ""
    try:
        if placement.further_gpus:  # `auto` has no other engine to fall back on.
            check_installation(python)
        else:
            lacking = why_unfit(target, settings.dtype, settings.acceptance == Acceptance.REJECTION, python)
    except StartupError as error:
        cause = f"{target.name} would run on vllm, because {reason}. {error.cause}"
        if placement.further_gpus:
            raise StartupError(cause, f"{error.remedy} Or name one GPU, or --target-engine trtllm.") from error
        if settings.vllm_python:
            raise StartupError(cause, error.remedy) from error
        report(f"{cause} {error.remedy}", logging.WARNING)
        return False
    if lacking:
        report(f"Not using the vllm engine for {target.name}: it lacks {lacking}.", logging.INFO)
    else:
        report(f"Engine: vllm for {target.name}, because {reason}.", logging.INFO)
    return not lacking
