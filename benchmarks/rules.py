"""Tokens per round and hit rate under each acceptance rule: `python -m benchmarks.rules [PROMPTS.jsonl ...]`.

Texts differ far more than rules do, so all rules are scored on the same ones. That is exact, since every rule gives
the target's distribution: the target writes a text first, and the draft's draws are then conditioned on it.
The default pair drafts chains of 5, and the 8 likeliest outcomes count as hits. ± is a standard error over the rounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Decoder, Query
from triton_ssd.sampling.acceptance import Draw, Expansion, accept
from triton_ssd.sampling.rules import Rule, after_draw, draft_probs, keep_or_replace, target_probs
from triton_ssd.sampling.sampler import Logits, pick_token
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.speculation.paths import Bounds, Tokens
from triton_ssd.speculation.tree import Tree
from triton_ssd.text.chat.tokenizer import Tokenizer

TEMPERATURES = (0.7, 1.0)
RULES = ((Acceptance.SHARED_NOISE, 1.0), *((Acceptance.REJECTION, saguaro_c) for saguaro_c in (1.0, 0.5, 0.2)))
LOOKAHEAD, OUTCOMES = 5, 8  # of each chain, and the outcomes that count as predicted
_NEGLIGIBLE = 1e-7  # A text does not keep the target's probabilities below this.


class Text(NamedTuple):
    prompt: Tokens
    sampling: Sampling
    output: list[Draw]  # each token, with the target's distribution


class Round(NamedTuple):
    tokens: int
    hit: bool


def write_texts(
    target: Decoder[Any], prompts: Sequence[Tokens], samplings: Sequence[Sampling], length: int, ends: frozenset[int]
) -> list[Text]:
    texts = [Text(prompt, sampling, []) for prompt, sampling in zip(prompts, samplings, strict=True)]
    writing = [(text, target.open(text.prompt)) for text in texts]
    while writing:
        rows = target.logits([Query(context, ()) for _, context in writing])
        for (text, context), (logits,) in zip(writing.copy(), rows, strict=True):
            text.output.append(_sample(logits, text.sampling, len(context.tokens)))
            context.commit((text.output[-1].token,))
            if len(text.output) == length or context.tokens[-1] in ends:
                context.close()
                writing = [each for each in writing if each[0] is not text]
    return texts


def _sample(logits: Logits, sampling: Sampling, position: int) -> Draw:
    token, probs = pick_token(logits, sampling, position), target_probs(logits, sampling)
    assert token is not None
    return Draw(token, {each: probs[each] for each in [*np.flatnonzero(probs > _NEGLIGIBLE).tolist(), token]})


@dataclass
class _Replay:
    """The rounds along one text. Each drafts a chain afresh, which is as good as a kept one."""

    sampling: Sampling
    context: Any
    rest: list[Draw]
    drafted: Tokens = ()
    tree: Tree = field(default_factory=lambda: Tree({}))

    def step(self, logits: Logits) -> None:
        start, depth = len(self.context.tokens), len(self.drafted)
        expansion = Rule(self.sampling).draft(logits, start + depth, (start,))
        assert expansion
        if expansion.draw and self.drafted == tuple(each.token for each in self.rest[:depth]):
            # The rule is symmetric: with p and q swapped, it gives the draft's token from the target's.
            probs = np.zeros(len(logits))
            probs[list(expansion.draw.probs)] = list(expansion.draw.probs.values())
            token = keep_or_replace(probs, self.rest[depth], (self.sampling.seed, start + depth))
            expansion = Expansion(after_draw(draft_probs(logits, self.sampling)[1], token))
        self.tree = self.tree.add({self.drafted: expansion})
        self.drafted += (next(iter(expansion.candidates)),)

    def commit(self) -> Round:
        tokens = accept([self.drafted[:LOOKAHEAD]], lambda path: self.rest[len(path)].token)
        predicted = [node.path for node in islice(self.tree.frontier(Bounds(LOOKAHEAD + 1)), OUTCOMES)]
        self.context.commit(tokens)
        self.rest = self.rest[len(tokens) :]
        self.drafted = ()
        self.tree = Tree({}, self.tree.calibration.learn(self.tree.picks(tokens)))
        return Round(len(tokens), tokens in predicted)


def replay(draft: Decoder[Any], texts: Sequence[Text], acceptance: Acceptance, saguaro_c: float) -> list[Round]:
    """Leaves out the prefill, and the last rounds, which the end of a text could cut short."""
    replays, rounds = [], []
    for prompt, sampling, (first, *rest) in texts:
        ruled = replace(sampling, acceptance=acceptance, saguaro_c=saguaro_c)
        replays.append(_Replay(ruled, draft.open((*prompt, first.token)), rest))
    while running := [each for each in replays if len(each.rest) > LOOKAHEAD]:
        for _ in range(LOOKAHEAD + 1):
            rows = draft.logits([Query(each.context, each.drafted) for each in running])
            for each, (logits,) in zip(running, rows, strict=True):
                each.step(logits)
        rounds += [each.commit() for each in running]
    for each in replays:
        each.context.close()
    return rounds


def _estimate(values: Sequence[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values) / len(values) ** 0.5:.2f}"


def main(
    prompts: Annotated[list[Path] | None, typer.Argument()] = None, num_prompts: int = 12, max_tokens: int = 96
) -> None:
    settings = Settings.parse({"max_context": 2048 * num_prompts})
    target_plan, draft_plan = plan_target(settings), plan_draft(settings)
    assert draft_plan
    for plan in (target_plan, draft_plan):
        download(plan.checkpoint)
    tokenizer, target, draft = Tokenizer(target_plan.checkpoint), load_decoder(target_plan), load_decoder(draft_plan)
    asked = load_prompts(prompts or [], num_prompts)
    chats = [tokenizer.encode_chat(from_user(prompt)) for prompt in asked]
    print("| Temperature | `acceptance` | `saguaro-c` | Rounds | Tokens per round | Hit rate |\n" + "| --- " * 6 + "|")
    for temperature in TEMPERATURES:
        samplings = [Sampling(temperature, seed=seed) for seed in range(len(chats))]
        texts = write_texts(target, chats, samplings, max_tokens, tokenizer.end_tokens)
        for acceptance, saguaro_c in RULES:
            rounds = replay(draft, texts, acceptance, saguaro_c)
            figures = " | ".join(map(_estimate, zip(*rounds, strict=True)))
            print(f"| {temperature:g} | `{acceptance}` | {saguaro_c:g} | {len(rounds)} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
