"""What a chat template writes for a few made-up chats. A format is right for it if its parser reads them back."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.text.chat import Chat, Json

# No template changes digits, and none has these of its own.
QUESTION, THOUGHT, TEXT, FUNCTION, _DESCRIPTION, _VALUE = "31415", "92653", "58979", "f32384", "62643", "38327"
ARGUMENTS = {"code": f"\t{_VALUE}\n", "count": 2}
PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "A"}, "count": {"type": "integer", "description": "B"}},
    "required": list(ARGUMENTS),
}

_TOOL = {"type": "function", "function": {"name": FUNCTION, "description": _DESCRIPTION, "parameters": PARAMETERS}}
_ASK = {"role": "user", "content": QUESTION}
_THINKING = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
_CALL_ID = "a12345678"  # Mistral's templates refuse any other length.


class Samples(NamedTuple):
    """Each is empty where the template fails. All but the first start after the user's words."""

    tool_prompt: str  # a whole prompt, if it lists the tools
    opening: str  # up to where the model goes on
    answer: str  # with a text, and with a thought if the template keeps one
    call: str  # an answer that is one call, if the template writes that

    @classmethod
    def of(cls, render: Callable[[Chat, bool], str]) -> Self:
        def written(chat: Chat, next_turn: bool = False) -> str:
            with suppress(RequestError):
                return render(chat, next_turn)
            return ""

        def ending(chat: Chat, next_turn: bool = False) -> str:
            return written(chat, next_turn).partition(QUESTION)[2]

        tool_prompt = written(Chat([_ASK], [_TOOL]), next_turn=True)
        calls = (ending(Chat([_ASK, message], [_TOOL])) for message in _callings())
        return cls(
            tool_prompt if FUNCTION in tool_prompt else "",
            ending(Chat([_ASK]), next_turn=True) or tool_prompt.partition(QUESTION)[2],
            ending(Chat([_ASK, {"role": "assistant", "content": TEXT, **_THINKING}])),
            next((each for each in calls if _VALUE in each), ""),
        )


def _callings() -> list[Json]:
    """Some templates take the arguments only as a string, and some write a call only if the content is None."""
    messages = []
    for content, arguments in product(("", None), (ARGUMENTS, json.dumps(ARGUMENTS))):
        call = {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
        messages.append({"role": "assistant", "content": content, "tool_calls": [call]})
    return messages
