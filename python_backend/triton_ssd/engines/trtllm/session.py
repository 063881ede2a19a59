"""Starts TensorRT-LLM's `LLM` for a plan, and drives it over the link to its worker."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from multiprocessing import Pipe
from typing import Any, NamedTuple

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import ContextChunkingPolicy, KvCacheConfig, SchedulerConfig

from triton_ssd.engines.chunks import next_chunk
from triton_ssd.engines.external.link import Ended, Job, Link, Orders, Report, StepOutput
from triton_ssd.engines.external.session import OpenSequence, Session
from triton_ssd.engines.external.worker import Setup
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm.environment import try_workers
from triton_ssd.engines.trtllm.staging import staged
from triton_ssd.engines.trtllm.support import PUBLIC_API_ONLY, VERSION, check_dtype
from triton_ssd.engines.trtllm.worker import RequestProcessor
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.paths import Tokens

# TensorRT-LLM's defaults
_BLOCK_TOKENS = 32
_WINDOW_CHUNK = 256
_MEMORY_FRACTION = 0.9
_MAX_ERROR_CHARS = 1000


def start_llm(plan: EnginePlan, requests: int, lookahead: int = 0, reuse: bool = True, **more: Any) -> Any:
    check_dtype(plan.checkpoint, plan.dtype)
    try_workers(len(plan.placement.gpus))
    capacity, options = plan.capacity, dict(plan.options)
    options.pop(PUBLIC_API_ONLY, None)
    kv = options.pop("kv_cache_config", {})
    block = kv.get("tokens_per_block", _BLOCK_TOKENS)
    least_chunk = max(block, _WINDOW_CHUNK if kv.get("max_attention_window") else 0)
    # TensorRT-LLM takes the lesser of the two sizes. Each request ends in a partly filled block of its own.
    ours = {
        "max_tokens": capacity.kv_tokens + requests * (block + lookahead),
        "free_gpu_memory_fraction": _MEMORY_FRACTION * capacity.memory_share,
        "enable_block_reuse": reuse,
    }
    with _explained(plan), staged(plan.checkpoint, plan.dtype) as folder:
        return LLM(
            model=str(folder),
            dtype=plan.dtype.value,
            trust_remote_code=plan.checkpoint.remote_code,
            skip_tokenizer_init=True,
            tensor_parallel_size=len(plan.placement.gpus),
            gpus_per_node=len(plan.placement.gpus),
            max_seq_len=plan.max_context,
            max_batch_size=requests,
            # The target holds logits for all of these: 1 GB for 2,048 tokens with a vocabulary of 128,000.
            max_num_tokens=max(capacity.prefill_chunk or plan.max_context, least_chunk) + requests * (lookahead + 1),
            enable_chunked_prefill=True,
            # By default, a short prompt would wait for the whole prefill of a long one.
            scheduler_config=SchedulerConfig(context_chunking_policy=ContextChunkingPolicy.EQUAL_PROGRESS),
            kv_cache_config=KvCacheConfig(**ours | kv),
            **more,
            **options,
        )


@contextmanager
def _explained(plan: EnginePlan) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # It checks its arguments before it reads any weights.
        raise StartupError(
            f"TensorRT-LLM refused to load {plan.checkpoint.name}: {' '.join(str(error).split()):.400}",
            f"Check the model and its engine options against TensorRT-LLM {VERSION}.",
        ) from error
    except RuntimeError as error:  # Its own message says only that a worker failed.
        raise RuntimeError(f"TensorRT-LLM failed: {error.__cause__ or error}") from error


def no_eos_params(max_tokens: int, **more: Any) -> Any:
    """They are greedy by default. With no tokenizer, TensorRT-LLM insists on an end token, even to ignore it."""
    return SamplingParams(max_tokens=max_tokens, end_id=0, ignore_eos=True, detokenize=False, **more)


@dataclass
class Prefix(OpenSequence):
    """A sequence that TensorRT-LLM holds only in its cache of prefixes. Every request sends all of it."""

    tokens: Tokens
    prefilled: int = 0

    def next_chunk(self, chunk: int | None) -> Job | None:
        """A job that only gets more of it cached, unless one call can prefill the rest.

        Each sequence gets a whole chunk, since we cannot tell how much of it TensorRT-LLM has cached already.
        """
        self.prefilled = next_chunk(self.prefilled, len(self.tokens), chunk).stop
        if self.prefilled == len(self.tokens):
            return None
        return Job(self.tokens[: self.prefilled], Sampling(cache_salt=self.sampling.cache_salt), steps=1)


class Answer(NamedTuple):
    steps: tuple[StepOutput, ...]  # Each has one pick. They are fewer than the job's if a row was unusable.
    dead_end: str  # as its last step told it


class TrtllmSession(Session):
    name = "TensorRT-LLM"

    def __init__(
        self,
        plan: EnginePlan,
        requests: int,
        take_over: Callable[[], None] | None,
        lookahead: int = 0,
        **arguments: Any,
    ) -> None:
        if not (vocab_size := plan.checkpoint.vocab_size):
            raise StartupError(f"{plan.checkpoint.name} has no vocab_size in its config.json.", "Use another engine.")
        # With the overlap scheduler, a step would start before the last one's token is known.
        self._llm = start_llm(plan, requests, lookahead, disable_overlap_scheduler=True, **arguments)
        self.vocab_size, self.kv_tokens = vocab_size, plan.capacity.kv_tokens
        self._link = Link(self.name)
        setup = Setup(self._link.folder, vocab_size, requests * (lookahead + 1), plan.tokenizer_file)
        self._processor = partial(RequestProcessor, setup, gpus=len(plan.placement.gpus), take_over=take_over)
        self._running: dict[int, Any] = {}
        self._endings, self._announcer = Pipe(duplex=False)
        self._announcing = threading.Lock()

    def order(self, orders: Orders) -> None:
        """The drafter waits for these. By then the step's batch is fixed, so a new sequence joins one round later."""
        self._link.send(orders)

    def abort(self, tag: int, corrupted: bool = False) -> None:
        if result := self._running.pop(tag, None):
            result.abort()

    def run(self, jobs: Sequence[Job]) -> list[Answer]:
        """Runs the jobs at once, and each to its end, since an aborted one can leave stale KV for others to reuse."""
        steps: dict[int, dict[int, StepOutput]] = {self.submit(job): {} for job in jobs}
        running = set(steps)
        error = ""
        while running:
            event = self.receive()
            if not isinstance(event, Ended):
                for tag in event.keys() & running:
                    steps[tag][event[tag].length] = event[tag]
                    error = error or event[tag].error
            elif event.tag in running:
                running.remove(event.tag)
                error = error or event.error
        if error:
            raise RuntimeError(error)
        return [_answer(list(own.values())) for own in steps.values()]

    def shutdown(self) -> None:
        for tag in list(self._running):
            self.abort(tag)
        self._link.close()  # This frees a drafter that waits.
        self._endings.close()
        with self._announcing:
            self._announcer.close()
        self._llm.shutdown()

    def _submit(self, tag: int, job: Job) -> None:
        processor = self._processor(tag, job.sampling, job.wants_candidates)
        parameters = no_eos_params(job.steps, logits_processor=processor)
        result = self._llm.generate_async(list(job.tokens), parameters, cache_salt=job.sampling.cache_salt or None)
        self._running[tag] = result
        threading.Thread(target=self._watch, args=(tag, result), daemon=True).start()

    def _receive(self) -> Report | Ended:
        if (report := self._link.receive(unless=self._endings)) is not None:
            return report
        ended: Ended = self._endings.recv()
        self._running.pop(ended.tag, None)
        return ended

    def _watch(self, tag: int, result: Any) -> None:
        """A result can only be waited for on its own, and some versions ignore its timeout."""
        error = ""
        try:
            result.result()
        except Exception as failure:
            error = f"TensorRT-LLM failed: {failure}"[:_MAX_ERROR_CHARS]
        with self._announcing, suppress(OSError):
            self._announcer.send(Ended(tag, error))


def _answer(steps: Sequence[StepOutput]) -> Answer:
    if not steps:
        raise RuntimeError("TensorRT-LLM finished a request without calling its logits processor")
    return Answer(tuple(takewhile(lambda step: step.picks, steps)), steps[-1].dead_end)
