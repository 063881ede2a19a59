"""Types that check the value of a setting, as people write it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field
from pydantic_core import CoreSchema, core_schema

from triton_ssd.api.json_reader import read_json
from triton_ssd.api.values import AnyCase, Number, refuse_booleans
from triton_ssd.engines.planning.devices import Device
from triton_ssd.text.chat.formats.catalog import AUTO, FORMATS

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


@dataclass(frozen=True)
class OneOf:
    choices: tuple[str, ...]

    def __get_pydantic_core_schema__(self, *_: object) -> CoreSchema:
        return core_schema.literal_schema(list(self.choices))


def _check_device(text: str) -> str:
    Device.parse(text)
    return text


def _check_home(name: str) -> str:
    try:
        Path(name).expanduser()
    except RuntimeError:
        raise ValueError("its ~ names no user's home. For your own, start with ~/") from None
    return name


def _as_origins(value: object) -> str:
    """Spells the origins as a browser sends them. A settings file and a repeated flag give a list."""
    listed = ",".join(map(str, value if isinstance(value, list) else [value])).split(",")
    origins = [_USUAL_PORT.sub(r"\1\2", each.strip().lower().removesuffix("/")) for each in listed]
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise ValueError("expected * or origins such as https://chat.example.com, with no path")
    return ",".join(origins)


def _as_several(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_json_object(value: object) -> str:
    """A flag and config.pbtxt give JSON, and a settings file may give a table."""
    try:
        options = read_json(value, checked_later=True) if isinstance(value, str) else value
        if isinstance(options, dict):
            return json.dumps(options)
    except (TypeError, ValueError, RecursionError):
        pass
    raise ValueError('expected a JSON object, such as {"name": "value"}, with each name once')


Name = Annotated[str, Field(min_length=1, max_length=4096)]
Location = Annotated[Name, AfterValidator(_check_home)]  # a path, or a model's name on the hub
Origins = Annotated[Name, BeforeValidator(_as_origins)]
DeviceName = Annotated[str, AnyCase, AfterValidator(_check_device)]
FormatName = Annotated[str, OneOf((AUTO, *FORMATS)), AnyCase]
Size = Annotated[ByteSize, BeforeValidator(refuse_booleans), Field(gt=0, lt=2**50)]
SizeOrZero = Annotated[ByteSize, BeforeValidator(refuse_booleans), Field(ge=0, lt=2**50)]
Options = Annotated[str, BeforeValidator(_as_json_object)]
_Key = Annotated[str, Field(pattern="^[!-~]{1,1024}$")]  # the characters that an HTTP header can carry
Keys = Annotated[tuple[_Key, ...], BeforeValidator(_as_several), Field(min_length=1)]
Port = Annotated[Number, Field(ge=1, le=65535)]
Seconds = Annotated[Number, Field(ge=1, le=86400)]
