from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

import torch
from tensorrt_llm import _utils
from tensorrt_llm.executor import SHUTDOWN, Submission
from tensorrt_llm.sampling_params import SamplingParams


class LlmRequest:
    def __init__(self, submission, max_seq_len):
        self.py_request_id, self._tokens, parameters, self.salt = submission
        self.py_logits_post_processors = parameters.logits_processor and [parameters.logits_processor]
        self.py_draft_tokens, self.py_orig_prompt_len = [], len(self._tokens)
        self.context_current_position = self.context_chunk_size = 0
        self.max_length = min(len(self._tokens) + parameters.max_tokens, max_seq_len)  # with only a warning
        self.temperature = parameters.temperature
        self.end_id = -1 if parameters.ignore_eos else parameters.end_id
        self.started = self.finished = self.cancelled = self.reused_stale_blocks = False

    def get_tokens(self, beam):
        return list(self._tokens)

    def get_num_tokens(self, beam):
        return len(self._tokens)

    @property
    def unread(self):
        return self.py_orig_prompt_len - self.context_current_position

    def accept(self, picks):
        for token, drafted in zip(picks, [*self.py_draft_tokens, None], strict=True):
            self._tokens.append(token)
            self.finished = token == self.end_id or len(self._tokens) >= self.max_length
            if self.finished or token != drafted:
                return


class ScheduledRequests(NamedTuple):
    context_requests: list
    generation_requests: list

    def all_requests(self):
        return self.context_requests + self.generation_requests


class PyExecutor:
    def __init__(self, args, engine, communicator, requests, respond):
        self._args, self._communicator, self._requests = args, communicator, requests
        self._respond = respond if communicator.rank == 0 else lambda *response: None
        self.engine = engine
        speculation, kv = args.speculative_config, args.kv_cache_config
        self._drafter, self._draft_len = (speculation.drafter, speculation.max_draft_len) if speculation else (None, 0)
        self._overlaps = not (args.disable_overlap_scheduler or speculation)
        self._block, self._blocks = kv.tokens_per_block, (kv.max_tokens or 2**20) // kv.tokens_per_block
        self._max_seq_len = min(args.max_seq_len, self._blocks * self._block - self._draft_len)
        self._generator = torch.Generator().manual_seed(42)
        self._reusable = OrderedDict()  # (salt, the tokens up to a block's end) -> whether it is stale
        self._active, self._cancelled, self._stopping, self.diverged = [], set(), False, False
        self.steps = []  # for each: the tokens of its prefills, and how many requests decoded

    def loop(self):
        _utils.rank.communicator = self._communicator
        self._active.append(LlmRequest(Submission(0, [1], SamplingParams(max_tokens=1), None), 3))
        while self._active:  # It measures its memory on a dummy request, which the drafter sees too.
            self._step(self._schedule())
        while self._active or not self._stopping:
            self._fetch()
            if (batch := self._schedule()).all_requests():
                try:
                    self._step(batch)
                except Exception as error:
                    for request in self._active:
                        self._respond(request.py_request_id, [], True, f"{type(error).__name__}: {error}")
                    self._active.clear()
            else:
                assert not self._active

    def _fetch(self):
        items = []
        while self._communicator.rank == 0 and not (self._requests.empty() and (items or self._active)):
            items.append(self._requests.get())
        for item in self._communicator.bcast(items, root=0):
            if item == SHUTDOWN:
                self._stopping = True
            elif isinstance(item, int):
                self._cancelled.add(item)
            elif len(item.tokens) >= self._max_seq_len:
                self._respond(item.number, [], True, "the prompt is longer than max_seq_len")
            else:
                assert not (self._overlaps and item.parameters.logits_processor), "its tokens would lag a step"
                self._active.append(LlmRequest(item, self._max_seq_len))

    def _schedule(self):
        """In order of arrival. A request starts only once KV for all of its max_tokens is free."""
        fitting, free = [], self._blocks
        for request in self._active[: self._args.max_batch_size]:
            if (needed := -(-(request.max_length + self._draft_len) // self._block)) > free:
                break
            fitting.append(request)
            free -= needed
        while len(self._reusable) > free:
            self._reusable.popitem(last=False)
        batch = ScheduledRequests([], [request for request in fitting if not request.unread])
        budget = self._args.max_num_tokens - len(batch.generation_requests) * (1 + self._draft_len)
        readers = [request for request in fitting if request.unread]
        for request in readers:
            self._reuse(request)
            request.context_chunk_size = 0
        in_turns = self._args.scheduler_config.context_chunking_policy == "EQUAL_PROGRESS"
        blocks = [(start, request) for request in readers for start in range(0, request.unread, self._block)]
        for start, request in sorted(blocks, key=lambda block: block[0]) if in_turns else blocks:
            if start == request.context_chunk_size and (size := min(self._block, request.unread - start)) <= budget:
                request.context_chunk_size += size
                budget -= size
        batch.context_requests.extend(request for request in readers if request.context_chunk_size)
        return batch

    def _step(self, batch):
        if self._drafter:
            for request in batch.generation_requests:
                request.py_draft_tokens = [0] * self._draft_len
            self._drafter.prepare_draft_tokens(batch, None)
            self._drafter.pad_draft_tokens_for_cuda_graph(batch)
        read = sum(request.context_chunk_size for request in batch.context_requests)
        self.steps.append((read, len(batch.generation_requests)))
        logits = self.engine.forward(batch)["logits"].cpu()
        picks = logits.argmax(1).tolist()
        for row, request in enumerate(batch.all_requests()):
            if request.temperature:
                assert not self._drafter
                chances = (logits[row] / request.temperature).softmax(0)
                picks[row] = torch.multinomial(chances, 1, generator=self._generator).item()
        for request in batch.context_requests:
            request.context_current_position += request.context_chunk_size
            pick, *picks = picks
            if not request.unread:
                request.accept([pick])
        for request in batch.generation_requests:
            request.accept(picks[: 1 + self._draft_len])
            picks = picks[1 + self._draft_len :]
        tokens = [request.get_tokens(0) for request in self._active if request.py_request_id]
        self.diverged |= self._communicator.bcast(tokens, root=0) != tokens
        self._finish()

    def _finish(self):
        """A cancel that was fetched before this step takes effect only now."""
        for request in list(self._active):
            cancelled = request.py_request_id in self._cancelled and not request.finished
            if request.py_request_id:
                output = request.get_tokens(0)[request.py_orig_prompt_len :]
                self._respond(request.py_request_id, output, request.finished or cancelled)
            if request.finished or cancelled:
                self._active.remove(request)
                if self._args.kv_cache_config.enable_block_reuse and not request.unread:
                    self._reusable.update(dict.fromkeys(self._prefixes(request), cancelled))

    def _reuse(self, request):
        if not request.started:
            request.started = True
            for key in takewhile(self._reusable.__contains__, self._prefixes(request)):
                request.context_current_position = len(key[1])
                request.reused_stale_blocks |= self._reusable[key]

    def _prefixes(self, request):
        """The last token has no KV, and is never reused."""
        tokens = tuple(request.get_tokens(0))
        return [(request.salt, tokens[:end]) for end in range(self._block, len(tokens), self._block)]
