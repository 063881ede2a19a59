"""What the peers that get and give token ids have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from triton_ssd.bench.measure import Job, Label, Run
from triton_ssd.bench.server import BenchServer
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.planning.plan import EnginePlan, plan_engine
from triton_ssd.text.chat.tokenizer import Tokenizer


@dataclass
class TokenPeer(ABC):
    """It has the very prompts and end tokens of our server, whatever its own chat template."""

    label: Label
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    concurrent = True

    def run(self, job: Job) -> Run:
        run = Run()
        prompt = list(self.tokenizer.encode_prompt(job.prompt))
        self.generate(job, prompt, frozenset() if job.ignore_eos else self.end_tokens, run)
        run.text, run.prompt_tokens = self.tokenizer.decode(run.tokens), len(prompt)
        return run

    @abstractmethod
    def generate(self, job: Job, prompt: list[int], end_tokens: frozenset[int], run: Run) -> None:
        """Adds the tokens to `run` as they come, up to and with an end token."""


def plan_on(engine: EngineName, server: BenchServer, dtypes: Collection[Dtype]) -> EnginePlan:
    """The server's target on an engine that has these dtypes. Another engine's options would mean nothing to it."""
    served = server.plans[0]
    if served.engine == engine:
        return served
    dtype = served.dtype if served.dtype in dtypes else Dtype.AUTO
    python = server.settings.vllm_python
    return plan_engine(served.checkpoint, engine, dtype, served.placement, served.capacity, vllm_python=python)
