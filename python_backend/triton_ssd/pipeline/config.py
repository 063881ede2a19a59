"""The pipeline's settings."""

from dataclasses import dataclass, fields
from typing import Any, Self

from triton_ssd.sampling.settings import Acceptance
from triton_ssd.speculation.config import DEFAULT_CAPACITY, DEFAULT_LOOKAHEAD, Eviction, SpeculationConfig
from triton_ssd.speculation.lookup.answers import DEFAULT_MEMORY
from triton_ssd.speculation.paths import MAX_LOOKAHEAD


@dataclass(frozen=True)
class SchedulerConfig:
    speculation: SpeculationConfig  # A request may override each control.
    max_sequences: int
    max_context: int  # for one sequence
    end_tokens: frozenset[int]
    lookahead_ceiling: int = DEFAULT_LOOKAHEAD  # the depth that KV is reserved for, where no lookahead is set
    max_lookahead: int = MAX_LOOKAHEAD  # the greatest depth that the target can verify
    scores_prompts: bool = True  # whether the target can give a prompt's logprobs
    cache_capacity: int = DEFAULT_CAPACITY  # the most nodes in a draft step, of all sequences together
    cache_eviction: Eviction = Eviction.PROBABILITY
    lookup_memory: int = DEFAULT_MEMORY  # bytes for earlier answers
    max_queue: int = 1024  # requests beyond `max_sequences`
    request_timeout: float = 3600.0  # seconds from a request's arrival to its end
    draft_timeout: float = 30.0  # seconds for one call
    target_timeout: float = 120.0
    acceptance: Acceptance = Acceptance.SHARED_NOISE
    saguaro_c: float = 1.0

    @classmethod
    def of(cls, settings: object, max_context: int, end_tokens: frozenset[int]) -> Self:
        """Each further field is the setting of the same name."""
        values: dict[str, Any] = {each.name: getattr(settings, each.name, None) for each in fields(cls)}
        values.update(speculation=SpeculationConfig.merged(settings), max_context=max_context, end_tokens=end_tokens)
        return cls(**values)
