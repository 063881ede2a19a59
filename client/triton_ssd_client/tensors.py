"""The tensors of the public model. The server writes its config.pbtxt files from these tables too.

Names, types and [1, 1] shapes are those of TensorRT-LLM's stock ensemble, where it has them.
"""

from typing import NamedTuple

MODEL = "ensemble"


class Tensor(NamedTuple):
    datatype: str  # as the inference protocol spells it
    length: int = 1  # after the batch axis; -1 for any


INPUTS = {
    "text_input": Tensor("BYTES"),
    "messages": Tensor("BYTES"),
    "max_tokens": Tensor("INT32"),
    "ignore_eos": Tensor("BOOL"),
    "stream": Tensor("BOOL"),
    "temperature": Tensor("FP32"),
    "top_k": Tensor("INT32"),
    "top_p": Tensor("FP32"),
    "seed": Tensor("UINT64"),
    "mode": Tensor("BYTES"),
    "num_draft_tokens": Tensor("INT32"),
}

OUTPUTS = {
    "text_output": Tensor("BYTES"),
    "output_ids": Tensor("INT32", length=-1),
    "num_output_tokens": Tensor("INT32"),
    "num_input_tokens": Tensor("INT32"),
    "finish_reason": Tensor("BYTES"),
    "stats": Tensor("BYTES"),
}
