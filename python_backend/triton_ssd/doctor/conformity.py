"""Runs the conformance checks on one real engine, in this process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from triton_ssd.doctor.findings import REPORT_IT, Finding, Status, failure
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.conformance import stale, target
from triton_ssd.engines.conformance.draft import DRAFT_CHECKS
from triton_ssd.engines.conformance.target import TARGET_CHECKS
from triton_ssd.engines.conformance.trial import (
    Check,
    DraftTrial,
    NonconformanceError,
    TargetTrial,
    Terms,
    TooSmallError,
    Trial,
)
from triton_ssd.engines.interface import Engine
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.text.chat.tokenizer import Tokenizer

# How far apart two logits may be and still change places in a pass of another shape. Logits reach about 32, where
# a bfloat16 has steps of 0.25, and each of the two may be a step off.
_ROUNDING = {Dtype.FLOAT32: 0.002, Dtype.FLOAT16: 0.0625, Dtype.BFLOAT16: 0.5}
_MOST_NEAR_TIES = 0.15  # of the compared tokens: between the 5% seen in bfloat16 and the 22% of random logits
_COPIED_TOKENS = 8

_WORKAROUNDS: dict[object, str] = {
    target.rejects_at_every_place_and_goes_on_as_if_never_asked: "serve with --mode ar",
    target.keeps_sequences_apart_as_they_join_and_leave_a_batch: "serve with --max-sequences 1",
    target.reports_the_models_own_logprobs_for_every_token: "ask for logprobs only in mode ar",
    target.samples_by_the_shared_noise_within_the_cuts: "send only greedy requests",
    target.bans_a_bad_word_wherever_it_starts: "do not rely on bad_words or logit_bias",
    target.prefills_a_long_prompt_in_chunks_while_the_others_go_on: "raise --prefill-chunk to --max-context",
    target.reuses_a_first_turn_only_under_the_same_salt: "do not rely on cache_salt to keep users apart",
    stale.keeps_no_trace_of_rejected_branches: "serve with --mode ar",
    stale.resumes_a_prefix_as_if_it_were_not_cached: "give each request a cache_salt of its own",
    target.fails_only_the_sequence_whose_row_allows_no_token: "serve with --max-sequences 1",
}


def rounding(plan: EnginePlan) -> float:
    return 0.0 if plan.is_exact else _ROUNDING[plan.dtype]


@dataclass(frozen=True)
class ModelUnderTest:
    """One model, as `serve` would run it."""

    role: str  # "target" or "draft"
    plan: EnginePlan
    load: Callable[[EnginePlan], Engine]
    timeout: int  # seconds for one call
    thorough: bool = False

    def remedy(self, check: Check | None = None) -> str:
        other = self.plan.capabilities.alternative
        workaround = _WORKAROUNDS.get(check.function) if check else None
        if self.role == "draft":
            workaround = "serve with --draft ngram"
        ways = filter(None, (workaround, f"try --{self.role}-engine {other} or another --dtype"))
        return f"{REPORT_IT} Meanwhile, {', or '.join(ways)}."

    def with_alternative(self, finding: Finding) -> Finding:
        flag = f"--{self.role}-engine {self.plan.capabilities.alternative}"
        return finding if flag in finding.remedy else replace(finding, remedy=f"{finding.remedy} Or try {flag}.")

    def trial(self, engine: Any, on_call: Callable[[], None] = lambda: None) -> Trial[Any]:
        plan = self.plan
        terms = Terms(
            plan.checkpoint.vocab_size or Tokenizer(plan.checkpoint).size,
            replace(plan.capacity, context=plan.max_context),
            min(Terms.lookahead, plan.capacity.lookahead),
            rounding(plan),
            own_loop=plan.capabilities.own_loop,
        )
        return (TargetTrial if self.role == "target" else DraftTrial)(engine, terms, on_call)


def run_checks(model: ModelUnderTest, trial: Trial[Any], on_check: Callable[[str], None]) -> Iterator[Finding]:
    """Ends at the first error other than a wrong answer, since the engine may then be in any state."""
    for check in (_COPYING, *(TARGET_CHECKS if model.role == "target" else DRAFT_CHECKS)):
        on_check(check.name)
        try:
            yield _run(check, model, trial)
        except Exception as error:
            yield failure(check.name, error, model.remedy(check))
            yield Finding(Status.SKIPPED, "the further checks", "the engine may be in any state")
            return
    if trial.terms.rounding and trial.compared:
        yield _near_ties(model, trial)


def _run(check: Check, model: ModelUnderTest, trial: Trial[Any]) -> Finding:
    if check.slow and not model.thorough:
        return Finding(Status.SKIPPED, check.name, "it is slow, and runs with --thorough")
    try:
        check(trial)
    except TooSmallError as error:
        return Finding(Status.SKIPPED, check.name, str(error))
    except NonconformanceError as error:
        if check is _COPYING:
            remedy = "Unless the model is untrained, download it again, or compare its answers on another engine."
            return Finding(Status.WARNING, check.name, str(error), remedy)
        return Finding(Status.FAILED, check.name, str(error), model.remedy(check))
    return Finding(Status.OK, check.name)


def _near_ties(model: ModelUnderTest, trial: Trial[Any]) -> Finding:
    """A single near-tie may be rounding. Many of them show a fault that is too small to see in any one."""
    detail = (
        f"{trial.near_ties} of {trial.compared} tokens differed from plain decoding, "
        f"by logits within {trial.terms.rounding:g}"
    )
    if trial.near_ties > _MOST_NEAR_TIES * trial.compared:
        return Finding(Status.FAILED, "near-ties", f"{detail}: too many for rounding", model.remedy())
    return Finding(Status.OK, "near-ties", detail)


def copies_a_repeated_pattern(trial: Trial[Any]) -> None:
    """Any trained model does. The other checks compare an engine with itself, and so cannot see damaged weights."""
    answer = trial.plain(trial.prompt * 3, _COPIED_TOKENS)
    copied = sum(token == expected for token, expected in zip(answer, trial.prompt, strict=False))
    if copied < _COPIED_TOKENS / 2:
        raise NonconformanceError(f"it got {copied} of {_COPIED_TOKENS} tokens right")


_COPYING = Check(copies_a_repeated_pattern)
