"""What a template has no place for becomes ordinary text: tools, their calls and results, and an answer's schema."""

import json
from collections.abc import Sequence

from triton_ssd.text.chat import Chat, Json, without
from triton_ssd.text.formats.catalog import PROMPTED
from triton_ssd.text.formats.declaration import Calls
from triton_ssd.text.formats.spellings import NAME

# The tags around a result go unnamed: SmolLM2 would take them for those of a call.
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

When a function helps with the user's request, reply with nothing but the call:
{example}
Its result then comes in the next message. Use that result to answer the user in plain words."""

_SCHEMA_INSTRUCTIONS = "Answer with JSON that follows this schema:\n{schema}"


def with_schema(messages: Sequence[Json], schema: Json) -> Sequence[Json]:
    """A grammar holds all of a schema but its descriptions. So one that has any is shown."""
    if not _has_description(schema):
        return messages
    turns = [at for at, message in enumerate(messages) if message["role"] in ("system", "user")]
    text = _SCHEMA_INSTRUCTIONS.format(schema=_dumps(schema))
    if not turns:
        return [{"role": "system", "content": text}, *messages]
    at = turns[0] if messages[turns[0]]["role"] == "system" else turns[-1]
    return [*messages[:at], {**messages[at], "content": f"{messages[at]['content']}\n\n{text}"}, *messages[at + 1 :]]


def _has_description(schema: object) -> bool:
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_has_description, schema))
    own = schema.get("description")  # A property of that name has a schema here.
    return bool(isinstance(own, str) and own) or any(map(_has_description, schema.values()))


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    described = "\n".join(_dumps(tool["function"]) for tool in chat.tools)
    example = _call(PROMPTED.calls, "function_name", {"argument_name": "value"})
    instructions = _INSTRUCTIONS.format(tools=described, example=example)
    if chat.messages and (first := chat.messages[0])["role"] == "system":
        return Chat([{**first, "content": f"{first['content']}\n\n{instructions}"}, *chat.messages[1:]])
    return Chat([{"role": "system", "content": instructions}, *chat.messages])


def calls_as_text(syntax: Calls, chat: Chat) -> Chat:
    """Results make one turn of the user's, together with what the user says next."""
    plain: list[Json] = []
    for before, message in zip([None, *chat.messages], chat.messages, strict=False):
        text = _as_text(syntax, message)
        if before and before["role"] == "tool" and text["role"] == "user":
            text = {**text, "content": f"{plain.pop()['content']}\n{text['content']}"}
        plain.append(text)
    return chat.having(plain)


def _as_text(syntax: Calls, message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [_call(syntax, **call["function"]) for call in message.get("tool_calls", ())]
    return without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _call(syntax: Calls, name: str, arguments: object) -> str:
    return f"{syntax.each.opening[0].replace(NAME, name)}{_dumps(arguments)}{syntax.each.closing[0]}"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
