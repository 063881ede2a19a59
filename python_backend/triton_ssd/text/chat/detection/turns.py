"""What a chat template writes around an answer, as a few made-up chats show."""

from collections.abc import Collection
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import Chat, Json
from triton_ssd.text.chat.templates.template import Template

_QUESTION, _THOUGHT, _ANSWER, _NEXT = "31415", "92653", "58979", "32384"
_ASK = {"role": "user", "content": _QUESTION}
_REPLY = {"role": "assistant", "content": _ANSWER}


class Turns(NamedTuple):
    """Each is empty where the template fails."""

    opening: str  # from the user's words to where the model goes on
    before: str  # from the user's words to those of an earlier answer
    within: str  # from a thought to its answer
    after: str  # from an answer to the user's next words
    closing: str  # after an answer that is the last message

    @classmethod
    def of(cls, template: Template) -> Self:
        def written(*messages: Json, next_turn: bool = False) -> str:
            try:
                return template.write(Chat(messages), next_turn)
            except RequestError:
                return ""

        asked, whole = written(_ASK, next_turn=True), written(_ASK, _REPLY, {"role": "user", "content": _NEXT})
        always_goes_on = asked == written(_ASK)
        return cls(
            asked.partition(_QUESTION)[2],
            _between(whole, _QUESTION, _ANSWER),
            _between(written(_ASK, {**_REPLY, "reasoning_content": _THOUGHT}), _THOUGHT, _ANSWER),
            _between(whole, _ANSWER, _NEXT),
            "" if always_goes_on else written(_ASK, _REPLY).partition(_ANSWER)[2],
        )

    def ends(self, special: Collection[str], added: Collection[str]) -> set[str]:
        """The tokens, or else the text, that end an answer. Where nothing closes a turn, the next one's start does."""
        text = self.closing.strip() or self.after.rstrip()
        ends = {self._first(special, text) or self._first(added, text) or text}
        if self.opening.startswith(self.before):  # If not, the model writes parts of the frame itself, as gpt-oss does.
            ends.add(self._first(special, self.after))
        return {end for end in ends if end not in self.within}  # which also leaves out an empty one

    def _first(self, tokens: Collection[str], text: str) -> str:
        found = [token for token in tokens if token in text and token not in self.within]
        return min(found, key=lambda token: (text.index(token), -len(token)), default="")


def _between(text: str, start: str, end: str) -> str:
    between, found, _ = text.partition(start)[2].partition(end)
    return between if found else ""
