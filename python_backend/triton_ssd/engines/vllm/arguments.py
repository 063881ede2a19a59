"""What vLLM is told to load, and how. `options` lists what the user cannot change of this."""

from typing import Any

from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.vllm.staging import staged

_HOOKS = "triton_ssd.engines.vllm.hooks"
_BLOCK_TOKENS = 64  # vLLM's default
# By itself vLLM takes all of a GPU but 1 GiB, and it does not see what our sampler will need there.
_GPU_SHARE, _TIGHT_SHARE = 0.9, 0.97
_ANY_SHARE = 0.01  # vLLM insists that its share is free as it starts, even where that share sizes nothing.


def shared_arguments(plan: EnginePlan) -> dict[str, Any]:
    """For vLLM's `EngineArgs`: the model, its GPUs, its limits and the options, as a plain vLLM takes them too."""
    ours = {
        "model": str(staged(plan.checkpoint)),
        "runner": "generate",  # Some files beside the weights would make it an embedding model.
        "generation_config": "vllm",  # which leaves the model's own file unread
        "dtype": plan.dtype.value,
        "trust_remote_code": plan.checkpoint.remote_code,
        "language_model_only": True,
        "tensor_parallel_size": len(plan.placement.gpus),
        "max_model_len": plan.max_context,
        "max_num_seqs": plan.capacity.sequences,
    }
    return ours | _memory(plan) | dict(plan.options)


def engine_arguments(plan: EnginePlan) -> dict[str, Any]:
    """For vLLM's `EngineArgs`, as our target. By itself, it caches prefixes for all but purely recurrent models."""
    capacity = plan.capacity
    rows = capacity.sequences * (capacity.lookahead + 1)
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
    costs, spare_tokens = plan.store_costs, (plan.capacity.sequences + 1) * (_BLOCK_TOKENS + plan.capacity.lookahead)
    size = plan.kv_bytes + spare_tokens * (costs.token + costs.recent)
    return {"kv_cache_memory_bytes": size // len(plan.placement.gpus), "gpu_memory_utilization": _ANY_SHARE}
