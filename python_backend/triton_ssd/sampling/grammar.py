"""Compiles grammars with llguidance. `text/chat/formats/grammar.py` writes them, and `masks.py` follows them."""

import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from packaging.version import Version

from triton_ssd.errors import StartupError
from triton_ssd.sampling.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_OLDEST_LLGUIDANCE = Version("1.7")  # vLLM's environment may have any 1.7.
_CACHED_GRAMMARS = 32
# llguidance's default limits would end an answer at an object with a few hundred optional keys.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000, step_max_items=2_000_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=5_000_000
)
_compiling = threading.Semaphore(4)  # A short schema can take much memory to compile.
_TAG = re.compile("<[!-~]+>")  # Every kind of vocabulary spells these characters as they are.


class CompiledGrammar:
    """The matchers of one grammar share a lexer, so all work on them is done on the grammar's own thread."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.thread = ThreadPoolExecutor(1, "grammar")  # It ends when this object is collected.
        self.mask_seconds = 0.0  # the CPU time of the latest mask
        self._tokenizer, self._grammar = tokenizer, grammar
        self._start: LLMatcher | None = None

    def matcher(self, afresh: bool = False) -> LLMatcher:
        """A matcher at the grammar's start. A lexer that has passed a limit recovers only if compiled `afresh`."""
        if afresh or self._start is None:
            self._start = matcher_for(self._tokenizer, self._grammar)
        return self._start.deep_copy()


class Grammars:
    def __init__(self, tokenizer_file: Path) -> None:
        parsed = json.loads(tokenizer_file.read_bytes())
        self.size: int = max([len(parsed["model"]["vocab"]), *(each["id"] + 1 for each in parsed["added_tokens"])])
        # A grammar names these by their ids. llguidance counts any added token like <this> among them.
        self.special: dict[str, int] = {
            each["content"]: each["id"]
            for each in parsed["added_tokens"]
            if each["special"] or (each["content"].startswith("<") and each["content"].endswith(">"))
        }
        self.tags = _make_tags_text(parsed)  # These special tokens may also stand in any text.
        # Each request has end tokens of its own. So llguidance gets one that no model has, to stand for them.
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        parsed["added_tokens"].append({"id": self.size, "content": "<|end of the grammar|>", "special": True, **flags})
        self._tokenizer = LLTokenizer(json.dumps(parsed | {"padding": None, "truncation": None}), eos_token=self.size)
        self.vocabulary = Vocabulary(self._tokenizer, self.size)
        self.compiled = lru_cache(_CACHED_GRAMMARS)(partial(CompiledGrammar, self._tokenizer))
        self.fault = lru_cache(_CACHED_GRAMMARS)(self._fault)

    def _fault(self, grammar: str) -> str:
        """Why the grammar does not compile, or nothing."""
        with _compiling:
            return error_of(matcher_for(self._tokenizer, grammar))


def _make_tags_text(tokenizer: dict[str, Any]) -> frozenset[str]:
    """llguidance takes an added token like <table> for a special one, and would mask it in every text and string."""
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    if isinstance(vocabulary, dict):
        vocabulary |= {each["content"]: each["id"] for each in added}
    tags = {
        each["id"]: each["content"]
        for each in added
        if not each["special"] and _TAG.fullmatch(each["content"]) and each["id"] < len(vocabulary)
    }
    tokenizer["added_tokens"] = [each for each in added if each["id"] not in tags]
    return frozenset(tags.values())


def matcher_for(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def error_of(matcher: LLMatcher) -> str:
    """The reason alone, without the parser's state or the excerpt of a regular expression that llguidance adds."""
    lines = matcher.get_error().split("\n")
    reasons = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (reasons or lines)[0]


@cache
def grammars_for(tokenizer_file: Path | None) -> Grammars | None:
    """None if there is no such file, or if llguidance cannot read it. Such a model serves all other requests."""
    if Version(installed := version("llguidance")) < _OLDEST_LLGUIDANCE:
        raise StartupError(
            f"llguidance {installed} is too old for the grammars of schemas and tools.",
            "Run `pip install --upgrade llguidance`. TensorRT-LLM pins an old release, but works with a new one.",
        )
    try:
        return Grammars(tokenizer_file) if tokenizer_file and tokenizer_file.is_file() else None
    except (ValueError, KeyError) as error:
        logger.warning("schemas and tools will be refused, because llguidance cannot load the tokenizer: %.200r", error)
        return None
