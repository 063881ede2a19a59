"""The names, types and shapes that an inference may have, on either protocol. The models check the values."""

import math
import struct
from collections.abc import Mapping, Sized
from http import HTTPStatus
from typing import Any

from triton_ssd.api.tensors import CALLABLE, INNER, INNER_MODEL
from triton_ssd.api.values import no_such_input
from triton_ssd.serve.door.limits import MAX_PARAMETER_BYTES, Refusal, invalid, most_elements
from triton_ssd_client.tensors import CONTENTS, Tensor

_ELEMENT_BYTES = {"BOOL": 1, "INT32": 4, "FP32": 4, "UINT64": 8}
_MAX_ITEMS = 64
_TENSOR_PARAMETERS = (
    *("binary_data", "binary_data_size"),
    *("shared_memory_region", "shared_memory_offset", "shared_memory_byte_size"),
)


def declared_inputs(model: str, other_models: bool) -> Mapping[str, Tensor] | None:
    """Returns None for one of the user's `other_models`. A name must have no NUL, at which Triton would cut it."""
    if model in INNER:
        raise invalid(INNER_MODEL)
    if model not in CALLABLE and (not other_models or "\0" in model):
        raise Refusal(HTTPStatus.NOT_FOUND, f"Request for unknown model: {model[:60]!r} is not found")
    return CALLABLE.get(model)


def check_message(request: Any, inputs: Mapping[str, Tensor]) -> None:
    """Checks a ModelInferRequest, and drops the fields that it does not know, which Triton would keep."""
    check_lists(request, inputs)
    request.DiscardUnknownFields()
    parameters, raw = request.parameters, request.raw_input_contents
    size = len(request.id) + len(request.model_version)
    size += sum(len(name) + parameters[name].ByteSize() for name in parameters)
    check_parameters(size, {name: _parameter(parameters[name]) for name in parameters})
    # Triton knows no region of shared memory, unless the user has opened that API.
    sent = [each for each in request.inputs if "shared_memory_region" not in each.parameters]
    if raw and len(raw) != len(sent):
        raise invalid(f"raw_input_contents: expected one for each of the {len(sent)} inputs, not {len(raw)}")
    for index, each in enumerate(sent):
        tensor = declared(each.name, inputs)
        check_tensor(each, tensor, raw[index] if raw else getattr(each.contents, CONTENTS[tensor.datatype]))
    for each in request.inputs:
        is_elsewhere = raw or "shared_memory_region" in each.parameters
        if len(each.contents.ListFields()) > (0 if is_elsewhere else 1):
            raise invalid(f"{each.name:.60}: its data is given in more than one way")


def _parameter(parameter: Any) -> object:
    kind = parameter.WhichOneof("parameter_choice")
    return getattr(parameter, kind) if kind else None


def check_parameters(size: int, parameters: Mapping[str, object]) -> None:
    if size > MAX_PARAMETER_BYTES:
        raise invalid(f"parameters: with the id, they are over the limit of {MAX_PARAMETER_BYTES} bytes")
    for name, value in parameters.items():
        if "\0" in name:
            raise invalid(f"parameters: the name {name!r:.60} has a NUL")
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            raise invalid(f"{name:.60}: expected text, true, false or a finite number, not {value}")


def check_lists(request: Any, known: Sized) -> None:
    """Bounds the request's lists, before any other check goes through their items."""
    lists = {"inputs": request.inputs, "outputs": request.outputs or (), "parameters": request.parameters or ()}
    for name, items in lists.items():
        least, most = (1, len(known)) if name == "inputs" else (0, _MAX_ITEMS)
        if not least <= len(items) <= most:
            raise invalid(f"{name}: expected {least} to {most}, not {len(items)}")
    for tensor in (*request.inputs, *lists["outputs"]):
        # Asked for a `classification` of text, Triton divides by zero.
        for name in tensor.parameters or ():
            if name not in _TENSOR_PARAMETERS:
                raise invalid(f"{tensor.name:.60}: the parameter {name!r:.60} is not supported")


def check_tensor(given: Any, tensor: Tensor, data: bytes | Sized) -> None:
    name, shape = given.name, given.shape
    if given.datatype != tensor.datatype:
        raise invalid(f"{name}: expected the datatype {tensor.datatype}, not {given.datatype!r:.60}")
    lengths = range(most_elements(name) + 1) if tensor.is_list else (1,)
    if len(shape) != 2 or shape[0] != 1 or shape[1] not in lengths:
        expected = f"[1, n], with n up to {most_elements(name)}" if tensor.is_list else "[1, 1]"
        raise invalid(f"{name}: expected the shape {expected}, not {list(shape[:4])}")
    if not _has_exactly(data, tensor.datatype, shape[1]):
        raise invalid(f"{name}: the data does not fit the shape {list(shape)}")


def _has_exactly(data: bytes | Sized, datatype: str, count: int) -> bool:
    if not isinstance(data, bytes):
        return len(data) == count
    if datatype != "BYTES":
        return len(data) == count * _ELEMENT_BYTES[datatype]
    end = 0
    while count and end + 4 <= len(data):  # Each string follows its length.
        end += 4 + struct.unpack_from("<I", data, end)[0]
        count -= 1
    return count == 0 and end == len(data)


def declared(name: str, inputs: Mapping[str, Tensor]) -> Tensor:
    if name not in inputs:
        raise invalid(no_such_input(name, inputs))
    return inputs[name]
