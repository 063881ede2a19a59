"""Whether a model and its options can run on vLLM, when `auto` takes it, and what its KV costs."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.config import switch_length
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.external.support import Prepared, check_gpus, check_reserved, own_float
from triton_ssd.engines.native.support import missing_feature
from triton_ssd.engines.planning.capacity import StoreCosts
from triton_ssd.engines.planning.devices import Placement
from triton_ssd.engines.transformers.costs import cache_costs
from triton_ssd.engines.vllm.installation import (
    VERSION,
    architectures,
    argument_names,
    check_installation,
    find_python,
    quantization_methods,
    types_without_float16,
)
from triton_ssd.errors import StartupError

_UNQUANTIZED = ("auto", "bfloat16", "float16")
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


def prepare(checkpoint: Checkpoint, placement: Placement, options: Mapping[str, Any], python: str | None) -> Prepared:
    check_gpus(EngineName.VLLM, checkpoint, placement)
    _check_kv_heads(checkpoint, placement)
    interpreter = find_python(python)
    check_installation(interpreter)
    dtype = own_float(checkpoint)
    if dtype == Dtype.FLOAT16 and _lacks_float16(checkpoint, interpreter):
        dtype = Dtype.BFLOAT16
    return Prepared(dtype, checked_options(options, interpreter), interpreter)


def _lacks_float16(checkpoint: Checkpoint, python: Path) -> bool:
    """vLLM refuses float16 for models that overflow in it, and its kernels for MXFP4 have only bfloat16."""
    is_mxfp4 = checkpoint.quantization.get("quant_method") == "mxfp4"
    return is_mxfp4 or checkpoint.config["model_type"] in types_without_float16(python)


def _check_kv_heads(checkpoint: Checkpoint, placement: Placement) -> None:
    """Each GPU must get the same number of KV heads, or each KV head the same number of GPUs."""
    heads, gpus = checkpoint.text_config.get("num_key_value_heads"), len(placement.gpus)
    if isinstance(heads, int) and heads % gpus and gpus % heads:
        raise StartupError(
            f"The {heads} KV heads of {checkpoint.name} cannot be divided among the GPUs {placement}.",
            f"Name a number of GPUs that divides {heads}.",
        )


def why_wanted(checkpoint: Checkpoint, placement: Placement) -> str:
    """Ends the sentence "It runs on vllm, because", for a target on a GPU. It is empty if there is no reason."""
    if placement.further_gpus:
        return f"it is given {len(placement.gpus)} GPUs"
    if checkpoint.is_packed:
        return "it is quantized"
    if not checkpoint.is_known_to_transformers:
        return "Transformers does not know its model_type"
    feature = missing_feature(checkpoint, checkpoint.context_within(None), on_gpu=True)
    return f"the native engine does not support {feature}" if feature else ""


def why_unfit(checkpoint: Checkpoint, dtype: Dtype, rejection_rule: bool, python: Path) -> str:
    """Ends the sentence "The vllm engine lacks". It raises if the answer needs an installation and there is none."""
    lacking = {
        "the rejection rule": rejection_rule,
        "a way to merge a LoRA adapter": checkpoint.adapter is not None,
        "a reader of GGUF": checkpoint.is_gguf,
        f"{dtype} for most models": dtype not in (Dtype.AUTO, Dtype.BFLOAT16, Dtype.FLOAT16),
        # vLLM goes by the name of the architecture, which tells nothing of what that code has changed.
        "a sure way to run a model's own code": checkpoint.remote_code and bool(checkpoint.model_code),
        # With a context beyond the switch, vLLM uses the long rotary factors even for a short text.
        "longrope's switch at a length": bool(switch_length(checkpoint.text_config, checkpoint.context_within(None))),
    }
    for feature, is_needed in lacking.items():
        if is_needed:
            return feature
    named = checkpoint.config.get("architectures") or []
    if architectures(python).isdisjoint(map(str, named)):
        return f"the architecture {named!r:.80}"
    method = checkpoint.quantization.get("quant_method")
    if method and str(method).lower() not in quantization_methods(python):
        return f"the quantization {method!r:.60}"
    return "float16 for this model" if dtype == Dtype.FLOAT16 and _lacks_float16(checkpoint, python) else ""


def kv_costs(
    config: dict[str, Any], context: int, value_bytes: int, lookahead: int, gpus: int, options: Mapping[str, Any]
) -> StoreCosts:
    """Estimates what the cache takes on all GPUs together. Once vLLM has loaded, it tells its real size."""
    if options.get("kv_cache_dtype", "auto") not in _UNQUANTIZED:
        value_bytes = 1
    costs = cache_costs(config | _heads(config, gpus), context, value_bytes)
    # A running sequence has two states, and one for each drafted token. `StoreCosts` counts the first two.
    return costs._replace(state=costs.state * (2 + lookahead) // 2)


def _heads(config: dict[str, Any], gpus: int) -> dict[str, int]:
    """No GPU holds less than one KV head. With latent attention, each holds one vector for both key and value."""
    if rank := config.get("kv_lora_rank"):
        return {"num_key_value_heads": gpus, "head_dim": (rank + (config.get("qk_rope_head_dim") or 0)) // 2}
    heads = 1 if config.get("multi_query") else config.get("num_key_value_heads")
    return {"num_key_value_heads": max(heads, gpus)} if isinstance(heads, int) else {}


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
