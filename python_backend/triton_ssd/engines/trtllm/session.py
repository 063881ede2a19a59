"""A running `LLM`, with the link to its worker."""

import threading
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.trtllm.link import Ended, Link, Pick, Progress, Report
from triton_ssd.engines.trtllm.llm import endless, start_llm
from triton_ssd.engines.trtllm.worker import Setup, Tag
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.paths import Tokens

_MAX_ERROR_CHARS = 1000


class Job(NamedTuple):
    """One request to TensorRT-LLM."""

    tokens: Tokens
    sampling: Sampling
    steps: int
    ranks: bool = False  # whether each pick is to have its candidates


Answer = tuple[Pick, ...]  # fewer than the job's steps if a row was unusable


class Session:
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
        self.link = Link()
        self._setup = Setup(
            self.link.folder,
            len(plan.placement.gpus),
            vocab_size,
            requests * (lookahead + 1),
            take_over,
            plan.tokenizer_file,
        )
        self._running: dict[int, Any] = {}
        self.vocab_size = vocab_size
        self.issued = 0  # the latest tag
        self.waited_seconds = 0.0

    def submit(self, job: Job) -> int:
        """Returns its tag."""
        self.issued = number = self.issued + 1
        parameters = endless(job.steps, logits_processor=Tag(self._setup, number, job.sampling, job.ranks))
        result = self._llm.generate_async(list(job.tokens), parameters, cache_salt=job.sampling.cache_salt or None)
        self._running[number] = result
        threading.Thread(target=self._watch, args=(number, result), daemon=True).start()
        return number

    def abort(self, tag: int) -> None:
        """It stays in the batch for a step or two."""
        if result := self._running.pop(tag, None):
            result.abort()

    def receive(self) -> Report | Ended:
        start = time.perf_counter()
        event = self.link.receive()
        self.waited_seconds += time.perf_counter() - start
        if isinstance(event, Ended):
            self._running.pop(event.tag, None)
        return event

    def run(self, jobs: Sequence[Job]) -> list[Answer]:
        """All at once, and each to its end: one that is aborted can leave stale KV for others to reuse."""
        steps: dict[int, dict[int, Progress]] = {self.submit(job): {} for job in jobs}
        running, error = set(steps), ""
        while running:
            if not isinstance(event := self.receive(), Ended):
                for tag in event.keys() & running:
                    steps[tag][event[tag].length] = event[tag]
            elif event.tag in running:
                running.remove(event.tag)
                error = error or event.error
        if error:
            raise RuntimeError(error)
        return [_answer(list(own.values())) for own in steps.values()]

    def shutdown(self) -> None:
        for tag in list(self._running):
            self.abort(tag)
        self.link.close()  # which frees a drafter that waits
        self._llm.shutdown()

    def _watch(self, tag: int, result: Any) -> None:
        """A result can only be waited for on its own, and some versions ignore its timeout."""
        error = ""
        try:
            result.result()
        except Exception as failure:
            error = f"TensorRT-LLM failed: {failure}"[:_MAX_ERROR_CHARS]
        self.link.announce(Ended(tag, error))


def _answer(steps: Sequence[Progress]) -> Answer:
    if not steps:
        raise RuntimeError("TensorRT-LLM finished a request without calling its logits processor")
    usable = takewhile(lambda step: step.picks, steps)
    return tuple(pick for step in usable for pick in step.picks or ())
