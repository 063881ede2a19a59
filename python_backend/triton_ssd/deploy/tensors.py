"""The tensors that only the server knows. Those that our client uses too are in `triton_ssd_client.tensors`."""

from triton_ssd_client.tensors import INPUTS, JSON_INPUTS, Tensor

REQUEST, CHUNK = "request", "chunk"  # JSON, along the ensemble
CALL, REPLY = "call", "reply"  # MessagePack, to and from the draft and the target

STOCK_INPUTS = {
    "random_seed": Tensor("UINT64"),
    "min_length": Tensor("INT32"),
    "end_id": Tensor("INT32"),
    "max_completion_tokens": Tensor("INT32"),
    "sampling_parameters": Tensor("BYTES"),
    "beam_width": Tensor("INT32"),
    "num_return_sequences": Tensor("INT32"),
    "length_penalty": Tensor("FP32"),
    "pad_id": Tensor("INT32"),
    "return_num_input_tokens": Tensor("BOOL"),
    "return_num_output_tokens": Tensor("BOOL"),
    "return_context_logits": Tensor("BOOL"),
    "return_generation_logits": Tensor("BOOL"),
    "return_perf_metrics": Tensor("BOOL"),
}
ALL_INPUTS = INPUTS | STOCK_INPUTS
ALL_JSON_INPUTS = (*JSON_INPUTS, "sampling_parameters")
