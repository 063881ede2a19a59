"""Applies a request's shaping. Penalties, bans and grammars depend on the tokens before a row, drafted ones too."""

import numpy as np
from numpy.typing import NDArray

from triton_ssd.errors import GenerationError
from triton_ssd.sampling.grammar import Grammars, Guide
from triton_ssd.sampling.sampler import Logits
from triton_ssd.sampling.settings import Shaping

UNSEEN = -1


class History:
    """A sequence's settled tokens, as far as shaping needs them. A `suffix` continues them for one row only."""

    def __init__(self, shaping: Shaping, vocab_size: int, grammars: Grammars | None = None) -> None:
        self.shaping = shaping
        self.guide: Guide | None = None
        if shaping.grammar:
            if not grammars:
                raise GenerationError("the engine has no tokenizer to follow a grammar with")
            self.guide = Guide(grammars, shaping.grammar, shaping.end_tokens, vocab_size)
        self._vocab_size = vocab_size
        self._tokens: list[int] = []
        # For each token id, how often the output has it: 0 if only the prompt does.
        self._uses = np.full(vocab_size if shaping.penalises else 0, UNSEEN, np.int32)
        self._bans: dict[tuple[int, ...], list[int]] = {}  # the start of a bad word -> its last token
        for word in shaping.bad_words:
            self._bans.setdefault(word[:-1], []).append(word[-1])
        self._ban_lengths = {len(start) for start in self._bans}

    @property
    def shapes(self) -> bool:
        """Whether any row from here on can change."""
        shaping = self.shaping
        return bool(shaping.penalises or shaping.logit_bias or self._bans or self.guide or self._is_too_short(0))

    @property
    def ready(self) -> bool:
        """Until then, shaping a row would wait for a grammar to compile."""
        return not self.guide or self.guide.ready

    def extend(self, tokens: tuple[int, ...]) -> None:
        if self.shaping.penalises:
            self._count(self._uses, tokens)
        if self.guide:
            self.guide.extend(tokens[self._in_prompt :])
        self._tokens += tokens

    def shape(self, logits: Logits, suffix: tuple[int, ...]) -> Logits:
        if not self.shapes:
            return logits
        shaping, logits = self.shaping, logits.copy()
        np.add.at(logits, *self.biases(suffix))
        if shaping.penalises:
            tokens, uses = self.uses(suffix)
            seen, penalty = logits[tokens].astype(np.float64), shaping.repetition_penalty
            seen = np.where(seen < 0, seen * penalty, seen / penalty)
            logits[tokens] = seen - shaping.frequency_penalty * uses - shaping.presence_penalty * (uses > 0)
        if self.guide:
            np.putmask(logits, ~self.guide.allowed(suffix), -np.inf)
        return logits

    def uses(self, suffix: tuple[int, ...]) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """The tokens to penalise, and how often the output has each."""
        uses = self._uses.copy()
        if self.shaping.penalises:
            self._count(uses, suffix)
        tokens = np.flatnonzero(uses != UNSEEN)
        return tokens, uses[tokens]

    def biases(self, suffix: tuple[int, ...], unknown: int = 0) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Tokens, and what to add to their logits. After `unknown` further tokens, a bad word's start goes unseen."""
        banned = list(self.shaping.end_tokens) if self._is_too_short(len(suffix) + unknown) else []
        for length in self._ban_lengths if not unknown else {0}:
            recent = (*self._tokens[-length:], *suffix)[-length:] if length else ()
            banned += self._bans.get(recent, ()) if len(recent) == length else ()
        pairs = [*self.shaping.logit_bias, *((token, -np.inf) for token in banned)]
        pairs = [(token, bias) for token, bias in pairs if 0 <= token < self._vocab_size]
        return np.array([token for token, _ in pairs], np.intp), np.array([bias for _, bias in pairs], np.float32)

    @property
    def _in_prompt(self) -> int:
        """How many of the next tokens are still the prompt's."""
        return max(0, self.shaping.prompt_length - len(self._tokens))

    def _is_too_short(self, ahead: int) -> bool:
        return bool(self.shaping.min_tokens) and (
            len(self._tokens) + ahead - self.shaping.prompt_length < self.shaping.min_tokens
        )

    def _count(self, uses: NDArray[np.int32], tokens: tuple[int, ...]) -> None:
        new = np.array(tokens, np.intp)
        uses[new] = np.maximum(uses[new], 0)
        np.add.at(uses, new[self._in_prompt :], 1)
