"""Reads a body of JSON, within the limits on its structure."""

import json
from http import HTTPStatus
from itertools import accumulate
from typing import Any

from triton_ssd.api.values import without_repeats
from triton_ssd.serve.door.limits import MAX_DEPTH, MAX_VALUES, Refusal, invalid

Json = dict[str, Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def check_structure(body: bytes) -> None:
    """Without parsing it, which would take the memory that these limits save."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    marks = b"".join(marks.split(b'"')[::2]) if strings <= 2 * MAX_VALUES else b""  # those outside strings
    brackets = marks.replace(b",", b"")[: 2 * MAX_VALUES]  # Any more are too many, or close what was never opened.
    if max(accumulate(map(_STEPS.__getitem__, brackets)), default=0) > MAX_DEPTH:
        raise invalid(f"the body is nested more deeply than the limit of {MAX_DEPTH} levels")
    if strings > 2 * MAX_VALUES or sum(map(marks.count, b",[{")) > MAX_VALUES:  # A value may have a name.
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {MAX_VALUES} JSON values")


def read_object(body: bytes) -> Json:
    check_structure(body)
    try:
        fields = json.loads(body.decode("utf-8-sig"), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    return fields
