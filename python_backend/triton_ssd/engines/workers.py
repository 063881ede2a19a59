"""The callee's end of a call: checks its copy of each sequence against the orchestrator's, then runs the engine."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from triton_ssd.engines.interface import DraftEngine, Engine, Prefilling, Result, TargetEngine
from triton_ssd.engines.planning.devices import other_model
from triton_ssd.errors import DeadEndError, GenerationError
from triton_ssd.speculation.messages import (
    DraftCall,
    DraftReply,
    Outcome,
    SequenceId,
    Update,
    Verdict,
    VerifyCall,
    VerifyReply,
)
from triton_ssd.speculation.stop_flag import StopFlag


class _OpenSequences:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.lengths: dict[SequenceId, int] = {}

    def update(self, update: Update) -> bool:
        """Whether the engine holds the sequence up to the update's tail, or has just opened it."""
        if not update.opens and self.lengths.get(update.sequence) == update.length - len(update.tail):
            self.lengths[update.sequence] = update.length
            return True
        self.close(update.sequence)
        if not update.opens or update.sampling is None:
            return False
        self._engine.open(update.sequence, update.tail, update.sampling, update.max_length)
        self.lengths[update.sequence] = update.length
        return True

    def close(self, sequence: SequenceId) -> None:
        if self.lengths.pop(sequence, None) is not None:
            self._engine.close(sequence)

    def retain(self, live: Container[SequenceId]) -> None:
        for sequence in [sequence for sequence in self.lengths if sequence not in live]:
            self.close(sequence)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """A pass that broke off leaves KV that cannot be trusted."""
        try:
            yield
        except Exception:
            self.retain(())
            raise


class TargetWorker:
    def __init__(self, engine: TargetEngine) -> None:
        self.engine = engine
        self._sequences = _OpenSequences(engine)

    def __call__(self, call: VerifyCall) -> VerifyReply:
        self._sequences.retain({update.sequence for update in call.updates})
        results: dict[SequenceId, Result] = {}
        proposals = {}
        before = self.engine.pass_seconds
        for update, proposal in zip(call.updates, call.proposals, strict=True):
            try:
                if self._sequences.update(update):
                    proposals[update.sequence] = proposal
            except GenerationError as error:
                results[update.sequence] = error
        if proposals:
            with self._sequences.closing_on_error(), other_model(idle=call.draft_idle):
                results.update(self.engine.verify(proposals, call.draws))
        verdicts = tuple(self._verdict(update, results.get(update.sequence)) for update in call.updates)
        return VerifyReply(verdicts, self.engine.usage(), self.engine.pass_seconds - before, self.engine.verifies_trees)

    def _verdict(self, update: Update, result: Result | None) -> Verdict:
        if isinstance(result, Prefilling):
            return Verdict(update.sequence, update.round, prefilling=True, spare_kv=result.spare_kv)
        if isinstance(result, Outcome):
            self._sequences.lengths[update.sequence] += len(result.tokens)
            return Verdict(update.sequence, update.round, result)
        self._sequences.close(update.sequence)
        return Verdict(update.sequence, update.round, error=str(result or ""), invalid=isinstance(result, DeadEndError))


class DraftWorker:
    def __init__(self, engine: DraftEngine, stop_flag: StopFlag) -> None:
        self.engine = engine
        self._stop_flag = stop_flag
        self._sequences = _OpenSequences(engine)

    def __call__(self, call: DraftCall) -> DraftReply:
        self._sequences.retain(set(call.live))
        before = self.engine.pass_seconds
        with self._sequences.closing_on_error(), other_model(idle=call.target_idle):
            lost = tuple(update.sequence for update in call.updates if not self._update(update))
            held = {name: frontier for name, frontier in call.request.frontiers.items() if name not in lost}
            stopped = partial(self._stop_flag.is_set, call.number)
            result = self.engine.grow(replace(call.request, frontiers=held), stopped)
        return DraftReply(result, lost, self.engine.usage(), self.engine.pass_seconds - before)

    def _update(self, update: Update) -> bool:
        held = self._sequences.update(update)
        if held and not update.opens:
            self.engine.extend(update.sequence, update.tail)
        return held
