"""A family's tokenizer and template, behind the server's own steps from a request to its masks and its text."""

import json
import re

from tests.support.real_answers import ASK, BREAK, switches
from tests.support.real_templates import FAMILIES, small_tokenizer, write_tokenizer
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.masks import GrammarMatcher
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd.text.tokens.detokenizer import IncrementalDetokenizer

# Gemma's quote and DeepSeek's tags count as special, however a tokenizer has them.
NEVER_TEXT = re.compile(r'<\|"\|>|<｜.*｜>')


class Target:
    """All of a family's model but its weights."""

    def __init__(self, folder, family, kind=None):
        checkpoint = Checkpoint("family", write_tokenizer(folder, family, kind))
        self.family, self.tokenizer = family, Tokenizer(checkpoint)
        self.folder, self._grammars = folder, grammars_for(checkpoint.tokenizer_file)
        self._make = RequestMaker(Prompter(self.tokenizer, 2**16, self._grammars), self.tokenizer.size)
        self._encoder = small_tokenizer(FAMILIES.get(family, family).vocabulary, kind)
        added = self._encoder.get_added_tokens_decoder().values()
        self._special = [each.content for each in added if each.special or NEVER_TEXT.fullmatch(each.content)]
        self._encoder.add_special_tokens(self._special)
        self._encoder.encode_special_tokens = True
        self.special_tokens = set(map(self._encoder.token_to_id, self._special))

    def request(self, tools, thinks, **inputs):
        inputs = {"messages": ASK, "allow_reasoning": True, "chat_template_kwargs": switches(thinks), **inputs}
        inputs |= {"tools": tools} if tools else {}
        values = {name: json.dumps(value) if ALL_INPUTS[name].json else value for name, value in inputs.items()}
        return self._make(Inputs.parse(values))

    def tokens(self, answer):
        """Within a value, the spelling of a special token is text."""
        tokens = []
        for index, piece in enumerate(re.split(f"({'|'.join(map(re.escape, self._special))})", answer)):
            tokens += (
                [self._encoder.token_to_id(piece)] if index % 2 else self._encoder.encode(piece.replace(BREAK, "")).ids
            )
        return tokens

    def masked(self, request, tokens):
        """The text up to the first token that the masks forbid, if there is one."""
        grammar, ends = request.sampling.processors.grammar, tuple(self.tokenizer.end_tokens)
        matcher = GrammarMatcher(self._grammars, grammar, ends, self.tokenizer.size)
        for at, token in enumerate(tokens):
            if not matcher.allowed(())[token]:
                return self.tokenizer.decode(tokens[:at], with_special=True), self.tokenizer.spell(token), matcher.fault
            matcher.extend((token,))
        return None

    def pieces(self, request, tokens):
        detokenizer = IncrementalDetokenizer(self.tokenizer.decode, request.prompt)
        return [*map(detokenizer.add, tokens), detokenizer.held]
