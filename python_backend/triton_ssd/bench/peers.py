"""Transformers' own `generate` as a contender: plain, and assisted by the same draft."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from triton_ssd.bench.measure import Run
from triton_ssd.deploy.memory import check_memory
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.devices import confine_process
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.text.tokenizer import Tokenizer
from triton_ssd_client import Prompt


@dataclass
class TransformersContender:
    mode: str
    dtype: str
    tokenizer: Tokenizer
    target: Any
    assistant: Any = None
    lookahead: int | None = None  # Transformers adapts its own.

    def run(self, prompt: Prompt, max_tokens: int) -> Run:
        streamer = _Streamer(Run())
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.tokenizer.encode_chat(prompt)
        inputs = torch.tensor([tokens], device=self.target.device)
        self.target.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_tokens,
            assistant_model=self.assistant,
            streamer=streamer,
        )
        return streamer.run


def transformers_contenders(plans: Sequence[EnginePlan], tokenizer: Tokenizer) -> list[TransformersContender]:
    """They get every core that the server's two models have between them, and its dtype or the nearest."""
    dtype = Dtype.BFLOAT16 if plans[0].dtype == Dtype.INT8 else plans[0].dtype
    plans = [replace(plan, engine=EngineName.TRANSFORMERS, dtype=dtype) for plan in plans]
    check_memory(plans, beside=0, remedy="Free some memory, or leave Transformers out with --modes ar,sd,ssd.")
    cores = {core for plan in plans for core in plan.placement.cores.all}
    confine_process(plans[0].placement.cores.affinity(*cores))
    torch.set_num_threads(len(cores))
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    end_tokens = sorted(plans[0].checkpoint.end_tokens | tokenizer.end_tokens)
    target, *drafts = (_load(plan, end_tokens).to(plans[0].placement.torch_device) for plan in plans)
    for draft in drafts:  # Transformers takes a differently padded vocabulary for a different tokenizer.
        draft.resize_token_embeddings(target.get_input_embeddings().num_embeddings)
    assisted = [TransformersContender("transformers-assisted", dtype, tokenizer, target, draft) for draft in drafts]
    return [TransformersContender("transformers", dtype, tokenizer, target), *assisted]


def _load(plan: EnginePlan, end_tokens: list[int]) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(
        plan.checkpoint.folder, dtype=getattr(torch, plan.dtype), trust_remote_code=plan.checkpoint.remote_code
    )
    # Greedy like the server, whatever sampling and penalties the checkpoint suggests.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=end_tokens or None, pad_token_id=0)
    return model


class _Streamer:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._had_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._had_prompt:
            self.run.add(tokens.flatten().tolist())
        self._had_prompt = True

    def end(self) -> None:
        pass
