"""The tensors of the public model. The server writes its config.pbtxt files from these tables too.

Names, types and [1, 1] shapes are those of TensorRT-LLM's stock ensemble, where it has them.
"""

from typing import NamedTuple

MODEL = "ensemble"


class Tensor(NamedTuple):
    datatype: str  # as the inference protocol spells it
    length: int = 1  # of the last axis; -1 for any
    beam_axis: bool = False  # The stock ensemble has one in some outputs. Here it always holds one beam.
    meaning: str = ""  # of an output. An input's is with its checks, in the server.

    @property
    def dims(self) -> list[int]:
        """The shape after the batch axis."""
        return [1] * self.beam_axis + [self.length]

    @property
    def is_list(self) -> bool:
        return self.length == -1


INPUTS = {
    "text_input": Tensor("BYTES"),
    "add_special_tokens": Tensor("BOOL"),
    "messages": Tensor("BYTES"),
    "chat_template_kwargs": Tensor("BYTES"),
    "tools": Tensor("BYTES"),
    "tool_choice": Tensor("BYTES"),
    "forced_tool": Tensor("BYTES"),
    "parallel_tool_calls": Tensor("BOOL"),
    "allow_reasoning": Tensor("BOOL"),
    "guided_decoding_guide_type": Tensor("BYTES"),
    "guided_decoding_guide": Tensor("BYTES"),
    "guided_decoding_strict": Tensor("BOOL"),
    "max_tokens": Tensor("INT32"),
    "min_tokens": Tensor("INT32"),
    "ignore_eos": Tensor("BOOL"),
    "stop_words": Tensor("BYTES", length=-1),
    "stop_token_ids": Tensor("INT32", length=-1),
    "stream": Tensor("BOOL"),
    "temperature": Tensor("FP32"),
    "top_k": Tensor("INT32"),
    "top_p": Tensor("FP32"),
    "min_p": Tensor("FP32"),
    "seed": Tensor("UINT64"),
    "repetition_penalty": Tensor("FP32"),
    "presence_penalty": Tensor("FP32"),
    "frequency_penalty": Tensor("FP32"),
    "bad_words": Tensor("BYTES", length=-1),
    "logit_bias": Tensor("BYTES"),
    "embedding_bias_words": Tensor("BYTES", length=-1),
    "embedding_bias_weights": Tensor("FP32", length=-1),
    "return_log_probs": Tensor("BOOL"),
    "top_logprobs": Tensor("INT32"),
    "return_timeline": Tensor("BOOL"),
    "exclude_input_in_output": Tensor("BOOL"),
    "cache_salt": Tensor("BYTES"),
    "mode": Tensor("BYTES"),
    "num_draft_tokens": Tensor("INT32"),
    "speculation": Tensor("BYTES"),
}
JSON_INPUTS = ("messages", "chat_template_kwargs", "tools", "guided_decoding_guide", "logit_bias", "speculation")

OUTPUTS = {
    "text_output": Tensor(
        "BYTES",
        meaning="Part of a character, and what may be the start of a stop string, is held back until that is settled.",
    ),
    "output_ids": Tensor("INT32", length=-1, meaning="An end token is in these, and not in the text."),
    "num_output_tokens": Tensor("INT32", meaning="The count of `output_ids`."),
    "num_input_tokens": Tensor("INT32", meaning="The prompt's length."),
    "finish_reason": Tensor("BYTES", meaning="Empty until the last response, then `stop`, `length` or `cancelled`."),
    "stats": Tensor("BYTES", meaning="Empty until the last response, then a JSON object."),
    "output_log_probs": Tensor(
        "FP32",
        length=-1,
        beam_axis=True,
        meaning="The target's log-probability for each token, before any bias, penalty or temperature. "
        "Empty unless asked for.",
    ),
    "cum_log_probs": Tensor("FP32", meaning="Their sum over the whole answer so far. 0 unless asked for."),
    "logprobs": Tensor(
        "BYTES",
        meaning="A JSON list with `id`, `token`, `bytes`, `logprob` and `top_logprobs` for each token, as in OpenAI's "
        "chat format. Empty unless asked for.",
    ),
    "batch_index": Tensor("INT32", meaning="Always 0. Some of the stock ensemble's scripts read it."),
}
