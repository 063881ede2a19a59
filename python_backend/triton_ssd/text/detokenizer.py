"""Turns tokens into text as they come. The pieces join to exactly what decoding them all at once gives."""

from collections.abc import Callable, Sequence

from triton_ssd.speculation.messages import Tokens

_PROMPT_CONTEXT = 8
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class IncrementalDetokenizer:
    """A token's text depends on its neighbours: a first one loses its space, and a character can span several.

    So new tokens are decoded behind some old ones, and the old ones' text is taken off again.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Tokens) -> None:
        self._decode = decode
        self._old = prompt[-_PROMPT_CONTEXT:]
        # A decoder that falls back to bytes spoils a whole run of them if it starts within a character.
        while self._old and decode(self._old).startswith(_BROKEN):
            self._old = self._old[1:]
        self._new: Tokens = ()

    def add(self, tokens: Tokens, last: bool) -> str:
        self._new += tokens
        text = self._decode(self._old + self._new)[len(self._decode(self._old)) :]
        if not last and (not text or text.endswith(_BROKEN)):
            return ""  # The rest of the character may still come.
        self._old, self._new = self._new, ()
        return text
