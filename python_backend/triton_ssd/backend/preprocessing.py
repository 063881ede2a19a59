"""The `preprocessing` model: public inputs to a checked, tokenized request."""

import json
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel, error_response
from triton_ssd.backend.files import fetch, load_tokenizer
from triton_ssd.backend.inputs import Inputs
from triton_ssd.backend.wire import json_tensor
from triton_ssd.deploy.plans import find_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.deploy.tensors import REQUEST

_TRITONS_OWN = ("triton_", "binary_data_")


class PreprocessingModel(TritonModel):
    def load(self, settings: Settings) -> None:
        self._tokenizer = load_tokenizer(fetch(find_target(settings)))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        try:
            # Over HTTP, Triton turns a key that names no input into a parameter, where it would go unnoticed.
            parameters = json.loads(request.parameters())
            values = {name: value for name, value in parameters.items() if not name.startswith(_TRITONS_OWN)}
            values |= {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
            return pb_utils.InferenceResponse([json_tensor(REQUEST, Inputs.parse(values).request(self._tokenizer))])
        except Exception as error:
            return error_response(error)
