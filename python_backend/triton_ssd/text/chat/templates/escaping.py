"""Keeps a message's text from becoming special tokens, which only the chat template may write.

Before rendering, each spelling of a special token in a message is replaced by a secret number. So are pieces that the
template could join into one. After rendering, the spellings that remain are the template's own.
"""

import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.conversation import map_strings

_BRACKETS = (("<", ">"), ("[", "]"))
_WORD = re.compile(r"[\w/]*")
_TAG = re.compile(r"[<\[]/?\w+[>\]]")
# A spelling can start at a bracket, and one that the template has begun goes on at a text's first character.
_JOINT = re.compile(rf"{_TAG.pattern}|[<\[]|^\S")
_DELETION = re.compile(r"""replace\(\s*["']([^"']+)["']\s*,\s*(?:""|'')\s*\)""")


def secret_number() -> str:
    """A mark for a place in a text. No client knows it, and no template or normalizer changes digits."""
    return str(10**19 + secrets.randbelow(9 * 10**19))


class Escaper:
    def __init__(self, tokenizer: Any, ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index in ids}
        self._id_of = {token.content: index for index, token in self._tokens.items()}
        longest_first = sorted(self._id_of, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._longest = max(map(len, self._id_of), default=0)
        self._starts = {spelling[:length] for spelling in self._id_of for length in range(1, len(spelling))}
        source = str(tokenizer.chat_template)
        self._deleted: list[str] = _DELETION.findall(source)  # such as SmolLM3's `/think`
        self._known_tags = set(_TAG.findall(source))
        # A template's error may leak the first mark. So the aliases, which become real tokens, have their own.
        self._mark, self._alias_mark = secret_number(), secret_number()
        self._escaped = re.compile(f"{self._mark}(?:0([0-9]{{7}})|1([0-9]{{7}}))")  # a token's id, or a character's

    def escape(self, value: Any) -> Any:
        return map_strings(self._escape, value)

    def unescape(self, text: str) -> str:
        return self._escaped.sub(lambda hit: self._tokens[int(hit[1])].content if hit[1] else chr(int(hit[2])), text)

    def encode(self, rendered: str) -> Tokens:
        """The tokens that Transformers would give, had the escaped spellings been ordinary text."""
        pieces = self._spelling.split(rendered)  # text, a special token, text, ...
        pieces[::2] = map(self.unescape, pieces[::2])
        return self._encode_whole(pieces) if self._tokenizer.is_fast else self._encode_apart(pieces)

    def _encode_whole(self, pieces: list[str]) -> Tokens:
        """Encode in one pass, since a piece's tokens depend on its neighbours. A first one can gain a space."""
        pieces[1::2] = (self._alias(self._id_of[spelling]) for spelling in pieces[1::2])
        backend, originals = self._aliased
        (encoding,) = backend.encode_batch(["".join(pieces)], add_special_tokens=False)  # A batch frees the GIL.
        return tuple(originals.get(token, token) for token in encoding.ids)

    def _encode_apart(self, pieces: list[str]) -> Tokens:
        """A tokenizer written in Python, as some models bring along, works piece by piece in any case."""
        tokens = []
        for index, piece in enumerate(pieces):
            tokens += self._tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=index % 2 == 0)
        return tuple(tokens)

    def _escape(self, text: str) -> str:
        parts = self._spelling.split(text)  # text, a special token, text, ...
        parts[1::2] = (f"{self._mark}0{self._id_of[spelling]:07}" for spelling in parts[1::2])
        if self._may_be_joined("".join(parts)):
            parts[::2] = (_JOINT.sub(self._escape_joint, part) for part in parts[::2])
        return "".join(parts)

    def _escape_joint(self, hit: re.Match[str]) -> str:
        """A tag that the template may look for stays whole."""
        joint = hit[0]
        return joint if joint in self._known_tags else f"{self._mark}1{ord(joint[0]):07}{joint[1:]}"

    def _may_be_joined(self, text: str) -> bool:
        """Whether a template could complete a spelling, by deleting a word or by what it puts beside the text.

        Some templates put a key between brackets. A plain word does not count, since others build their role tokens in
        just that way.
        """
        length = len(text)
        for word in self._deleted:
            text = text.replace(word, "")
        if len(text) < length and self._spelling.search(text):
            return True
        start, end = text[: self._longest], text.rstrip()[-self._longest :]
        return any(
            (opening in end and end[end.rindex(opening) :] in self._starts)
            or (self._spelling.match(f"{opening}{start}{closing}") and not _WORD.fullmatch(text))
            for opening, closing in _BRACKETS
        )

    def _alias(self, token: int) -> str:
        return f"{self._alias_mark}a{token}a"

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A copy that reads each special token as text and knows it under an alias, and the ids behind the aliases."""
        backend: Any = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.add_special_tokens([token.content for token in self._tokens.values() if not token.special])
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                AddedToken(self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for index, token in self._tokens.items()
            ]
        )
        return backend, {backend.token_to_id(self._alias(index)): index for index in self._tokens}
