"""Starts TensorRT-LLM's `LLM` for a plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import ContextChunkingPolicy, KvCacheConfig, SchedulerConfig

from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm.environment import try_workers
from triton_ssd.engines.trtllm.staging import staged
from triton_ssd.engines.trtllm.support import PUBLIC_API_ONLY, VERSION, check_dtype
from triton_ssd.errors import StartupError

# TensorRT-LLM's defaults
_BLOCK_TOKENS = 32
_WINDOW_CHUNK = 256
_MEMORY_FRACTION = 0.9


def start_llm(plan: EnginePlan, requests: int, lookahead: int = 0, reuse: bool = True, **more: Any) -> Any:
    """Starts an `LLM` that runs this many `requests` at once, each with `lookahead` drafted tokens in a step."""
    check_dtype(plan.checkpoint, plan.dtype)
    try_workers(len(plan.placement.gpus))
    capacity, options = plan.capacity, dict(plan.options)
    options.pop(PUBLIC_API_ONLY, None)
    kv = options.pop("kv_cache_config", {})
    block = kv.get("tokens_per_block", _BLOCK_TOKENS)
    least_chunk = max(block, _WINDOW_CHUNK if kv.get("max_attention_window") else 0)
    # TensorRT-LLM takes the lesser of the two sizes. Each request ends in a partly filled block of its own.
    ours = {
        "max_tokens": capacity.kv_tokens + requests * (block + lookahead),
        "free_gpu_memory_fraction": _MEMORY_FRACTION * capacity.memory_share,
        "enable_block_reuse": reuse,
    }
    with _explained(plan), staged(plan.checkpoint, plan.dtype) as folder:
        return LLM(
            model=str(folder),
            dtype=plan.dtype.value,
            trust_remote_code=plan.checkpoint.remote_code,
            skip_tokenizer_init=True,
            tensor_parallel_size=len(plan.placement.gpus),
            gpus_per_node=len(plan.placement.gpus),
            max_seq_len=plan.max_context,
            max_batch_size=requests,
            # The target holds logits for all of these: 1 GB for 2,048 tokens with a vocabulary of 128,000.
            max_num_tokens=max(capacity.prefill_chunk or plan.max_context, least_chunk) + requests * (lookahead + 1),
            enable_chunked_prefill=True,
            # By default, a short prompt would wait for the whole prefill of a long one.
            scheduler_config=SchedulerConfig(context_chunking_policy=ContextChunkingPolicy.EQUAL_PROGRESS),
            kv_cache_config=KvCacheConfig(**ours | kv),
            **more,
            **options,
        )


@contextmanager
def _explained(plan: EnginePlan) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # It checks its arguments before it reads any weights.
        raise StartupError(
            f"TensorRT-LLM refused to load {plan.checkpoint.name}: {' '.join(str(error).split()):.400}",
            f"Check the model and its engine options against TensorRT-LLM {VERSION}.",
        ) from error
    except RuntimeError as error:  # Its own message says only that a worker failed.
        raise RuntimeError(f"TensorRT-LLM failed: {error.__cause__ or error}") from error


def no_eos_params(max_tokens: int, **more: Any) -> Any:
    """They are greedy by default. With no tokenizer, TensorRT-LLM insists on an end token, even to ignore it."""
    return SamplingParams(max_tokens=max_tokens, end_id=0, ignore_eos=True, detokenize=False, **more)
