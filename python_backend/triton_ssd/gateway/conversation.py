"""The messages and tools in a chat request."""

from typing import Annotated, Literal, cast

from pydantic import BeforeValidator

from triton_ssd.gateway.shapes import BoundedList, Json, Lenient
from triton_ssd_client import Message


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only parts of the type text are supported, each with its text, and not {kind!r:.40}")
        texts.append(part[kind])
    return "\n".join(texts)


class _CalledFunction(Lenient):
    name: str
    arguments: str = ""


class _ToolCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class ChatMessage(Lenient):
    role: Literal["developer", "system", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: BoundedList[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def plain(self) -> Message:
        """Templates take the key `tool_calls` for a call, even if its list is empty."""
        fields = {name: value for name, value in self.model_dump(exclude_none=True).items() if value != []}
        return cast(Message, fields | {"role": "system" if self.role == "developer" else self.role})


class _Named(Lenient):
    name: str


class _NamedChoice(Lenient):
    type: Literal["function"]
    function: _Named


class _Function(_Named):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Lenient):
    type: Literal["function"]
    function: _Function


def _tool_choice(value: object) -> object:
    if isinstance(value, dict):
        return _NamedChoice.model_validate(value)
    if value not in ("auto", "none", "required"):
        raise ValueError("expected auto, none, required or a named function")
    return value


ToolChoice = Annotated[str | _NamedChoice, BeforeValidator(_tool_choice)]
