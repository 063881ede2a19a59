"""A running vLLM. It makes a step only when it is asked for a report, and one message carries all that it needs."""

import logging

from triton_ssd.engines.external.link import Job, Link, Orders, Report
from triton_ssd.engines.external.session import Session
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.vllm.arguments import engine_arguments
from triton_ssd.engines.vllm.messages import Loaded, Start, Step, Stepped
from triton_ssd.engines.vllm.process import Child
from triton_ssd.speculation.messages import PromptLogprobs

logger = logging.getLogger(__name__)


class VllmSession(Session):
    name = "vLLM"

    def __init__(self, plan: EnginePlan) -> None:
        arguments, chunk = engine_arguments(plan), plan.capacity.prefill_chunk or plan.max_context
        assert plan.interpreter
        self._child = Child(plan.interpreter, plan.placement.gpus)
        self._link = Link(self.name, within=self._child.folder)
        try:
            loaded: Loaded = self._child.prepare(Start(arguments, self._link.folder, plan.tokenizer_file, chunk))
        except BaseException:
            self.shutdown()
            raise
        # vLLM may count more. But the draft holds only the plan's, and vLLM leaves out most requests' recurrent states.
        self.vocab_size, self.kv_tokens = loaded.vocab_size, min(loaded.kv_tokens, plan.capacity.kv_tokens)
        if self.kv_tokens < plan.max_context:
            logger.warning("vLLM has KV for only %d tokens, so no request can fill the context", self.kv_tokens)
        self._next = Step({}, set(), Orders(self.issued, {}))
        self._scoring: dict[int, int] = {}  # for each tag whose scores are still to come, how many of the likeliest

    def order(self, orders: Orders) -> None:
        jobs = {tag: job for tag, job in self._next.jobs.items() if not orders.closes(tag)}
        self._next = Step(jobs, self._next.spoiled, orders)
        self._scoring = {tag: top for tag, top in self._scoring.items() if not orders.closes(tag)}

    def abort(self, tag: int, spoiled: bool = False) -> None:
        if spoiled:
            self._next.spoiled.add(tag)

    def check(self) -> None:
        self._child.check()

    def shutdown(self) -> None:
        self._link.close()
        self._child.close()

    def _submit(self, tag: int, job: Job) -> None:
        self._next.jobs[tag] = job
        if job.sampling.prompt_logprobs is not None:
            self._scoring[tag] = job.sampling.prompt_logprobs

    def _receive(self) -> Report:
        jobs, spoiled, orders, _ = self._next
        self._next = Step({}, set(), orders)
        self._child.send(Step(jobs, spoiled, orders, wants_scores=bool(self._scoring)).plain())
        try:
            report = self._link.receive(unless=self._child.connection)
        except ConnectionError as error:
            raise self._child.failure() from error
        if report is not None and not self._scoring:
            return report
        stepped: Stepped = self._child.receive()
        return self._with_scores(report or {}, stepped.scores)

    def _with_scores(self, report: Report, scores: dict[int, PromptLogprobs]) -> Report:
        """They come only at the step's end. A prompt of one token has none."""
        for tag in [tag for tag in self._scoring if tag in report and report[tag].picks is not None]:
            report[tag] = report[tag]._replace(scores=scores.get(tag, PromptLogprobs(self._scoring.pop(tag))))
        return report
