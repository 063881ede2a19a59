"""What the JSON inputs of a chat may hold. Messages and tools have OpenAI's shapes, which chat templates expect."""

from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictBool
from pydantic_core import from_json
from typing_extensions import TypedDict

from triton_ssd.backend.fields import MAX_INPUT_BYTES, NullsLeftOut
from triton_ssd.deploy.tensors import without_nulls

JsonObject = dict[str, JsonValue]
_Text = Annotated[str, Field(max_length=MAX_INPUT_BYTES)]  # With a bound, pydantic refuses lone surrogates too.
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


def _parsed(arguments: str) -> JsonValue:
    """Templates want an object. A call that was cut short stays as it is."""
    try:
        parsed: JsonValue = from_json(arguments or "{}", allow_inf_nan=False)
    except ValueError:
        return arguments
    return parsed


class _CalledFunction(TypedDict):
    name: _Text
    arguments: Annotated[_Text, AfterValidator(_parsed)]


class _ToolCall(TypedDict):
    id: NotRequired[_Text]
    type: NotRequired[Literal["function"]]
    function: _CalledFunction


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: _Text
    name: NotRequired[_Text]
    reasoning_content: NotRequired[_Text]
    tool_calls: NotRequired[list[Annotated[_ToolCall, NullsLeftOut]]]
    tool_call_id: NotRequired[_Text]


def _as_sent(message: object) -> object:
    """OpenAI's clients send back a message of tool calls with a null for its content."""
    fields = without_nulls(message)
    return {"content": "", **fields} if isinstance(fields, dict) and fields.get("tool_calls") else fields


SentMessage = Annotated[Message, BeforeValidator(_as_sent)]


class _Function(TypedDict):
    name: ToolName
    description: NotRequired[_Text | None]
    parameters: NotRequired[JsonObject | None]
    strict: NotRequired[StrictBool | None]


class Tool(TypedDict):
    type: Literal["function"]
    function: _Function
