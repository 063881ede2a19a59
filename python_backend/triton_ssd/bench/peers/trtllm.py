"""TensorRT-LLM's own `LLM` with no speculation: the fair baseline where `ar` pays for the loaded lookahead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from triton_ssd.bench.measure import Job, Label, Run
from triton_ssd.bench.peers import Wanted
from triton_ssd.bench.server import BenchServer
from triton_ssd.config import memory
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.planning.plan import plan_engine
from triton_ssd.engines.trtllm.environment import import_trtllm
from triton_ssd.engines.trtllm.support import DTYPES
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer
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
    """The target alone on its GPUs, with its engine options, and with the overlap scheduler on."""
    served = stage.server.plans[0]
    dtype = served.dtype if served.dtype in DTYPES else Dtype.AUTO
    options = served.options if served.engine == EngineName.TRTLLM else {}
    capacity = replace(served.capacity, sequences=max(served.capacity.sequences, wanted.clients), memory_share=1.0)
    plan = plan_engine(served.checkpoint, EngineName.TRTLLM, dtype, served.placement, capacity, options)
    if not stage.server.settings.kv_memory:
        (plan,) = memory.fill_gpus([plan], memory.free_gpu_memory)
    import_trtllm(plan.placement.gpus)
    from triton_ssd.engines.trtllm.llm import start_llm

    try:
        llm = start_llm(plan, plan.capacity.sequences, reuse=False)
    except RuntimeError as error:
        raise StartupError(f"Cannot load {plan}: {error!s:.300}") from error
    label = Label("trtllm", dtype=str(plan.dtype), gpus=len(plan.placement.gpus))
    try:
        yield [TrtllmContender(label, stage.tokenizer, stage.tokenizer.end_tokens, llm)]
    finally:
        llm.shutdown()
