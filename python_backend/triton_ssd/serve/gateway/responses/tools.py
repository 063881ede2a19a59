"""The tools of `/v1/responses`, as functions. A model knows only those, so each other kind is dressed as one."""

import hashlib
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Literal, NamedTuple

from pydantic import Field

from triton_ssd.api.messages import MAX_NAME_CHARS, Closed, Text, ToolName
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Typed, of_kind
from triton_ssd.serve.gateway.translation import Function

SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # the one parameter of a custom tool

# How the types start of the tools that OpenAI would run itself.
HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation"),
    *("mcp", "programmatic_tool_calling", "clock"),
)
_DEFAULT_NAMESPACE = "functions"


class CallType(StrEnum):
    FUNCTION = "function_call"
    CUSTOM = "custom_tool_call"
    SEARCH = "tool_search_call"


class Callee(NamedTuple):
    """A tool as the client knows it."""

    call_type: CallType
    name: str
    namespace: str = ""


class _Function(Typed):
    name: ToolName
    description: Text | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool = False
    output_schema: Json | None = None  # No template has a place for it.


class _Format(Closed):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Text = ""


class _Custom(Typed):
    name: ToolName
    description: Text | None = None
    format: _Format = _Format()
    defer_loading: bool = False


class _Search(Typed):
    execution: str
    description: Text | None = None
    parameters: Json | None = None


class _Namespace(Typed):
    name: ToolName
    description: Text = ""
    tools: BoundedList[Json] = Field(default_factory=list)


_MEMBERS: dict[str, type[_Function | _Custom]] = {"function": _Function, "custom": _Custom}
_TOOLS: dict[str, type[_Function | _Custom | _Search | _Namespace]] = {
    **_MEMBERS,
    "namespace": _Namespace,
    SEARCH: _Search,
}


def is_hosted(tool: Json) -> bool:
    kind = str(tool.get("type"))
    return kind.startswith(HOSTED) or (kind == SEARCH and tool.get("execution") != "client")


def function_name(name: str, namespace: str) -> str:
    """The one name by which the model knows a tool."""
    if namespace in ("", _DEFAULT_NAMESPACE):
        return name
    joined = f"{namespace}.{name}"
    if len(joined) <= MAX_NAME_CHARS:
        return joined
    digest = hashlib.blake2b(joined.encode(), digest_size=4).hexdigest()
    return digest + joined[len(digest) - MAX_NAME_CHARS :]


def functions_of(tools: Iterable[Json], place: str) -> Iterator[tuple[Function, Callee]]:
    for index, fields in enumerate(tools):
        if is_hosted(fields):
            continue
        tool = of_kind(_TOOLS, fields, within := f"{place}.{index}")
        if isinstance(tool, _Namespace):
            yield from _members(tool, within)
        else:
            yield _as_function(tool, within)


def _members(namespace: _Namespace, place: str) -> Iterator[tuple[Function, Callee]]:
    """The namespace's own description may be long, so only the first of them carries it."""
    for index, fields in enumerate(namespace.tools):
        tool = of_kind(_MEMBERS, fields, within := f"{place}.tools.{index}")
        if index == 0 and namespace.description:
            tool.description = f"{tool.description or ''}\n\nAbout {namespace.name}: {namespace.description}".lstrip()
        yield _as_function(tool, within, namespace.name)


def _as_function(tool: _Function | _Custom | _Search, place: str, namespace: str = "") -> tuple[Function, Callee]:
    definition = tool.model_dump(include={"description", "parameters", "strict"}, exclude_none=True)
    if isinstance(tool, _Search):
        return Function({"name": SEARCH, **definition}, place), Callee(CallType.SEARCH, SEARCH)
    call_type = CallType.FUNCTION
    if isinstance(tool, _Custom):
        call_type, definition["parameters"] = CallType.CUSTOM, _one_string(tool.format)
    function = Function({"name": function_name(tool.name, namespace), **definition}, place, tool.defer_loading)
    return function, Callee(call_type, tool.name, namespace)


def _one_string(form: _Format) -> Json:
    """A grammar is shown to the model. It is for the raw text, so it cannot be enforced within a string of JSON."""
    grammar = f" It must follow this {form.syntax} grammar:\n{form.definition}" if form.definition else ""
    text = {"type": "string", "description": f"The tool's whole input, as raw text.{grammar}"}
    return {
        "type": "object",
        "properties": {CUSTOM_INPUT: text},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
