"""The public model's inputs and stats. `scripts/update-generated` writes this from `triton_ssd.api`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from triton_ssd_client.tensors import Tensor

INPUTS = {
    "text_input": Tensor("BYTES"),
    "input_ids": Tensor("INT32", length=-1),
    "add_special_tokens": Tensor("BOOL"),
    "messages": Tensor("BYTES", json="list"),
    "documents": Tensor("BYTES", json="list"),
    "chat_template_kwargs": Tensor("BYTES", json="object"),
    "add_generation_prompt": Tensor("BOOL"),
    "continue_final_message": Tensor("BOOL"),
    "reasoning_effort": Tensor("BYTES"),
    "thinking_token_budget": Tensor("INT32"),
    "truncate_prompt_tokens": Tensor("INT32"),
    "truncation_side": Tensor("BYTES"),
    "cache_salt": Tensor("BYTES"),
    "guided_decoding_guide": Tensor("BYTES", json="object"),
    "guided_decoding_guide_type": Tensor("BYTES"),
    "guided_decoding_strict": Tensor("BOOL"),
    "guided_regex": Tensor("BYTES"),
    "guided_choice": Tensor("BYTES", length=-1),
    "tools": Tensor("BYTES", json="list"),
    "tool_choice": Tensor("BYTES"),
    "forced_tool": Tensor("BYTES"),
    "parallel_tool_calls": Tensor("BOOL"),
    "allow_reasoning": Tensor("BOOL"),
    "max_tokens": Tensor("INT32"),
    "min_tokens": Tensor("INT32"),
    "ignore_eos": Tensor("BOOL"),
    "stop_token_ids": Tensor("INT32", length=-1),
    "stop_words": Tensor("BYTES", length=-1),
    "include_stop_str_in_output": Tensor("BOOL"),
    "logit_bias": Tensor("BYTES", json="object"),
    "embedding_bias_words": Tensor("BYTES", length=-1),
    "embedding_bias_weights": Tensor("FP32", length=-1),
    "bad_words": Tensor("BYTES", length=-1),
    "allowed_token_ids": Tensor("INT32", length=-1),
    "repetition_penalty": Tensor("FP32"),
    "presence_penalty": Tensor("FP32"),
    "frequency_penalty": Tensor("FP32"),
    "temperature": Tensor("FP32"),
    "top_k": Tensor("INT32"),
    "top_p": Tensor("FP32"),
    "min_p": Tensor("FP32"),
    "seed": Tensor("UINT64"),
    "stream": Tensor("BOOL"),
    "return_log_probs": Tensor("BOOL"),
    "top_logprobs": Tensor("INT32"),
    "return_prompt_log_probs": Tensor("BOOL"),
    "split_prompt_log_probs": Tensor("BOOL"),
    "return_parts": Tensor("BOOL"),
    "return_prompt_ids": Tensor("BOOL"),
    "return_admission": Tensor("BOOL"),
    "skip_special_tokens": Tensor("BOOL"),
    "return_timeline": Tensor("BOOL"),
    "exclude_input_in_output": Tensor("BOOL"),
    "priority": Tensor("INT32"),
    "mode": Tensor("BYTES"),
    "num_draft_tokens": Tensor("INT32"),
    "speculation": Tensor("BYTES", json="object"),
    "prediction": Tensor("BYTES"),
    "lookup_answers": Tensor("BOOL"),
}


class Options(TypedDict, total=False):
    """What is left out, or None, gets the server's default."""

    add_special_tokens: bool | None
    documents: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[Any, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    cache_salt: str | None
    guided_decoding_guide: Mapping[Any, Any] | None
    guided_decoding_guide_type: str | None
    guided_decoding_strict: bool | None
    guided_regex: str | None
    guided_choice: Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    forced_tool: str | None
    parallel_tool_calls: bool | None
    allow_reasoning: bool | None
    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    stop_token_ids: Sequence[int] | None
    stop_words: Sequence[str] | None
    include_stop_str_in_output: bool | None
    logit_bias: Mapping[Any, Any] | None
    embedding_bias_words: Sequence[str] | None
    embedding_bias_weights: Sequence[float] | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    return_log_probs: bool | None
    top_logprobs: int | None
    return_prompt_log_probs: bool | None
    split_prompt_log_probs: bool | None
    return_parts: bool | None
    return_prompt_ids: bool | None
    return_admission: bool | None
    skip_special_tokens: bool | None
    return_timeline: bool | None
    exclude_input_in_output: bool | None
    priority: int | None
    mode: str | None
    num_draft_tokens: int | None
    speculation: Mapping[Any, Any] | None
    prediction: str | None
    lookup_answers: bool | None


@dataclass(frozen=True)
class Figures:
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    bubble_ratio: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    queue_seconds: float = 0.0
    cached_tokens: int = 0
    preemptions: int = 0
    overhead_seconds: float = 0.0
    choice: str = ""
    stop_word: str = ""
    reasoning_tokens: int = 0
