"""The body of `/v1/messages`, as that of a chat completion."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from triton_ssd.api.messages import Closed, Text, TextParts, ToolName
from triton_ssd.serve.gateway.completions.bodies import TranslatedBody
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Lenient, of_kind


class _Text(Closed):
    type: str
    text: Text


class _Thinking(Lenient):
    thinking: Text = ""  # A redacted one has none.


class _ToolUse(Closed):
    type: str
    id: Text
    name: Text
    input: Json
    caller: Json | None = None


class _ToolResult(Closed):
    type: str
    tool_use_id: Text
    content: TextParts = ""
    is_error: bool = False


_Blocks = Annotated[
    BoundedList[Json], BeforeValidator(lambda sent: [{"type": "text", "text": sent}] if isinstance(sent, str) else sent)
]
_BLOCKS: dict[str, dict[str, type[Closed | Lenient]]] = {
    "system": {"text": _Text},
    "user": {"text": _Text, "tool_result": _ToolResult},
    "assistant": {"text": _Text, "thinking": _Thinking, "redacted_thinking": _Thinking, "tool_use": _ToolUse},
}


class _Message(Closed):
    role: Literal["system", "user", "assistant"]
    content: _Blocks

    def as_chat(self, place: str) -> Iterator[Json]:
        """Each result of a tool is a message of its own in a chat."""
        blocks = [of_kind(_BLOCKS[self.role], each, f"{place}.content.{at}") for at, each in enumerate(self.content)]
        results = [each for each in blocks if isinstance(each, _ToolResult)]
        for each in results:
            yield {"role": "tool", "tool_call_id": each.tool_use_id, "content": each.content, "is_error": each.is_error}
        if len(results) < max(1, len(blocks)):
            calls = (each for each in blocks if isinstance(each, _ToolUse))
            yield {
                "role": self.role,
                "content": "\n".join(each.text for each in blocks if isinstance(each, _Text)),
                "reasoning_content": "\n".join(
                    each.thinking for each in blocks if isinstance(each, _Thinking) and each.thinking
                ),
                "tool_calls": [
                    {"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in calls
                ],
            }


class _Tool(Closed):
    type: str = Field("custom", exclude=True)
    name: ToolName
    description: Text | None = None
    input_schema: Json = Field(serialization_alias="parameters")
    strict: bool | None = None
    defer_loading: Literal[False] = Field(False, exclude=True)
    eager_input_streaming: bool = Field(True, exclude=True)  # Arguments always stream as they come.


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _OutputOptions(Closed):
    effort: str | None = None
    format: Json | None = None


class CountBody(TranslatedBody):
    """That of `count_tokens`."""

    # `context_management` only allows a server to leave old turns out.
    ignored = ("metadata", "service_tier", "cache_control", "inference_geo", "speed", "context_management")
    names = {  # noqa: RUF012
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    }

    messages: BoundedList[_Message] = Field(min_length=1)
    system: TextParts = ""
    tools: BoundedList[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()

    @property
    def wants_thoughts(self) -> bool:
        return bool(self.thinking and self.thinking.type != "disabled")

    def check(self) -> None:
        if (self.tool_choice.type == "tool") != bool(self.tool_choice.name):
            raise refusal("tool_choice.name", "expected one with the type tool, and with no other")

    def _chat_fields(self) -> Json:
        tools = (of_kind({"custom": _Tool}, each, f"tools.{at}", "custom") for at, each in enumerate(self.tools))
        named = {"type": "function", "function": {"name": self.tool_choice.name}}
        return {
            "messages": self._chat(),
            "tools": [{"type": "function", "function": tool.model_dump(by_alias=True)} for tool in tools],
            "tool_choice": {"any": "required", "tool": named}.get(self.tool_choice.type, self.tool_choice.type),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": self.output_config.format,
            "reasoning_effort": self._effort(),
        }

    def _chat(self) -> list[Json]:
        chat: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        chat += (each for index, message in enumerate(self.messages) for each in message.as_chat(f"messages.{index}"))
        if chat[-1]["role"] == "assistant" and not chat[-1]["tool_calls"]:
            chat[-1]["prefix"] = True
        return chat

    def _effort(self) -> str | None:
        if self.thinking and not self.wants_thoughts:
            return "none"
        return self.output_config.effort or ("medium" if self.wants_thoughts else None)


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: BoundedList[str] = Field(default_factory=list)

    def _chat_fields(self) -> Json:
        return super()._chat_fields() | {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
