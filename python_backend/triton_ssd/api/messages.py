"""The messages and tools of a chat, as clients send them to any port.

Each key is acted on, known to be harmless, or refused by its name.
"""

import json
import re
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from triton_ssd.text.chat.conversation import MAX_CALLS
from triton_ssd_client import Message

MAX_NAME_CHARS = 128  # of a tool

# What libraries and other providers note on a message, a part, a call or a tool. No model is shown any of it.
_BOOKKEEPING = {
    *("id", "index", "call_id", "response_item_id", "status", "phase", "agent", "weight", "metadata"),
    *("timestamp", "created", "created_at", "createdAt", "model", "usage", "finish_reason", "stop_reason", "logprobs"),
    *("annotations", "citations", "parsed", "parsed_arguments"),
    *("cache_control", "copilot_cache_control", "prompt_cache_breakpoint"),
    *("provider_specific_fields", "providerOptions", "providerMetadata", "extra_content"),
    *("signature", "thought_signature", "thoughtSignature", "reasoning_opaque", "encrypted_content"),
    *("caller", "allowed_callers", "async", "created_by"),
    *("encrypted_function_args", "internal_chat_message_metadata_passthrough"),
}
# Claude Code starts its system prompt with this line for Anthropic's accounts. It changes from one request to another,
# so nothing after it would be found in the prefix cache. Proxies pass it on to the other APIs, and some join the next
# text to it with no line break.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*+\s*")
# A chat completion's result can hold no image, so opencode sends that in a user's message that starts with this part.
_ATTACHED = {"type": "text", "text": "Attached media from tool result:"}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_text")
_THOUGHT_LISTS = ("thinking_blocks", "reasoning_details")
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_ROLE_WITH = {
    **dict.fromkeys((*_THOUGHT_KEYS, *_THOUGHT_LISTS, "refusal", "tool_calls", "prefix", "partial"), "assistant"),
    **dict.fromkeys(("tool_call_id", "tool_name", "is_error"), "tool"),
}

Text = Annotated[str, Field(min_length=0)]  # With a bound, pydantic refuses lone surrogates.
ToolName = Annotated[str, Field(pattern=f"^[a-zA-Z0-9_.:-]{{1,{MAX_NAME_CHARS}}}$")]


class Closed(BaseModel):
    """A null counts as left out, and so does an unknown key that is empty, private or bookkeeping."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields
        given = {key: value for key, value in fields.items() if value is not None}
        unknown = [key for key in given if key not in known and key not in _BOOKKEEPING and not key.startswith("_")]
        refused = [key for key in unknown if given[key] not in ("", [], {})][:1]  # Many errors would take long.
        return {key: value for key, value in given.items() if key in known or key in refused}


class _Part(Closed):
    type: str
    text: Text = ""
    refusal: Text = ""


_PARTS: TypeAdapter[list[_Part]] = TypeAdapter(Annotated[list[_Part], Field(fail_fast=True)])


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        kind = _type_of(part)
        if kind not in _TEXT_PARTS or not isinstance(part.get("refusal" if kind == "refusal" else "text"), str):
            raise ValueError(f"only parts of the type text are supported, each with its text, and not {kind!r:.40}")
    return "\n".join(part.text + part.refusal for part in _PARTS.validate_python(parts))


TextParts = Annotated[Text, BeforeValidator(_joined)]  # a text, or a list of parts that are all text


def _with_notes(content: object) -> object:
    return [*map(_text_or_note, content)] if isinstance(content, list) else content


def _text_or_note(part: object) -> object:
    """A user cannot take an image out of a tool's result, so a refusal would be repeated on every later turn."""
    kind = _type_of(part)
    if not isinstance(part, dict) or not isinstance(kind, str) or kind in _TEXT_PARTS:
        return part
    source = part.get("source")
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        return source.get("data")
    if kind == "search_result":
        return _joined([source, part.get("title"), _joined(part.get("content"))])
    return f"[A part of the type {kind:.40} is left out here, because this model reads only text.]"


ResultParts = Annotated[TextParts, BeforeValidator(_with_notes)]  # what a tool has returned


def _type_of(part: object) -> object:
    return part.get("type") if isinstance(part, dict) else None


class _Thought(BaseModel):
    """A piece of a thought, in another provider's form. Its other keys are signatures and ciphers."""

    text: Text | None = None
    thinking: Annotated[Text | None, BeforeValidator(_joined)] = None
    summary: Annotated[Text | None, BeforeValidator(_joined)] = None


_Thoughts = Annotated[list[_Thought], Field(default_factory=list, fail_fast=True)]
_OBJECT = TypeAdapter(dict[str, JsonValue])  # which refuses great depth


