"""The body of `/v1/responses`, as that of a chat completion."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from triton_ssd.api.messages import ChatMessage, Closed, Text, TextParts, ToolName
from triton_ssd.serve.gateway.completions.bodies import IGNORED, TranslatedBody
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Lenient, of_kind

_STATELESS = "it keeps no state, so send the whole conversation in input"
_LOGPROBS = "message.output_text.logprobs"


class _Call(Closed):
    type: str
    call_id: Text
    name: Text
    arguments: Text = ""


class _CallOutput(Closed):
    type: str
    call_id: Text
    name: Text = ""
    output: TextParts = ""


class _Said(Lenient):
    text: Text


class _Reasoning(Closed):
    type: str
    content: BoundedList[_Said] = Field(default_factory=list)
    summary: BoundedList[_Said] = Field(default_factory=list)


class _Function(Closed):
    type: Literal["function"]
    name: ToolName
    description: Text | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Literal[False] = Field(False, exclude=True)
    output_schema: Json | None = Field(None, exclude=True)  # No template has a place for it.


class _Named(Closed):
    type: Literal["function"]
    name: str


class _Allowed(Closed):
    type: str
    mode: Literal["auto", "required"]
    tools: BoundedList[_Named]


class _TextOptions(Closed):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: str | None = None


class _ReasoningOptions(Lenient):
    effort: str | None = None


_ITEMS: dict[str, type[Closed]] = {
    "message": ChatMessage,
    "function_call": _Call,
    "function_call_output": _CallOutput,
    "reasoning": _Reasoning,
}
_CHOICES: dict[str, type[Closed]] = {"function": _Named, "allowed_tools": _Allowed}
_Input = Annotated[
    BoundedList[Json],
    BeforeValidator(lambda sent: [{"role": "user", "content": sent}] if isinstance(sent, str) else sent),
]


class ResponsesBody(TranslatedBody):
    # `max_tool_calls` counts only calls to hosted tools.
    ignored = (*IGNORED, "stream_options", "max_tool_calls", "client_metadata")
    idle = {"background": False, "truncation": "disabled", "context_management": []}  # noqa: RUF012
    reasons = dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), _STATELESS)
    names = {  # noqa: RUF012
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: _Input = Field(min_length=1)
    instructions: Text | None = None
    max_output_tokens: int | None = None
    tools: BoundedList[Json] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: BoundedList[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: dict[str, str] = Field(default_factory=dict)

    def functions(self) -> list[Json]:
        """Tools that OpenAI would run itself are refused."""
        tools = (of_kind({"function": _Function}, each, f"tools.{index}") for index, each in enumerate(self.tools))
        return [tool.model_dump() for tool in tools]

    def _chat_fields(self) -> Json:
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            **self._tool_fields(),
        }

    def _tool_fields(self) -> Json:
        functions, choice = self.functions(), self.tool_choice
        if isinstance(choice, dict):
            choice = of_kind(_CHOICES, choice, "tool_choice")
        if isinstance(choice, _Named):
            choice = {"type": "function", "function": {"name": choice.name}}
        if isinstance(choice, _Allowed):
            allowed = {each.name for each in choice.tools}
            if unknown := allowed - {each["name"] for each in functions}:
                raise refusal("tool_choice", f"none of the tools is named {min(unknown):.128}")
            functions, choice = [each for each in functions if each["name"] in allowed], choice.mode
        return {"tools": [{"type": each.pop("type"), "function": each} for each in functions], "tool_choice": choice}

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, fields in enumerate(self.input):
            _append(messages, of_kind(_ITEMS, fields, f"input.{index}", default="message"))
        return messages


def _append(messages: list[Json], item: Closed) -> None:
    """A thought, the text after it and the calls after those are one message in a chat."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if isinstance(item, _CallOutput):
        messages.append({"role": "tool", "tool_call_id": item.call_id, "name": item.name, "content": item.output})
    elif isinstance(item, _Reasoning):
        if thought := "\n".join(each.text for each in item.content or item.summary):
            messages.append({"role": "assistant", "reasoning_content": thought})
    elif isinstance(item, _Call):
        if not last:
            messages.append(last := {"role": "assistant"})
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        last.setdefault("tool_calls", []).append(call)
    elif isinstance(item, ChatMessage):
        if last and item.role == "assistant" and not last.get("content"):
            last |= item.plain()
        else:
            messages.append(dict(item.plain()))
