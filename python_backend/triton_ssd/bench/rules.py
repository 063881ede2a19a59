"""Tokens per round and hit rate under each acceptance rule: `python -m triton_ssd.bench.rules [PROMPTS.jsonl ...]`.

Texts differ far more than rules do, so all rules are scored on the same ones. That is exact, since every rule gives
the target's distribution: the target writes a text first, and the draft's draws are then conditioned on it.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from triton_ssd.bench.prompt_files import from_user
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.checkpoints.hub import download
from triton_ssd.deploy.plans import plan_draft, plan_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.decoder import Decoder, Query
from triton_ssd.engines.loading import load_decoder
from triton_ssd.sampling.acceptance import Draw, accept
from triton_ssd.sampling.rejection import keep_or_replace, target_chances
from triton_ssd.sampling.rules import Drafted, rule_for
from triton_ssd.sampling.sampler import Logits, pick_token
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.speculation.controls import DEFAULT_BRANCHES, DEFAULT_LOOKAHEAD
from triton_ssd.speculation.messages import Mode, Proposal, Tokens
from triton_ssd.speculation.prediction import Calibration, guess_outcomes
from triton_ssd.speculation.tactic import Tactic
from triton_ssd.text.tokenizer import Tokenizer

TEMPERATURES = (0.7, 1.0)
RULES = ((Acceptance.SHARED_NOISE, 1.0), *((Acceptance.REJECTION, saguaro_c) for saguaro_c in (1.0, 0.5, 0.2)))
TACTIC = Tactic(Mode.SSD, DEFAULT_LOOKAHEAD, branches=DEFAULT_BRANCHES)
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
        rows = target.logits([Query(context, ()) for _, context in writing], borrow=True)
        for (text, context), (logits,) in zip(writing.copy(), rows, strict=True):
            text.output.append(_sample(logits, text.sampling, len(context.tokens)))
            context.commit((text.output[-1].token,))
            if len(text.output) == length or context.tokens[-1] in ends:
                context.close()
                writing = [each for each in writing if each[0] is not text]
    return texts


def _sample(logits: Logits, sampling: Sampling, position: int) -> Draw:
    token, chances = pick_token(logits, sampling, position), target_chances(logits, sampling)
    assert token is not None
    return Draw(token, {each: chances[each] for each in [*np.flatnonzero(chances > _NEGLIGIBLE).tolist(), token]})


@dataclass
class _Replay:
    """The rounds along one text. A branch is as good as a redraft, so none is drafted."""

    sampling: Sampling
    context: Any
    rest: list[Draw]
    steps: list[Drafted] = field(default_factory=list)
    calibration: Calibration = field(default_factory=Calibration)

    @property
    def drafted(self) -> Tokens:
        return tuple(step.token for step in self.steps)

    def step(self, logits: Logits) -> None:
        start, index = len(self.context.tokens), len(self.steps)
        step = rule_for(self.sampling).draft(logits, start + index, (start,), TACTIC.top_n)
        assert step
        if step.draw and self.drafted == tuple(each.token for each in self.rest[:index]):
            # The rule is symmetric: with p and q swapped, it gives the draft's token from the target's.
            chances = np.zeros(len(logits))
            chances[list(step.draw.chances)] = list(step.draw.chances.values())
            token = keep_or_replace(chances, self.rest[index], (self.sampling.seed, start + index))
            step = Drafted(token, step.candidates)
        self.steps.append(step)

    def settle(self) -> Round:
        proposal = Proposal(self.drafted, tuple(step.candidates for step in self.steps)).cut(TACTIC.lookahead)
        outcome = accept(proposal.tokens, lambda index: self.rest[index].token)
        assert outcome
        guesses = heapq.nlargest(TACTIC.branches, guess_outcomes("", proposal, self.calibration))
        accepted, bonus = outcome
        self.calibration.learn(proposal, accepted)
        self.context.commit((*proposal.tokens[:accepted], bonus))
        self.rest, self.steps = self.rest[accepted + 1 :], []
        return Round(accepted + 1, any((guess.accepted, guess.bonus) == outcome for guess in guesses))


def replay(draft: Decoder[Any], texts: Sequence[Text], acceptance: Acceptance, saguaro_c: float) -> list[Round]:
    """Leaves out the prefill, and the last rounds, which the end of a text could cut short."""
    replays, rounds = [], []
    for prompt, sampling, (first, *rest) in texts:
        ruled = replace(sampling, acceptance=acceptance, saguaro_c=saguaro_c)
        replays.append(_Replay(ruled, draft.open((*prompt, first.token)), rest))
    while running := [each for each in replays if len(each.rest) > TACTIC.lookahead]:
        for _ in range(TACTIC.lookahead + 1):
            rows = draft.logits([Query(each.context, each.drafted) for each in running], borrow=True)
            for each, (logits,) in zip(running, rows, strict=True):
                each.step(logits)
        rounds += [each.settle() for each in running]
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
