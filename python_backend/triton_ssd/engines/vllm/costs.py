"""What vLLM's cache takes on all of its GPUs together, estimated from the config. Once it has loaded, it tells."""

from collections.abc import Mapping
from typing import Any

from triton_ssd.engines.planning.capacity import StoreCosts
from triton_ssd.engines.transformers.costs import cache_costs

_UNQUANTIZED = ("auto", "bfloat16", "float16")


def vllm_costs(
    config: dict[str, Any], context: int, value_bytes: int, lookahead: int, gpus: int, options: Mapping[str, Any]
) -> StoreCosts:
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
