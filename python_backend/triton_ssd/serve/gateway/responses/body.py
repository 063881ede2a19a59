"""The body of `/v1/responses`, as that of a chat completion."""

from typing import Annotated, Any, Literal

from pydantic import Field

from triton_ssd.api.messages import Closed, Text
from triton_ssd.serve.gateway.completions.bodies import IGNORED
from triton_ssd.serve.gateway.errors import refusal, unsupported
from triton_ssd.serve.gateway.responses.conversation import Conversation, FindItem, ReasoningOptions, is_reference
from triton_ssd.serve.gateway.responses.tools import function_name, is_hosted
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Typed, of_kind, text_as
from triton_ssd.serve.gateway.translation import TranslatedBody

_STATELESS = "it keeps no conversations, so send the whole one in input"
_LOGPROBS = "message.output_text.logprobs"
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "response_format.json_schema": "text.format.schema",
}


class _Named(Typed):
    name: Text
    namespace: Text = ""


class _Allowed(Typed):
    mode: Literal["auto", "required"]
    tools: BoundedList[Json]


class _TextOptions(Closed):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: str | None = None


_NAMED = {"function": _Named, "custom": _Named}
_CHOICES: dict[str, type[_Named | _Allowed]] = {**_NAMED, "allowed_tools": _Allowed}


class ResponsesBody(TranslatedBody):
    ignored = (
        *(*IGNORED, "prediction", "stream_options", "client_metadata", "access_programs", "storage_routing"),
        "max_tool_calls",  # It counts only calls to hosted tools.
        *("truncation", "context_management"),  # They only allow a server to leave old turns out.
    )
    idle = {"background": False}  # noqa: RUF012
    reasons = dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), _STATELESS)

    input: Annotated[BoundedList[Json], text_as(lambda text: {"role": "user", "content": text})] = Field(min_length=1)
    instructions: Text | None = None
    max_output_tokens: int | None = None
    tools: BoundedList[Json] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: BoundedList[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    store: bool = True

    def has_references(self) -> bool:
        return any(map(is_reference, self.input))

    def chat_fields(self) -> Json:
        return super().chat_fields() | {
            "max_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
        }

    def translated(self, find: FindItem) -> Conversation:
        chat = Conversation(self.chat_fields(), _NAMES)
        chat.set_effort(self.reasoning.effort, "reasoning.effort")
        chat.offer_tools(self.tools, "tools")
        if self.instructions:
            chat.add({"role": "system", "content": self.instructions}, "instructions")
        chat.add_items(self.input, find)
        chat.fields["tool_choice"] = self._apply_tool_choice(chat)
        return chat

    def _apply_tool_choice(self, chat: Conversation) -> object:
        """Narrows the chat's tools to the allowed ones, and gives the chat's `tool_choice`."""
        if not isinstance(self.tool_choice, dict):
            return self.tool_choice
        if is_hosted(self.tool_choice):
            raise unsupported("tool_choice.type", f"{self.tool_choice['type']:.60} is a hosted tool")
        choice = of_kind(_CHOICES, self.tool_choice, "tool_choice")
        if isinstance(choice, _Named):
            return {"type": "function", "function": {"name": _chosen(chat, choice, "tool_choice")}}
        allowed = set()
        for index, fields in enumerate(choice.tools):
            place = f"tool_choice.tools.{index}"
            allowed.add(_chosen(chat, of_kind(_NAMED, fields, place), place))
        chat.functions = {name: function for name, function in chat.functions.items() if name in allowed}
        return choice.mode


def _chosen(chat: Conversation, choice: _Named, place: str) -> str:
    """The model must see a tool that is chosen for it. A name that only one tool has needs no namespace."""
    name = function_name(choice.name, choice.namespace)
    if name not in chat.functions:
        namesakes = [known for known, callee in chat.callees.items() if callee.name == name]
        if len(namesakes) != 1:
            reason = "tools in several namespaces are" if namesakes else "none of the tools is"
            raise refusal(f"{place}.name", f"{reason} named {name:.128}")
        (name,) = namesakes
    chat.list_in_prompt([name])
    return name
