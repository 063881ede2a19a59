"""How far each dtype moves a model from float32: `python -m benchmarks.quality MODEL [PROMPTS.jsonl ...]`.

int8 answers the prompts greedily. Every dtype then runs over that same text, and its logits are compared with those of
Transformers in float32. Rounding shows most after the shortest prompts, so prompts of three random tokens follow.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
import typer
from gguf import GGMLQuantizationType, dequantize, quantize
from transformers import AutoModelForCausalLM

from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.plans import plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Decoder, Query
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.tokenizer import Tokenizer

_SHORT_PROMPT = 3  # tokens
Q4_0 = "Q4_0"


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


def measure_quality(
    model: str, prompts: Sequence[str], max_tokens: int, dtypes: Sequence[str] = ("int8",)
) -> dict[str, dict[str, Quality]]:
    """For each dtype: over the positions of int8's greedy answers, and over those of the prompts.

    A position that prompts share, as in the chat template, counts once.
    """
    decoder, checkpoint = _load_native(model, "int8")
    tokenizer = Tokenizer(checkpoint)
    asked = [tokenizer.encode_chat(from_user(prompt)) for prompt in prompts]
    texts = [_answer(decoder, tokens, max_tokens, tokenizer.end_tokens) for tokens in asked]
    del decoder  # One model at a time is in memory.
    exact = list(map(_transformers_forward(_load_transformers(checkpoint, "float32")), texts))
    qualities = {}
    for dtype in dtypes:
        scores = list(map(_compare, map(_forward(model, checkpoint, dtype), texts), exact))
        pairs = list(zip(asked, scores, strict=True))
        answers = torch.cat([own[len(tokens) - 1 :] for tokens, own in pairs])
        prefixes = {tokens[: at + 1]: own[at] for tokens, own in pairs for at in range(len(tokens) - 1)}
        qualities[dtype] = {"answers": Quality.of(answers), "prompts": Quality.of(torch.stack([*prefixes.values()]))}
    return qualities


def measure_short_prompts(model: str, count: int, peers: Sequence[str] = ()) -> dict[str, list[Quality]]:
    """After prompts of one token, of two and of three: for int8, and for Transformers in each dtype of `peers`."""
    decoder, checkpoint = _load_native(model, "int8")
    prompts = _short_prompts(decoder.vocab_size, count)
    logits = {"int8": torch.stack([_logits(decoder, tuple(row)) for row in prompts.tolist()])}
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


def _load_native(model: str, dtype: str) -> tuple[Decoder[Any], Checkpoint]:
    plan = plan_target(Settings.parse({"target": model, "draft": "ngram", "dtype": dtype, "target_device": "cpu"}))
    checkpoint, decoder = download(plan.checkpoint), load_decoder(plan)
    torch.set_num_threads(len(plan.placement.cores.all))  # for Transformers: the decoder has left torch one
    return decoder, checkpoint


def _load_transformers(checkpoint: Checkpoint, dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=getattr(torch, dtype)).requires_grad_(False)


def _forward(model: str, checkpoint: Checkpoint, dtype: str) -> Callable[[Tokens], torch.Tensor]:
    if dtype != Q4_0:
        return partial(_logits, _load_native(model, dtype)[0])
    # llama.cpp's rounding of the layers. It rounds the head and the activations too, so this flatters it.
    rounded, kind = _load_transformers(checkpoint, "float32"), GGMLQuantizationType.Q4_0
    for weight in rounded.model.layers.parameters():
        if weight.dim() == 2:
            weight.copy_(torch.from_numpy(dequantize(quantize(weight.numpy(), kind), kind)))
    return _transformers_forward(rounded)


def _transformers_forward(model: Any) -> Callable[[Tokens], torch.Tensor]:
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


def _logits(decoder: Decoder[Any], tokens: Tokens) -> torch.Tensor:
    """The logits after each token."""
    context = decoder.open(tokens)
    (logits,) = decoder.logits([Query(context, (), len(tokens))])
    context.close()
    return torch.from_numpy(logits)


def _answer(decoder: Decoder[Any], prompt: Tokens, max_tokens: int, end_tokens: frozenset[int]) -> Tokens:
    """The prompt and its greedy answer, but for the last token of that."""
    context = decoder.open(prompt)
    for _ in range(max_tokens - 1):
        if (token := int(decoder.logits([Query(context, ())])[0].argmax())) in end_tokens:
            break
        context.commit((token,))
    context.close()
    return tuple(context.tokens)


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
    dtypes: Annotated[str, typer.Option(help=f"Also {Q4_0}.")] = "int8,int4,bfloat16",
) -> None:
    print(f"The kernels are those for {instruction_sets()[0]}.")
    texts = load_prompts(prompts or [], num_prompts)
    for dtype, parts in measure_quality(model, texts, max_tokens, dtypes.split(",")).items():
        for part, quality in parts.items():
            print(f"{dtype}, {part}: {quality}")
    if not num_short_prompts:
        return
    for dtype, qualities in measure_short_prompts(model, num_short_prompts, ["bfloat16"]).items():
        for length, quality in enumerate(qualities, start=1):
            name = dtype if dtype == "int8" else f"{dtype} in Transformers"
            print(f"{name}, prompts of length {length}: {quality}")


if __name__ == "__main__":
    typer.run(main)
