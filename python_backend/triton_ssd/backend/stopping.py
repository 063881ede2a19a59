"""What a client means by its stop strings and stop tokens, given the target's tokens and the form of the answer."""

from dataclasses import replace

from triton_ssd.backend.inputs import Inputs
from triton_ssd.pipeline.request import Request
from triton_ssd.speculation.messages import Tokens
from triton_ssd.text.markers import MARKERS, TOOL_CALL_END
from triton_ssd.text.stop_strings import Layout
from triton_ssd.text.tokenizer import Tokenizer


class Stopping:
    """A token may be named by its spelling, and a marker by its id."""

    def __init__(self, inputs: Inputs, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._guided = tokenizer, bool(inputs.guided_by)
        texts = {token: self._spelling(token) for token in inputs.stop_token_ids}
        markers = {token: text for token, text in texts.items() if text in MARKERS and self._guided}
        self._tokens = tuple(token for token in texts if token not in markers)
        own = tokenizer.end_strings if inputs.messages and not inputs.ignore_eos else ()
        # Stock clients send one empty string for "none".
        self._words = (*filter(None, inputs.stop_words), *markers.values(), *own)

    @property
    def at_first_call(self) -> bool:
        """The grammar then ends the answer, so that the call keeps its closing."""
        return any(TOOL_CALL_END in word for word in self._words)

    def applied(self, request: Request, layout: Layout) -> Request:
        if not (self._words or self._tokens):
            return request
        spelt = {token for word in self._tokenizer.encode_words(self._words) for token in word}
        special = {token: self._spelling(token) for token in sorted(spelt) if self._adds_no_text(token)}
        ends = [token for token, spelling in special.items() if spelling in self._words]
        plain = self._plain_tokens() if layout.may_think or self._guided else ()
        return replace(
            request,
            stop_words=self._words,
            special_in_stop_words=tuple(special.items()),
            stop_tokens=tuple({*self._tokens, *ends}.difference(plain)),
            content_stop_tokens=plain,
            layout=layout,
        )

    def _plain_tokens(self) -> Tokens:
        """As end tokens they would cut a thought short, and a grammar would ban them within its values."""
        return tuple(
            token for token in self._tokens if not self._adds_no_text(token) and self._spelling(token) not in MARKERS
        )

    def _spelling(self, token: int) -> str:
        return self._tokenizer.spell(token).decode(errors="replace")

    def _adds_no_text(self, token: int) -> bool:
        return not self._tokenizer.decode((token, token))  # One lone space may have no text either, but two have.
