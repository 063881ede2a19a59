"""Steps vLLM's `EngineCore`, which holds its scheduler and reaches its workers. Little of that is a public interface.

vLLM's front end is left out. It would tokenize, check and decode, all of which is done before and after the target.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import EngineArgs, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import core as engine_core
from vllm.v1.executor import Executor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus

from triton_ssd.engines.external.link import Job, Orders
from triton_ssd.engines.external.worker import PLACEHOLDER_TOKEN, RequestState, Setup
from triton_ssd.engines.vllm.hooks import STATE_KEY, WorkerRequest
from triton_ssd.engines.vllm.messages import Loaded, Start, Step, Stepped
from triton_ssd.speculation.messages import PromptLogprobs


class Core:
    def __init__(self, start: Start) -> None:
        config = EngineArgs(**start.arguments).create_engine_config(UsageContext.LLM_CLASS)
        if config.scheduler_config.async_scheduling:  # A step would be scheduled before its proposals are known.
            raise ValueError("async scheduling is on")
        context = config.model_config.max_model_len
        config.model_config.original_max_model_len = -1  # With too little KV it then shortens that, and does not fail.
        _zero_new_blocks()
        self._core = engine_core.EngineCore(config, Executor.get_class(config), collect_stats=False)
        self._scheduler: Scheduler = self._core.scheduler
        self._lookahead = config.num_speculative_tokens
        self._prefill_chunk = start.prefill_chunk
        vocab_size = config.model_config.get_vocab_size()
        sequences = self._scheduler.max_num_running_reqs
        self._setup = Setup(start.link_folder, vocab_size, sequences * (self._lookahead + 1), start.tokenizer_file)
        # vLLM pads a new request that has one token to prefill, unless it has a table of the lookahead by batch size.
        # That padding would stay in a new recurrent state, and has the drafted tokens of an earlier request.
        self._scheduler.dynamic_sd_lookup = [self._lookahead] * (sequences + 1)
        self._guided: set[int] = set()  # the tags with a grammar
        fitted = config.model_config.max_model_len
        self.loaded = Loaded(vocab_size, fitted if fitted < context else config.cache_config.kv_cache_size_tokens)

    def step(self, step: Step) -> Stepped | None:
        self._abort(step.orders, step.corrupted)
        late = self._late_masks(step)
        for tag, job in step.jobs.items():
            self._core.add_request(self._request(tag, job))
        self._propose(step.orders)
        self._share_prefill()
        with self._sitting_out(late):
            outputs, ran = self._core.step()
        if ran and not step.wants_scores:
            return None
        scored = (each for own in outputs.values() for each in own.outputs if each.new_prompt_logprobs_tensors)
        return Stepped({int(each.request_id): _scores(each.new_prompt_logprobs_tensors) for each in scored})

    def _request(self, tag: int, job: Job) -> Request:
        parameters = SamplingParams(
            temperature=0,
            max_tokens=job.steps + 1,  # We end it ourselves, while its blocks can still be found.
            ignore_eos=True,
            detokenize=False,
            prompt_logprobs=job.sampling.prompt_logprobs if len(job.tokens) > 1 else None,
            skip_reading_prefix_cache=job.skip_prefix_cache or job.sampling.prompt_logprobs is not None,
            extra_args={STATE_KEY: RequestState(self._setup, tag, job.sampling)},
        )
        salt, hasher = job.sampling.cache_salt or None, self._core.request_block_hasher
        return Request(str(tag), list(job.tokens), parameters, None, cache_salt=salt, block_hasher=hasher)

    def _abort(self, orders: Orders, corrupted: Collection[int]) -> None:
        manager = self._scheduler.kv_cache_manager
        for name in [name for name in self._scheduler.requests if orders.closes(int(name))]:
            if int(name) in corrupted:  # As a cached prefix, its blocks would make other requests start again.
                manager.evict_blocks({block for group in manager.get_block_ids(name) for block in group})
            self._core.abort_requests([name])

    def _late_masks(self, step: Step) -> set[int]:
        """The tags that sit this step out, since a grammar that is slow for one request must not hold up the others."""
        new = {
            tag: WorkerRequest(RequestState(self._setup, tag, job.sampling), list(job.tokens))
            for tag, job in step.jobs.items()
            if job.sampling.processors.grammar
        }
        if not new and not self._guided:
            return set()
        self._guided = (self._guided | new.keys()) & step.orders.open.keys()
        may_wait = self._guided == step.orders.open.keys()
        late: set[int] = self._core.collective_rpc("late_masks", args=(new, self._guided, may_wait))[0]
        return late

    @contextmanager
    def _sitting_out(self, tags: Collection[int]) -> Iterator[None]:
        """A new or preempted request leaves the queue for this step, where it would hold up those behind it."""
        scheduler = self._scheduler
        waiting = []
        for request in filter(None, (scheduler.requests.get(str(tag)) for tag in sorted(tags))):
            if request.status == RequestStatus.RUNNING:
                request.next_decode_eligible_step = scheduler.current_step + 2
            else:
                scheduler.waiting.remove_request(request)
                waiting.append(request)
        yield
        for request in reversed(waiting):
            scheduler.waiting.prepend_request(request)

    def _propose(self, orders: Orders) -> None:
        """Every proposal is padded to the lookahead, since only a batch of equal lengths runs as one CUDA graph."""
        running = self._scheduler.running
        drafts = []
        for request in running:
            proposal = orders.proposal(int(request.request_id), request.num_tokens)
            drafts.append(list(proposal) + [PLACEHOLDER_TOKEN] * (self._lookahead - len(proposal)))
        self._scheduler.update_draft_token_ids(DraftTokenIds([each.request_id for each in running], drafts))

    def _share_prefill(self) -> None:
        """Gives the prompts equal shares of the chunk, where vLLM would give all of it to the oldest."""
        requests = self._scheduler.requests.values()
        prompts = sum(each.is_prefill_chunk or each.status != RequestStatus.RUNNING for each in requests)
        # The limit also holds for a request that decodes, so it must leave room for a proposal.
        least = max(self._lookahead, self._scheduler.prefill_chunk_alignment) + 1
        share = self._prefill_chunk // max(1, prompts)
        self._scheduler.scheduler_config.long_prefill_token_threshold = max(share, least)


def _zero_new_blocks() -> None:
    """Attention gives the unused end of a block a weight of 0, which does not cancel a NaN from an earlier request.

    By itself, vLLM zeroes a block as it hands it out only if the model has recurrent layers or mixes precisions.
    """
    stock_plan = engine_core.plan_kv_cache

    def plan_kv_cache(*arguments: Any, **options: Any) -> Any:
        of_scheduler, of_workers = stock_plan(*arguments, **options)
        for config in (of_scheduler, *of_workers):
            config.needs_kv_cache_zeroing = True
        return of_scheduler, of_workers

    engine_core.plan_kv_cache = plan_kv_cache


def _scores(tensors: Any) -> PromptLogprobs:
    """Both tensors are [position, 1 + top], with the prompt's own token first."""
    tokens, logprobs = tensors.logprob_token_ids.float(), tensors.logprobs.float()
    rows = torch.stack([tokens, logprobs], dim=2).flatten(1)[:, 1:]
    return PromptLogprobs(tokens.shape[1] - 1, rows.numpy().tobytes())
