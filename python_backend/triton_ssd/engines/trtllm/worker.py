"""Our part of a step, inside TensorRT-LLM's worker. Every rank runs it; the first decides, and tells the others.

To TensorRT-LLM every request is greedy. We pick each token, and rewrite its row so that nothing else can win.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from tensorrt_llm import mpi_comm, mpi_rank, sampling_params

from triton_ssd.engines.trtllm.link import Orders, Pick, Progress, Report, connect
from triton_ssd.engines.trtllm.sampler import Row, RowSampler
from triton_ssd.sampling.acceptance import accept
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.paths import Tokens

Value = TypeVar("Value")

WAIT_SECONDS = 120.0  # TensorRT-LLM takes a step of 300 s for a hang.


class Setup(NamedTuple):
    """What a worker must know of its engine."""

    folder: str  # of the socket
    ranks: int
    vocab_size: int
    max_rows: int
    take_over: Callable[[], None] | None  # gets us whole batches, from the next step on
    tokenizer_file: Path | None


@dataclass(eq=False)
class Tag(sampling_params.LogitsProcessor):  # type: ignore[misc]
    """Rides on a request as its logits processor, which is the one object that reaches every rank."""

    setup: Setup
    number: int
    sampling: Sampling
    ranks: bool = False
    proposal: Tokens = field(default=(), init=False)  # for the current step
    cached: int | None = field(default=None, init=False)
    _processor: LogitsProcessor | None = field(default=None, init=False)
    _seen: int = field(default=0, init=False)

    def __call__(
        self, req_id: int, logits: torch.Tensor, token_ids: list[list[int]], stream_ptr: Any, client_id: Any
    ) -> None:
        """The public way in, with one row. It also comes for a prompt's early chunks: the last report stands."""
        settle([Turn(self, 0, len(token_ids[0]), lambda: token_ids[0])], logits[0])
        if self.setup.take_over:
            self.setup.take_over()

    def processor(self, tokens: Callable[[], list[int]]) -> LogitsProcessor:
        setup = self.setup
        self._processor = self._processor or LogitsProcessor(
            self.sampling.processors, setup.vocab_size, grammars_for(setup.tokenizer_file)
        )
        if self._processor.is_active:  # Most requests never need their tokens, which take time to fetch.
            new = tuple(tokens()[self._seen :])
            self._processor.extend(new)
            self._seen += len(new)
        return self._processor

    def forced(self, tokens: Tokens) -> Tokens:
        """What must follow these tokens of the current step. A draft's request has no use for that."""
        return self._processor.forced(tokens) if self._processor and not self.ranks else ()


class Turn(NamedTuple):
    """One request in one step."""

    tag: Tag
    row: int  # its first in the logits
    length: int
    tokens: Callable[[], list[int]]
    reading: bool = False  # More of its prompt is to come.

    def rows(self) -> list[Row]:
        if self.reading:
            return []
        tag, processor = self.tag, self.tag.processor(self.tokens)
        return [
            Row(self.row + at, self.length + at, tag.sampling, processor, tag.proposal[:at], tag.ranks)
            for at in range(len(tag.proposal) + 1)
        ]


def propose(setup: Setup, lengths: Mapping[int, int]) -> dict[int, Tokens]:
    """Wait for the proposals of the requests that decode. Both are by tag."""
    return _agreed(setup, lambda leader: leader.propose(lengths))


def settle(turns: Sequence[Turn], logits: torch.Tensor) -> list[Tokens]:
    """The tokens that each turn adds. A turn that adds none is given token 0, since TensorRT-LLM must have one."""
    added = _agreed(turns[0].tag.setup, lambda leader: leader.settle(turns, logits))
    winners = [0] * len(logits)
    for turn, tokens in zip(turns, added, strict=True):
        winners[turn.row : turn.row + len(tokens)] = tokens
    logits.zero_().scatter_(1, torch.tensor(winners, device=logits.device)[:, None], 1.0)
    return added


class _Leader:
    """The first rank's state."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._engine = setup, connect(setup.folder)
        self._orders = Orders(issued=0, open={})
        self._sampler: RowSampler | None = None

    def propose(self, lengths: Mapping[int, int]) -> dict[int, Tokens]:
        """When the wait runs out the step goes on without them, and the engine finds itself a token behind."""
        while self._receive(WAIT_SECONDS if self._awaits(lengths) else 0):
            pass
        return {tag: self._orders.proposal(tag, length) or () for tag, length in lengths.items()}

    def settle(self, turns: Sequence[Turn], logits: torch.Tensor) -> list[Tokens]:
        self._sampler = self._sampler or RowSampler(logits.device, self._setup.vocab_size, self._setup.max_rows)
        rows = {turn.tag: turn.rows() for turn in turns if not self._orders.closes(turn.tag.number)}
        picks = iter(self._sampler.pick(logits, [row for own in rows.values() for row in own]))
        kept = {tag: _kept(tag, [next(picks) for _ in own]) for tag, own in rows.items() if own}
        report: Report = {
            turn.tag.number: Progress(turn.length, kept.get(turn.tag), turn.tag.cached or 0)
            for turn in turns
            if turn.tag in rows
        }
        if report:
            with suppress(OSError):  # The engine is shutting down.
                self._engine.send(report)
        return [tuple(pick.token for pick in kept.get(turn.tag, ())) for turn in turns]

    def _awaits(self, lengths: Mapping[int, int]) -> bool:
        orders = self._orders
        return any(not orders.closes(each) and orders.proposal(each, lengths[each]) is None for each in lengths)

    def _receive(self, timeout: float) -> bool:
        try:
            if waiting := self._engine.poll(timeout):
                self._orders = self._engine.recv()
        except (EOFError, OSError):
            self._orders, waiting = Orders(issued=math.inf, open={}), False
        return waiting


_leader = cache(_Leader)


def _kept(tag: Tag, picks: Sequence[Pick | None]) -> tuple[Pick, ...]:
    tokens = accept([tag.proposal], lambda path: pick.token if (pick := picks[len(path)]) else None)
    kept = tuple(filter(None, picks[: len(tokens)]))
    if not kept:
        return ()
    return (*kept[:-1], kept[-1]._replace(forced=tag.forced(tokens)))


def _agreed(setup: Setup, decide: Callable[[_Leader], Value]) -> Value:
    """The ranks must also fail together, or the others would wait for ever in the next pass."""
    if setup.ranks == 1:
        return decide(_leader(setup))
    decision: Value | RuntimeError | None = None
    if mpi_rank() == 0:
        try:
            decision = decide(_leader(setup))
        except Exception as error:
            decision = RuntimeError(f"{type(error).__name__}: {error}")
    agreed: Value | RuntimeError = mpi_comm().bcast(decision, root=0)
    if isinstance(agreed, RuntimeError):
        raise agreed
    return agreed
