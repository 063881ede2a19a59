"""Turns tokens into text as they come. The pieces join to exactly what decoding them all at once gives.

The one exception is invalid UTF-8 under a tokenizer that falls back to bytes. That spoils a whole run of bytes when
decoded at once, whereas here the characters that were already complete stand.
"""

from collections.abc import Callable

from triton_ssd.speculation.paths import Tokens

Decode = Callable[..., str]  # It takes tokens, and perhaps `with_special`.

_PROMPT_CONTEXT = 8  # tokens
_MAX_PENDING = 32  # tokens in a row that end within a character
_CHARACTER_BYTES = 4
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class IncrementalDetokenizer:
    """A token's text depends on its neighbours: a first one loses its space, and a character can span several.

    So new tokens are decoded behind some old ones, and the old ones' text is taken off again. Both are few, so a
    token costs the same however long the text is.
    """

    _new: Tokens  # the tokens since the last whole character
    _new_text: str
    _sent: int  # how many characters of `_new_text` have been returned

    def __init__(self, decode: Decode, prompt: Tokens) -> None:
        self._decode = decode
        old = prompt[-_PROMPT_CONTEXT:]
        # A decoder that falls back to bytes spoils a whole run of them if it starts within a character.
        while old and decode(old).startswith(_REPLACEMENT):
            old = old[1:]
        self._restart(old)

    def add(self, token: int) -> str:
        """The text that this token completes."""
        text = self._text_of((*self._new, token))
        # Some decoders give a U+FFFD for each loose byte. Shorter text then means a whole character, perhaps U+FFFD.
        if (text and not text.endswith(_REPLACEMENT)) or len(text) < len(self._new_text):
            piece = text[self._sent :]
            self._restart((*self._new, token))
            return piece
        # Only a special token has no text when it is doubled. A single space may have none either, but two have.
        if not self._decode((token, token)):
            return ""
        self._new, self._new_text = (*self._new, token), text
        if len(self._new) > _MAX_PENDING:
            return self._drop_pending()
        piece = text.rstrip(_REPLACEMENT)[self._sent :]  # The rest of the last character may still come.
        self._sent += len(piece)
        return piece

    @property
    def held(self) -> str:
        """What is left if no token follows."""
        return self._new_text[self._sent :]

    def _restart(self, old: Tokens) -> None:
        self._old, self._old_text = old, self._decode(old)
        self._new, self._new_text, self._sent = (), "", 0

    def _text_of(self, new: Tokens) -> str:
        text = self._decode(self._old + new)
        return text[len(self._old_text) :] if text.startswith(self._old_text) else self._decode(new)

    def _drop_pending(self) -> str:
        """Bound the pending tokens. Only the last character can still change, so only its bytes are kept."""
        piece, last = self._new_text[self._sent : -1], self._new[-_CHARACTER_BYTES:]
        self._restart(())
        self._new, self._new_text = last, self._decode(last)
        self._sent = len(self._new_text) - 1
        return piece
