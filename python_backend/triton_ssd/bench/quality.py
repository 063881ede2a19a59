"""How far int8 moves a model from float32: `python -m triton_ssd.bench.quality MODEL [PROMPTS.jsonl ...]`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM

from triton_ssd.bench.prompt_files import from_user
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download
from triton_ssd.deploy.plans import plan_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.decoder import Decoder, Query
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.native.cpu import instruction_sets
from triton_ssd.speculation.messages import Tokens
from triton_ssd.text.tokenizer import Tokenizer

_SHORT_PROMPT = 3  # tokens


class Quality(NamedTuple):
    positions: int
    top1_agreement: float
    mean_kl: float  # from float32, in nats
    max_kl: float
    worst_odds: float  # how many times likelier float32 finds its own top token than the one picked, at most

    @classmethod
    def of(cls, scores: torch.Tensor) -> Self:
        kl, log_odds = scores.T
        agreement = (log_odds == 0).float().mean()
        return cls(len(scores), *map(float, (agreement, kl.mean(), kl.max(), log_odds.max().exp())))

    def __str__(self) -> str:
        return (
            f"{self.positions} positions, top-1 agreement {self.top1_agreement:.1%}, mean KL {self.mean_kl:.4f}, "
            f"largest KL {self.max_kl:.2f}, worst odds {self.worst_odds:.3g}"
        )


def measure_quality(model: str, prompts: Sequence[str], max_tokens: int) -> dict[str, Quality]:
    """Over the positions of int8's own greedy answers, and over those of the prompts.

    A position that prompts share, as in the chat template, counts once.
    """
    decoder, checkpoint = _load_int8(model)
    tokenizer, reference = Tokenizer(checkpoint), _load_transformers(checkpoint, "float32")
    parts: dict[str, list[torch.Tensor]] = {"answers": [], "prompts": []}
    seen: set[Tokens] = set()
    for prompt in prompts:
        tokens = tokenizer.encode_chat(from_user(prompt))
        read, logits = _answer(decoder, tokens, max_tokens, tokenizer.end_tokens)
        scores = _compare(logits, reference(torch.tensor([read])).logits[0])
        for position in range(len(tokens) - 1):
            if tokens[: position + 1] not in seen:
                seen.add(tokens[: position + 1])
                parts["prompts"].append(scores[position : position + 1])
        parts["answers"].append(scores[len(tokens) - 1 :])
    return {name: Quality.of(torch.cat(scores)) for name, scores in parts.items()}


def measure_short_prompts(model: str, count: int, peers: Sequence[str] = ()) -> dict[str, list[Quality]]:
    """After prompts of one token, of two and of three: for int8, and for Transformers in each dtype of `peers`."""
    decoder, checkpoint = _load_int8(model)
    prompts = _short_prompts(decoder.vocab_size, count)
    logits = {"int8": torch.stack([_answer(decoder, tuple(row), 1, frozenset())[1] for row in prompts.tolist()])}
    del decoder  # One model at a time is in memory.
    logits |= {dtype: _load_transformers(checkpoint, dtype)(prompts).logits for dtype in (*peers, "float32")}
    exact = logits.pop("float32")
    return {
        dtype: [Quality.of(_compare(rows[:, position], exact[:, position])) for position in range(_SHORT_PROMPT)]
        for dtype, rows in logits.items()
    }


def _short_prompts(vocab_size: int, count: int) -> torch.Tensor:
    """[prompt, position]. The first tokens differ, and favour low ids: special tokens, signs and common words."""
    random, odds = np.random.default_rng(0), 1 / np.arange(1, vocab_size + 1)
    firsts = random.choice(vocab_size, count, replace=False, p=odds / odds.sum())
    prompts = np.stack([firsts, *(random.permutation(firsts) for _ in range(1, _SHORT_PROMPT))], axis=1)
    prompts[::4] = prompts[::4, :1]  # A repeated first token is an attention sink again.
    return torch.from_numpy(prompts)


def _load_int8(model: str) -> tuple[Decoder[Any], Checkpoint]:
    plan = plan_target(Settings.parse({"target": model, "draft": "ngram", "dtype": "int8", "target_device": "cpu"}))
    checkpoint, decoder = download(plan.checkpoint), load_decoder(plan)
    torch.set_num_threads(len(plan.placement.cores.all))  # for Transformers: the decoder has left torch one
    return decoder, checkpoint


def _load_transformers(checkpoint: Checkpoint, dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=getattr(torch, dtype)).requires_grad_(False)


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
    """[position, the KL divergence and the log of the exact odds against the top token of `logits`]."""
    logits, exact = logits.float().log_softmax(-1), exact.log_softmax(-1)
    picked = exact[torch.arange(len(exact)), logits.argmax(-1)]
    return torch.stack([(exact.exp() * (exact - logits)).sum(-1), exact.amax(-1) - picked], dim=1)


def main(
    model: str,
    prompts: Annotated[list[Path] | None, typer.Argument()] = None,
    num_prompts: int = 18,
    max_tokens: int = 64,
    num_short_prompts: int = 300,
) -> None:
    print(f"The int8 kernels are those for {instruction_sets()[0]}.")
    for part, quality in measure_quality(model, load_prompts(prompts or [], num_prompts), max_tokens).items():
        print(f"int8, {part}: {quality}")
    for dtype, qualities in measure_short_prompts(model, num_short_prompts, ["bfloat16"]).items():
        for length, quality in enumerate(qualities, start=1):
            print(f"{dtype}, prompts of length {length}: {quality}")


if __name__ == "__main__":
    typer.run(main)
