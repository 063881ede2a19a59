"""Our part of a step inside TensorRT-LLM's worker, whose loop runs on its own, and stops only to wait for orders."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from tensorrt_llm import mpi_comm, mpi_rank, sampling_params

from triton_ssd.engines.external.link import Orders
from triton_ssd.engines.external.worker import BatchEntry, Leader, RequestState, Setup, force_picks
from triton_ssd.speculation.paths import Tokens

Value = TypeVar("Value")

WAIT_SECONDS = 120.0  # TensorRT-LLM takes a step of 300 s for a hang.


@dataclass(eq=False, kw_only=True)
class RequestProcessor(RequestState, sampling_params.LogitsProcessor):  # type: ignore[misc]
    """A request's logits processor is the one object that reaches every rank."""

    gpus: int
    take_over: Callable[[], None] | None  # Calling this gets us whole batches, from the next step on.

    def __call__(
        self, req_id: int, logits: torch.Tensor, token_ids: list[list[int]], stream_ptr: Any, client_id: Any
    ) -> None:
        """The public hook, which gets one row. It also runs for a prompt's early chunks, so the last report counts."""
        settle(self, [BatchEntry(self, 0, len(token_ids[0]), lambda: token_ids[0])], logits[0])
        if self.take_over:
            self.take_over()


def propose(any_state: RequestProcessor, lengths: Mapping[int, int]) -> dict[int, Tokens]:
    return _agreed(any_state, lambda leader: leader.propose(lengths))


def settle(any_state: RequestProcessor, entries: Sequence[BatchEntry], logits: torch.Tensor) -> list[Tokens]:
    """Picks the tokens that each request adds, and makes the engine pick the same."""
    added = _agreed(any_state, lambda leader: leader.settle(entries, logits))
    force_picks(entries, added, logits)
    return added


class _WaitingLeader(Leader):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._orders = Orders(issued=0, open={})

    def propose(self, lengths: Mapping[int, int]) -> dict[int, Tokens]:
        """When the wait runs out the step goes on without them, and the target finds itself a token behind."""
        while self._receive(WAIT_SECONDS if self._awaits(lengths) else 0):
            pass
        return {tag: self._orders.proposal(tag, length) for tag, length in lengths.items()}

    def settle(self, entries: Sequence[BatchEntry], logits: torch.Tensor) -> list[Tokens]:
        """An aborted request stays in the batch for a step or two, and gets no tokens."""
        if report := self.decide([entry for entry in entries if not self._orders.closes(entry.state.tag)], logits):
            self.send(report)
        return [report[entry.state.tag].tokens if entry.state.tag in report else () for entry in entries]

    def _awaits(self, lengths: Mapping[int, int]) -> bool:
        return any(self._orders.awaits(tag, length) for tag, length in lengths.items())

    def _receive(self, timeout: float) -> bool:
        try:
            if self._session.poll(timeout):
                self._orders = self._session.recv()
                return True
        except (EOFError, OSError):  # The session is gone, which closes every request.
            self._orders = Orders(issued=math.inf, open={})
        return False


_leader = cache(_WaitingLeader)


def _agreed(state: RequestProcessor, decide: Callable[[_WaitingLeader], Value]) -> Value:
    """The first rank decides for all. They also fail together, or the others would wait for ever in the next pass."""
    if state.gpus == 1:
        return decide(_leader(state.setup))
    decision: Value | RuntimeError | None = None
    if mpi_rank() == 0:
        try:
            decision = decide(_leader(state.setup))
        except Exception as error:
            decision = RuntimeError(f"{type(error).__name__}: {error}")
    agreed: Value | RuntimeError = mpi_comm().bcast(decision, root=0)
    if isinstance(agreed, RuntimeError):
        raise agreed
    return agreed
