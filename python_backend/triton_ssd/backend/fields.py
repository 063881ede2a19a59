"""How an input is declared. Its checks, its refusals and its row in the docs all come from that declaration."""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from triton_ssd.deploy.tensors import without_nulls
from triton_ssd.pipeline.request import MAX_INT

MAX_INPUT_BYTES = 2**21  # in any one string: about half a million tokens


class Declared(BaseModel):
    """A field's title completes "expected ...", and its description says what the input does."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


NullsLeftOut = BeforeValidator(without_nulls)


def declare(default: object, allowed: str, meaning: str, **checks: Any) -> Any:
    return Field(default, title=allowed, description=meaning, **checks)


def integer(default: int | None, low: int, meaning: str, high: int = MAX_INT) -> Any:
    return declare(default, f"an integer from {low} to {high}", meaning, ge=low, le=high)


def real(default: float, low: float, high: float, meaning: str) -> Any:
    return declare(default, f"a number from {low:g} to {high:g}", meaning, ge=low, le=high)


def flag(default: bool | None, meaning: str) -> Any:
    return declare(default, "true or false", meaning)


def up_to(count: int, elements: str, meaning: str) -> Any:
    return declare([], f"up to {count} {elements}", meaning, max_length=count, fail_fast=True)
