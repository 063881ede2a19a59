"""Typed messages in and out of Triton's tensors."""

from typing import Any, TypeVar

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

Message = TypeVar("Message")


def text_tensor(name: str, data: bytes) -> Any:
    return pb_utils.Tensor(name, np.array([[data]], dtype=object))


def read_text(request: Any, name: str) -> bytes:
    return bytes(pb_utils.get_input_tensor_by_name(request, name).as_numpy().item())


def packed_tensor(name: str, message: object, prefix: bytes = b"") -> Any:
    return pb_utils.Tensor(name, np.frombuffer(prefix + msgspec.msgpack.encode(message), np.uint8))


def unpack(data: bytes, kind: type[Message]) -> Message:
    return msgspec.msgpack.decode(data, type=kind)
