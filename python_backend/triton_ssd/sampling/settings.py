"""How one request picks its tokens."""

import math
import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from triton_ssd.errors import RequestError
from triton_ssd.ranges import NATURAL, UNIT, Range

MAX_LOGPROBS = 20
MAX_CACHE_SALT_CHARS = 256
MAX_BIAS = 100.0
BIAS_RANGE = Range(-MAX_BIAS, MAX_BIAS)
PENALTY_RANGE = Range(-2, 2)
REPETITION_PENALTY_RANGE = Range(0, 100, excludes_low=True)
TEMPERATURE_RANGE = Range(0, 1e39)  # It covers every finite float32.
SEED_RANGE = Range(0, 2**64 - 1)
LOGPROBS_RANGE = Range(0, MAX_LOGPROBS)
SAGUARO_C_RANGE = Range(0.01, 1)
_MAX_MARKERS, _MAX_MARKER_CHARS = 64, 256


class Acceptance(StrEnum):
    SHARED_NOISE = "shared-noise"  # one text for each seed, whatever is drafted
    REJECTION = "rejection"  # the classical rule, which promises only the distribution


class Place(StrEnum):
    """Where an answer stands, as far as the budget of its thought is concerned."""

    BEFORE = "before"  # A thought may open.
    THOUGHT = "thought"
    AFTER_CUT = "after cut"  # The budget has closed the thought, and only white space has followed.
    TEXT = "text"


@dataclass(frozen=True, slots=True)
class ThoughtBudget:
    tokens: int
    start: Place
    openings: tuple[str, ...]
    closings: tuple[str, ...]  # The budget writes the first.
    reopenings: tuple[str, ...] = ()  # These open a further thought anywhere in the text. All share the budget.
    barred: tuple[str, ...] = ()  # After a cut, the text cannot start with these.
    breaks: tuple[str, ...] = ()  # These end a thought too, but the budget never writes one.
    lead: str = ""  # comes before the closing that the budget writes, as the thought's last token
    sequel: str = ""  # comes after that closing

    def __post_init__(self) -> None:
        markers = (*self.openings, *self.closings, *self.reopenings, *self.barred, *self.breaks)
        in_range = (
            self.tokens >= 0
            and self.closings
            and all(markers)
            and len(markers) <= _MAX_MARKERS
            and all(len(each) <= _MAX_MARKER_CHARS for each in (*markers, self.lead, self.sequel))
        )
        if not in_range:
            raise RequestError("a thought's budget or one of its markers is out of range")


@dataclass(frozen=True, slots=True)
class ProcessorSettings:
    """What changes a row of logits before a token is picked from it, greedily or not.

    Applied in Transformers' order: biases and bans, the repetition penalty, and then the two subtracted ones.
    """

    repetition_penalty: float = 1.0  # for tokens of prompt and output
    presence_penalty: float = 0.0  # for tokens of the output, once
    frequency_penalty: float = 0.0  # for tokens of the output, for each use
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, what is added to its logit)
    bad_words: tuple[tuple[int, ...], ...] = ()  # A word's last token is banned right after its others.
    min_tokens: int = 0
    end_tokens: tuple[int, ...] = ()  # banned until the output has `min_tokens` tokens
    prompt_length: int = 0  # A sequence that is recomputed opens with its output too, so an engine must be told.
    grammar: str = ""  # for the output. It bans the end tokens until it is complete.
    allowed_tokens: tuple[int, ...] = ()  # In place of a grammar: if there are any, all others are banned.
    thought: ThoughtBudget | None = None  # Its closing wins over `bad_words` and `allowed_tokens`.

    def __post_init__(self) -> None:
        REPETITION_PENALTY_RANGE.check("repetition_penalty", self.repetition_penalty)
        PENALTY_RANGE.check("a penalty", self.presence_penalty, self.frequency_penalty)
        BIAS_RANGE.check("a bias", *(bias for _, bias in self.logit_bias))
        if not all(self.bad_words):
            raise RequestError("a bad word is empty")

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in Transformers' order: processors, temperature, top-k, top-p, min-p. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    processors: ProcessorSettings = field(default_factory=ProcessorSettings)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each picked one
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    cache_salt: str = ""  # Requests share the KV of a common prefix only if their salts are equal.
    acceptance: Acceptance = Acceptance.SHARED_NOISE  # The server sets this and the next, not the request.
    saguaro_c: float = 1.0

    def __post_init__(self) -> None:
        TEMPERATURE_RANGE.check("temperature", self.temperature)
        NATURAL.check("top_k", self.top_k)
        UNIT._replace(excludes_low=True).check("top_p", self.top_p)  # `from_request` makes a top_p of 0 greedy.
        UNIT.check("min_p", self.min_p)
        SEED_RANGE.check("seed", self.seed)
        LOGPROBS_RANGE.check("logprobs", self.logprobs, self.prompt_logprobs)
        SAGUARO_C_RANGE.check("saguaro_c", self.saguaro_c)
        Range(0, MAX_CACHE_SALT_CHARS).check("the length of cache_salt", len(self.cache_salt))

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def rejects(self) -> bool:
        """Whether the rejection rule applies. For a greedy request, both rules give the same."""
        return self.acceptance == Acceptance.REJECTION and not self.greedy

    @property
    def cuts(self) -> bool:
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def min_p_margin(self) -> float:
        """How far below the best logit min-p cuts."""
        return -self.temperature * math.log(self.min_p) if self.min_p else math.inf

    @classmethod
    def from_request(
        cls,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        min_p: float = 0.0,
    ) -> Self:
        """Fill in what a request left out. Asking for a cut alone means sampling at temperature 1."""
        if temperature is None:
            temperature = 1.0 if top_k > 0 or top_p < 1 or min_p > 0 else 0.0
        if temperature == 0 or top_k == 1 or top_p == 0:
            return cls()
        return cls(temperature, max(top_k, 0), top_p, secrets.randbits(64) if seed is None else seed, min_p)
