"""Our part of a step, inside an engine's worker. Every rank runs it, but the first decides, and tells the others.

To the engine every request is greedy. We pick each token, and rewrite its row so that nothing else can win.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from triton_ssd.engines.external.link import Report, StepOutput, connect, send_plain
from triton_ssd.engines.external.sampler import Pick, Row, RowSampler
from triton_ssd.sampling.acceptance import accept
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.paths import Tokens

logger = logging.getLogger(__name__)

PLACEHOLDER_TOKEN = -1  # In the place of a drafted token, this makes both engines stop accepting.


class Setup(NamedTuple):
    folder: str  # of the link
    vocab_size: int
    max_rows: int
    tokenizer_file: Path | None


@dataclass(eq=False, repr=False)  # vLLM logs a failed step's requests, and their settings can quote a prompt.
class RequestState:
    """Our state of a request. It travels with the request to every rank."""

    setup: Setup
    tag: int
    sampling: Sampling
    wants_candidates: bool = False
    proposal: Tokens = field(default=(), init=False)  # for the current step
    cached: int | None = field(default=None, init=False)
    _processor: LogitsProcessor | None = field(default=None, init=False)
    _seen: int = field(default=0, init=False)  # how many of the tokens the processor has

    def processor(self, tokens: Callable[[], list[int]]) -> LogitsProcessor:
        if self._processor is None:
            grammars = grammars_for(self.setup.tokenizer_file)
            self._processor = LogitsProcessor(self.sampling.processors, self.setup.vocab_size, grammars)
        if self._processor.is_active:  # Most requests never need their tokens, which take time to fetch.
            new = tuple(tokens()[self._seen :])
            self._processor.extend(new)
            self._seen += len(new)
        return self._processor


class BatchEntry(NamedTuple):
    state: RequestState
    row: int  # its first row in the logits
    length: int
    tokens: Callable[[], list[int]]
    is_prefill_chunk: bool = False  # More of its prompt is to come.

    def rows(self) -> list[Row]:
        if self.is_prefill_chunk:
            return []
        state = self.state
        processor = state.processor(self.tokens)
        return [
            Row(self.row + at, self.length + at, state.sampling, processor, state.proposal[:at], state.wants_candidates)
            for at in range(len(state.proposal) + 1)
        ]


class Leader:
    """The first rank, which picks the tokens and reports them to the session."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._session = connect(setup.folder)
        self._sampler: RowSampler | None = None

    def decide(self, entries: Sequence[BatchEntry], logits: torch.Tensor) -> Report:
        """This never raises, since that would end the engine, or leave the other ranks waiting."""
        try:
            return self._decide(entries, logits)
        except Exception as failure:
            logger.exception("sampling failed")
            error = f"sampling failed: {type(failure).__name__}: {failure!s:.300}"
            return {entry.state.tag: StepOutput(entry.length, None, error=error) for entry in entries}

    def send(self, report: Report) -> None:
        with suppress(OSError):  # The session is shutting down.
            send_plain(self._session, {tag: tuple(output) for tag, output in report.items()})

    def _decide(self, entries: Sequence[BatchEntry], logits: torch.Tensor) -> Report:
        self._sampler = self._sampler or RowSampler(logits.device, self._setup.vocab_size, self._setup.max_rows)
        rows = [entry.rows() for entry in entries]
        picks = iter(self._sampler.pick(logits, [row for own in rows for row in own]))
        return {
            entry.state.tag: _step_output(entry, own, [next(picks) for _ in own])
            for entry, own in zip(entries, rows, strict=True)
        }


def force_picks(entries: Sequence[BatchEntry], added: Sequence[Tokens], logits: torch.Tensor) -> None:
    """Makes the tokens that each request adds win their rows. Any other row gets token 0, since each must have one."""
    winners = [0] * len(logits)
    for entry, tokens in zip(entries, added, strict=True):
        winners[entry.row : entry.row + len(tokens)] = tokens
    logits.zero_().scatter_(1, torch.tensor(winners, device=logits.device)[:, None], 1.0)


def _step_output(entry: BatchEntry, rows: Sequence[Row], picks: Sequence[Pick | None]) -> StepOutput:
    state = entry.state
    output = StepOutput(entry.length, None, state.cached or 0)
    if not rows:
        return output
    processor = rows[0].processor
    tokens = accept([state.proposal], lambda path: pick.token if (pick := picks[len(path)]) else None)
    if not tokens:
        return output._replace(picks=(), dead_end=processor.dead_end())
    kept = [pick for pick in picks[: len(tokens)] if pick]
    logprobs = tuple(pick.logprobs for pick in kept if pick.logprobs)
    candidates = tuple(pick.candidates for pick in kept if pick.candidates is not None)
    forced = () if state.wants_candidates else processor.forced(tokens)  # A draft has no use for forced tokens.
    return output._replace(picks=tokens, logprobs=logprobs, candidates=candidates, forced=forced)
