"""Which tokens a grammar allows next, by llguidance. `text/grammar_writer.py` writes the grammars."""

import json
import logging
import re
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger(__name__)

_CACHED_GRAMMARS = 32
_TAG = re.compile("<[!-~]+>")  # Every kind of vocabulary spells these characters as they are.
_PATIENCE_SECONDS = 0.003  # Most grammars compile within this, and so lose no round.


class Grammars:
    """Compiles grammars for one tokenizer, on other threads, so that no round waits for a large one."""

    def __init__(self, tokenizer_file: Path) -> None:
        from llguidance import LLTokenizer

        parsed = json.loads(tokenizer_file.read_bytes())
        self.size: int = max([len(parsed["model"]["vocab"]), *(each["id"] + 1 for each in parsed["added_tokens"])])
        # These are written by their ids, where a grammar names them. Any added token like <this> is one.
        self.special: dict[str, int] = {
            each["content"]: each["id"]
            for each in parsed["added_tokens"]
            if each["special"] or each["content"][0] + each["content"][-1] == "<>"
        }
        _make_tags_text(parsed)
        # Each request has end tokens of its own. So llguidance gets one that no model has, to stand for them.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        parsed["added_tokens"].append({"id": self.size, "content": "<|end of the grammar|>", "special": True, **flags})
        self._tokenizer = LLTokenizer(json.dumps(parsed | {"padding": None, "truncation": None}), eos_token=self.size)
        self._threads = ThreadPoolExecutor(2, "grammars")
        self.compiled = lru_cache(_CACHED_GRAMMARS)(self._start_compiling)

    def compiled_afresh(self, grammar: str) -> Future["LLMatcher"]:
        """The copies of a matcher share its lexer, which never recovers once one has taken it past a limit."""
        self.compiled.cache_clear()
        return self.compiled(grammar)

    def _start_compiling(self, grammar: str) -> Future["LLMatcher"]:
        return self._threads.submit(matcher_for, self._tokenizer, grammar)


def _make_tags_text(tokenizer: dict[str, Any]) -> None:
    """llguidance takes an added token like <table> for a special one, and would mask it in every text and string."""
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    if isinstance(vocabulary, dict):
        vocabulary |= {each["content"]: each["id"] for each in added}
    tags = {each["id"] for each in added if not each["special"] and _TAG.fullmatch(each["content"])}
    tokenizer["added_tokens"] = [each for each in added if each["id"] not in tags or each["id"] >= len(vocabulary)]


def matcher_for(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    """llguidance's own limits on a step would end an answer at an object with a few hundred optional keys."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=100_000, step_max_items=2_000_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=5_000_000
    )
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


@cache
def grammars_for(tokenizer_file: Path | None) -> Grammars | None:
    """None if there is no such file, or if llguidance cannot read it. Such a model serves all other requests."""
    try:
        return Grammars(tokenizer_file) if tokenizer_file and tokenizer_file.is_file() else None
    except (ValueError, KeyError, ImportError) as error:
        logger.warning("schemas and tools will be refused, because llguidance cannot load the tokenizer: %.200r", error)
        return None


class GrammarMatcher:
    """One sequence's place in its grammar. Each row moves the matcher to its own suffix, by rolling back."""

    def __init__(self, grammars: Grammars, grammar: str, end_tokens: tuple[int, ...], vocab_size: int) -> None:
        self.fault = ""  # why the latest row was allowed no token, if the grammar is to blame
        self._grammars, self._grammar = grammars, grammar
        self._compiled, self._end = grammars.compiled(grammar), grammars.size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._vocab_size = vocab_size
        self._committed: list[int] = []
        self._matcher: LLMatcher | None = None
        self._firm = 0  # The matcher has taken this many of the committed tokens,
        self._ahead: list[int] = []  # and then these.

    @property
    def ready(self) -> bool:
        return self._compiled.done() or bool(wait([self._compiled], _PATIENCE_SECONDS).done)

    def extend(self, tokens: tuple[int, ...]) -> None:
        self._committed += tokens

    def allowed(self, suffix: tuple[int, ...]) -> NDArray[np.bool_]:
        """[token]. After a suffix that breaks the grammar, none is."""
        bits = np.unpackbits(np.frombuffer(self._bitmask(suffix), np.uint8), bitorder="little").view(np.bool_)
        allowed, known = np.zeros(self._vocab_size, np.bool_), min(self._vocab_size, self._end)
        if len(bits):
            allowed[:known] = bits[:known]
            allowed[self._end_tokens] = bits[self._end]
        return allowed

    def _bitmask(self, suffix: tuple[int, ...]) -> bytes:
        """A matcher never leaves an error, and a drafted token or another request may have led to it."""
        bitmask = self._tried(suffix)
        if self.fault:
            self._compiled, self._matcher = self._grammars.compiled_afresh(self._grammar), None
            bitmask = self._tried(suffix)
        return b"" if self.fault else bitmask

    def _tried(self, suffix: tuple[int, ...]) -> bytes:
        if self._matcher is None:
            self._matcher, self._firm, self._ahead = self._compiled.result().deep_copy(), 0, []
        matcher = self._matcher
        moved = self._move(matcher, suffix)
        bitmask = matcher.compute_bitmask()  # Only this tells a spoilt lexer from a token that breaks the grammar.
        self.fault = matcher.get_error().partition("\n")[0]
        return bitmask if moved else b""

    def _move(self, matcher: "LLMatcher", suffix: tuple[int, ...]) -> bool:
        wanted = [*self._committed[self._firm :], *suffix]
        if any(token >= self._end for token in wanted) or not set(wanted).isdisjoint(self._end_tokens):
            return False
        shared = 0
        while shared < min(len(wanted), len(self._ahead)) and wanted[shared] == self._ahead[shared]:
            shared += 1
        matcher.rollback(len(self._ahead) - shared)
        taken = shared + matcher.try_consume_tokens(wanted[shared:])
        firm = min(taken, len(self._committed) - self._firm)
        self._firm, self._ahead = self._firm + firm, wanted[firm:taken]
        return taken == len(wanted)
