"""Checks that a target keeps nothing that it should not: in its KV, in a sliding window, or in a recurrent state.

A stale state often leaves the picked tokens as they are, so these compare logprobs. They sample at a temperature at
which the noise alone decides, so that rounding cannot part the two texts that they compare.
"""

from collections.abc import Iterable
from dataclasses import replace

from triton_ssd.engines.conformance.trial import TargetTrial, require, require_same_logprobs, with_wrong_token
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Outcome
from triton_ssd.speculation.paths import Tokens

_NOISE = Sampling(1e5, seed=3, logprobs=3)
_COMPARED = 3  # This many tokens are compared, since a fault may show only in the pass after the one that caused it.


def keeps_no_trace_of_rejected_branches(trial: TargetTrial, start: Tokens = ()) -> None:
    k, prompt = trial.terms.lookahead, start + trial.prompt
    accepted = (0, k // 2, 0, k - 1, k, 0)
    plain = _decode(trial, prompt, "no branches", sum(accepted) + len(accepted) + k)
    text = _text(plain)
    outcomes: list[Outcome] = []
    trial.open("a", prompt, replace(_NOISE, cache_salt="branches"))
    for right in accepted:
        ahead = text[len(_text(outcomes)) :][:k]
        paths = [with_wrong_token(trial, ahead, right)]
        if trial.engine.verifies_trees:
            paths += [with_wrong_token(trial, ahead, 0, by) for by in (-1, 2)]
        outcomes.append(trial.outcome("a", *paths))
    trial.close("a")
    _require_alike(trial, outcomes, plain, "after rejected branches")


def resumes_a_prefix_as_if_it_were_not_cached(trial: TargetTrial, start: Tokens = ()) -> list[int]:
    """Tries a next turn, the same prompt, and two that part from it. Returns how many tokens each of them reused."""
    first = start + trial.tokens(*range(40, 100))
    turn = first + _text(_decode(trial, first, "resumed", 8))
    reused = []
    for index, prompt in enumerate((turn, first, first[:-25] + trial.tokens(1), first[:-25] + trial.tokens(2))):
        resumed = _decode(trial, prompt, "resumed")
        afresh = _decode(trial, prompt, f"afresh {len(start)} {index}")
        _require_alike(trial, resumed, afresh, f"after it reused {resumed[0].cached} tokens")
        reused.append(resumed[0].cached)
    return reused


def starts_clean_in_the_memory_of_a_closed_sequence(trial: TargetTrial) -> None:
    """The prompts are short, since a state forgets."""
    runs = []
    for before in (trial.tokens(*range(50, 60)), trial.tokens(*range(60, 70))):
        _decode(trial, before, "before")
        runs.append(_decode(trial, trial.tokens(1, 2), "after"))
    _require_alike(trial, runs[0], runs[1], "depending on the sequence before")


def keeps_nothing_stale_past_its_window(trial: TargetTrial) -> None:
    """The other checks may not fill a real model's sliding window."""
    if (lookback := trial.engine.usage().lookback) > len(trial.prompt):
        keeps_no_trace_of_rejected_branches(trial, trial.long_prompt(lookback))
        resumes_a_prefix_as_if_it_were_not_cached(trial, trial.long_prompt(lookback))


def _decode(trial: TargetTrial, prompt: Tokens, salt: str, count: int = _COMPARED) -> list[Outcome]:
    return trial.outcomes(prompt, count, replace(_NOISE, cache_salt=salt))


def _text(outcomes: Iterable[Outcome]) -> Tokens:
    return tuple(token for outcome in outcomes for token in outcome.tokens)


def _require_alike(trial: TargetTrial, outcomes: list[Outcome], others: list[Outcome], when: str) -> None:
    own = [entry for outcome in outcomes for entry in outcome.logprobs]
    expected = [entry for outcome in others for entry in outcome.logprobs]
    require(own, "it gave no logprobs")
    for entry, other in zip(own, expected, strict=False):
        require_same_logprobs(trial, entry, other, when)
