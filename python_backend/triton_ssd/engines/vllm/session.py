"""A running vLLM. It makes a step only when it is asked for a report, and one message carries all that it needs."""

import logging

from triton_ssd.engines.external.link import Job, Link, Orders, Report
from triton_ssd.engines.external.proof import warm_up_and_prove
from triton_ssd.engines.external.session import Session
from triton_ssd.engines.external.target import SteppedTarget
from triton_ssd.engines.interface import TargetEngine
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.vllm.arguments import engine_arguments
from triton_ssd.engines.vllm.messages import Loaded, Start, Step, Stepped
from triton_ssd.engines.vllm.process import Child
from triton_ssd.speculation.messages import PromptLogprobs

logger = logging.getLogger(__name__)


def load_target(plan: EnginePlan) -> TargetEngine:
    target = SteppedTarget(VllmSession(plan), plan)
    warm_up_and_prove(target, plan)
    return target


class VllmSession(Session):
    name = "vLLM"

    def __init__(self, plan: EnginePlan) -> None:
        arguments = engine_arguments(plan)
        chunk = plan.capacity.prefill_chunk or plan.max_context
        assert plan.interpreter
        self._child = Child(plan.interpreter, plan.placement.gpus)
        self._link = Link(self.name, within=self._child.folder)
        try:
            loaded: Loaded = self._child.prepare(Start(arguments, self._link.folder, plan.tokenizer_file, chunk))
        except BaseException:
            self.shutdown()
            raise
        self.vocab_size = loaded.vocab_size
        # vLLM may count more tokens, since it leaves out most recurrent states. The draft holds only the plan's, too.
        self.kv_tokens = min(loaded.kv_tokens, plan.capacity.kv_tokens)
        if self.kv_tokens < plan.max_context:
            logger.warning("vLLM has KV for only %d tokens, so no request can fill the context", self.kv_tokens)
        self._next = Step({}, set(), Orders(self.issued, {}))
        self._scoring: dict[int, int] = {}  # the `prompt_logprobs` of each tag whose scores are still to come

    def order(self, orders: Orders) -> None:
        jobs = {tag: job for tag, job in self._next.jobs.items() if not orders.closes(tag)}
        self._next = Step(jobs, self._next.corrupted, orders)
        self._scoring = {tag: top for tag, top in self._scoring.items() if not orders.closes(tag)}

    def abort(self, tag: int, corrupted: bool = False) -> None:
        if corrupted:
            self._next.corrupted.add(tag)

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
        jobs, corrupted, orders, _ = self._next
        self._next = Step({}, set(), orders)
        self._child.send(Step(jobs, corrupted, orders, wants_scores=bool(self._scoring)).plain())
        try:
            report = self._link.receive(unless=self._child.connection)
        except ConnectionError as error:
            raise self._child.failure() from error
        if report is not None and not self._scoring:
            return report
        stepped: Stepped = self._child.receive()
        return self._with_scores(report or {}, stepped.scores)

    def _with_scores(self, report: Report, scores: dict[int, PromptLogprobs]) -> Report:
        """Adds the scores, which come only at the step's end, to the report. A prompt of one token has none."""
        for tag in [tag for tag in self._scoring if tag in report and report[tag].picks is not None]:
            top = self._scoring.pop(tag)
            report[tag] = report[tag]._replace(scores=scores.get(tag, PromptLogprobs(top)))
        return report
