"""Where each token stands in a completion's text."""

from collections import deque
from collections.abc import Iterable

from triton_ssd_client import Logprob

_MARK_BYTES = 3  # of U+FFFD, which stands for a byte that is part of no character
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # the bytes with which no character starts


class Offsets:
    """Finds the tokens in the text by their bytes, while both come in pieces.

    The two differ where the text leaves out a special token or SentencePiece's first space, where it has a mark for
    a stray byte, where the tokenizer has normalized a prompt, and after a stop string.
    """

    def __init__(self, start: int) -> None:
        self._text = bytearray()  # what follows the tokens that have been found
        self._characters = start  # how many characters begin before `_text`
        self._waiting: deque[Logprob] = deque()
        self._missed = 0  # the bytes of the tokens that were not found, since the latest that was

    def add(self, text: str, tokens: Iterable[Logprob], last: bool) -> list[tuple[Logprob, int]]:
        """Each token with the offset of the character that has its first byte. One whose text is held back waits."""
        self._text += text.encode()
        self._waiting += tokens
        placed = []
        while self._waiting and (last or not self._is_to_come(self._waiting[0].bytes)):
            token = self._waiting.popleft()
            placed.append((token, self._place(token.bytes)))
        return placed

    def _is_to_come(self, token: bytes) -> bool:
        """Whether more text could change where the token is found."""
        return not self._text.startswith(token) and len(self._text) < self._reach(token)

    def _reach(self, token: bytes) -> int:
        """How far into the text the token may end."""
        return _MARK_BYTES * (self._missed + len(token) + 1)

    def _place(self, token: bytes) -> int:
        start, length = self._find(token)
        self._missed = 0 if length == len(token) else self._missed + len(token) - length
        self._skip(start)
        is_within_character = bool(self._text) and self._text[0] in _CONTINUATIONS
        offset = self._characters - 1 if is_within_character else self._characters
        self._skip(length)
        return offset

    def _find(self, token: bytes) -> tuple[int, int]:
        """Where the token's bytes start in the text, and how many of them it has."""
        for own in (token, token.removeprefix(b" "), token[: len(self._text)]):
            if own and self._text.startswith(own):
                return 0, len(own)
        whole_characters = token.decode(errors="ignore").encode()
        start = self._text.find(whole_characters, 0, self._reach(token))
        return (start, len(whole_characters)) if start >= 0 else (0, 0)

    def _skip(self, count: int) -> None:
        self._characters += len(self._text[:count].translate(None, _CONTINUATIONS))
        del self._text[:count]
