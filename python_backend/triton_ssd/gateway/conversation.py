"""The messages and tools in a chat request, and its choice among the tools."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from triton_ssd.text.messages import ChatMessage, Closed, Tool

__all__ = ["ChatMessage", "Tool", "ToolChoice"]


class _Named(Closed):
    name: str
    # Some clients name a tool by sending it once more. What counts is its entry in `tools`.
    description: object = None
    parameters: object = None
    strict: object = None


class _NamedChoice(Closed):
    type: Literal["function"]
    function: _Named


def _tool_choice(value: object) -> object:
    if isinstance(value, dict):
        return _NamedChoice.model_validate(value)
    if value not in ("auto", "none", "required"):
        raise ValueError("expected auto, none, required or a named function")
    return value


ToolChoice = Annotated[str | _NamedChoice, BeforeValidator(_tool_choice)]
