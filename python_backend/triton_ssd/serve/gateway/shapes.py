"""What OpenAI's JSON is built from."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from triton_ssd.api.values import without_nulls

Json = dict[str, Any]
_Item = TypeVar("_Item")
# Above every limit of the model's. Millions of items, or of errors, would hold up every stream.
BoundedList = Annotated[list[_Item], Field(max_length=2**13, fail_fast=True)]


class Lenient(BaseModel):
    """Clients send back messages with whatever their library has added to them."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        return without_nulls(fields)
