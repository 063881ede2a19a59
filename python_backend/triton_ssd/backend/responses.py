"""What every model sends back alike: errors, and the end of a request."""

from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.errors import RequestError, TooLongError, UnavailableError
from triton_ssd_client.errors import INVALID_TAG, TOO_LONG_TAG, UNAVAILABLE_TAG

# The codes go by name, since the stub adds TritonError to its module only after it has imported the model.
_CODES_AND_TAGS = {
    TooLongError: ("INVALID_ARG", TOO_LONG_TAG),
    RequestError: ("INVALID_ARG", INVALID_TAG),
    UnavailableError: ("UNAVAILABLE", UNAVAILABLE_TAG),
    Exception: ("INTERNAL", ""),
}


def error_response(error: Exception) -> Any:
    code, tag = next(found for kind, found in _CODES_AND_TAGS.items() if isinstance(error, kind))
    message = str(error).encode(errors="replace").decode()  # TritonError raises on a lone surrogate.
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message + tag, getattr(pb_utils.TritonError, code)))


def send(sender: Any, response: Any, last: bool) -> None:
    """The final flag rides on the last data: sent alone, it can arrive as an extra, empty message."""
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)
