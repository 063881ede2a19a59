"""What a chat template writes around an answer, as a few made-up chats show."""

from collections.abc import Collection
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import Chat, Json
from triton_ssd.text.chat.detection.samples import ASK, QUESTION, TEXT, THOUGHT
from triton_ssd.text.chat.formats.catalog import PROMPTED
from triton_ssd.text.chat.templates.rewrites import Quirks, rewrites_for
from triton_ssd.text.chat.templates.template import Render, Template

_NEXT = "32384"  # the user's next words
_REPLY = {"role": "assistant", "content": TEXT}


class Turns(NamedTuple):
    """Each is empty where the template fails."""

    opening: str  # from the user's words to where the model goes on
    before: str  # from the user's words to those of an earlier answer
    within: str  # from a thought to its answer
    after: str  # from an answer to the user's next words
    closing: str  # after an answer that is the last message

    @classmethod
    def of(cls, render: Render) -> Self:
        template = Template(render, rewrites_for(PROMPTED, Quirks()))

        def written(*messages: Json, next_turn: bool = False) -> str:
            try:
                return template.write(Chat(messages), next_turn)
            except RequestError:
                return ""

        asked = written(ASK, next_turn=True)
        whole = written(ASK, _REPLY, {"role": "user", "content": _NEXT})
        always_opens_turn = asked == written(ASK)
        return cls(
            asked.partition(QUESTION)[2],
            _between(whole, QUESTION, TEXT),
            _between(written(ASK, {**_REPLY, "reasoning_content": THOUGHT}), THOUGHT, TEXT),
            _between(whole, TEXT, _NEXT),
            "" if always_opens_turn else written(ASK, _REPLY).partition(TEXT)[2],
        )

    def ends(self, special: Collection[str], added: Collection[str]) -> set[str]:
        """The tokens, or else the text, that end an answer. Where nothing closes a turn, the next one's start does."""
        text = self.closing.strip() or self.after.rstrip()
        ends = {self._first(special, text) or self._first(added, text) or text}
        if self.opening.startswith(self.before):  # If not, the model writes parts of the frame itself, as gpt-oss does.
            ends.add(self._first(special, self.after))
        return {end for end in ends if end not in self.within}  # This also leaves out an empty one.

    def _first(self, tokens: Collection[str], text: str) -> str:
        found = [token for token in tokens if token in text and token not in self.within]
        return min(found, key=lambda token: (text.index(token), -len(token)), default="")


def _between(text: str, start: str, end: str) -> str:
    between, found, _ = text.partition(start)[2].partition(end)
    return between if found else ""
