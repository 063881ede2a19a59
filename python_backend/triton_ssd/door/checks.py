"""What a request may hold before Triton parses it: its structure and its types. The models check the values."""

import json
import math
import struct
from collections.abc import Mapping, Sequence, Sized
from http import HTTPStatus
from itertools import accumulate
from typing import Any

import msgspec

from triton_ssd.deploy.tensors import (
    ALL_JSON_INPUTS,
    CALLABLE,
    INNER,
    INNER_MODEL,
    REQUEST_ID,
    TRITONS_OWN,
    no_such_input,
    without_repeats,
)
from triton_ssd.door.limits import MAX_DEPTH, MAX_ELEMENTS, MAX_PARAMETER_BYTES, MAX_VALUES, Refusal, invalid
from triton_ssd_client import InvalidRequestError
from triton_ssd_client.conversion import checked
from triton_ssd_client.grpc_transport import CONTENTS
from triton_ssd_client.tensors import Tensor

Json = dict[str, Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_ELEMENT_BYTES = {"BOOL": 1, "INT32": 4, "FP32": 4, "UINT64": 8}
_MAX_OUTPUTS = 64


def check_structure(body: bytes) -> None:
    """Without parsing it, which would take the memory that these limits save."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    too_many = marks.count(b'"') > 4 * MAX_VALUES  # A value may have a name.
    if not too_many:
        marks = b"".join(marks.split(b'"')[::2])  # those outside strings
    if too_many or sum(map(marks.count, b",[{")) > MAX_VALUES:
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {MAX_VALUES} JSON values")
    brackets = marks.replace(b",", b"")[: 2 * MAX_VALUES]  # Any more would close what was never opened.
    if max(accumulate(map(_STEPS.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise invalid(f"the body is nested more deeply than the limit of {MAX_DEPTH} levels")


def read_object(body: bytes) -> Json:
    check_structure(body)
    try:
        fields = json.loads(body.decode("utf-8-sig"), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    return fields


def declared_inputs(model: str) -> Mapping[str, Tensor] | None:
    """None for a model that is not ours. Triton refuses it, unless the user has loaded one of that name."""
    if model in INNER:
        raise invalid(INNER_MODEL)
    return CALLABLE.get(model)


def generate_fields(fields: Json, inputs: Mapping[str, Tensor]) -> Json:
    """The body of `generate` or `generate_stream`, as Triton can take it."""
    fields = _without_nulls(fields)
    if not isinstance(nested := fields.pop("parameters", {}), dict):
        raise invalid("parameters: expected a JSON object")
    if twice := fields.keys() & (nested := _without_nulls(nested)).keys():
        raise invalid(f"{min(twice):.60}: given both beside and within parameters")
    fields = {name: value for name, value in (fields | nested).items() if not name.startswith(TRITONS_OWN)}
    label = {REQUEST_ID: _checked(REQUEST_ID, "BYTES", fields.pop(REQUEST_ID))} if REQUEST_ID in fields else {}
    _check_parameters(len(label.get(REQUEST_ID, "")), {})
    return label | {name: _json_elements(name, _declared(name, inputs), value) for name, value in fields.items()}


class _JsonTensor(msgspec.Struct, omit_defaults=True):
    name: str
    parameters: dict[str, bool | int | str | None] | None = None


class _JsonInput(_JsonTensor, kw_only=True):
    datatype: str
    shape: list[int]
    data: Any = None


class _JsonInference(msgspec.Struct, omit_defaults=True):
    inputs: list[_JsonInput]
    id: str | None = None
    parameters: dict[str, bool | int | float | str | None] | None = None
    outputs: list[_JsonTensor] | None = None


def infer_header(fields: Json, binary: bytes, inputs: Mapping[str, Tensor]) -> bytes:
    """The JSON of `infer`, as Triton can take it. `binary` holds the tensors that follow it."""
    try:
        request = msgspec.convert(fields, _JsonInference)
        parts: list[Any] = [request, *request.inputs, *(request.outputs or ())]
        for part in parts:
            part.parameters = _without_nulls(part.parameters or {}) or None
        _check_parameters(len(msgspec.json.encode([request.id, request.parameters])), request.parameters or {})
        _check_lists(request.inputs, request.outputs or (), inputs)
        for each in request.inputs:
            tensor, size = _declared(each.name, inputs), (each.parameters or {}).get("binary_data_size")
            if isinstance(size, int):
                _check_tensor(each, tensor, binary[:size])
                binary = binary[size:]
            else:
                each.data = _json_elements(each.name, tensor, each.data)
                _check_tensor(each, tensor, each.data)
        return msgspec.json.encode(request)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid(f"the body is no inference request: {error!s:.300}") from error


def check_message(request: Any, inputs: Mapping[str, Tensor]) -> None:
    """For a ModelInferRequest."""
    parameters = request.parameters
    size = sum(len(name) + parameters[name].ByteSize() + 4 for name in parameters)
    _check_parameters(len(request.id) + size, {name: _parameter(parameters[name]) for name in parameters})
    _check_lists(request.inputs, request.outputs, inputs)
    raw = iter(request.raw_input_contents)
    for each in request.inputs:
        tensor = _declared(each.name, inputs)
        if "shared_memory_region" in each.parameters:  # Triton knows none, unless the user has opened that API.
            continue
        data = next(raw, b"") if request.raw_input_contents else getattr(each.contents, CONTENTS[tensor.datatype])
        _check_tensor(each, tensor, data)


def _parameter(parameter: Any) -> object:
    return (kind := parameter.WhichOneof("parameter_choice")) and getattr(parameter, kind)


def _check_parameters(size: int, parameters: Mapping[str, object]) -> None:
    if size > MAX_PARAMETER_BYTES:
        raise invalid(f"parameters: with the id, they are over the limit of {MAX_PARAMETER_BYTES} bytes")
    for name, value in parameters.items():
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            raise invalid(f"{name:.60}: expected text, true, false or a finite number, not {value}")


def _check_lists(inputs: Sized, outputs: Sequence[Any], declared: Sized) -> None:
    if len(inputs) > len(declared) or len(outputs) > _MAX_OUTPUTS:
        raise invalid(f"inputs: expected at most {len(declared)}, and at most {_MAX_OUTPUTS} outputs")
    for output in outputs:
        if "classification" in (output.parameters or ()):
            raise invalid(f"{output.name:.60}: this output has no classes")


def _check_tensor(given: Any, tensor: Tensor, data: bytes | Sized) -> None:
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


def _json_elements(name: str, tensor: Tensor, value: Any) -> list[Any]:
    """A tensor may be written as its one element, as a list, or with its batch axis."""
    row = value[0] if _is_single(value, list) else value
    if name in ALL_JSON_INPUTS and not (isinstance(row, str) or _is_single(row, str)):
        row = json.dumps(value, ensure_ascii=False)
    elements = row if isinstance(row, list) else [row]
    if len(elements) > MAX_ELEMENTS if tensor.is_list else len(elements) != 1:
        expected = f"at most {MAX_ELEMENTS} values" if tensor.is_list else "one value"
        raise invalid(f"{name}: expected {expected}, not {len(elements)}")
    return [_checked(name, tensor.datatype, element) for element in elements]


def _is_single(value: object, kind: type) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], kind)


def _checked(name: str, datatype: str, value: object) -> Any:
    try:
        return checked(name, datatype, value)
    except InvalidRequestError as error:
        raise invalid(str(error)) from error


def _declared(name: str, inputs: Mapping[str, Tensor]) -> Tensor:
    if name not in inputs:
        raise invalid(no_such_input(name, inputs))
    return inputs[name]


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
