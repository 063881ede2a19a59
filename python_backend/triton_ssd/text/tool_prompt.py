"""Tools for a template that knows none: they, their calls and their results become ordinary messages."""

import json

from triton_ssd.text.chat import Chat, Json, without
from triton_ssd.text.chat_format import HERMES, NAME_KEY, CallSyntax

# The tags around a result go unnamed: SmolLM2 would take them for those of a call.
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

When a function helps with the user's request, reply with nothing but the call:
{example}
Its result then comes in the next message. Use that result to answer the user in plain words."""


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    described = "\n".join(_dumps(tool["function"]) for tool in chat.tools)
    example = _call(HERMES, "function_name", {"argument_name": "value"})
    instructions = _INSTRUCTIONS.format(tools=described, example=example)
    if chat.messages and (first := chat.messages[0])["role"] == "system":
        return Chat([{**first, "content": f"{first['content']}\n\n{instructions}"}, *chat.messages[1:]])
    return Chat([{"role": "system", "content": instructions}, *chat.messages])


def calls_as_text(syntax: CallSyntax, chat: Chat) -> Chat:
    """Results make one turn of the user's, together with what the user says next."""
    plain: list[Json] = []
    for before, message in zip([None, *chat.messages], chat.messages, strict=False):
        text = _as_text(syntax, message)
        if before and before["role"] == "tool" and text["role"] == "user":
            text = {**text, "content": f"{plain.pop()['content']}\n{text['content']}"}
        plain.append(text)
    return chat.having(plain)


def _as_text(syntax: CallSyntax, message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [_call(syntax, **call["function"]) for call in message.get("tool_calls", ())]
    return without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _call(syntax: CallSyntax, name: str, arguments: object) -> str:
    return f"{syntax.opening}{NAME_KEY}{name}{syntax.arguments_key}{_dumps(arguments)}{syntax.closing}"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
