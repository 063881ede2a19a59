"""What a checked body asks of the public model, and the tensors in which that goes to Triton."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2

from triton_ssd.api.inputs import Inputs
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd_client.tensors import CONTENTS, MODEL, checked


@dataclass(frozen=True)
class Generation:
    """It stands for one request for each seed of each prompt, in that order."""

    prompts: Sequence[Json]  # Each has one of the inputs `text_input`, `input_ids` and `messages`.
    inputs: Json  # All requests share these. A None counts as left out.
    seeds: Sequence[int | None] = (None,)
    places: Mapping[str, str] = field(default_factory=dict)  # the client's names for the places that refusals name

    def __len__(self) -> int:
        return len(self.prompts) * len(self.seeds)

    def own_inputs(self, index: int) -> Json:
        """The inputs in which that request differs from the others."""
        prompt, choice = divmod(index, len(self.seeds))
        return self.prompts[prompt] | {"seed": self.seeds[choice]}


def infer_request(inputs: Json, shared: Any = None) -> Any:
    """A ModelInferRequest with these inputs, beside those that the request `shared` has encoded already."""
    request = service_pb2.ModelInferRequest(model_name=MODEL)
    if shared is not None:
        request.MergeFrom(shared)
    for name, value in inputs.items():
        if value is not None and (elements := _elements(name, value)):
            datatype = ALL_INPUTS[name].datatype
            tensor = request.inputs.add(name=name, datatype=datatype, shape=[1, len(elements)])
            contents = getattr(tensor.contents, CONTENTS[datatype])
            contents.extend(map(str.encode, elements) if datatype == "BYTES" else elements)
    return request


def _elements(name: str, value: Any) -> list[Any]:
    tensor = ALL_INPUTS[name]
    if tensor.json:
        return [json.dumps(value, ensure_ascii=False)]
    if value == [] and Inputs.model_fields[name].default is None:
        raise refusal(name, "expected at least one item, since an empty list allows no answer")
    return [checked(name, tensor.datatype, each) for each in (value if tensor.is_list else [value])]
