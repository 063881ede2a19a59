"""A request's penalties, bans, grammar and budget. They depend on the tokens before a row, drafted ones too."""

from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from triton_ssd.errors import GenerationError
from triton_ssd.sampling.budget import BudgetKeeper, Mask
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.masks import GrammarMatcher, Matcher, TokenSet
from triton_ssd.sampling.sampler import Logits
from triton_ssd.sampling.settings import ProcessorSettings

UNSEEN = -1


class LogitsProcessor:
    """A sequence's committed tokens, as far as its processors need them. A `suffix` continues them for one row only."""

    def __init__(self, settings: ProcessorSettings, vocab_size: int, grammars: Grammars | None = None) -> None:
        self.settings = settings
        self.matcher: Matcher | None = None
        if grammar := settings.grammar:
            self.matcher = GrammarMatcher(_required(grammars, "a grammar"), grammar, settings.end_tokens, vocab_size)
        elif settings.allowed_tokens:
            self.matcher = TokenSet(settings.allowed_tokens, vocab_size)
        self._budget: BudgetKeeper | None = None  # until the thought is over
        if settings.thought:
            self._budget = BudgetKeeper(settings.thought, _required(grammars, "a thought").vocabulary)
        self._vocab_size = vocab_size
        self._tokens: list[int] = []
        # For each token id, how often the output has it: 0 if only the prompt does.
        self._uses = np.full(vocab_size if settings.penalises else 0, UNSEEN, np.int32)
        biases = [(token, bias) for token, bias in settings.logit_bias if 0 <= token < vocab_size]
        self._biased = np.array([token for token, _ in biases], np.intp)
        self._biases = np.array([bias for _, bias in biases], np.float32)
        self._bans: dict[tuple[int, ...], list[int]] = {}  # the start of a bad word -> its last token
        for word in settings.bad_words:
            self._bans.setdefault(word[:-1], []).append(word[-1])
        self._ban_lengths = {len(start) for start in self._bans}

    @property
    def is_active(self) -> bool:
        """Whether any row from here on can change."""
        return self._changes_all or bool(self._budget)

    def changes(self, suffix: tuple[int, ...]) -> bool:
        return self._changes_all or bool(self._budget and self._budget.acts(suffix))

    def matters_within(self, ahead: int) -> bool:
        """Whether a row is likely to change within `ahead` tokens. A draft needs no more certainty than that."""
        return self._changes_all or bool(self._budget and self._budget.is_near(ahead))

    def dead_end(self) -> str:
        """Why the request's own settings allow no token after the committed ones, or nothing if they allow one."""
        if self.matcher and self.matcher.fault:
            return f"the grammar cannot go on, because it is too complex: {self.matcher.fault:.200}"
        if np.isfinite(self.process(np.zeros(self._vocab_size, np.float32), ())).any():
            return ""
        others = "the schema or the pattern allows" if self.settings.grammar else "the request allows"
        if self._banned_by_words(()):
            return f"bad_words: they ban every token that {others} next"
        if self._is_too_short(0):
            return f"min_tokens: until then it bans the tokens that end an answer, and {others} no other"
        return f"stop_token_ids: a token that ends the answer cannot stand within it, and {others} no other next"

    def extend(self, tokens: tuple[int, ...]) -> None:
        if self.settings.penalises:
            self._count(self._uses, tokens)
        if self.matcher:
            self.matcher.extend(tokens[self._in_prompt :])
        if self._budget:
            self._budget.extend(tokens[self._in_prompt :])
            if self._budget.is_over:
                self._budget = None
        self._tokens += tokens

    def process(self, logits: Logits, suffix: tuple[int, ...]) -> Logits:
        if not self.changes(suffix):
            return logits
        settings, logits = self.settings, logits.copy()
        np.add.at(logits, *self.biases(suffix))
        if settings.penalises:
            tokens, uses = self.uses(suffix)
            seen, penalty = logits[tokens].astype(np.float64), settings.repetition_penalty
            seen = np.where(seen < 0, seen * penalty, seen / penalty)
            logits[tokens] = seen - settings.frequency_penalty * uses - settings.presence_penalty * (uses > 0)
        if (allowed := self.allowed(suffix)) is not None:
            np.putmask(logits, ~allowed, -np.inf)
        return logits

    def allowed(self, suffix: tuple[int, ...]) -> Mask | None:
        """The tokens that may follow the suffix, unless they are banned by `biases`. None stands for all."""
        if not (self._budget and self._budget.acts(suffix)):
            return self.matcher.allowed(suffix) if self.matcher else None
        possible = np.ones(self._vocab_size, np.bool_)
        if self.matcher and (self.settings.grammar or not self._budget.closes(suffix)):
            possible &= self.matcher.allowed(suffix)
        possible[self._banned(suffix)] = False
        return self._budget.narrowed(suffix, possible)

    def forced(self, suffix: tuple[int, ...]) -> tuple[int, ...]:
        """The tokens that must follow the suffix, as far as they are known in time."""
        if self._budget and (closing := self._budget.forced(suffix)):
            ends = self.settings.end_tokens
            return tuple(takewhile(lambda token: token < self._vocab_size and token not in ends, closing))
        return self.matcher.forced(suffix) if self.matcher else ()

    def uses(self, suffix: tuple[int, ...]) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """The tokens to penalise, and how often the output has each."""
        uses = self._uses.copy()
        if self.settings.penalises:
            self._count(uses, suffix)
        tokens = np.flatnonzero(uses != UNSEEN)
        return tokens, uses[tokens]

    def biases(self, suffix: tuple[int, ...]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Tokens, and what to add to their logits."""
        tokens = self._banned(suffix)
        bans = np.full(len(tokens), -np.inf, np.float32)
        return np.concatenate([self._biased, tokens]), np.concatenate([self._biases, bans])

    @property
    def _changes_all(self) -> bool:
        settings = self.settings
        return bool(settings.penalises or settings.logit_bias or self._bans or self.matcher or self._is_too_short(0))

    def _banned(self, suffix: tuple[int, ...]) -> NDArray[np.intp]:
        banned = [] if self._budget and self._budget.closes(suffix) else self._banned_by_words(suffix)
        if self._is_too_short(len(suffix)):
            banned += self.settings.end_tokens
        return np.array([token for token in banned if 0 <= token < self._vocab_size], np.intp)

    def _banned_by_words(self, suffix: tuple[int, ...]) -> list[int]:
        banned: list[int] = []
        for length in self._ban_lengths:
            recent = (*self._tokens[-length:], *suffix)[-length:] if length else ()
            if len(recent) == length:
                banned += self._bans.get(recent, ())
        return banned

    @property
    def _in_prompt(self) -> int:
        """How many of the next tokens are still the prompt's."""
        return max(0, self.settings.prompt_length - len(self._tokens))

    def _is_too_short(self, ahead: int) -> bool:
        generated = len(self._tokens) + ahead - self.settings.prompt_length
        return self.settings.min_tokens > 0 and generated < self.settings.min_tokens

    def _count(self, uses: NDArray[np.int32], tokens: tuple[int, ...]) -> None:
        new = np.array(tokens, np.intp)
        uses[new] = np.maximum(uses[new], 0)
        np.add.at(uses, new[self._in_prompt :], 1)


def _required(grammars: Grammars | None, what: str) -> Grammars:
    if not grammars:
        raise GenerationError(f"the engine has no tokenizer to follow {what} with")
    return grammars
