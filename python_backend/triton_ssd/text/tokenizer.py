"""The target's tokenizer and chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError
from triton_ssd.speculation.messages import Tokens

Message = Mapping[str, Any]  # a role and a content


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer  # late, so that a process can keep it from importing torch

        self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        added = self._tokenizer.added_tokens_decoder
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        spellings = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset({self._tokenizer.eos_token_id} - {None})

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, text: str) -> Tokens:
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message]) -> Tokens:
        """Only the template can write a special token. Its spelling in a message stays text."""
        if not any(self._special.search(message["content"]) for message in messages):
            return self._encode(self._render(messages))
        # A mark that no message contains breaks up each spelling until the template's own are found.
        mark = secrets.token_hex(16)
        marked = [
            {**message, "content": self._special.sub(lambda hit: mark.join(hit[0]), message["content"])}
            for message in messages
        ]
        tokens: list[int] = []
        for piece in self._special.split(self._render(marked)):
            if piece in self._special_ids:
                tokens.append(self._special_ids[piece])
            else:
                tokens += self._encode(piece.replace(mark, ""), split_special_tokens=True)
        return tuple(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _encode(self, text: str, add_special_tokens: bool = False, **options: bool) -> Tokens:
        return tuple(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False, **options).input_ids)

    def _render(self, messages: Sequence[Message]) -> str:
        if not self.has_chat_template:
            raise RequestError("messages: the target has no chat template; send the prompt as text_input")
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"messages: the chat template refused them: {error}") from error
