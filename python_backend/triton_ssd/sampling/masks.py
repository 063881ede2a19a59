"""Which tokens a sequence may have next.

A grammar's mask usually takes a tenth of a millisecond, but some take a hundred. So masks are computed on other
threads, and a pass waits for them only so long. A drafted row whose mask is late allows no token, which ends the
outcome there. A sequence whose next mask is late sits out the round. Neither changes the text.
"""

import os
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from triton_ssd.sampling.grammar import CompiledGrammar, Grammars, error_of
from triton_ssd.sampling.vocabulary import Tokens

LEAST_PATIENCE_SECONDS = 0.005  # A pass waits at least so long for a sequence's masks: enough for a few dozen.
IDLE_SECONDS = 0.02  # A round with nothing else to do waits so long for a mask, rather than spin.

# Grammars whose masks take longer than this share one thread, whose low priority leaves the cores to the pass.
_SLOW_SECONDS = 0.01
_background = ThreadPoolExecutor(1, "slow masks", initializer=os.nice, initargs=(10,))
_TOKENS_AT_ONCE = 16  # llguidance keeps the GIL while it consumes tokens.
_MAX_FORCED_TOKENS = 64  # They fill the deepest proposal twice.


class Matcher(ABC):
    """One sequence's constraint. The defaults suit one that has no state and never waits."""

    @property
    def fault(self) -> str:
        """Why no token may follow the committed ones, if a grammar has gone past a limit."""
        return ""

    def extend(self, tokens: Tokens) -> None:  # noqa: B027
        """Commits tokens of the output."""

    @abstractmethod
    def allowed(self, suffix: Tokens) -> NDArray[np.bool_]:
        """[token]: whether it may follow the committed tokens and then the suffix."""

    def forced(self, suffix: Tokens) -> Tokens:
        """The tokens that must come there. It is a hint, which may stop short, and it waits only as `allowed` does."""
        return ()

    def set_patience(self, seconds: float) -> None:  # noqa: B027
        """Sets how long the next calls may wait in total. Until this is called, they wait as long as it takes."""

    def is_ready(self, timeout: float = 0.0) -> bool:
        """Whether the mask after the committed tokens is there. The `timeout` is on top of the patience."""
        return True


class TokenSet(Matcher):
    def __init__(self, tokens: Tokens, vocab_size: int) -> None:
        self._allowed = np.isin(np.arange(vocab_size), tokens)

    def allowed(self, suffix: Tokens) -> NDArray[np.bool_]:
        return self._allowed


class _Mask(NamedTuple):
    bits: bytes = b""  # one for each token. Without them, no token is allowed.
    fault: str = ""
    forced: Tokens = ()  # the only token that is allowed, if there is just one, and those that must follow it


class GrammarMatcher(Matcher):
    """One sequence's masks. The next one is begun as soon as a token is committed."""

    def __init__(self, grammars: Grammars, grammar: str, end_tokens: Tokens, vocab_size: int) -> None:
        self._grammar = grammars.compiled(grammar)
        self._end = grammars.size  # the token with which llguidance ends a grammar
        self._vocab_size = vocab_size
        self._shared_size = min(vocab_size, grammars.size)  # The model and the tokenizer both have the ids below it.
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._committed: list[int] = []
        self._cursor = _Cursor(self._grammar, self._committed, self._end, frozenset(self._end_tokens))
        self._masks: dict[Tokens, Future[_Mask]] = {}  # by suffix
        self._patience: float | None = None
        self._late: Future[_Mask] | None = None  # Until this one is done, any further mask would be late too.

    @property
    def fault(self) -> str:
        return self._request(()).result().fault

    def extend(self, tokens: Tokens) -> None:
        self._committed += tokens
        earlier = self._masks
        self._masks = {}
        for suffix, mask in earlier.items():
            if suffix[: len(tokens)] == tokens:
                self._masks[suffix[len(tokens) :]] = mask
            else:
                mask.cancel()
        self._request(())

    def allowed(self, suffix: Tokens) -> NDArray[np.bool_]:
        """No token is allowed after a suffix that breaks the grammar, or whose mask is late."""
        allowed = np.zeros(self._vocab_size, np.bool_)
        if (mask := self._in_time(suffix)) and mask.bits:
            bits = np.unpackbits(np.frombuffer(mask.bits, np.uint8), bitorder="little").view(np.bool_)
            allowed[: self._shared_size] = bits[: self._shared_size]
            allowed[self._end_tokens] = bits[self._end]
        return allowed

    def forced(self, suffix: Tokens) -> Tokens:
        """They stop before a token that ends the answer, or that the model lacks."""
        mask = self._in_time(suffix) or _Mask()
        return tuple(takewhile(lambda token: token < self._shared_size and token not in self._end_tokens, mask.forced))

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds

    def is_ready(self, timeout: float = 0.0) -> bool:
        if timeout:
            wait([self._request(())], timeout)
        return self._in_time(()) is not None

    def _in_time(self, suffix: Tokens) -> _Mask | None:
        if self._patience is None:
            return self._request(suffix).result()
        is_behind = self._late is not None and not self._late.done()
        if not is_behind and self._grammar.mask_seconds <= self._patience:
            started = time.perf_counter()
            if wait([self._request(suffix)], self._patience).not_done:
                self._late = self._masks[suffix]
            self._patience -= time.perf_counter() - started
        mask = self._masks.get(suffix)
        return mask.result() if mask and mask.done() else None

    def _request(self, suffix: Tokens) -> Future[_Mask]:
        if suffix not in self._masks:
            self._masks[suffix] = self._grammar.thread.submit(self._cursor.mask, len(self._committed), suffix)
        return self._masks[suffix]


