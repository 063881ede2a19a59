"""The pipeline's settings."""

from dataclasses import dataclass

from triton_ssd.sampling.settings import Acceptance
from triton_ssd.speculation.messages import Mode


@dataclass(frozen=True)
class SchedulerConfig:
    mode: Mode
    lookahead: int
    branches: int
    max_sequences: int
    max_context: int  # for one sequence
    end_tokens: frozenset[int]
    max_queue: int = 1024  # requests beyond `max_sequences`
    request_timeout: float = 3600.0  # seconds from a request's arrival to its end
    draft_timeout: float = 10.0  # seconds for one call
    target_timeout: float = 120.0
    acceptance: Acceptance = Acceptance.SHARED_NOISE
    saguaro_c: float = 1.0
