"""Which tokens a grammar allows next, by llguidance. `text/grammar_writer.py` writes the grammars."""

import json
import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 32
_PATIENCE_SECONDS = 0.003  # Most grammars compile within this, and so lose no round.


class Grammars:
    """Compiles grammars for one tokenizer, on other threads, so that no round waits for a large one."""

    def __init__(self, tokenizer_file: Path) -> None:
        from llguidance import LLTokenizer

        parsed = json.loads(tokenizer_file.read_bytes())
        self.size: int = max([len(parsed["model"]["vocab"]), *(each["id"] + 1 for each in parsed["added_tokens"])])
        # Each request has end tokens of its own. So llguidance gets one that no model has, to stand for them.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        parsed["added_tokens"].append({"id": self.size, "content": "<|end of the grammar|>", "special": True, **flags})
        self._tokenizer = LLTokenizer(json.dumps(parsed | {"padding": None, "truncation": None}), eos_token=self.size)
        # A grammar reaches these only by their ids, and never by their spellings. Any added token like <this> is one.
        self.special: dict[str, int] = {
            each["content"]: each["id"]
            for each in parsed["added_tokens"]
            if self._tokenizer.is_special_token(each["id"])
        }
        self._threads = ThreadPoolExecutor(2, "grammars")
        self.compiled = lru_cache(_CACHED_GRAMMARS)(self._start_compiling)

    def _start_compiling(self, grammar: str) -> Future["LLMatcher"]:
        from llguidance import LLMatcher

        return self._threads.submit(LLMatcher, self._tokenizer, grammar, log_level=0)


@cache
def grammars_for(tokenizer_file: Path | None) -> Grammars | None:
    """None if there is no such file, or if llguidance cannot read it. Such a model serves all other requests."""
    try:
        return Grammars(tokenizer_file) if tokenizer_file and tokenizer_file.is_file() else None
    except (ValueError, KeyError, ImportError) as error:
        logger.warning("schemas and tools will be refused, because llguidance cannot load the tokenizer: %.200r", error)
        return None


class Guide:
    """One sequence's place in its grammar. Each row moves the matcher to its own suffix, by rolling back."""

    def __init__(self, grammars: Grammars, grammar: str, end_tokens: tuple[int, ...], vocab_size: int) -> None:
        self.fault = ""  # why the latest row was allowed no token, if the grammar is to blame
        self._compiled, self._end = grammars.compiled(grammar), grammars.size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._vocab_size = vocab_size
        self._settled: list[int] = []
        self._matcher: LLMatcher | None = None
        self._firm = 0  # The matcher has taken this many of the settled tokens,
        self._ahead: list[int] = []  # and then these.

    @property
    def ready(self) -> bool:
        return self._compiled.done() or bool(wait([self._compiled], _PATIENCE_SECONDS).done)

    def extend(self, tokens: tuple[int, ...]) -> None:
        self._settled += tokens

    def allowed(self, suffix: tuple[int, ...]) -> NDArray[np.bool_]:
        """[token]. After a suffix that breaks the grammar, none is."""
        bits = np.unpackbits(np.frombuffer(self._bitmask(suffix), np.uint8), bitorder="little").view(np.bool_)
        allowed, known = np.zeros(self._vocab_size, np.bool_), min(self._vocab_size, self._end)
        if len(bits):
            allowed[:known] = bits[:known]
            allowed[self._end_tokens] = bits[self._end]
        return allowed

    def _bitmask(self, suffix: tuple[int, ...]) -> bytes:
        if self._matcher is None:
            self._matcher, self._firm, self._ahead = self._compiled.result().deep_copy(), 0, []
        matcher = self._matcher
        bitmask = matcher.compute_bitmask() if self._move(matcher, suffix) else b""
        self.fault = matcher.get_error().partition("\n")[0]
        if self.fault:  # A matcher never leaves an error, and a drafted token may have led to this one.
            self._matcher = None
        return b"" if self.fault else bitmask

    def _move(self, matcher: "LLMatcher", suffix: tuple[int, ...]) -> bool:
        wanted = [*self._settled[self._firm :], *suffix]
        if any(token >= self._end for token in wanted) or not set(wanted).isdisjoint(self._end_tokens):
            return False
        shared = 0
        while shared < min(len(wanted), len(self._ahead)) and wanted[shared] == self._ahead[shared]:
            shared += 1
        matcher.rollback(len(self._ahead) - shared)
        taken = shared + matcher.try_consume_tokens(wanted[shared:])
        firm = min(taken, len(self._settled) - self._firm)
        self._firm, self._ahead = self._firm + firm, wanted[firm:taken]
        return taken == len(wanted)
