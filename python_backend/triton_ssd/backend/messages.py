"""How a model reads requests and sends responses, errors among them."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel
from triton_ssd.errors import RequestError, TooLongError, UnavailableError
from triton_ssd_client.errors import INVALID_TAG, TOO_LONG_TAG, UNAVAILABLE_TAG

# The codes go by name, since the stub adds TritonError to its module only after it has imported the model.
_CODES_AND_TAGS = {
    TooLongError: ("INVALID_ARG", TOO_LONG_TAG),
    RequestError: ("INVALID_ARG", INVALID_TAG),
    UnavailableError: ("UNAVAILABLE", UNAVAILABLE_TAG),
    Exception: ("INTERNAL", ""),
}


class DecoupledModel(TritonModel):
    """One of the three models of the ensemble, where each request has a sender for its responses."""

    def start(self, request: Any, sender: Any) -> None:
        """Answer the request, now or later. An exception becomes its only response."""
        raise NotImplementedError

    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                sender = request.get_response_sender()
                try:
                    self.start(request, sender)
                except Exception as error:
                    send(sender, error_response(error), last=True)


def send(sender: Any, response: Any, last: bool) -> None:
    """The final flag goes with the last data. Sent alone, it can reach the client as an extra, empty message."""
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)


def text_tensor(name: str, data: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([[data]], dtype=object))


def read_text(request: Any, name: str) -> bytes:
    return bytes(pb_utils.get_input_tensor_by_name(request, name).as_numpy().item())


def error_response(error: Exception) -> Any:
    code, tag = next(found for kind, found in _CODES_AND_TAGS.items() if isinstance(error, kind))
    message = str(error).encode(errors="replace").decode()  # TritonError raises on a lone surrogate.
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message + tag, getattr(pb_utils.TritonError, code)))
