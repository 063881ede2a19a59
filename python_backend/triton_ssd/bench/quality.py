"""How far int8 moves a model from float32: `python -m triton_ssd.bench.quality MODEL [PROMPTS.jsonl ...]`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from transformers import AutoModelForCausalLM

from triton_ssd.bench.prompt_files import from_user
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.checkpoints.hub import download
from triton_ssd.deploy.plans import plan_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.decoder import Decoder, Query
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.native.cpu import instruction_sets
from triton_ssd.speculation.messages import Tokens
from triton_ssd.text.tokenizer import Tokenizer


class Quality(NamedTuple):
    positions: int
    top1_agreement: float
    mean_kl: float  # of int8 from float32, in nats


def measure_quality(model: str, prompts: Sequence[str], max_tokens: int) -> dict[str, Quality]:
    """Over the positions of int8's own greedy answers, and over those of the prompts.

    A position that prompts share, as in the chat template, counts once. The very first stands apart: it carries
    huge activations that cancel in the last layers, so any rounding moves its logits far.
    """
    plan = plan_target(Settings.parse({"target": model, "draft": "ngram", "dtype": "int8", "target_device": "cpu"}))
    checkpoint = download(plan.checkpoint)
    decoder, tokenizer = load_decoder(plan), Tokenizer(checkpoint)
    reference: Any = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    torch.set_num_threads(len(plan.placement.cores.all))
    parts: dict[str, list[torch.Tensor]] = {"answers": [], "prompts": [], "first token": []}
    seen: set[Tokens] = set()
    for prompt in prompts:
        tokens = tokenizer.encode_chat(from_user(prompt))
        read, logits = _answer(decoder, tokens, max_tokens, tokenizer.end_tokens)
        with torch.inference_mode():
            scores = _compare(logits, reference(torch.tensor([read])).logits[0])
        for position in range(len(tokens) - 1):
            if tokens[: position + 1] not in seen:
                seen.add(tokens[: position + 1])
                parts["prompts" if position else "first token"].append(scores[position : position + 1])
        parts["answers"].append(scores[len(tokens) - 1 :])
    pooled = {name: torch.cat(scores) for name, scores in parts.items()}
    return {name: Quality(len(scores), *scores.mean(0).tolist()) for name, scores in pooled.items()}


def _answer(
    decoder: Decoder[Any], prompt: Tokens, max_tokens: int, end_tokens: frozenset[int]
) -> tuple[list[int], torch.Tensor]:
    """The tokens that the decoder read, and its logits after each."""
    context = decoder.open(prompt)
    rows = decoder.logits([Query(context, (), len(prompt))], borrow=True)
    while len(rows) < max_tokens and (token := int(rows[-1][-1].argmax())) not in end_tokens:
        context.commit((token,))
        rows += decoder.logits([Query(context, ())], borrow=True)
    context.close()
    return context.tokens, torch.cat(list(map(torch.from_numpy, rows)))


def _compare(logits: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """[position, whether the top tokens agree and the KL divergence]."""
    logits, exact = logits.log_softmax(-1), exact.log_softmax(-1)
    return torch.stack([logits.argmax(-1) == exact.argmax(-1), (exact.exp() * (exact - logits)).sum(-1)], dim=1)


def main(
    model: str,
    prompts: Annotated[list[Path] | None, typer.Argument()] = None,
    num_prompts: int = 18,
    max_tokens: int = 64,
) -> None:
    for part, quality in measure_quality(model, load_prompts(prompts or [], num_prompts), max_tokens).items():
        print(
            f"{instruction_sets()[0]}, {quality.positions} positions of {part}: "
            f"top-1 agreement {quality.top1_agreement:.1%}, mean KL {quality.mean_kl:.4f}"
        )


if __name__ == "__main__":
    typer.run(main)
