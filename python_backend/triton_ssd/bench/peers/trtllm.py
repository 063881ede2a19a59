"""TensorRT-LLM's own `LLM` with no speculation: the fair baseline where `ar` pays for the loaded lookahead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from triton_ssd.bench.measure import Job, Label, Run
from triton_ssd.bench.peers import Wanted
from triton_ssd.bench.server import BenchServer
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.plan import plan_engine
from triton_ssd.engines.trtllm.environment import import_trtllm
from triton_ssd.engines.trtllm.support import DTYPES
from triton_ssd.errors import StartupError
from triton_ssd.text.tokenizer import Tokenizer
from triton_ssd_client import ServerError


@dataclass(frozen=True)
class TrtllmContender:
    label: Label
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    llm: Any
    concurrent: bool = True

    def run(self, job: Job) -> Run:
        from triton_ssd.engines.trtllm.llm import endless

        run = Run()
        tokens = self.tokenizer.encode_prompt(job.prompt)
        sampling = {"temperature": job.temperature, "seed": job.seed} if job.temperature else {}
        try:
            result = self.llm.generate_async(list(tokens), endless(job.max_tokens, **sampling), streaming=True)
            self._follow(result, run, frozenset() if job.ignore_eos else self.end_tokens)
        except RuntimeError as error:
            raise ServerError(f"{self.label.name}: {error}") from error
        run.text, run.prompt_tokens = self.tokenizer.decode(run.tokens), len(tokens)
        return run

    @staticmethod
    def _follow(result: Any, run: Run, end_tokens: frozenset[int]) -> None:
        """Up to and with an end token, as every contender counts."""
        for output in result:
            for token in output.outputs[0].token_ids[len(run.tokens) :]:
                run.add([token])
                if token in end_tokens:
                    if not result.finished:
                        result.abort()
                    result.result()  # so that its last steps are not in the next one's time
                    return


@contextmanager
def contenders(stage: BenchServer, wanted: Wanted) -> Iterator[Sequence[TrtllmContender]]:
    """A second copy of the target on its GPUs, with its engine options, and with the overlap scheduler on."""
    served = stage.server.plans[0]
    dtype = served.dtype if served.dtype in DTYPES else Dtype.AUTO
    plan = plan_engine(served.checkpoint, EngineName.TRTLLM, dtype, served.placement, served.capacity, served.options)
    import_trtllm(plan.placement.gpus)
    from triton_ssd.engines.trtllm.llm import start_llm

    try:
        llm = start_llm(plan, plan.capacity.sequences, reuse=False)
    except RuntimeError as error:
        remedy = "It needs room on the target's GPUs. Without that, leave trtllm and ar out of --modes."
        raise StartupError(f"Cannot load a second copy of {plan}: {error!s:.300}", remedy) from error
    try:
        yield [
            TrtllmContender(Label("trtllm", dtype=str(plan.dtype)), stage.tokenizer, stage.tokenizer.end_tokens, llm)
        ]
    finally:
        llm.shutdown()
