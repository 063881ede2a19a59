"""Tools for a template that knows none: they, their calls and their results become ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from triton_ssd.text.chat_format import HERMES, NAME_KEY

Json = Mapping[str, Any]

# The tags around a result go unnamed: SmolLM2 would take them for those of a call.
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

When a function helps with the user's request, reply with nothing but the call:
{example}
Its result then comes in the next message. Use that result to answer the user in plain words."""


def with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json], as_system: bool = True) -> list[Json]:
    plain: list[Json] = []
    for before, message in zip([None, *messages], messages, strict=False):
        text = _as_text(message)
        if before and before["role"] == "tool" and text["role"] == "user":  # Many templates want roles to alternate.
            text = {"role": "user", "content": f"{plain.pop()['content']}\n{text['content']}"}
        plain.append(text)
    if not tools:
        return plain
    described = "\n".join(_dumps(tool["function"]) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=described, example=_call("function_name", {"argument_name": "value"}))
    role = "system" if as_system else "user"
    own = [plain.pop(0)["content"]] if plain[0]["role"] == role else []
    return [{"role": role, "content": "\n\n".join([*own, instructions] if as_system else [instructions, *own])}, *plain]


def _as_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [_call(**call["function"]) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _call(name: str, arguments: object) -> str:
    return f"{HERMES.opening}{NAME_KEY}{name}{HERMES.arguments_key}{_dumps(arguments)}{HERMES.closing}"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
