"""The `messages` and `tools` of `/v1/messages`, as those of a chat."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import Field

from triton_ssd.api.messages import Closed, ResultParts, Text, ToolName
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Lenient, TextAsPart, Typed, of_kind
from triton_ssd.serve.gateway.translation import Function, Translation

# How the types start of the tools that Anthropic would run itself. Each type ends in a date.
HOSTED_SEARCH = "tool_search_tool"
_HOSTED = (HOSTED_SEARCH, "web_search", "web_fetch", "code_execution", "advisor")


class _Tool(Closed):
    type: str = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: Json
    input_examples: BoundedList[Json] = Field(default_factory=list)
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = True  # Arguments always stream as they come.


class _Text(Typed):
    text: Text


class _Thinking(Lenient):
    thinking: Text = ""  # A redacted one has none.


class _ToolUse(Typed):
    id: Text
    name: Text
    input: Json


class _ToolResult(Typed):
    tool_use_id: Text
    content: ResultParts = ""
    is_error: bool = False


class _ChangedTool(Closed):
    type: Literal["tool_reference", "tool_definition"]
    name: Text = ""
    definition: Json | None = None


class _ToolChange(Typed):
    tool: _ChangedTool


_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
_BLOCKS: dict[str, dict[str, type[Closed | Lenient]]] = {
    "system": {"text": _Text, "tool_addition": _ToolChange, "tool_removal": _ToolChange},
    "user": {"text": _Text, "tool_result": _ToolResult},
    "assistant": {
        "text": _Text,
        "thinking": _Thinking,
        "redacted_thinking": _Thinking,
        "tool_use": _ToolUse,
        # A hosted tool did these in a conversation that began at Anthropic. The text after them tells the outcome.
        "server_tool_use": Lenient,
        **{f"{name}_tool_result": Lenient for name in _HOSTED_TOOLS},
    },
}


class _TurnOptions(Closed):
    effort: str | None = None


class Message(Closed):
    role: Literal["system", "user", "assistant"]
    content: Annotated[BoundedList[Json], TextAsPart] = Field(default_factory=list)
    # Only a system message has these two, and only that may come without content.
    output_config: _TurnOptions = _TurnOptions()
    clear_at: Literal["never", "next_user_message"] = "never"

    def has_references(self) -> bool:
        """References to tools stand in the results of tools, and in changes of tools."""
        contents = [block["content"] for block in self.content if isinstance(block.get("content"), list)]
        changed = [block.get("tool") for block in self.content]
        return any(map(_is_reference, chain(changed, *contents)))


def is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)


def function_of(fields: Json, place: str) -> Function:
    tool = of_kind({"custom": _Tool}, fields, place, default="custom")
    examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    definition = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return Function({key: value for key, value in definition.items() if value is not None}, place, tool.defer_loading)


def add_messages(chat: Translation, messages: Sequence[Message]) -> None:
    """The chat must have its tools already."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        place = f"messages.{index}"
        if message.role != "system" and "content" not in message.model_fields_set:
            raise refusal(f"{place}.content", "field required")
        if message.role != "system" and (misplaced := message.model_fields_set & {"output_config", "clear_at"}):
            raise refusal(f"{place}.{min(misplaced)}", "allowed only with the role system")
        if message.clear_at == "never" or index > last_user:
            _add_message(chat, message, place)


def _add_message(chat: Translation, message: Message, place: str) -> None:
    """Each result of a tool is a message of its own in a chat."""
    texts, thoughts, calls, has_results = [], [], [], False
    for index, fields in enumerate(message.content):
        within = f"{place}.content.{index}"
        match block := of_kind(_BLOCKS[message.role], _with_tools_described(chat, fields), within):
            case _Text():
                texts.append(block.text)
            case _Thinking() if block.thinking:
                thoughts.append(block.thinking)
            case _ToolUse():
                calls.append((block, within))
            case _ToolChange():
                texts += _change_tools(chat, block, f"{within}.tool")
            case _ToolResult():
                result = {"tool_call_id": block.tool_use_id, "content": block.content, "is_error": block.is_error}
                chat.add_result(result, within, "tool_use_id")
                has_results = True
    if has_results and texts and all(map(_is_remark, texts)):
        chat.messages[-1]["content"] = "\n\n".join([chat.messages[-1]["content"], *texts])
    elif texts or not (has_results or message.role == "system"):
        chat.add({"role": message.role, "content": "\n".join(texts), "reasoning_content": "\n".join(thoughts)}, place)
    for call, within in calls:
        chat.add_call(call.id, call.name, call.input, within)


def _is_remark(text: str) -> bool:
    """Claude Code adds these beside results. As a turn of the user's, they would make templates drop all thoughts."""
    text = text.strip()
    return text == "Tool loaded." or (text.startswith("<system-reminder>") and text.endswith("</system-reminder>"))


def _is_reference(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_reference"


def _with_tools_described(chat: Translation, block: Json) -> Json:
    """A search for tools gives only their names."""

    def expanded(part: Any) -> Any:
        return _description(chat, str(part.get("tool_name"))) if _is_reference(part) else part

    parts = block.get("content")
    return block | {"content": [*map(expanded, parts)]} if isinstance(parts, list) else block


def _change_tools(chat: Translation, change: _ToolChange, place: str) -> list[str]:
    """Gives what the model is told of it. A removed tool keeps its place in the prompt, and so the prefix is kept."""
    name, definition = change.tool.name, change.tool.definition
    if change.type == "tool_removal":
        return [_gone(name)]
    if definition is None:
        return [_description(chat, name)]
    if is_hosted(definition):
        return []
    return [chat.load([function_of(definition, f"{place}.definition")])]


def _description(chat: Translation, name: str) -> str:
    return chat.load([chat.functions[name]]) if name in chat.functions else _gone(name)


def _gone(name: str) -> str:
    return f"The tool {name:.128} is no longer available."
