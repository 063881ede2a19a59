"""The requests that perf_analyzer sends. Each gets the same number of tokens, so that all variants do the same work.

It sends each of them many times, so none may look up an earlier answer.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from triton_ssd.api.tensors import REQUEST
from triton_ssd.bench.measure import Job
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.plans import find_target
from triton_ssd.config.preparation import served_tokenizer
from triton_ssd.config.settings import Settings
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Options
from triton_ssd_client.conversion import Tensors, to_inputs


@dataclass(frozen=True)
class Inputs:
    jobs: Sequence[Job]  # one for each of the most clients, at least
    sweep_jobs: Sequence[Job]  # the first of them
    tokenizer: Tokenizer

    @classmethod
    def of(cls, settings: Settings, workload: Workload) -> Self:
        """This needs the target's tokenizer, but not its weights."""
        target = download(find_target(settings), weights=False)
        tokenizer = served_tokenizer(target, settings)
        workload.check(tokenizer, target.context_within(settings.max_context))
        jobs = workload.jobs(tokenizer, workload.temperatures[0])
        few = jobs[: max(workload.num_prompts, min(workload.clients))]
        return cls(jobs, few, tokenizer)

    def for_ensemble(self) -> str:
        return _input_file(to_inputs(job.prompt, _options(job), stream=True) for job in self.jobs)

    def for_orchestrator(self) -> str:
        """What preprocessing would make of the same requests."""
        return _input_file({REQUEST: [json.dumps(self._request(job))]} for job in self.sweep_jobs)

    def _request(self, job: Job) -> dict[str, Any]:
        return {
            "max_tokens": job.max_tokens,
            "ignore_eos": True,
            "lookup_answers": False,
            "stream": True,
            "sampling": {"temperature": job.temperature, "seed": job.seed},
            "prompt": self.tokenizer.encode_prompt(job.prompt),
        }


def _options(job: Job) -> Options:
    return {
        "max_tokens": job.max_tokens,
        "ignore_eos": True,
        "lookup_answers": False,
        "temperature": job.temperature,
        "seed": job.seed,
    }


def _input_file(requests: Iterable[Tensors]) -> str:
    lines = ",\n".join(f"  {json.dumps(request)}" for request in requests)
    return f'{{"data": [\n{lines}\n]}}\n'
