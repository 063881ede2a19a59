"""What a chat template writes for a few made-up chats. A format is right for it if its parser reads them back."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import THOUGHT_KEYS, Chat, Json
from triton_ssd.text.chat.formats.declaration import Calls
from triton_ssd.text.chat.formats.layout import ArgumentTypes, Layout
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind, text_of
from triton_ssd.text.chat.formats.spellings import head
from triton_ssd.text.chat.templates.template import Render

# The made-up texts are digits, which no template changes or has of its own.
QUESTION = "31415"
THOUGHT = "92653"
TEXT = "58979"
FUNCTION = "f32384"
_VALUE = "38327"
CALL_ID = "a26433832"  # Mistral's templates refuse any other length.
ARGUMENTS = {"k1": f"\t{_VALUE}\n", "k2": 79502}
PARAMETERS = {
    "type": "object",
    "properties": {"k1": {"type": "string", "description": "A"}, "k2": {"type": "integer", "description": "B"}},
    "required": list(ARGUMENTS),
}
ASK: Json = {"role": "user", "content": QUESTION}

_TOOL = {"type": "function", "function": {"name": FUNCTION, "description": "C", "parameters": PARAMETERS}}
_THINKING = dict.fromkeys(THOUGHT_KEYS, THOUGHT)
_TYPES = {FUNCTION: ArgumentTypes({"k2": ("integer",)})}
_WORD = re.compile(r"\w+|\S")


class Samples(NamedTuple):
    """Each is empty where the template fails. All but the first start after the user's words."""

    tool_prompt: str  # a whole prompt, if it lists the tools
    opening: str  # up to where the model goes on
    answer: str  # with a text, and with a thought if the template keeps one
    call: str  # an answer that is one call, if the template writes that
    two_calls: str  # the same call twice

    @classmethod
    def of(cls, render: Render) -> Self:
        def ending(chat: Chat, next_turn: bool = False) -> str:
            return rendered(render, chat, next_turn).partition(QUESTION)[2]

        def calls(count: int) -> str:
            answers = (ending(Chat([ASK, message], [_TOOL])) for message in _answers_with_calls(count))
            # Kimi K2's template writes no name, and counts on the id to hold it.
            return next((each for each in answers if each.count(_VALUE) == count and FUNCTION in each), "")

        tool_prompt = rendered(render, Chat([ASK], [_TOOL]), next_turn=True)
        return cls(
            tool_prompt if FUNCTION in tool_prompt else "",
            ending(Chat([ASK]), next_turn=True) or tool_prompt.partition(QUESTION)[2],
            ending(Chat([ASK, {"role": "assistant", "content": TEXT, **_THINKING}])),
            calls(1),
            calls(2),
        )

    def are_read_by(self, calls: Calls) -> bool:
        """Whether the parser finds the call, white space and all, with nothing before it that a plain answer lacks."""
        starts = [at for spelling in calls.first if (at := self.call.find(head((spelling,)))) >= 0]
        if not starts:
            return False
        before, call = self.call[: min(starts)], self.call[min(starts) :]
        if not set(_WORD.findall(before)) <= set(_WORD.findall(self.opening + self.answer)):
            return False
        parser = AnswerParser(Layout(calls=calls, types=_TYPES))
        parts = parser.read(call, last=True)
        names = [part.text for part in parts if part.kind is Kind.CALL]
        try:
            arguments = json.loads(text_of(parts, Kind.ARGUMENTS))
        except ValueError:
            return False
        return parser.has_called and (names, arguments) == ([FUNCTION], ARGUMENTS)


def rendered(render: Render, chat: Chat, next_turn: bool = True) -> str:
    with suppress(RequestError):
        return render(chat, next_turn)
    return ""


def _answers_with_calls(count: int) -> Iterator[Json]:
    """Some templates take the arguments only as a string."""
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        call = {"id": CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
        yield {"role": "assistant", "content": "", "tool_calls": [call] * count}
