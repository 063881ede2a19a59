"""Checks the user's engine options, which are arguments of vLLM's `EngineArgs`."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.external.support import check_reserved
from triton_ssd.engines.vllm.installation import VERSION, argument_names
from triton_ssd.errors import StartupError

# These options have a setting of ours. Here and below, a star stands for any text.
SETTINGS = {
    **dict.fromkeys(("model", "model_weights", "hf_config_path", "tokenizer", "enable_lora"), "--target"),
    **dict.fromkeys(("revision", "code_revision", "tokenizer_revision"), "--target-revision"),
    **dict.fromkeys(("tensor_parallel_size", "device_ids"), "--target-device"),
    **dict.fromkeys(("max_num_seqs", "max_num_active_seqs"), "--max-sequences"),
    **dict.fromkeys(("max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_*"), "--prefill-chunk"),
    **dict.fromkeys(("speculative_config", "spec_*"), "--draft and --lookahead"),
    "dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
    "max_model_len": "--max-context",
    "max_num_queued_*": "--max-queue",
    "*generation_config": "--generation-config",
    "served_model_name": "--served-model-name",
    "hf_token": "the variable HF_TOKEN",
}
FIXED = (
    # Every step is one round, for all the requests that the orchestrator runs.
    *("async_scheduling*", "scheduler_cls", "scheduling_policy", "stream_interval", "enable_chunked_prefill"),
    *("prefill_schedule_interval", "enable_prefill_hold", "enable_dbo", "ubatch_size"),
    # Every rank has every request, and all of its logits.
    *("pipeline_parallel_size", "data_parallel_*", "*_context_parallel_size", "enable_batch_sharded_sampling"),
    *("enable_elastic_ep", "enable_eplb", "kv_sharing_fast_prefill"),
    # Our sampler gets the model's own logits, and vLLM takes its picks.
    *("logits_processors", "logprobs_mode", "watermark_config", "masked_token_ids", "enable_trace_replay"),
    *("return_sampling_mask", "diffusion_config", "worker_cls", "worker_extension_cls"),
    # The model writes text from token ids, and is the one that config.json describes.
    *("runner", "convert", "pooler_config", "config_format", "skip_tokenizer_init", "language_model_only"),
    "mm_encoder_only",
    # Nothing listens beyond this machine, reports to another, or hands out KV and weights.
    *("distributed_executor_backend", "nnodes", "node_rank", "master_*", "ray_*", "*fault_tolerance*"),
    *("*_transfer_config", "*_events_config", "kv_offloading_*", "model_share_config"),
    *("otlp_traces_endpoint", "collect_detailed_traces", "_api_process_*"),
)


def checked_options(options: Mapping[str, Any], python: Path) -> dict[str, Any]:
    """Gives the options under their names in Python. One that is null is left to its default."""
    checked: dict[str, Any] = {}
    for key, given in options.items():
        name, value = _as_argument(key, given)
        if name in checked:
            raise StartupError(f"The engine option {name} is given in two spellings.", "Keep one of them.")
        _check_name(name, python)
        checked[name] = value
    return {name: value for name, value in checked.items() if value is not None}


def _as_argument(key: str, value: Any) -> tuple[str, Any]:
    """Reads any spelling that `vllm serve` takes, such as --no-enable-prefix-caching."""
    name = key.strip().lstrip("-").replace("-", "_")
    if name.startswith("no_") and isinstance(value, bool):
        return name.removeprefix("no_"), not value
    return name, value


def _check_name(name: str, python: Path) -> None:
    if name not in (known := argument_names(python)):
        outer, dot, _ = name.partition(".")
        if dot and outer in known:
            remedy = f'Give {outer} as an object, as in: {{"{outer}": {{"name": "value"}}}}'
        elif close := difflib.get_close_matches(name, known, n=1):
            remedy = f"Did you mean {close[0]}?"
        else:
            remedy = "The options are the arguments of its EngineArgs, and not those of its HTTP server."
        raise StartupError(f"vLLM {VERSION} has no engine option {name!r:.80}.", remedy)
    check_reserved(EngineName.VLLM, name, SETTINGS, FIXED)
