"""Bytes in and out of Triton's tensors, and errors as its responses."""

from typing import Any, TypeVar

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from triton_ssd.errors import RequestError, TooLongError, UnavailableError
from triton_ssd_client.errors import INVALID_TAG, TOO_LONG_TAG, UNAVAILABLE_TAG

Message = TypeVar("Message")
# The codes go by name, since the stub adds TritonError to its module only after it has imported the model.
_CODES_AND_TAGS = {
    TooLongError: ("INVALID_ARG", TOO_LONG_TAG),
    RequestError: ("INVALID_ARG", INVALID_TAG),
    UnavailableError: ("UNAVAILABLE", UNAVAILABLE_TAG),
    Exception: ("INTERNAL", ""),
}


def text_tensor(name: str, data: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([[data]], dtype=object))


def read_text(request: Any, name: str) -> bytes:
    return bytes(pb_utils.get_input_tensor_by_name(request, name).as_numpy().item())


def packed_tensor(name: str, message: object, prefix: bytes = b"") -> Any:
    return pb_utils.Tensor(name, np.frombuffer(prefix + msgspec.msgpack.encode(message), np.uint8))


def unpack(data: bytes, kind: type[Message]) -> Message:
    return msgspec.msgpack.decode(data, type=kind)


def error_response(error: Exception) -> Any:
    code, tag = next(found for kind, found in _CODES_AND_TAGS.items() if isinstance(error, kind))
    message = str(error).encode(errors="replace").decode()  # TritonError raises on a lone surrogate.
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message + tag, getattr(pb_utils.TritonError, code)))
