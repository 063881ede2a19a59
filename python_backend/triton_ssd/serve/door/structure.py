"""Reads JSON and protobuf within the limits on their structure, and writes JSON.

One call into C keeps the GIL to its end, and so stops the event loop from any thread. Such a call is either bounded
here, or made to return to Python after each value.
"""

import json
from http import HTTPStatus
from itertools import accumulate
from typing import Any

from google.protobuf.message import DecodeError

from triton_ssd.api.json_reader import read_json
from triton_ssd.serve.door.limits import MAX_DEPTH, MAX_VALUES, Refusal, invalid

Json = dict[str, Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_MARK_BYTES = 32  # about what each comma or bracket of JSON costs once it is parsed
_VARINT, _DELIMITED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_MAX_VARINT_BYTES = 10


def parsed_size(data: bytes) -> int:
    """About the bytes that this JSON, or this part of it, takes once it is parsed."""
    return len(data) + _MARK_BYTES * sum(map(data.count, b",[{"))


def check_structure(body: bytes) -> None:
    """Checks the depth and the number of values without parsing, which would take the memory that they bound."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    marks = b"".join(marks.split(b'"')[::2]) if strings <= 2 * MAX_VALUES else b""  # those outside strings
    brackets = marks.replace(b",", b"")[: 2 * MAX_VALUES]  # Any more are too many, or close what was never opened.
    if max(accumulate(map(_DEPTH_CHANGES.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise invalid(f"the body is nested more deeply than the limit of {MAX_DEPTH} levels")
    if strings > 2 * MAX_VALUES or sum(map(marks.count, b",[{")) > MAX_VALUES:  # A value may have a name.
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {MAX_VALUES} JSON values")


def read_object(body: bytes, *, last_key_wins: bool = False, checked_later: bool = True) -> Json:
    """The keywords are those of `read_json`. By default they suit Triton's routes, which check each field."""
    check_structure(body)
    try:
        fields = read_json(body, last_key_wins=last_key_wins, checked_later=checked_later)
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    return fields


def write_json(value: object, allow_nan: bool = True) -> str:
    return "".join(json.JSONEncoder(ensure_ascii=False, allow_nan=allow_nan).iterencode(value))


def read_message(data: bytes, kind: Any) -> Any:
    """`kind` is the class of a protobuf message. A packed list of numbers counts as one field."""
    try:
        if len(data) > 2 * MAX_VALUES:  # Each field takes two bytes or more.
            _count_fields(memoryview(data), kind.DESCRIPTOR, 0)
        return kind.FromString(data)
    except DecodeError as error:
        raise invalid(f"the message is no {kind.DESCRIPTOR.name}") from error


def _count_fields(data: memoryview, descriptor: Any, count: int) -> int:
    """Adds those of this message and of the messages within it to `count`, without parsing any."""
    fields, end = descriptor.fields_by_number, 0
    while end < len(data):
        count += 1
        if count > MAX_VALUES:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the message is over the limit of {MAX_VALUES} fields")
        tag, end = _varint(data, end)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, end = _varint(data, end)
        elif wire_type == _DELIMITED:
            length, start = _varint(data, end)
            end = start + length
            if number in fields and (inner := fields[number].message_type):
                count = _count_fields(data[start:end], inner, count)
        elif wire_type in _FIXED_BYTES:
            end += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
    return count


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Returns the value, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if not byte & 0x80:
            return value, start + index + 1
    raise DecodeError
