"""What a `TargetEngine` must do."""

import math
from itertools import pairwise

import numpy as np

from triton_ssd.engines.conformance import stale
from triton_ssd.engines.conformance.trial import (
    FLOAT_ERROR,
    GREEDY,
    Check,
    NonconformanceError,
    TargetTrial,
    TooSmallError,
    all_processors,
    cold,
    gives_the_memory_of_a_closed_sequence_back,
    prefill_chunk,
    require,
    require_same_logprobs,
    varied_samplings,
    with_wrong_token,
)
from triton_ssd.engines.interface import Prefilling
from triton_ssd.engines.planning.devices import other_model
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.sampler import pick_token
from triton_ssd.sampling.settings import MAX_BIAS, MAX_LOGPROBS, ProcessorSettings, Sampling
from triton_ssd.speculation.messages import Logprobs, Outcome
from triton_ssd.speculation.paths import Tokens


def rejects_at_every_place_and_goes_on_as_if_never_asked(trial: TargetTrial) -> None:
    k = trial.terms.lookahead
    places = (*range(k + 1), 0, k)  # At k, no token of the proposal is wrong.
    for sampling in varied_samplings(trial, trial.prompt):
        text = trial.plain(trial.prompt, sum(places) + len(places), sampling)
        said: Tokens = ()
        trial.open("a", trial.prompt, sampling)
        for wrong in places:
            if said != text[: len(said)]:  # After a near-tie, every further proposal would be rejected at its start.
                text = said + trial.plain(trial.prompt + said, len(text) - len(said), sampling)
                trial.close_all()
                trial.open("a", trial.prompt + said, sampling)
            proposal = with_wrong_token(trial, text[len(said) :][:k], wrong)
            with other_model(idle=wrong % 2 == 0):  # This may change the number of threads.
                said += trial.outcome("a", proposal).tokens
        trial.close("a")
        trial.expect(trial.prompt, said, sampling)


