"""Our part of a step inside each of vLLM's workers. `Picker` is a documented hook, and the rest uses private names.

A step there is: take in the scheduler's output, run the model, process the logits, accept the drafted tokens that equal
the greedy picks, and draft anew. We copy our proposals in before that, decide the picks, and leave out the drafting.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from triton_ssd.engines.external.link import Report
from triton_ssd.engines.external.worker import PLACEHOLDER_TOKEN, BatchEntry, Leader, RequestState, force_picks
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.masks import IDLE_SECONDS, LEAST_PATIENCE_SECONDS, Matcher
from triton_ssd.speculation.paths import Tokens

STATE_KEY = "triton_ssd"  # Our state is under this key of `extra_args`. vLLM's own warm-up requests lack it.


@dataclass
class WorkerRequest:
    state: RequestState
    tokens: list[int]
    prefill_length: int = 0  # its length when vLLM last handed it over
    drafted: int = 0  # rows in this step, with the padding

    def entry(self, row: int, visible: int) -> BatchEntry:
        """`visible` is vLLM's count of tokens up to the last row, so the target finds out if it differs from ours."""
        length = visible - self.drafted
        return BatchEntry(self.state, row, length, lambda: self.tokens, is_prefill_chunk=length < self.prefill_length)

    def matcher(self) -> Matcher | None:
        with suppress(GenerationError):  # The error comes again when the request is sampled.
            return self.state.processor(lambda: self.tokens).matcher
        return None


class _Rank:
    """One worker's copy of the requests. vLLM drops one that it preempts, and later hands it over as new."""

    def __init__(self, runner: Any) -> None:
        self._states = runner.req_states
        self._held: dict[str, WorkerRequest] = {}
        # The requests with a grammar, by tag. They arrive before vLLM's own do, and outlast a preemption.
        self._guided: dict[int, WorkerRequest] = {}
        self._leader: Leader | None = None
        self._report: Report = {}
        self._unsampled: set[str] = set()  # our requests in this step that have no picks yet

    def begin(self, scheduled: Any) -> None:
        for name in (*scheduled.finished_req_ids, *(scheduled.preempted_req_ids or ())):
            self._held.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            if state := (new.sampling_params.extra_args or {}).get(STATE_KEY):
                own_state = RequestState(state.setup, state.tag, state.sampling)
                held = self._guided.get(state.tag) or WorkerRequest(own_state, [])
                held.tokens = list(new.prefill_token_ids)
                held.prefill_length = len(held.tokens)
                held.state.cached = new.num_computed_tokens
                self._held[new.req_id] = held
        self._report = {}
        self._unsampled = self._held.keys() & scheduled.num_scheduled_tokens.keys()
        self._take_proposals(scheduled.scheduled_spec_decode_tokens)

    def end(self) -> None:
        if self._unsampled:  # The session would wait for their report.
            raise RuntimeError("vLLM made a step without calling our sampler")

    def sample(self, logits: torch.Tensor, context: Any) -> None:
        """vLLM may hand over a large batch in parts, each with whole requests."""
        names = [self._states.index_to_req_id.get(slot) for slot in context.idx_mapping_np.tolist()]
        if names[0] not in self._held:
            return
        batch = [self._held[name] for name in names]
        self._unsampled.difference_update(names)
        starts = accumulate((1 + held.drafted for held in batch), initial=0)
        entries = list(map(WorkerRequest.entry, batch, starts, context.seq_lens_upper_bound_np.tolist()))
        group = get_tp_group()
        added: list[Tokens] = group.broadcast_object(self._decide(entries, logits) if group.is_first_rank else None)
        force_picks(entries, added, logits)
        stops = []  # vLLM accepts drafted tokens while they match, and could go on to match the padding.
        for held, entry, tokens in zip(batch, entries, added, strict=True):
            held.tokens += tokens
            kept = max(1, len(tokens))
            if kept <= held.drafted:
                stops.append(entry.row + kept)
        if stops:
            context.input_ids.index_fill_(0, _upload(stops, logits), PLACEHOLDER_TOKEN)

    def late_masks(self, new: Mapping[int, WorkerRequest], tags: Collection[int], may_wait: bool) -> set[int]:
        self._guided = {tag: self._guided.get(tag) or new[tag] for tag in tags}
        matchers = {tag: matcher for tag, held in self._guided.items() if (matcher := held.matcher())}
        for matcher in matchers.values():
            matcher.set_patience(LEAST_PATIENCE_SECONDS)
        late = {tag for tag, matcher in matchers.items() if not matcher.is_ready()}
        if may_wait and late and len(late) == len(tags) and matchers[min(late)].is_ready(IDLE_SECONDS):
            late.remove(min(late))
        return late

    def _take_proposals(self, drafts: Mapping[str, list[int]]) -> None:
        """The model runner takes only their lengths from the scheduler, and their tokens from a table of its own."""
        table = self._states.draft_tokens
        slots, rows = [], []
        for name, held in self._held.items():
            padded = drafts.get(name, ())
            proposal = tuple(takewhile(lambda token: token != PLACEHOLDER_TOKEN, padded))
            held.drafted = len(padded)
            held.state.proposal = proposal
            if padded and name in self._states.req_id_to_index:
                slots.append(self._states.req_id_to_index[name])
                # The model embeds the padding, so that must be a real token.
                rows.append(list(proposal) + held.tokens[-1:] * (table.shape[1] - len(proposal)))
        if slots:
            table[_upload(slots, table)] = _upload(rows, table)

    def _decide(self, entries: list[BatchEntry], logits: torch.Tensor) -> list[Tokens]:
        self._leader = self._leader or Leader(entries[0].state.setup)
        self._report |= self._leader.decide(entries, logits)
        if not self._unsampled:
            self._leader.send(self._report)
        return [self._report[entry.state.tag].tokens for entry in entries]


def _upload(integers: list[Any], beside: torch.Tensor) -> torch.Tensor:
    """Copies the integers to the device without waiting for it."""
    uploaded: torch.Tensor = async_tensor_h2d(integers, beside.device, torch.int64)
    return uploaded


_rank: _Rank  # A process has one worker.


class Picker(LogitsProcessor):  # type: ignore[misc]
    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return STATE_KEY in (sampling_params.extra_args or {})

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        _rank.sample(logits, ctx)
        return logits


class Extension:
    """vLLM makes this a base class of its worker, so `core` can call its methods on every rank."""

    model_runner: Any
    execute_model: Callable[[Any], Any]
    sample_tokens: Callable[[Any], Any]

    def init_worker_extension(self) -> None:
        global _rank
        runner, stock_execute, stock_sample = self.model_runner, self.execute_model, self.sample_tokens
        _rank = _Rank(runner)

        @torch.inference_mode()
        def execute_model(scheduled: Any) -> Any:
            _rank.begin(scheduled)
            return stock_execute(scheduled)

        def sample_tokens(grammar_output: Any) -> Any:
            output = stock_sample(grammar_output)
            _rank.end()
            return output

        self.execute_model, self.sample_tokens = execute_model, sample_tokens
        runner.speculator.propose = lambda input_batch, *_, **__: runner.speculator.drafts[: input_batch.num_reqs]

    def late_masks(self, new: Mapping[int, WorkerRequest], tags: Collection[int], may_wait: bool) -> set[int]:
        """Says which of `tags`, all with a grammar, have no mask yet. If no others could run, it `may_wait` a bit."""
        return _rank.late_masks(new, tags, may_wait) if get_tp_group().is_first_rank else set()
