"""What crosses from `LLM` to its workers, beside the number of a request to cancel."""

from typing import NamedTuple

from tensorrt_llm.sampling_params import SamplingParams

SHUTDOWN = -1


class Submission(NamedTuple):
    number: int
    tokens: list
    parameters: SamplingParams
    salt: str | None
