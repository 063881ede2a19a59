"""What the bodies and answers of all APIs are built from, and how a body is read."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from triton_ssd.api.declaration import traits_of
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.messages import Closed
from triton_ssd.api.values import without_nulls
from triton_ssd.serve.door.structure import read_object
from triton_ssd.serve.gateway.errors import refusal, unsupported
from triton_ssd_client.tensors import Tensor

Json = dict[str, Any]
_Item = TypeVar("_Item")
_Model = TypeVar("_Model", bound=BaseModel)
# The bound is above every limit of the model's. Millions of items, or of errors, would hold up every stream.
BoundedList = Annotated[list[_Item], Field(max_length=2**13, fail_fast=True)]

_JSON_TYPES = {"BYTES": str, "BOOL": bool, "INT32": int, "UINT64": int, "FP32": float}


def text_as(item: Callable[[str], object]) -> BeforeValidator:
    """For a list that a client may also write as a text, which stands for its one item."""
    return BeforeValidator(lambda sent: [item(sent)] if isinstance(sent, str) else sent)


TextAsPart = text_as(lambda text: {"type": "text", "text": text})


def encoded(value: object) -> msgspec.Raw:
    """For a part of an answer that is encoded ahead of the rest."""
    return msgspec.Raw(msgspec.json.encode(value))


class Lenient(BaseModel):
    """Clients send back messages with whatever their library has added to them."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        return without_nulls(fields)


class Typed(Closed):
    type: str  # `of_kind` picks the class by it.


class JsonBody(BaseModel):
    """Each field is acted on, known to be harmless, or refused by its name. A null counts as left out."""

    model_config = ConfigDict(strict=True)

    ignored: ClassVar[Collection[str]] = ()  # They cannot change the answer.
    idle: ClassVar[Mapping[str, object]] = {}  # They can, unless they have this value.
    reasons: ClassVar[Mapping[str, str]] = {}  # why a field is not supported

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls.of(read_object(data, last_key_wins=True, checked_later=False))

    @classmethod
    def of(cls, fields: Json) -> Self:
        given = {name: value for name, value in fields.items() if value not in (None, cls.idle.get(name))}
        if unknown := given.keys() - cls.model_fields.keys() - set(cls.ignored):
            name = min(unknown)[:60]
            close = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
            raise unsupported(name, cls.reasons.get(name, f"did you mean {close[0]}?" if close else ""))
        body = validated(cls, given)
        body.check()
        return body

    def check(self) -> None:
        """The rules that hold between its fields."""

    def has_references(self) -> bool:
        """Whether it names something that its translation writes out in full."""
        return False


def validated(kind: type[_Model], fields: object, place: str = "") -> _Model:
    """`place` is where the fields stand in the body."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(filter(None, (place, *(f"{part!s:.60}" for part in problem["loc"]))))
        if problem["type"] == "extra_forbidden":
            raise unsupported(param) from error
        reason = problem["msg"].removeprefix("Value error, ")
        raise refusal(param, reason[0].lower() + reason[1:]) from error


def of_kind(kinds: Mapping[str, type[_Model]], fields: Json, place: str, default: str = "") -> _Model:
    """An object whose `type` says which of these it is."""
    if (kind := fields.get("type") or default) not in tuple(kinds):
        raise unsupported(f"{place}.type", f"expected {', '.join(kinds)}, not {kind!r:.60}")
    return validated(kinds[kind], fields, place)


def _json_type(tensor: Tensor) -> Any:
    element = Json if tensor.json else _JSON_TYPES[tensor.datatype]
    return (BoundedList[element] if tensor.is_list else element) | None  # type: ignore[valid-type]


# The inputs of the public model that every API for generating takes under the same name. The model checks their ranges.
SHARED: dict[str, Any] = {
    name: (_json_type(each.tensor), None) for name, each in traits_of(Inputs).items() if each.openai
}

if TYPE_CHECKING:
    _Inputs = JsonBody
else:
    _Inputs = create_model("Inputs", __base__=JsonBody, **SHARED)


class GeneratingBody(_Inputs):
    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's range is narrower than ours.
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stream: bool = False

    def shared(self) -> Json:
        return self.model_dump(include=set(SHARED), exclude_none=True)
