"""Values as people write them, in a request or in a setting."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def no_such_input(name: str, known: Collection[str]) -> str:
    name = repr(name[:60])[1:-1]
    longer = [each for each in known if each.startswith(f"{name}_")]  # such as for OpenAI's stop
    close = sorted(longer, key=len) or difflib.get_close_matches(name, known, n=1)
    return f"{name}: no such input; did you mean {close[0]}?" if close else f"{name}: no such input"


def without_nulls(fields: Any) -> Any:
    """A null counts as left out. What is no JSON object stays as it is, for its own check to refuse."""
    return {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields


def refuse_booleans(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read true as 1
        raise ValueError("expected a number")
    return value


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
NullsLeftOut = BeforeValidator(without_nulls)
Number = Annotated[int, BeforeValidator(refuse_booleans)]
Real = Annotated[float, BeforeValidator(refuse_booleans), Field(allow_inf_nan=False)]
