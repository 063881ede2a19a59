"""The names, types and shapes that an inference may have, on either protocol. The models check the values."""

import math
import struct
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from triton_ssd.deploy.tensors import (
    CALLABLE,
    INNER,
    INNER_MODEL,
    no_such_input,
)
from triton_ssd.door.limits import MAX_ELEMENTS, MAX_PARAMETER_BYTES, invalid
from triton_ssd_client.grpc_transport import CONTENTS
from triton_ssd_client.tensors import Tensor

_ELEMENT_BYTES = {"BOOL": 1, "INT32": 4, "FP32": 4, "UINT64": 8}
_MAX_OUTPUTS = 64


def declared_inputs(model: str) -> Mapping[str, Tensor] | None:
    """None for a model that is not ours. Triton refuses it, unless the user has loaded one of that name."""
    if model in INNER:
        raise invalid(INNER_MODEL)
    return CALLABLE.get(model)


def check_message(request: Any, inputs: Mapping[str, Tensor]) -> None:
    """For a ModelInferRequest."""
    parameters = request.parameters
    size = sum(len(name) + parameters[name].ByteSize() + 4 for name in parameters)
    check_parameters(len(request.id) + size, {name: _parameter(parameters[name]) for name in parameters})
    check_lists(request.inputs, request.outputs, inputs)
    raw = iter(request.raw_input_contents)
    for each in request.inputs:
        tensor = declared(each.name, inputs)
        if "shared_memory_region" in each.parameters:  # Triton knows none, unless the user has opened that API.
            continue
        data = next(raw, b"") if request.raw_input_contents else getattr(each.contents, CONTENTS[tensor.datatype])
        check_tensor(each, tensor, data)


def _parameter(parameter: Any) -> object:
    return (kind := parameter.WhichOneof("parameter_choice")) and getattr(parameter, kind)


def check_parameters(size: int, parameters: Mapping[str, object]) -> None:
    if size > MAX_PARAMETER_BYTES:
        raise invalid(f"parameters: with the id, they are over the limit of {MAX_PARAMETER_BYTES} bytes")
    for name, value in parameters.items():
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            raise invalid(f"{name:.60}: expected text, true, false or a finite number, not {value}")


def check_lists(inputs: Sized, outputs: Sequence[Any], known: Sized) -> None:
    if not 0 < len(inputs) <= len(known) or len(outputs) > _MAX_OUTPUTS:
        raise invalid(f"inputs: expected 1 to {len(known)}, and at most {_MAX_OUTPUTS} outputs")
    for output in outputs:
        if "classification" in (output.parameters or ()):
            raise invalid(f"{output.name:.60}: this output has no classes")


def check_tensor(given: Any, tensor: Tensor, data: bytes | Sized) -> None:
    name, shape = given.name, given.shape
    if given.datatype != tensor.datatype:
        raise invalid(f"{name}: expected the datatype {tensor.datatype}, not {given.datatype!r:.60}")
    if len(shape) != 2 or shape[0] != 1 or not (0 <= shape[1] <= MAX_ELEMENTS if tensor.is_list else shape[1] == 1):
        expected = f"[1, n], with n up to {MAX_ELEMENTS}" if tensor.is_list else "[1, 1]"
        raise invalid(f"{name}: expected the shape {expected}, not {list(shape[:4])}")
    if not (_holds(data, tensor.datatype, shape[1]) if isinstance(data, bytes) else len(data) == shape[1]):
        raise invalid(f"{name}: the data does not fit the shape {list(shape)}")


def _holds(raw: bytes, datatype: str, count: int) -> bool:
    if datatype != "BYTES":
        return len(raw) == count * _ELEMENT_BYTES[datatype]
    end = 0
    while count and end + 4 <= len(raw):  # Each string follows its length.
        end, count = end + 4 + struct.unpack_from("<I", raw, end)[0], count - 1
    return (count, end) == (0, len(raw))


def declared(name: str, inputs: Mapping[str, Tensor]) -> Tensor:
    if name not in inputs:
        raise invalid(no_such_input(name, inputs))
    return inputs[name]
