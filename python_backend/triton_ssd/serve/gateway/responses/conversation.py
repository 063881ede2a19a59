"""The `input` of `/v1/responses`, as the messages of a chat. Some items also bring tools."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from pydantic import BeforeValidator, Field

from triton_ssd.api.declaration import MAX_INPUT_BYTES
from triton_ssd.api.messages import ChatMessage, Closed, ResultParts, Text, TextParts
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.responses.tools import (
    CUSTOM_INPUT,
    HOSTED,
    SEARCH,
    Callee,
    CallType,
    function_name,
    functions_of,
)
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Lenient, Typed, of_kind, validated
from triton_ssd.serve.gateway.translation import Function, Translation

FindItem = Callable[[str], bytes | None]  # the JSON of a recent output item, by its id

_FORGOTTEN = "this server has no such item, as it keeps only recent ones; send the item itself, as with store: false"


class _Reference(Closed):
    type: str = ""
    id: Text


class _FunctionCall(Typed):
    call_id: Text
    name: Text
    namespace: Text = ""
    arguments: Text = ""


class _CustomCall(Typed):
    call_id: Text
    name: Text
    namespace: Text = ""
    input: Text = ""


class _SearchCall(Typed):
    call_id: Text = ""
    execution: str = ""
    arguments: Json | Text = ""


class _CallOutput(Typed):
    call_id: Text
    name: Text = ""
    namespace: Text = ""
    output: ResultParts = ""


class _SearchOutput(Typed):
    call_id: Text = ""
    execution: str = ""
    tools: BoundedList[Json]


class _AdditionalTools(Typed):
    role: str = ""
    tools: BoundedList[Json]


class _Said(Lenient):
    text: Text


class _Reasoning(Typed):
    content: BoundedList[_Said] = Field(default_factory=list)
    summary: BoundedList[_Said] = Field(default_factory=list)


def _as_written(content: object) -> object:
    """Codex takes what one agent writes to another for a cipher of the server's. This server encrypts nothing."""
    if not isinstance(content, list):
        return content
    return [part.get("encrypted_content", part) if isinstance(part, dict) else part for part in content]


class _AgentMessage(Typed):
    author: Text = ""  # The content names both too.
    recipient: Text = ""
    content: Annotated[TextParts, BeforeValidator(_as_written)]


class ReasoningOptions(Lenient):
    effort: str | None = None


class _Update(Typed):
    reasoning: ReasoningOptions = ReasoningOptions()


_ITEMS: dict[str, type[Closed]] = {
    "message": ChatMessage,
    "reasoning": _Reasoning,
    CallType.FUNCTION: _FunctionCall,
    "function_call_output": _CallOutput,
    CallType.CUSTOM: _CustomCall,
    "custom_tool_call_output": _CallOutput,
    CallType.SEARCH: _SearchCall,
    "tool_search_output": _SearchOutput,
    "additional_tools": _AdditionalTools,
    "agent_message": _AgentMessage,
    "configuration_update": _Update,
}


class Conversation(Translation):
    def __init__(self, fields: Json, names: Mapping[str, str]) -> None:
        super().__init__(fields, names, schema_key="parameters")
        self.callees: dict[str, Callee] = {}  # by the names that the model knows
        self._has_turns = False

    def add(self, message: Json, place: str) -> None:
        super().add(message, place)
        self._has_turns |= message["role"] != "system"

    def offer_tools(self, tools: list[Json], place: str) -> None:
        """Deferred tools stay out of the prompt only if the client has a search with which the model can find them."""
        names = []
        for function in self._functions(tools, place):
            self.offer(function)
            names.append(function.name)
        if self.callees.get(SEARCH) != Callee(CallType.SEARCH, SEARCH):
            self.list_in_prompt(names)

    def add_items(self, items: Iterable[Json], find: FindItem) -> None:
        for index, fields in enumerate(_resolved(items, find)):
            if not _is_hosted_work(fields):  # The text after it tells what came of it.
                self._add_item(of_kind(_ITEMS, fields, f"input.{index}", default="message"), f"input.{index}")

    def _add_item(self, item: Closed, place: str) -> None:
        match item:
            case ChatMessage():
                self._add_message(item, place)
            case _AgentMessage():
                self.add({"role": "user", "content": item.content}, place)
            case _Reasoning():
                if thought := "\n".join(each.text for each in item.content or item.summary):
                    self.add({"role": "assistant", "reasoning_content": thought}, place)
            case _FunctionCall():
                self._add_call(item.call_id, function_name(item.name, item.namespace), item.arguments, place)
            case _CustomCall():
                self._add_call(
                    item.call_id, function_name(item.name, item.namespace), {CUSTOM_INPUT: item.input}, place
                )
            case _SearchCall():
                self._add_call(item.call_id, SEARCH, item.arguments, place)
            case _CallOutput():
                name = function_name(item.name, item.namespace) if item.name else ""
                self.add_result({"tool_call_id": item.call_id, "name": name, "content": item.output}, place, "call_id")
            case _SearchOutput():
                found = self.load(self._functions(item.tools, f"{place}.tools"))
                self.add_result({"tool_call_id": item.call_id, "content": found}, place, "call_id")
            case _AdditionalTools():
                self._add_tools(item.tools, place)
            case _Update():
                self.set_effort(item.reasoning.effort, f"{place}.reasoning.effort")

    def _add_message(self, message: ChatMessage, place: str) -> None:
        """A thought, the text after it and the calls after those are one message in a chat."""
        if message.role == "assistant" and self._ends_in_answer() and not self.messages[-1].get("content"):
            self.messages[-1] |= message.plain()
        else:
            self.add(dict(message.plain()), place)

    def _add_call(self, call_id: str, name: str, arguments: Any, place: str) -> None:
        if not self._ends_in_answer():
            self.add({"role": "assistant"}, place)
        self.add_call(call_id, name, arguments, place)

    def _add_tools(self, tools: list[Json], place: str) -> None:
        """Before the first turn, they count as the body's own."""
        if not self._has_turns:
            self.offer_tools(tools, f"{place}.tools")
        elif functions := list(self._functions(tools, f"{place}.tools")):
            self.add({"role": "system", "content": self.load(functions)}, place)

    def _functions(self, tools: list[Json], place: str) -> Iterator[Function]:
        for function, callee in functions_of(tools, place):
            self.callees[function.name] = callee
            yield function

    def _ends_in_answer(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"


def _is_hosted_work(item: Json) -> bool:
    kind = str(item.get("type"))
    return kind.startswith(HOSTED) or (kind.startswith(SEARCH) and item.get("execution") == "server")


def is_reference(item: Json) -> bool:
    """A reference may leave out its type."""
    return item.get("type") == "item_reference" or {key for key in item if item[key] is not None} == {"id"}


def _resolved(items: Iterable[Json], find: FindItem) -> Iterator[Json]:
    """Replaces each reference with its item, up to a limit, since a short body could stand for any number of bytes."""
    size = 0
    for index, item in enumerate(items):
        if not is_reference(item):
            yield item
            continue
        data = find(validated(_Reference, item, f"input.{index}").id)
        if data is None:
            raise refusal(f"input.{index}.id", _FORGOTTEN)
        size += len(data)
        if size > MAX_INPUT_BYTES:
            raise refusal(f"input.{index}.id", f"the items referred to are over the limit of {MAX_INPUT_BYTES} bytes")
        yield msgspec.json.decode(data)
