from abc import ABC, abstractmethod
from dataclasses import dataclass


class LogitsProcessor(ABC):
    @abstractmethod
    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id): ...


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Greedy without a temperature. The seed is ignored."""

    max_tokens: int = 32
    temperature: float | None = None
    seed: int | None = None
    end_id: int | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    logits_processor: LogitsProcessor | None = None
