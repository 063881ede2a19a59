"""How far int8 moves a model from float32: `python -m triton_ssd.bench.quality MODEL [PROMPTS.jsonl ...]`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from transformers import AutoModelForCausalLM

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


def measure_quality(model: str, prompts: Sequence[str], max_tokens: int) -> Quality:
    """Over the positions of int8's own greedy answers, which Transformers in float32 then reads."""
    plan = plan_target(Settings.parse({"target": model, "draft": "ngram", "dtype": "int8", "target_device": "cpu"}))
    checkpoint = download(plan.checkpoint)
    decoder, tokenizer = load_decoder(plan), Tokenizer(checkpoint)
    reference: Any = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    ours, exact = [], []
    for prompt in prompts:
        tokens = tokenizer.encode_chat([{"role": "user", "content": prompt}])
        read, logits = _answer(decoder, tokens, max_tokens, checkpoint.end_tokens)
        ours.append(logits)
        with torch.inference_mode():
            exact.append(reference(torch.tensor([read])).logits[0, -len(logits) :])
    int8, float32 = torch.cat(ours).log_softmax(-1), torch.cat(exact).log_softmax(-1)
    agreement = (int8.argmax(-1) == float32.argmax(-1)).float().mean()
    return Quality(len(int8), float(agreement), float((float32.exp() * (float32 - int8)).sum(-1).mean()))


def _answer(
    decoder: Decoder[Any], prompt: Tokens, max_tokens: int, end_tokens: frozenset[int]
) -> tuple[list[int], torch.Tensor]:
    """The tokens that the decoder read, and its logits for each token of the answer."""
    context = decoder.open(prompt)
    rows: list[torch.Tensor] = []
    while len(rows) < max_tokens and not (rows and context.tokens[-1] in end_tokens):
        rows.append(torch.from_numpy(decoder.logits([Query(context, ())], borrow=True)[0][0]))
        context.commit((int(rows[-1].argmax()),))
    context.close()
    return context.tokens[:-1], torch.stack(rows)


def main(
    model: str,
    prompts: Annotated[list[Path] | None, typer.Argument()] = None,
    num_prompts: int = 18,
    max_tokens: int = 64,
) -> None:
    quality = measure_quality(model, load_prompts(prompts or [], num_prompts), max_tokens)
    print(
        f"{instruction_sets()[0]}, {quality.positions} positions: "
        f"top-1 agreement {quality.top1_agreement:.1%}, mean KL {quality.mean_kl:.4f}"
    )


if __name__ == "__main__":
    typer.run(main)