def walks_a_tree_by_its_own_picks(trial: TargetTrial) -> None:
    """Wrong branches leave the text at every depth, on both sides of it, and some go on with its very tokens."""
    if not trial.engine.verifies_trees:
        return
    k = trial.terms.lookahead
    for sampling in varied_samplings(trial, trial.prompt):
        text = trial.plain(trial.prompt, 3 * k + 3, sampling)
        said: Tokens = ()
        trial.open("a", trial.prompt, sampling)
        for right in (k, 0, k // 2):
            ahead = text[len(said) :][:k]
            wrong = [with_wrong_token(trial, ahead[: at + 2], at, by) for at in range(k) for by in (-1, 1)]
            said += trial.outcome("a", ahead[:right], *wrong).tokens
        trial.close("a")
        trial.expect(trial.prompt, said, sampling)


def keeps_sequences_apart_as_they_join_and_leave_a_batch(trial: TargetTrial) -> None:
    k = trial.terms.lookahead
    prompts = {"a": trial.prompt, "b": trial.tokens(7), "c": trial.prompt * 5}
    samplings = {"a": GREEDY, "b": Sampling(1.0, seed=1), "c": Sampling(1.0, seed=2)}
    texts = {name: trial.plain(prompts[name], 3 * k + 1, samplings[name]) for name in prompts}
    said: dict[str, Tokens] = dict.fromkeys(prompts, ())
    batches = ["", "a", "ab", "abc", "cab", "bc", "c"]
    for round_, (before, names) in enumerate(pairwise(batches)):
        for name in set(before) - set(names):
            trial.close(name)
        for name in set(names) - set(before):
            trial.open(name, prompts[name], samplings[name])
        drafted = {name: texts[name][len(said[name]) :][: (round_ + at) % (k + 1)] for at, name in enumerate(names)}
        for name, result in trial.verify(drafted).items():
            said[name] += trial.committed(result, drafted[name])
    for name in prompts:
        trial.expect(prompts[name], said[name], samplings[name])


def resumes_a_closed_sequence_by_recompute(trial: TargetTrial) -> None:
    for sampling in varied_samplings(trial, trial.prompt):
        start = trial.plain(trial.prompt, 12, sampling)[:5]
        trial.expect(trial.prompt, start + trial.decode(trial.prompt + start, 7, sampling), sampling)


def reports_the_models_own_logprobs_for_every_token(trial: TargetTrial) -> None:
    k, bare = trial.terms.lookahead, Sampling(logprobs=3)
    sampling = Sampling(0.7, top_k=5, seed=1, processors=all_processors(trial, trial.prompt), logprobs=3)
    proposal = with_wrong_token(trial, trial.plain(trial.prompt, k, sampling), k - 1)
    trial.open("a", trial.prompt, sampling)
    outcome = trial.outcome("a", proposal)
    said = outcome.tokens
    for index, entry in enumerate(_logprobs(outcome, 3)):
        (own,) = _logprobs(trial.outcomes(trial.prompt + said[:index], 1, bare)[0], 3)
        require_same_logprobs(trial, entry, own, "with a proposal and sampling settings")
        # A picked token that is not listed must be no likelier than the last one that is.
        listed = dict(entry.top).get(said[index], min(entry.picked, entry.top[-1][1]))
        require(abs(entry.picked - listed) <= FLOAT_ERROR, f"the picked token's {entry.picked} is not in {entry.top}")


def samples_by_the_shared_noise_within_the_cuts(trial: TargetTrial) -> None:
    """Each token is picked again here, from the logprobs of its very row."""
    sampling = Sampling(1.5, top_k=8, top_p=0.9, seed=3, min_p=0.1, logprobs=min(MAX_LOGPROBS, trial.terms.vocab_size))
    for position, outcome in enumerate(trial.outcomes(trial.prompt, 12, sampling), len(trial.prompt)):
        top = dict(_logprobs(outcome, sampling.logprobs or 0)[0].top)
        row = np.full(trial.terms.vocab_size, -np.inf)
        row[list(top)] = list(top.values())
        expected = pick_token(row, sampling, position) or 0
        # 16-bit logits are often equal, and a cut may fall on either side of equals.
        equals = any([*top.values()].count(row[token]) > 1 for token in (expected, outcome.bonus))
        require(
            outcome.bonus == expected or (equals and trial.terms.rounding),
            f"it sampled token {outcome.bonus} at position {position}, where its logprobs give {expected}",
        )


def bans_a_bad_word_wherever_it_starts(trial: TargetTrial) -> None:
    """The bias makes any model repeat one token, and the ban breaks that off at every third."""
    (liked,) = trial.tokens(4)
    sampling = Sampling(processors=ProcessorSettings(logit_bias=((liked, MAX_BIAS),), bad_words=((liked,) * 3,)))
    trial.open("a", trial.prompt, sampling)
    said: Tokens = ()
    for length in (3, 0, 2, 1, 1, 0, 0, 1):  # The word starts among drafted tokens, committed ones, and both.
        proposal = (liked,) * min(length, trial.terms.lookahead)
        said += trial.outcome("a", proposal).tokens
    require(
        all((token == liked) == (index % 3 < 2) for index, token in enumerate(said)),
        f"it said {said} with a bias for {liked} and a ban on three of those in a row",
    )


def prefills_a_long_prompt_in_chunks_while_the_others_go_on(trial: TargetTrial, length: int = 0) -> list[int]:
    """Returns how many tokens a running, the long and a short sequence got."""
    if prefill_chunk(trial) < 8:  # The running sequence would outgrow its room.
        raise TooSmallError("it takes a prefill chunk of 8 tokens")
    long = trial.long_prompt(length or prefill_chunk(trial) + len(trial.prompt))
    prompts, sampling = {"running": trial.prompt, "long": long, "short": trial.tokens(1, 2, 3)}, cold("long")
    trial.open("running", trial.prompt, sampling)
    said: dict[str, Tokens] = {"running": (trial.outcome("running").bonus,), "long": (), "short": ()}
    for name in ("long", "short"):
        trial.open(name, prompts[name], sampling)
    for round_ in range(32):
        results = trial.verify(dict.fromkeys(prompts, ()))
        if not trial.terms.own_loop:
            if round_ == 0:
                require(results["long"] == Prefilling(), f"it prefilled {len(long)} tokens in one round")
            require(results["running"] != Prefilling(), "a running sequence had to wait for another's prompt")
        said = {name: said[name] + trial.committed(results[name]) for name in prompts}
        if len(said["long"]) == 3:
            break
    require(all(said.values()), f"it had not prefilled {len(long)} tokens after 32 rounds")
    for name in prompts:
        trial.expect(prompts[name], said[name])
    return [len(tokens) for tokens in said.values()]


def reuses_a_first_turn_only_under_the_same_salt(trial: TargetTrial) -> int:
    """Returns how many tokens it reused. An engine need not reuse any."""
    first = trial.prompt * 3
    first += trial.decode(first, 20, cold("one user"))
    second = first + trial.prompt
    own, other = (trial.outcomes(second, 1, cold(salt))[0] for salt in ("one user", "another user"))
    require(own.cached <= len(first), f"it reused {own.cached} tokens of a first turn of {len(first)}")
    require(not other.cached, f"it reused {other.cached} tokens under another cache salt")
    for outcome in (own, other):
        trial.expect(second, (outcome.bonus,))
    return own.cached


def fails_only_the_sequence_whose_row_allows_no_token(trial: TargetTrial) -> None:
    banned = tuple((token,) for token in range(trial.terms.vocab_size))
    trial.open("a", trial.prompt, Sampling(processors=ProcessorSettings(bad_words=banned)))
    trial.open("b", trial.prompt)
    said: Tokens = ()
    for _ in trial.patience:
        results = trial.verify({"a": (), "b": ()})
        said += trial.committed(results["b"])
        if results["a"] != Prefilling():
            break
    require(isinstance(results["a"], GenerationError), f"with every token banned, it answered {results['a']}")
    trial.close("a")
    trial.expect(trial.prompt, (*said, trial.outcome("b").bonus))


def rejects_a_drafted_token_that_it_has_no_row_for(trial: TargetTrial) -> None:
    k, unknown = trial.terms.lookahead, trial.terms.vocab_size
    proposal = (*trial.plain(trial.prompt, min(1, k - 1)), unknown, *trial.tokens(3))[:k]
    trial.open("a", trial.prompt)
    said = trial.outcome("a", proposal).tokens
    require(unknown not in said, f"it accepted token {unknown}, which is outside its vocabulary")
    trial.expect(trial.prompt, said)


def refuses_a_sequence_that_it_cannot_hold(trial: TargetTrial) -> None:
    too_long = trial.terms.capacity.context + 1
    for prompt, max_length in (((trial.terms.vocab_size,), 5), ((-1,), 5), (trial.prompt, too_long)):
        try:
            trial.engine.open("a", prompt, GREEDY, max_length)
        except GenerationError:
            continue
        trial.engine.close("a")
        raise NonconformanceError(f"it opened a sequence of up to {max_length} tokens that starts with {prompt[0]}")


def fills_its_memory_twice_over(trial: TargetTrial) -> None:
    capacity = trial.terms.capacity
    prompt = trial.tokens(*range(capacity.context - 1))
    for salt in range(2 * capacity.kv_tokens // capacity.context):
        trial.expect(prompt, trial.decode(prompt, 1, cold(str(salt))))
    gives_the_memory_of_a_closed_sequence_back(trial)


TARGET_CHECKS = (
    Check(rejects_at_every_place_and_goes_on_as_if_never_asked),
    Check(walks_a_tree_by_its_own_picks),
    Check(keeps_sequences_apart_as_they_join_and_leave_a_batch),
    Check(resumes_a_closed_sequence_by_recompute),
    Check(reports_the_models_own_logprobs_for_every_token),
    Check(samples_by_the_shared_noise_within_the_cuts),
    Check(bans_a_bad_word_wherever_it_starts),
    Check(prefills_a_long_prompt_in_chunks_while_the_others_go_on),
    Check(reuses_a_first_turn_only_under_the_same_salt),
    Check(stale.keeps_no_trace_of_rejected_branches),
    Check(stale.resumes_a_prefix_as_if_it_were_not_cached),
    Check(stale.starts_clean_in_the_memory_of_a_closed_sequence),
    Check(stale.keeps_nothing_stale_past_its_window, slow=True),
    Check(fails_only_the_sequence_whose_row_allows_no_token),
    Check(gives_the_memory_of_a_closed_sequence_back),
    Check(fills_its_memory_twice_over, slow=True),
    # These come last: an unknown token that reaches a GPU spoils every later call.
    Check(rejects_a_drafted_token_that_it_has_no_row_for),
    Check(refuses_a_sequence_that_it_cannot_hold),
)


def _logprobs(outcome: Outcome, top: int) -> tuple[Logprobs, ...]:
    entries = outcome.logprobs
    require(len(entries) == outcome.accepted + 1, f"it gave {len(entries)} logprobs for {outcome.accepted + 1} tokens")
    for entry in entries:
        values = [value for _, value in entry.top]
        ranked = len(values) == top and values == sorted(values, reverse=True)
        require(ranked and sum(map(math.exp, values)) <= 1 + FLOAT_ERROR, f"{values} are not the top {top} logprobs")
    return entries
