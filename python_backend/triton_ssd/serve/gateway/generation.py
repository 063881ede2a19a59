"""What a checked body asks of the public model, and the tensors in which that goes to Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from triton_ssd.serve.gateway.shapes import Json
from triton_ssd_client.conversion import to_tensors
from triton_ssd_client.grpc_transport import request_message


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
    request = request_message(to_tensors(inputs))
    if shared is not None:
        request.MergeFrom(shared)
    return request