def _as_json(arguments: object) -> object:
    is_object = isinstance(arguments, dict)
    return json.dumps(_OBJECT.validate_python(arguments), ensure_ascii=False) if is_object else arguments


class _CalledFunction(Closed):
    name: Text
    arguments: Annotated[Text, BeforeValidator(_as_json)] = ""


class _ToolCall(Closed):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class ChatMessage(Closed):
    role: Literal["developer", "system", "user", "assistant", "tool"]
    type: Literal["message", "text"] = "message"  # Some releases of lm-evaluation-harness send the second.
    content: TextParts
    name: Text = ""

    refusal: Text = ""
    tool_calls: list[_ToolCall] = Field(default_factory=list, max_length=MAX_CALLS, fail_fast=True)
    prefix: bool = False
    partial: bool = False
    reasoning_content: Text = ""
    reasoning: Text = ""
    thinking: Text = ""
    reasoning_text: Text = ""
    thinking_blocks: _Thoughts
    reasoning_details: _Thoughts

    tool_call_id: Text = ""
    tool_name: Text = ""
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_content(cls, fields: object) -> object:
        """An answer or a result may have none, a result may have media, and an answer its thought among the parts."""
        if not isinstance(fields, dict):
            return fields
        role, content = fields.get("role"), fields.get("content")
        if not isinstance(content, list):
            return fields | {"content": ""} if content is None and role in ("assistant", "tool") else fields
        if role == "tool" or content[:1] == [_ATTACHED]:
            return fields | {"content": _with_notes(content)}
        if role == "assistant" and (thoughts := [part for part in content if _type_of(part) in _THOUGHT_PARTS]):
            rest = [part for part in content if _type_of(part) not in _THOUGHT_PARTS]
            return fields | {"content": rest, "thinking_blocks": thoughts}
        return fields

    @field_validator(*_ROLE_WITH)
    @classmethod
    def _suits_the_role(cls, value: object, info: ValidationInfo) -> object:
        if value and (role := _ROLE_WITH[str(info.field_name)]) != info.data.get("role"):
            raise ValueError(f"allowed only with the role {role}")
        return value

    def plain(self) -> Message:
        """It has one key for each meaning, and no empty one: templates take an empty `tool_calls` for a call."""
        content = "\n".join(filter(None, (self.content, self.refusal)))
        if self.role in ("system", "developer"):
            content = _BILLING_LINE.sub("", content)
        further = {
            "name": self.name or self.tool_name,
            "reasoning_content": self._thought(),
            "tool_calls": [call.model_dump(exclude_none=True) for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "prefix": self.prefix or self.partial,
        }
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": f"Error: {content}" if self.is_error else content,
        }
        return cast(Message, message | {key: value for key, value in further.items() if value})

    def _thought(self) -> str:
        """Clients that serve many providers send the same one under several keys."""
        whole = [text for key in _THOUGHT_KEYS if (text := getattr(self, key))]
        pieces = (each.text or each.thinking or each.summary for each in self.thinking_blocks or self.reasoning_details)
        return "\n".join(dict.fromkeys(whole) or filter(None, pieces))


class _InOrder(Closed):
    """It is dumped with its keys in the client's order, since many templates write a tool as JSON."""

    _keys: list[str] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _note_order(cls, fields: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        model = validate(fields)
        if isinstance(fields, dict):
            model._keys = [key for key in fields if key in cls.model_fields]
        return model

    @model_serializer(mode="wrap")
    def _in_order(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        dumped: dict[str, Any] = dump(self)
        return {key: dumped[key] for key in self._keys if key in dumped} | dumped


class _Function(_InOrder):
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_InOrder):
    type: Literal["function"]
    function: _Function
    strict: bool | None = Field(None, exclude=True)  # where some clients put it
    defer_loading: bool | None = None  # It may be called, but only the conversation describes it.

    @model_validator(mode="after")
    def _strict_in_its_place(self) -> Self:
        if self.function.strict is None:
            self.function.strict = self.strict
        return self


def _of_texts_and_integers(document: dict[str, Any]) -> dict[str, Any]:
    for key, value in document.items():
        if type(value) not in (str, int):
            raise ValueError(f"{key!r:.60} must be a string or an integer")
        f"{key}{value}".encode()  # which refuses lone surrogates
    return document


Document = Annotated[dict[str, Any], Field(min_length=1), AfterValidator(_of_texts_and_integers)]

# What the inputs hold once they are checked: OpenAI's shapes, which chat templates expect.
PlainMessage = Annotated[dict[str, Any], BeforeValidator(lambda sent: ChatMessage.model_validate(sent).plain())]
PlainTool = Annotated[
    dict[str, Any], BeforeValidator(lambda sent: Tool.model_validate(sent).model_dump(exclude_none=True))
]
