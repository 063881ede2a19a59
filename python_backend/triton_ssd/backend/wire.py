"""Typed messages in and out of Triton's tensors."""

from typing import Any, TypeVar

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from triton_ssd.deploy.tensors import REQUEST
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import Request

Message = TypeVar("Message")


def json_tensor(name: str, message: object) -> Any:
    return pb_utils.Tensor(name, np.array([[msgspec.json.encode(message)]], dtype=object))


def request_tensor(request: Request) -> Any:
    """How preprocessing hands a request to the orchestrator."""
    return json_tensor(REQUEST, request)


def read_json(request: Any, name: str, kind: type[Message]) -> Message:
    try:
        return msgspec.json.decode(pb_utils.get_input_tensor_by_name(request, name).as_numpy().item(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"{name}: {error}") from error


def packed_tensor(name: str, message: object, prefix: bytes = b"") -> Any:
    return pb_utils.Tensor(name, np.frombuffer(prefix + msgspec.msgpack.encode(message), np.uint8))


def unpack(data: bytes, kind: type[Message]) -> Message:
    return msgspec.msgpack.decode(data, type=kind)
