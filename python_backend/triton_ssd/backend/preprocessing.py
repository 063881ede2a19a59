"""The `preprocessing` model: public inputs to a checked, tokenized request."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel, error_response, send
from triton_ssd.backend.files import fetch, load_tokenizer
from triton_ssd.backend.inputs import Inputs
from triton_ssd.backend.relay import request_tensor
from triton_ssd.backend.requests import RequestMaker
from triton_ssd.deploy.plans import find_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import MAX_INT
from triton_ssd_client.tensors import INPUTS

_LARGE_BYTES, _ELEMENT_BYTES = 2**15, 2**7
_TRITONS_OWN = ("triton_", "binary_data_")
_REQUEST_ID = "id"  # Over HTTP, older servers pass it on as a parameter.


class PreprocessingModel(TritonModel):
    def load(self, settings: Settings) -> None:
        target = fetch(find_target(settings))
        tokenizer = load_tokenizer(target)
        # The orchestrator's limit is the one that counts, so a config.pbtxt that names none here adds no default.
        context = target.context_within(settings.given().get("max_context", MAX_INT))
        self._make_request = RequestMaker(tokenizer, context, target.vocab_size or tokenizer.size)
        self._slow_lane = ThreadPoolExecutor(1, "large requests")

    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                self._take(request)

    def finalize(self) -> None:
        super().finalize()
        self._slow_lane.shutdown()

    def _take(self, request: Any) -> None:
        """A large request can take seconds to tokenize, so it holds up only other large ones."""
        sender = request.get_response_sender()
        try:
            values = _values(request)
        except Exception as error:
            send(sender, error_response(error), last=True)
            return
        if _size(list(values.values())) > _LARGE_BYTES:
            self._slow_lane.submit(self._answer, sender, values)
        else:
            self._answer(sender, values)

    def _answer(self, sender: Any, values: dict[str, object]) -> None:
        try:
            with self.heartbeat.working():  # on either thread
                response = pb_utils.InferenceResponse([request_tensor(self._make_request(Inputs.parse(values)))])
        except Exception as error:
            response = error_response(error)
        send(sender, response, last=True)


def _size(value: object) -> int:
    """About its bytes. An element counts for more, since each is checked and tokenized on its own."""
    if isinstance(value, list):
        overhead = _ELEMENT_BYTES * len(value)
        return overhead if overhead > _LARGE_BYTES else overhead + sum(map(_size, value))
    return len(value) if isinstance(value, bytes | str) else 0


def _values(request: Any) -> dict[str, object]:
    """Over HTTP, Triton turns a key that names no input into a parameter, where a misspelling would go unnoticed."""
    try:
        parameters = json.loads(request.parameters())
    except ValueError as error:
        raise RequestError("parameters: a name or a value is not valid UTF-8") from error
    values = {name: value for name, value in parameters.items() if not name.startswith(_TRITONS_OWN)}
    values.pop(_REQUEST_ID, None)
    for tensor in request.inputs():
        if (name := tensor.name()) in values:
            raise RequestError(f"{name}: given both as an input and as a parameter")
        values[name] = tensor.as_numpy().ravel().tolist() if INPUTS[name].is_list else tensor.as_numpy().item()
    return values
