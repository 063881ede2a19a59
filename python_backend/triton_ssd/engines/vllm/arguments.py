"""What vLLM is told to load, and how. `support` lists the arguments that the user cannot change."""

from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.overlay import linked_view
from triton_ssd.engines.planning.plan import EnginePlan

_HOOKS = "triton_ssd.engines.vllm.hooks"
_BLOCK_TOKENS = 64  # vLLM's default
# By itself vLLM takes all of a GPU but 1 GiB, and it does not see what our sampler will need there.
_GPU_SHARE, _TIGHT_SHARE = 0.9, 0.97
_ANY_SHARE = 0.01  # vLLM insists that its share is free as it starts, even where that share sizes nothing.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.safetensors.index.json", "*.bin.index.json")
_SHARD_INDEX = "model.safetensors.index.json"


def shared_arguments(plan: EnginePlan) -> dict[str, Any]:
    """The `EngineArgs` that a plain vLLM in `bench` gets too: the model, its GPUs, its limits and the options."""
    ours = {
        "model": str(staged(plan.checkpoint)),
        "runner": "generate",  # Some files beside the weights would make it an embedding model.
        "generation_config": "vllm",  # This leaves the model's own file unread.
        "dtype": plan.dtype.value,
        "trust_remote_code": plan.checkpoint.remote_code,
        "language_model_only": True,
        "tensor_parallel_size": len(plan.placement.gpus),
        "max_model_len": plan.max_context,
        "max_num_seqs": plan.capacity.sequences,
    }
    return ours | _memory(plan) | dict(plan.options)


def engine_arguments(plan: EnginePlan) -> dict[str, Any]:
    """The `EngineArgs` of our target. By itself, vLLM caches prefixes for all but purely recurrent models."""
    capacity = plan.capacity
    rows = capacity.sequences * (capacity.lookahead + 1)  # On most GPUs, vLLM has no CUDA graph for more than 512.
    ours = {
        "skip_tokenizer_init": True,
        "max_num_batched_tokens": (capacity.prefill_chunk or plan.max_context) + rows,
        "enable_chunked_prefill": True,
        "async_scheduling": False,  # A GPU turns it on, and a step would be scheduled before its proposals are known.
        # Only a method of its own turns speculation on. This one needs no model, and the hooks leave out its work.
        "speculative_config": {"method": "ngram", "num_speculative_tokens": capacity.lookahead},
        "logits_processors": [f"{_HOOKS}:Picker"],
        "worker_extension_cls": f"{_HOOKS}.Extension",
    }
    return shared_arguments(plan) | ours


def _memory(plan: EnginePlan) -> dict[str, Any]:
    """vLLM measures what is left for KV, but counts as its own whatever a draft on the same GPU takes meanwhile."""
    measures = plan.capacity.takes_the_rest or "gpu_memory_utilization" in plan.options
    if measures and "kv_cache_memory_bytes" not in plan.options:
        return {"gpu_memory_utilization": _TIGHT_SHARE if plan.capacity.is_tight else _GPU_SHARE}
    # Each sequence ends in a partly filled block, and vLLM keeps one block empty.
    costs = plan.store_costs
    spare_tokens = (plan.capacity.sequences + 1) * (_BLOCK_TOKENS + plan.capacity.lookahead)
    size = plan.kv_bytes + spare_tokens * (costs.token + costs.recent)
    return {"kv_cache_memory_bytes": size // len(plan.placement.gpus), "gpu_memory_utilization": _ANY_SHARE}


def staged(checkpoint: Checkpoint) -> Path:
    """The folder that vLLM is shown in place of the checkpoint's own.

    vLLM loads every file that is named like weights. It prefers an index to a single file, and Mistral's own files to
    all others. The path stays the same from start to start, since it is a part of the key of vLLM's compile cache.
    """
    weights = {str(file.relative_to(checkpoint.folder)) for file in checkpoint.weight_files}
    if not checkpoint.is_pickled and not checkpoint.has("model.safetensors"):
        weights.add(_SHARD_INDEX)
    others = {
        file.name for file in checkpoint.folder.iterdir() if file.is_file() and not any(map(file.match, _WEIGHTS))
    }
    return linked_view("vllm", checkpoint, weights | others, _with_own_context(checkpoint))


def _with_own_context(checkpoint: Checkpoint) -> dict[str, Any]:
    """YaRN is often added with `max_position_embeddings` left as it was, and vLLM would refuse any longer context."""
    config = checkpoint.config
    text = config.get("text_config") or config
    trained, context = checkpoint.text_config.get("max_position_embeddings"), checkpoint.own_context
    if not trained or trained == context:
        return config
    ropes = {
        key: {"original_max_position_embeddings": trained} | text[key]
        for key in ("rope_scaling", "rope_parameters")
        if text.get(key)
    }
    text = text | ropes | {"max_position_embeddings": context}
    return config | {"text_config": text} if config.get("text_config") else text
