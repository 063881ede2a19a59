"""The target's tokenizer and chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError, TooLongError
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.conversation import Chat, Json
from triton_ssd.text.chat.detection.added_tokens import AddedTokens, Turns
from triton_ssd.text.chat.detection.matching import detect_format
from triton_ssd.text.chat.detection.quirks import find_quirks, find_spacing
from triton_ssd.text.chat.detection.samples import Samples
from triton_ssd.text.chat.formats.catalog import AUTO
from triton_ssd.text.chat.templates.escaping import Escaper
from triton_ssd.text.chat.templates.prefix import Prefix, Spacing
from triton_ssd.text.chat.templates.raw_answers import RawAnswers
from triton_ssd.text.chat.templates.rewrites import Rewrite, rewrites_for
from triton_ssd.text.chat.templates.template import Template
from triton_ssd.text.tokens.files import leading_tokens, read_tokenizer

# This holds after the template, which may indent nested JSON. Tokenizing takes 200 bytes of memory for each character.
MAX_CHAT_CHARS = 2**22

_CHARACTERS_PER_TOKEN = 8  # twice what English has, so that a prompt which fits is seldom tokenized twice
_CUT_TOKENS = 256  # more than cutting a text short can add to its tokens
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), start=0x100))


class PromptTooLongError(RequestError):
    """Its start alone has more tokens than the limit, so the rest was not read."""


class Tokenizer:
    """`chat_template` replaces the checkpoint's. `variables` are the template's, and a chat's own win over them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        tool_format: str = AUTO,
    ) -> None:
        self._tokenizer = tokenizer = read_tokenizer(checkpoint)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        if not tokenizer.chat_template:  # Some models that also take images have it in a file that no tokenizer reads.
            tokenizer.chat_template = checkpoint.read_json("chat_template.json").get("chat_template")
        self.variables = variables or {}
        self.size = len(tokenizer)
        self._is_gguf = checkpoint.is_gguf
        self._leading = leading_tokens(tokenizer)
        render = partial(self._render, self.variables)
        self.samples = Samples.of(render)
        declaration = checkpoint.read_json("tokenizer_config.json").get("response_template")
        source = str(tokenizer.chat_template or "")
        self.format = detect_format(self.samples, source, tokenizer.get_added_vocab(), declaration, tool_format)
        turns = Turns.of(render)
        self.added = AddedTokens(tokenizer, checkpoint, self.format, self.samples, turns)
        self.end_tokens, self.end_strings = self.added.ends, self.added.end_strings
        self._escaper = Escaper(tokenizer, self.added.guarded)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, text: str, limit: int | None = None, *, add_special_tokens: bool = True) -> Tokens:
        """With a limit, a text far over it raises PromptTooLongError. One just over it may still be returned.

        The special tokens are those that the tokenizer puts first, such as a BOS, unless the text starts with them.
        """
        self._refuse_early(text, limit)
        tokens = self._encode(text)
        return self.with_leading(tokens) if add_special_tokens else tokens

    def with_leading(self, tokens: Tokens) -> Tokens:
        return tokens if tokens[: len(self._leading)] == self._leading else self._leading + tokens

    def encode_chat(
        self,
        messages: Sequence[Json],
        limit: int | None = None,
        tools: Sequence[Json] = (),
        variables: Mapping[str, Any] | None = None,
        next_turn: bool = True,
        documents: Sequence[Json] = (),
    ) -> Tokens:
        """Only the template can write a special token. Its spelling in anything that a client sends stays text."""
        variables = {**self.variables, **(variables or {})}
        self.check_variables(variables)
        # These texts are sure to reach the prompt. If they alone are too long, the template need not run at all.
        said = [each["content"].strip() for each in messages if each["role"] != "assistant"]
        self._refuse_early("\n".join([*said, *(str(each.get("text", "")) for each in documents)]), limit)
        escaped = self._write(Chat(messages, tools, documents, self.format), variables, next_turn)
        text = self._escaper.unescape(escaped)
        if (size := len(text)) > MAX_CHAT_CHARS:
            raise TooLongError(f"messages: the chat template makes {size} characters; allowed are {MAX_CHAT_CHARS}")
        self._refuse_early(text, limit)
        tokens = self._encode(text) if text == escaped else self._escaper.encode(escaped)
        # llama.cpp adds the BOS to a chat too, so the template of a GGUF file need not write it.
        return self.with_leading(tokens) if self._is_gguf else tokens

    def encode_prompt(self, prompt: str | Sequence[Json], limit: int | None = None) -> Tokens:
        return self.encode(prompt, limit) if isinstance(prompt, str) else self.encode_chat(prompt, limit)

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """Variables pass through Transformers, which would take `chat_template`, for one, as a program to run."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        reserved = {*parameters, *self._tokenizer.special_tokens_map, "messages", "conversations", "self"}
        if names := sorted(variables.keys() & reserved):
            raise RequestError(f"chat_template_kwargs: {names[0]} cannot be set")

    def encode_words(self, words: Sequence[str]) -> list[Tokens]:
        """Each word's tokens within a text. At the start of one, a SentencePiece tokenizer would add a space."""
        line = self._encode("\n")
        behind = [self._encode(f"\n{word}") for word in words]
        return [
            tokens[len(line) :] if tokens[: len(line)] == line else self._encode(word)
            for word, tokens in zip(words, behind, strict=True)
        ]

    def decode(self, tokens: Sequence[int], with_special: bool = False) -> str:
        """Even without `with_special`, the text keeps the special tokens that are markers within an answer."""
        shown = self.added.shown
        if shown and not with_special:
            tokens = [token for token in tokens if token in shown or token not in self.added.special]
        skip = not (shown or with_special)
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False))

    def spell(self, token: int) -> bytes:
        """A token's own bytes, which need not be whole characters. A row that only pads the model has none."""
        if token in self.added.spellings:
            return self.added.spellings[token].encode()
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

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _write(self, sent: Chat, variables: Mapping[str, Any], next_turn: bool) -> str:
        """The prompt, with all that the client has sent escaped."""
        escape = self._escaper.escape
        prefix = Prefix.of(sent.messages, self.format)
        messages = [*map(RawAnswers(self.format, escape).read, sent.messages)]
        chat = Chat(escape(messages), escape(sent.tools), escape(sent.documents), self.format)
        template = Template(partial(self._render, escape(variables)), self._rewrites)
        if not prefix or prefix.thought is None:
            return template.write(chat, next_turn)
        earlier = template.write(chat.with_messages(chat.messages[:-1]))
        return Prefix(*escape(prefix)).after(earlier, self.format, self._spacing)

    @cached_property
    def _rewrites(self) -> list[Rewrite]:
        return rewrites_for(self.format, find_quirks(partial(self._render, self.variables), self.format))

    @cached_property
    def _spacing(self) -> Spacing:
        return find_spacing(partial(self._render, self.variables), self._rewrites, self.format)

    def _render(self, variables: Mapping[str, Any], chat: Chat, next_turn: bool) -> str:
        if not self.has_chat_template:
            raise RequestError("chat_template: the target has no chat template; send text_input, and not messages")
        given = {"tools": chat.tools or None, "documents": chat.documents or None, "add_generation_prompt": next_turn}
        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, **variables, **given, tokenize=False))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"messages: the chat template refused them: {error!s:.300}") from error
