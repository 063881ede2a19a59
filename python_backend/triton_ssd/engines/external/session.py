"""A running engine, and the base classes of a target and a draft on one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from triton_ssd.engines.external.link import Ended, Job, Orders, Report
from triton_ssd.engines.limits import unusable, verifiable
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import DeadEndError, GenerationError
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import KvUsage, SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens, chain


class Session(ABC):
    name: str  # of the engine, as its makers write it
    vocab_size: int
    kv_tokens: int
    issued = 0  # the latest tag
    waited_seconds = 0.0

    def submit(self, job: Job) -> int:
        self.issued += 1
        self._submit(self.issued, job)
        return self.issued

    def receive(self) -> Report | Ended:
        """A request's reports all come before its end. An engine need not tell of an end after all of a job's steps."""
        start = time.perf_counter()
        event = self._receive()
        self.waited_seconds += time.perf_counter() - start
        return event

    def check(self) -> None:  # noqa: B027
        """Raises StartupError if the engine is known to have failed for good. Any thread may call this."""

    @abstractmethod
    def order(self, orders: Orders) -> None:
        """No request decodes until it has an order."""

    @abstractmethod
    def abort(self, tag: int, corrupted: bool = False) -> None:
        """The next orders must close the job too. If it is `corrupted`, its KV may hold a NaN."""

    @abstractmethod
    def shutdown(self) -> None: ...

    @abstractmethod
    def _submit(self, tag: int, job: Job) -> None: ...

    @abstractmethod
    def _receive(self) -> Report | Ended: ...


@dataclass
class OpenSequence:
    tokens: Sequence[int]
    sampling: Sampling


SessionT = TypeVar("SessionT", bound=Session)
SequenceT = TypeVar("SequenceT", bound=OpenSequence)


class SessionEngine(Generic[SessionT, SequenceT]):
    def __init__(self, session: SessionT, plan: EnginePlan) -> None:
        self._session, self._capacity, self._max_context = session, plan.capacity, plan.max_context
        self._open: dict[SequenceId, SequenceT] = {}
        self._max_sequences = plan.store_sizes.sequences  # 0 unless each sequence has a recurrent state

    @property
    def pass_seconds(self) -> float:
        return self._session.waited_seconds

    def usage(self) -> KvUsage:
        in_use = sum(len(held.tokens) for held in self._open.values())
        return KvUsage(self._session.kv_tokens, in_use=in_use, sequences=self._max_sequences)

    def close(self, sequence: SequenceId) -> None:
        del self._open[sequence]

    def shutdown(self) -> None:
        self._session.shutdown()


class SessionTarget(SessionEngine[SessionT, SequenceT]):
    verifies_trees = False

    def check(self) -> None:
        self._session.check()

    def _chains(self, proposals: Mapping[SequenceId, Proposal]) -> dict[SequenceId, Tokens]:
        size, lookahead = self._session.vocab_size, self._capacity.lookahead
        chains = {sequence: chain(proposal)[:lookahead] for sequence, proposal in proposals.items()}
        for sequence, path in chains.items():
            if path and (min(path) < 0 or max(path) >= size):  # This check is far cheaper than the cut.
                chains[sequence] = chain(verifiable((path,), size))
        return chains


def unusable_row(held: OpenSequence, dead_end: str) -> GenerationError:
    return DeadEndError(dead_end) if dead_end else GenerationError(unusable(len(held.tokens)))
