"""The target's tokenizer and chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError
from triton_ssd.speculation.messages import Tokens
from triton_ssd.text.chat_format import MARKERS
from triton_ssd.text.special import SpecialTokens

Message = Mapping[str, Any]  # a role and a content

_CHARACTERS_PER_TOKEN = 8  # twice what English has, so that a prompt which fits is seldom tokenized twice
_CUT_TOKENS = 256  # more than cutting a text short can add to its tokens
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), start=0x100))


class PromptTooLongError(RequestError):
    """Its start alone has more tokens than the limit, so the rest was not read."""


class Tokenizer:
    """`chat_template` replaces the checkpoint's. `variables` are for it, and a chat's own win over them."""

    def __init__(
        self, checkpoint: Checkpoint, chat_template: str | None = None, variables: Mapping[str, Any] | None = None
    ) -> None:
        from transformers import AutoTokenizer  # late, so that a process can keep it from importing torch

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.remote_code
            )
        except ValueError as error:
            if checkpoint.tokenizer_code and not checkpoint.remote_code:
                raise checkpoint.code_refused() from error
            raise
        self._tokenizer.chat_template = chat_template or self._tokenizer.chat_template
        self._checkpoint, self._variables = checkpoint, variables or {}
        self.size = len(self._tokenizer)
        self._added = {index: token.content for index, token in self._tokenizer.added_tokens_decoder.items()}
        self._special = SpecialTokens(self._tokenizer)
        self._markers = {token for token in self._special.ids if self._added[token] in MARKERS}

    @property
    def end_tokens(self) -> frozenset[int]:
        """Its own, and those that the model's files name."""
        return self._checkpoint.end_tokens | ({self._tokenizer.eos_token_id} - {None})

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def shows_system_messages(self) -> bool:
        """Some templates refuse one, and some drop it."""
        probe = [{"role": "system", "content": "314159"}, {"role": "user", "content": "Hello"}]
        try:
            return probe[0]["content"] in self._render({"conversation": probe})
        except RequestError:
            return False

    def encode(self, text: str, limit: int | None = None) -> Tokens:
        """With a limit, a text far over it raises PromptTooLongError. One just over it may still be returned."""
        self._refuse_early(text, limit)
        return self._encode(text, add_special_tokens=True)

    def encode_chat(
        self,
        messages: Sequence[Message],
        limit: int | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> Tokens:
        """Only the template can write a special token. Its spelling in anything that a client sends stays text."""
        variables = {**self._variables, **(variables or {})}
        self.check_variables(variables)
        chat = {**variables, "conversation": list(messages), "tools": list(tools) or None}
        self._refuse_early(text := self._render(chat), limit)
        if tools and text == self._render(chat | {"tools": []}):
            raise RequestError("tools: the chat template leaves them out; serve with --tool-format prompted")
        escaped = self._special.escape(chat)
        return self._encode(text) if escaped == chat else self._special.encode(self._render(escaped))

    def encode_prompt(self, prompt: str | Sequence[Message], limit: int | None = None) -> Tokens:
        return self.encode(prompt, limit) if isinstance(prompt, str) else self.encode_chat(prompt, limit)

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """They pass through Transformers, which would take `chat_template`, for one, as a program to run."""
        taken = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }
        if names := sorted(variables.keys() & (taken | self._tokenizer.special_tokens_map.keys())):
            raise RequestError(f"chat_template_kwargs: {names[0]} cannot be set")

    def encode_words(self, words: Sequence[str]) -> list[Tokens]:
        """As each stands within a text. At its start, a SentencePiece tokenizer would add a space."""
        line = self._encode("\n")
        behind = [self._encode(f"\n{word}") for word in words]
        return [
            tokens[len(line) :] if tokens[: len(line)] == line else self._encode(word)
            for word, tokens in zip(words, behind, strict=True)
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, but for those that mark a thought or a tool call."""
        if self._markers:
            tokens = [token for token in tokens if token in self._markers or token not in self._special.ids]
        skip = not self._markers
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False))

    def spell(self, token: int) -> bytes:
        """A token's own bytes, which need not be whole characters. A row that only pads the model has none."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece = self._tokenizer.convert_ids_to_tokens(token) if token < self.size else None
        if not isinstance(piece, str):
            return piece or b""  # Tokenizers built on tiktoken have bytes for pieces.
        if self._byte_level:
            return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    @cached_property
    def _byte_level(self) -> bool:
        return bool(self._tokenizer.convert_tokens_to_string(["aĠb"]) == "a b")

    def _refuse_early(self, text: str, limit: int | None) -> None:
        """Read ever longer starts of a long text, so that the work is bounded by what fits and not by what was sent."""
        if limit is None:
            return
        length = (limit + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
        while length < len(text):
            if len(self._encode(text[:length])) > limit + _CUT_TOKENS:
                raise PromptTooLongError(f"the prompt has over {limit} tokens")
            length *= 4

    def _encode(self, text: str, add_special_tokens: bool = False) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, chat: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise RequestError("chat_template: the target has no chat template; send text_input, and not messages")
        try:
            return str(self._tokenizer.apply_chat_template(**chat, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"messages: the chat template refused them: {error!s:.300}") from error
