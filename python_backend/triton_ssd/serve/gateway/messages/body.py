"""The body of `/v1/messages`, as that of a chat completion."""

from typing import Annotated, Literal

from pydantic import Field

from triton_ssd.api.messages import Closed, TextParts
from triton_ssd.ranges import NATURAL
from triton_ssd.serve.gateway.completions.response_format import ResponseFormat
from triton_ssd.serve.gateway.errors import refusal, unsupported
from triton_ssd.serve.gateway.messages.conversation import HOSTED_SEARCH, Message, add_messages, function_of, is_hosted
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Lenient
from triton_ssd.serve.gateway.translation import TranslatedBody, Translation

_NAMES = {
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking.budget_tokens",
    "response_format": "output_config.format",
    "response_format.json_schema": "output_config.format.schema",
}


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(**NATURAL.bounds)] | None = None


class _Format(ResponseFormat):
    def options(self) -> Json:
        """This API promises a valid answer, so a constraint that cannot be enforced is checked at the end."""
        options = super().options()
        return options | {"guided_decoding_strict": options.get("guided_decoding_strict") or None}


class _OutputOptions(Closed):
    effort: str | None = None
    format: _Format | None = None


class CountBody(TranslatedBody):
    """The body of `count_tokens`, which is that of a message without the fields that end the answer."""

    ignored = (
        *("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "server_timeout_minutes"),
        "context_management",  # It only allows a server to leave old turns out.
        "safeguards",  # It asks for verdicts beside the answer. A client that gets none takes nothing as approved.
    )

    messages: BoundedList[Message] = Field(min_length=1)
    system: TextParts = ""
    tools: BoundedList[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = _OutputOptions()

    @property
    def wants_thoughts(self) -> bool:
        return bool(self.thinking and self.thinking.type != "disabled")

    def has_references(self) -> bool:
        return any(message.has_references() for message in self.messages)

    def check(self) -> None:
        if (self.tool_choice.type == "tool") != bool(self.tool_choice.name):
            raise refusal("tool_choice.name", "expected one with the type tool, and with no other")

    def chat_fields(self) -> Json:
        named = {"type": "function", "function": {"name": self.tool_choice.name}}
        return super().chat_fields() | {
            "tool_choice": {"any": "required", "tool": named}.get(self.tool_choice.type, self.tool_choice.type),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": self.output_config.format,
        }

    def translated(self) -> Translation:
        chat = Translation(self.chat_fields(), _NAMES, schema_key="input_schema")
        self._set_effort(chat)
        self._set_budget(chat)
        self._offer_tools(chat)
        if self.system:
            chat.add({"role": "system", "content": self.system}, "system")
        add_messages(chat, self.messages)
        chat.list_in_prompt([self.tool_choice.name])
        if self.messages[-1].role == "assistant" and "tool_calls" not in chat.messages[-1]:
            chat.messages[-1]["prefix"] = True
        return chat

    def _offer_tools(self, chat: Translation) -> None:
        for index, tool in enumerate(self.tools):
            if not is_hosted(tool):
                chat.offer(function_of(tool, f"tools.{index}"))
            elif tool.get("name") == self.tool_choice.name:
                raise unsupported("tool_choice.name", f"{tool['type']:.60} is a hosted tool")
        # Such a request was made for its tool. Claude Code's is, and it would pass our answer on as search results.
        if self.tools and not chat.functions and self.tool_choice.type != "none":
            raise unsupported("tools.0.type", f"{self.tools[0]['type']:.60} is a hosted tool, and there is no other")
        # Without the hosted search that was to find them, deferred tools would be out of the model's reach.
        if any(str(tool.get("type")).startswith(HOSTED_SEARCH) for tool in self.tools):
            chat.list_in_prompt(list(chat.functions))

    def _set_effort(self, chat: Translation) -> None:
        """Each of these holds over those before it."""
        chat.set_effort("medium" if self.wants_thoughts else None, "thinking")
        chat.set_effort(self.output_config.effort, "output_config.effort")
        for index, message in enumerate(self.messages):
            chat.set_effort(message.output_config.effort, f"messages.{index}.output_config.effort")
        if not self.wants_thoughts:
            chat.set_effort("none", "thinking")

    def _set_budget(self, chat: Translation) -> None:
        """An adaptive model decides for itself how long it thinks."""
        thinking = self.thinking
        if thinking and thinking.type not in ("adaptive", "disabled") and thinking.budget_tokens is not None:
            chat.fields["thinking_token_budget"] = thinking.budget_tokens


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: BoundedList[str] = Field(default_factory=list)

    def chat_fields(self) -> Json:
        return super().chat_fields() | {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