class _Cursor:
    """A sequence's place in its grammar, on the grammar's thread. It moves to each row's suffix by rolling back."""

    def __init__(self, grammar: CompiledGrammar, committed: list[int], size: int, end_tokens: frozenset[int]) -> None:
        """`committed` only grows. `size` is that of the grammar's vocabulary."""
        self._grammar, self._committed = grammar, committed
        self._size, self._end_tokens = size, end_tokens
        self._matcher: LLMatcher | None = None
        self._consumed = 0  # how many of the committed tokens the matcher has taken
        self._drafted: list[int] = []  # the tokens that it has taken after those

    def mask(self, length: int, suffix: Tokens) -> _Mask:
        """The mask after that many of the committed tokens, and then the suffix."""
        if self._grammar.mask_seconds > _SLOW_SECONDS:
            return _background.submit(self._compute_with_retry, length, suffix).result()
        return self._compute_with_retry(length, suffix)

    def _compute_with_retry(self, length: int, suffix: Tokens) -> _Mask:
        """A matcher never leaves an error, and a drafted token or another request may have led to it."""
        mask = self._compute(length, suffix, afresh=False)
        return self._compute(length, suffix, afresh=True) if mask.fault else mask

    def _compute(self, length: int, suffix: Tokens, afresh: bool) -> _Mask:
        if afresh or self._matcher is None:
            self._matcher = self._grammar.matcher(afresh)
            self._consumed, self._drafted = 0, []
        matcher = self._matcher
        moved = self._move(matcher, length, suffix)
        started = time.thread_time()
        bits = matcher.compute_bitmask()  # Only this tells a spoilt lexer from a token that breaks the grammar.
        self._grammar.mask_seconds = time.thread_time() - started
        fault = error_of(matcher)
        return _Mask(bits, forced=self._forced(matcher, bits)) if moved and not fault else _Mask(fault=fault)

    def _forced(self, matcher: LLMatcher, bits: bytes) -> Tokens:
        """llguidance tells nothing under `no_forcing`, where a marker can still be the only token that is allowed."""
        words = np.frombuffer(bits, np.uint32)
        if np.count_nonzero(words) != 1 or (allowed := int.from_bytes(bits, "little")).bit_count() != 1:
            return ()
        # It keeps the GIL while it tokenizes all of the fixed text, which takes about as long as the mask did.
        tokens = matcher.compute_ff_tokens() if self._grammar.mask_seconds <= _SLOW_SECONDS else ()
        return tuple(tokens[:_MAX_FORCED_TOKENS]) or (allowed.bit_length() - 1,)

    def _move(self, matcher: LLMatcher, length: int, suffix: Tokens) -> bool:
        """Returns whether the grammar allows all the tokens."""
        wanted = [*self._committed[self._consumed : length], *suffix]
        if any(token >= self._size or token in self._end_tokens for token in wanted):
            return False
        taken = 0
        while taken < min(len(wanted), len(self._drafted)) and wanted[taken] == self._drafted[taken]:
            taken += 1
        matcher.rollback(len(self._drafted) - taken)
        while count := matcher.try_consume_tokens(wanted[taken : taken + _TOKENS_AT_ONCE]):
            taken += count
        committed = min(taken, length - self._consumed)
        self._consumed += committed
        self._drafted = wanted[committed:taken]
        return taken == len(wanted)
