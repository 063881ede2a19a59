"""What each model takes, beyond the tensors that our client uses too, which are in `triton_ssd_client.tensors`."""

import difflib
from collections.abc import Collection
from typing import Any

from triton_ssd_client.tensors import INPUTS, JSON_INPUTS, MODEL, Tensor

REQUEST, CHUNK = "request", "chunk"  # JSON, along the ensemble
CALL, REPLY = "call", "reply"  # MessagePack, to and from the draft and the target

# A request's parameters that are no inputs:
REQUEST_ID = "id"  # Over HTTP, Triton 2.51 passes it on as one.
TICKET = "ssd_ticket"  # from the front door, as CALLER/NAME: whose turns the request takes, and its name for a cancel
TRITONS_OWN = ("triton_", "binary_data_")  # Their names start so.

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
GRAMMAR_INPUTS = ("tools", "guided_decoding_guide", "guided_decoding_guide_type")

CALLABLE = {MODEL: ALL_INPUTS, "preprocessing": ALL_INPUTS, "orchestrator": {REQUEST: Tensor("BYTES")}}  # by clients
GENERATING = (MODEL, "orchestrator")
INNER = ("draft", "target", "postprocessing")
INNER_MODEL = "only the orchestrator may call this model; send requests to `ensemble`"


def no_such_input(name: str, known: Collection[str]) -> str:
    name = repr(name[:60])[1:-1]
    longer = [each for each in known if each.startswith(f"{name}_")]  # such as for OpenAI's stop
    close = sorted(longer, key=len) or difflib.get_close_matches(name, known, n=1)
    return f"{name}: no such input; did you mean {close[0]}?" if close else f"{name}: no such input"


def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """JSON parsers disagree on which of two values counts, so a filter in front of us may have seen the other."""
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} occurs twice")
        found[key] = value
    return found


def without_nulls(fields: Any) -> Any:
    """A null counts as left out. What is no JSON object stays as it is, for its own check to refuse."""
    return {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
