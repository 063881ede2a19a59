"""TensorRT-LLM's own `LLM` with no speculation: the fair baseline where `ar` pays for the loaded lookahead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from triton_ssd.bench.measure import Job, Label, Run
from triton_ssd.bench.peers import PeerConfig
from triton_ssd.bench.peers.common import TokenPeer, plan_on
from triton_ssd.bench.server import BenchServer
from triton_ssd.config import memory
from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.trtllm.environment import import_trtllm
from triton_ssd.engines.trtllm.support import DTYPES
from triton_ssd.errors import StartupError
from triton_ssd_client import ServerError


@dataclass
class TrtllmPeer(TokenPeer):
    llm: Any

    def generate(self, job: Job, prompt: list[int], end_tokens: frozenset[int], run: Run) -> None:
        from triton_ssd.engines.trtllm.session import no_eos_params

        sampling = {"temperature": job.temperature, "seed": job.seed} if job.temperature else {}
        try:
            result = self.llm.generate_async(prompt, no_eos_params(job.max_tokens, **sampling), streaming=True)
            _follow(result, run, end_tokens)
        except RuntimeError as error:
            raise ServerError(f"{self.label.name}: {error}") from error


def _follow(result: Any, run: Run, end_tokens: frozenset[int]) -> None:
    for output in result:
        for token in output.outputs[0].token_ids[len(run.tokens) :]:
            run.add([token])
            if token in end_tokens:
                if not result.finished:
                    result.abort()
                result.result()  # Its last steps must not count in the next request's time.
                return


@contextmanager
def contenders(server: BenchServer, config: PeerConfig) -> Iterator[Sequence[TrtllmPeer]]:
    """The target alone on its GPUs, with its engine options, and with the overlap scheduler on."""
    plan = plan_on(EngineName.TRTLLM, server, DTYPES)
    plan = plan.with_capacity(sequences=max(plan.capacity.sequences, config.clients), memory_share=1.0)
    if not server.settings.kv_memory:
        (plan,) = memory.fill_gpus([plan], memory.free_gpu_memory)
    import_trtllm(plan.placement.gpus)
    from triton_ssd.engines.trtllm.session import start_llm

    try:
        llm = start_llm(plan, plan.capacity.sequences, reuse=False)
    except RuntimeError as error:
        raise StartupError(f"Cannot load {plan}: {error!s:.300}") from error
    label = Label("trtllm", dtype=str(plan.dtype), gpus=len(plan.placement.gpus))
    try:
        yield [TrtllmPeer(label, server.tokenizer, server.tokenizer.end_tokens, llm)]
    finally:
        llm.shutdown()
