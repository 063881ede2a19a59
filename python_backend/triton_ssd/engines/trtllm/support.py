"""Whether a model can run on TensorRT-LLM here, as far as that is known without importing it."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from triton_ssd.checkpoints.config import has_recurrent_layers
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.external.support import Prepared, check_gpus, check_reserved, own_float
from triton_ssd.engines.planning.devices import Placement
from triton_ssd.errors import StartupError

VERSION = "1.2.1"
IMAGE = "nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3"
PUBLIC_API_ONLY = "public_api_only"  # the one engine option that is ours
DTYPES = (Dtype.BFLOAT16, Dtype.FLOAT16)  # Its kernels for norms and attention have no others.

_SETTINGS = {
    "model": "--target or --draft",
    "dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
    "tensor_parallel_size": "--target-device or --draft-device",
    "gpus_per_node": "--target-device or --draft-device",
    "max_seq_len": "--max-context",
    "max_batch_size": "--max-sequences",
    "max_num_tokens": "--prefill-chunk",
    "speculative_config": "--lookahead",
}
# Every rank must hold every sequence, pick its token from the logits as we leave them, and return it at once.
_FIXED = (
    *("pipeline_parallel_size", "context_parallel_size", "enable_attention_dp", "disable_overlap_scheduler"),
    *("enable_chunked_prefill", "stream_interval", "skip_tokenizer_init", "num_postprocess_workers", "backend"),
    *("sampler_type", "guided_decoding_backend", "max_beam_width", "scheduler_config", "orchestrator_type"),
)


def prepare(checkpoint: Checkpoint, placement: Placement, options: Mapping[str, Any]) -> Prepared:
    if has_recurrent_layers(checkpoint.text_config):
        raise StartupError(
            f"The trtllm engine cannot run {checkpoint.name}: it has recurrent layers, "
            f"and TensorRT-LLM {VERSION} cannot take a rejected token back out of their state.",
            "Use the engine auto.",
        )
    if find_spec("tensorrt_llm") is None:
        raise StartupError(
            f"The trtllm engine needs the package tensorrt_llm {VERSION}, which is not installed.",
            f"Use the GPU image, which is built on {IMAGE}, or another engine. "
            f"Or run `pip install tensorrt-llm=={VERSION}`, and after it `pip install '.[trtllm]'`.",
        )
    check_gpus(EngineName.TRTLLM, checkpoint, placement)
    _check_type(options, PUBLIC_API_ONLY, bool, "true")
    _check_type(options, "kv_cache_config", dict, '{"dtype": "fp8"}')
    _check_type(options.get("kv_cache_config", {}), "tokens_per_block", int, "64")
    for name in options:
        check_reserved(EngineName.TRTLLM, name, _SETTINGS, _FIXED)
    return Prepared(own_float(checkpoint), options)


def check_dtype(checkpoint: Checkpoint, dtype: Dtype) -> None:
    if dtype not in DTYPES:
        raise StartupError(
            f"Cannot run {checkpoint.name} in {dtype}: the trtllm engine has only {' and '.join(DTYPES)}.",
            "Leave --dtype out.",
        )


def _check_type(options: Mapping[str, Any], name: str, kind: type, example: str) -> None:
    if name in options and not isinstance(options[name], kind):
        raise StartupError(f"The engine option {name} cannot be {options[name]!r:.80}.", f"Give it as in: {example}")
