"""Transformers' own `generate`: plain, and assisted by the same draft, with a lookahead that it adapts itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from triton_ssd.bench.measure import Job, Label, Run
from triton_ssd.bench.peers import FLOAT_DTYPES, PeerConfig
from triton_ssd.bench.peers.common import TokenPeer
from triton_ssd.bench.server import BenchServer
from triton_ssd.config.memory import available_memory, memory_needed, too_large
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.planning.devices import confine_process
from triton_ssd.engines.planning.plan import EnginePlan

_ASSISTED = "transformers-assisted"
_LOOKUP_TOKENS = 10  # what Transformers' documentation suggests


@dataclass
class TransformersPeer(TokenPeer):
    target: Any
    assistance: dict[str, Any]  # arguments of `generate`
    concurrent = False

    def run(self, job: Job) -> Run:
        torch.manual_seed(job.seed)  # before the clock starts
        return super().run(job)

    @torch.inference_mode()
    def generate(self, job: Job, prompt: list[int], end_tokens: frozenset[int], run: Run) -> None:
        """The end tokens are in the model's generation config."""
        sampling = {"do_sample": True, "temperature": job.temperature, "top_k": 0} if job.temperature else {}
        inputs = torch.tensor([prompt], device=self.target.device)
        self.target.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=job.max_tokens,
            streamer=_Streamer(run),
            **sampling,
            **self.assistance,
        )


@contextmanager
def contenders(server: BenchServer, config: PeerConfig) -> Iterator[Sequence[TransformersPeer]]:
    """They get every core that the server's two models have between them."""
    plans = server.plans
    cores = {core for plan in plans for core in plan.placement.cores.all}
    confine_process(plans[0].placement.cores.affinity(*cores))
    torch.set_num_threads(len(cores))
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    dtypes = config.dtypes or [plans[0].dtype if plans[0].dtype in FLOAT_DTYPES else Dtype.BFLOAT16]
    loaded = [contender for dtype in dtypes for contender in _in_dtype(server, config, dtype)]
    yield loaded
    for contender in loaded:  # A peer that runs after us needs the memory.
        for model in (contender.target, *contender.assistance.values()):
            if isinstance(model, torch.nn.Module):
                model.to("meta")
    torch.cuda.empty_cache()


def _in_dtype(server: BenchServer, config: PeerConfig, dtype: Dtype) -> Iterator[TransformersPeer]:
    needed = server.plans if _ASSISTED in config.names else server.plans[:1]
    plans = [replace(plan, engine=EngineName.TRANSFORMERS, dtype=dtype) for plan in needed]
    # Its KV grows with one request, and is no store of a fixed size.
    weights = [plan.with_capacity(kv_tokens=0) for plan in plans]
    if (needed_bytes := memory_needed(weights, beside=0)) > (available := available_memory()):
        raise too_large(weights, needed_bytes, available, "Free some memory, or leave Transformers out of --modes.")
    end_tokens = server.tokenizer.end_tokens
    target, *drafts = (_load(plan, sorted(end_tokens)).to(plans[0].placement.torch_device) for plan in plans)
    for draft in drafts:  # Transformers takes a differently padded vocabulary for a different tokenizer.
        draft.resize_token_embeddings(target.get_input_embeddings().num_embeddings)
    assistance = {"assistant_model": drafts[0]} if drafts else {"prompt_lookup_num_tokens": _LOOKUP_TOKENS}
    for name in config.names:
        overrides = (("dtype", str(dtype)),) if len(config.dtypes) > 1 else ()
        label = Label(name, None, overrides, str(dtype), gpus=1 if plans[0].placement.gpus else None)
        yield TransformersPeer(label, server.tokenizer, end_tokens, target, assistance if name == _ASSISTED else {})


def _load(plan: EnginePlan, end_tokens: list[int]) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(
        plan.checkpoint.folder, dtype=getattr(torch, plan.dtype), trust_remote_code=plan.checkpoint.remote_code
    )
    # Like the server, it ignores the sampling and the penalties that the checkpoint suggests.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=end_tokens or None, pad_token_id=0)
    return model


class _Streamer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._had_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._had_prompt:
            self._run.add(tokens.flatten().tolist())
        self._had_prompt = True

    def end(self) -> None:
        pass
