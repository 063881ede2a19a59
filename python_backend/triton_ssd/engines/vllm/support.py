"""Whether a model can run on vLLM here, as far as that is known without importing it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.external.support import Prepared, check_gpus, own_float
from triton_ssd.engines.planning.devices import Placement
from triton_ssd.engines.vllm.catalog import types_without_float16
from triton_ssd.engines.vllm.installation import check_installation, find_python
from triton_ssd.engines.vllm.options import checked_options
from triton_ssd.errors import StartupError


def prepare(checkpoint: Checkpoint, placement: Placement, options: Mapping[str, Any], python: str | None) -> Prepared:
    check_gpus(EngineName.VLLM, checkpoint, placement)
    _check_kv_heads(checkpoint, placement)
    check_installation(interpreter := find_python(python))
    dtype = own_float(checkpoint)
    if dtype == Dtype.FLOAT16 and lacks_float16(checkpoint, interpreter):
        dtype = Dtype.BFLOAT16
    return Prepared(dtype, checked_options(options, interpreter), interpreter)


def lacks_float16(checkpoint: Checkpoint, python: Path) -> bool:
    """vLLM refuses it for models that overflow in it, and its kernels for MXFP4 have only bfloat16."""
    is_mxfp4 = checkpoint.quantization.get("quant_method") == "mxfp4"
    return is_mxfp4 or checkpoint.config["model_type"] in types_without_float16(python)


def _check_kv_heads(checkpoint: Checkpoint, placement: Placement) -> None:
    """Each GPU gets the same number of them, or each of them the same number of GPUs."""
    heads, gpus = checkpoint.text_config.get("num_key_value_heads"), len(placement.gpus)
    if isinstance(heads, int) and heads % gpus and gpus % heads:
        raise StartupError(
            f"The {heads} KV heads of {checkpoint.name} cannot be divided among the GPUs {placement}.",
            f"Name a number of GPUs that divides {heads}.",
        )
