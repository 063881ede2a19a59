"""Types that check the value of a setting or an input, as people write it."""

import json
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from triton_ssd.engines.devices import Device


def _check_device(text: str) -> str:
    Device.parse(text)
    return text


def _refuse_booleans(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read true as 1
        raise ValueError("expected a number")
    return value


def _as_json_object(value: object) -> str:
    """A flag and config.pbtxt give JSON, and a settings file may give a table."""
    try:
        options = json.loads(value) if isinstance(value, str) else value
        if isinstance(options, dict):
            return json.dumps(options)
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError('expected a JSON object, such as {"name": "value"}')


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, Field(min_length=1, max_length=4096)]
Number = Annotated[int, BeforeValidator(_refuse_booleans)]
Real = Annotated[float, BeforeValidator(_refuse_booleans), Field(allow_inf_nan=False)]
DeviceName = Annotated[str, AnyCase, AfterValidator(_check_device)]
Size = Annotated[ByteSize, BeforeValidator(_refuse_booleans), Field(gt=0, lt=2**50)]
Options = Annotated[str, BeforeValidator(_as_json_object)]
Key = Annotated[str, Field(pattern="^[!-~]{1,1024}$")]  # as a header can carry it
Port = Annotated[Number, Field(ge=1, le=65535)]
Seconds = Annotated[Number, Field(ge=1, le=86400)]
