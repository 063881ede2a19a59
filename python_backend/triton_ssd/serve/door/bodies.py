"""The JSON of Triton's HTTP routes: from what a client may write to what Triton can parse."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from triton_ssd.api.tensors import ALL_INPUTS, REQUEST_ID, TRITONS_OWN
from triton_ssd.api.values import without_nulls
from triton_ssd.serve.door.limits import invalid, most_elements
from triton_ssd.serve.door.structure import Json, write_json
from triton_ssd.serve.door.tensors import check_lists, check_parameters, check_tensor, declared
from triton_ssd_client import InvalidRequestError
from triton_ssd_client.tensors import Tensor, checked

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_TRACE_FIELDS = {
    "trace_level": list[str] | None,
    **dict.fromkeys(("trace_rate", "trace_count", "log_frequency"), str | None),
}
_CONTROL_FIELDS: Mapping[str, Any] = {
    **_TRACE_FIELDS,
    **dict.fromkeys(("ready", "log_info", "log_warning", "log_error"), bool),
    "log_verbose_level": Annotated[int, msgspec.Meta(ge=0, lt=2**31)],
    "log_format": Literal["default", "ISO8601"],
    "parameters": Json,
}
_RESERVED_PARAMETERS: Mapping[str, Any] = {
    **dict.fromkeys(("sequence_start", "sequence_end", "binary_data", "binary_data_output"), bool),
    **dict.fromkeys(("priority", "timeout", "binary_data_size"), _Count),
    **dict.fromkeys(("shared_memory_byte_size", "shared_memory_offset"), _Count),
    "sequence_id": _Count | Annotated[str, msgspec.Meta(max_length=128)],
    "shared_memory_region": str,
}


def generate_fields(fields: Json, inputs: Mapping[str, Tensor]) -> Json:
    """The body of `generate` or `generate_stream`, as Triton can take it."""
    fields = without_nulls(fields)
    if not isinstance(nested := fields.pop("parameters", {}), dict):
        raise invalid("parameters: expected a JSON object")
    nested = without_nulls(nested)
    if twice := fields.keys() & nested.keys():
        raise invalid(f"{min(twice):.60}: given both beside and within parameters")
    fields = {name: value for name, value in (fields | nested).items() if not name.startswith(TRITONS_OWN)}
    label = {REQUEST_ID: _checked(REQUEST_ID, "BYTES", fields.pop(REQUEST_ID))} if REQUEST_ID in fields else {}
    check_parameters(len(label.get(REQUEST_ID, "")), {})
    if not fields:  # With no input at all, Triton's ensemble fails by itself.
        raise invalid(f"{next(iter(inputs))}: missing")
    return label | {name: _json_elements(name, declared(name, inputs), value) for name, value in fields.items()}


def control_fields(fields: Json) -> Json:
    """The body of any other route. In the settings for tracing, a null restores the default."""
    fields = {name: value for name, value in fields.items() if value is not None or name in _TRACE_FIELDS}
    _check_types(fields, _CONTROL_FIELDS)
    if "parameters" in fields:
        fields["parameters"] = without_nulls(fields["parameters"])
    for name, value in fields.get("parameters", {}).items():
        if name not in ("config", "unload_dependents") and not name.startswith("file:"):
            raise invalid(f"parameters: {name!r:.60} is none of config, file:PATH and unload_dependents")
        _check_types({name: value}, {name: bool if name == "unload_dependents" else str})
    return fields


def _check_types(fields: Json, types: Mapping[str, Any]) -> None:
    for name in sorted(fields.keys() & types.keys()):
        try:
            msgspec.convert(fields[name], types[name])
        except (msgspec.ValidationError, UnicodeError) as error:
            raise invalid(f"{name:.60}: {error!s:.200}") from error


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
        check_lists(request, inputs)
        parts: list[Any] = [request, *request.inputs, *(request.outputs or ())]
        for part in parts:
            part.parameters = without_nulls(part.parameters or {}) or None
            _check_types(part.parameters or {}, _RESERVED_PARAMETERS)
        check_parameters(len(msgspec.json.encode([request.id, request.parameters])), request.parameters or {})
        for each in request.inputs:
            tensor = declared(each.name, inputs)
            size = (each.parameters or {}).get("binary_data_size")
            if isinstance(size, int):
                check_tensor(each, tensor, binary[:size])
                binary = binary[size:]
            else:
                each.data = _json_elements(each.name, tensor, each.data)
                check_tensor(each, tensor, each.data)
        return msgspec.json.encode(request)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid(f"the body is no inference request: {error!s:.300}") from error


def _json_elements(name: str, tensor: Tensor, value: Any) -> list[Any]:
    """A tensor may be written as its one element, as a list, or with its batch axis."""
    row = value[0] if _is_single(value, list) else value
    if name in ALL_INPUTS and ALL_INPUTS[name].json and not (isinstance(row, str) or _is_single(row, str)):
        row = write_json(value)
    elements = row if isinstance(row, list) else [row]
    if tensor.is_list and len(elements) > most_elements(name):
        raise invalid(f"{name}: expected at most {most_elements(name)} values, not {len(elements)}")
    if not tensor.is_list and len(elements) != 1:
        raise invalid(f"{name}: expected one value, not {len(elements)}")
    return [_checked(name, tensor.datatype, element) for element in elements]


def _is_single(value: object, kind: type) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], kind)


def _checked(name: str, datatype: str, value: object) -> Any:
    try:
        return checked(name, datatype, value)
    except InvalidRequestError as error:
        raise invalid(str(error)) from error
