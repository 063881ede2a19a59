"""What both engines need of their GPUs and their options, as far as that is known before they load."""

import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.planning.devices import Placement
from triton_ssd.errors import StartupError


class Prepared(NamedTuple):
    dtype: Dtype  # for `auto`
    options: Mapping[str, Any]
    interpreter: Path | None = None


def own_float(checkpoint: Checkpoint) -> Dtype:
    """The dtype for `auto`. It keeps a checkpoint's float16, since a quantized one's scales are made for it."""
    return Dtype.FLOAT16 if checkpoint.stored_dtype == Dtype.FLOAT16 else Dtype.BFLOAT16


def check_gpus(engine: EngineName, checkpoint: Checkpoint, placement: Placement) -> None:
    if not placement.gpus:
        raise StartupError(
            f"The {engine} engine needs a GPU, and {checkpoint.name} is on {placement}.",
            "Name a cuda device, or use another engine.",
        )
    heads = checkpoint.text_config.get("num_attention_heads", 0)
    if heads % len(placement.gpus):
        raise StartupError(
            f"The {heads} attention heads of {checkpoint.name} cannot be divided among the GPUs {placement}.",
            f"Name a number of GPUs that divides {heads}.",
        )


def check_reserved(engine: EngineName, option: str, flags: Mapping[str, str], fixed: Collection[str]) -> None:
    """Refuses an option that has one of our `flags`, or is `fixed`. A star in their names stands for any text."""
    remedies = {pattern: f"Use {flag}." for pattern, flag in flags.items()} | dict.fromkeys(fixed, "Leave it out.")
    for pattern, remedy in remedies.items():
        if fnmatchcase(option, pattern):
            raise StartupError(f"The engine option {option} cannot be changed: the {engine} engine sets it.", remedy)


def visible_devices(gpus: tuple[int, ...]) -> str:
    """CUDA_VISIBLE_DEVICES for a process that is to see only these. Our indices count within our own variable."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus)
