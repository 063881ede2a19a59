"""What a `DraftEngine` must do."""

from itertools import product

from triton_ssd.engines.conformance.common import (
    FLOAT_ERROR,
    Check,
    cold,
    gives_the_memory_of_a_closed_sequence_back,
    prefill_chunk,
    varied_samplings,
)
from triton_ssd.engines.conformance.trial import (
    GREEDY,
    DraftTrial,
    NonconformanceError,
    everything,
    require,
)
from triton_ssd.engines.interface import Advice
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Candidates, Stem


def drafts_each_branch_as_the_model_would_go_on(trial: DraftTrial) -> None:
    prompts = {"a": trial.prompt, "b": trial.tokens(5)}
    shapes = [("a", (), 5), ("a", (1, 2, 3), 5), ("b", (9,), 2), ("a", (1, 2, 4), 3), ("a", (1,), 5), ("b", (), 3)]
    stems = [Stem(name, trial.tokens(*stem), min(steps, trial.terms.lookahead + 1)) for name, stem, steps in shapes]
    stems.append(stems[4])
    for first, second in zip(varied_samplings(trial, prompts["a"]), varied_samplings(trial, prompts["b"]), strict=True):
        samplings = {"a": first, "b": second}
        for name, prompt in prompts.items():
            trial.open(name, prompt, samplings[name])
        proposals = [*trial.propose(stems), *trial.propose(stems)]  # Drafting leaves the sequences as they were.
        trial.close_all()
        for stem, proposal in zip(stems * 2, proposals, strict=True):
            trial.expect(prompts[stem.sequence] + stem.tokens, proposal.tokens, samplings[stem.sequence])


def follows_whichever_tokens_are_settled(trial: DraftTrial) -> None:
    k = trial.terms.lookahead
    line_and_tree: list[list[tuple[int, ...]]] = [[(1, 2, 3)], [(1, 2, 3), (1, 4), ()]]
    for stems, numbers in product(line_and_tree, [(1, 2, 3), (1, 2), (1, 8), (9, 9, 9, 9), ()]):
        trial.open("a", trial.prompt)
        trial.propose([Stem("a", trial.tokens(*stem), k) for stem in stems])
        trial.engine.extend("a", settled := trial.tokens(*numbers))
        (proposal,) = trial.propose([Stem("a", (), k)])
        trial.close("a")
        trial.expect(trial.prompt + settled, proposal.tokens)


def samples_by_the_shared_noise(trial: DraftTrial) -> None:
    """At this temperature the noise alone decides. A draft with other noise than the target's is always rejected."""
    sampling = Sampling(1e5, seed=3)
    trial.open("a", trial.prompt, sampling)
    (proposal,) = trial.propose([Stem("a", (), trial.terms.lookahead)])
    for position, token in enumerate(proposal.tokens, len(trial.prompt)):
        noise = gumbel_noise(sampling.seed, position, trial.terms.vocab_size)
        problem = f"it sampled token {token} at position {position}, where the noise gives {noise.argmax()}"
        require(noise[token] >= noise.max() - 0.01, problem)


def ranks_candidates_at_every_step(trial: DraftTrial) -> tuple[Candidates, ...]:
    k = trial.terms.lookahead
    trial.open("a", trial.prompt)
    ranked, bare = trial.propose([Stem("a", (), k, top_n=3), Stem("a", trial.tokens(1), k)])
    require(not bare.candidates, "it ranked candidates for a stem that asks for none")
    require(len(ranked.candidates) == k, f"it ranked candidates for {len(ranked.candidates)} of {k} steps")
    for token, candidates in zip(ranked.tokens, ranked.candidates, strict=True):
        # A real model can be too sure of one token to rank others, or have equals.
        sound = len(candidates) <= 4 and 0 < sum(candidates.values()) <= 1 + FLOAT_ERROR
        require(sound and candidates.get(token) == max(candidates.values()), f"it drafted {token} from {candidates}")
    return ranked.candidates


def finishes_a_wanted_stem_when_the_others_are_dropped(trial: DraftTrial) -> None:
    k, advice = trial.terms.lookahead, iter([everything()] * 2)
    stems = [Stem("a", trial.tokens(number), k) for number in (1, 2)]
    trial.open("a", trial.prompt)
    if trial.may_be_reading:
        trial.propose([Stem("a", (), 1)])
    _, kept = trial.draft(stems, lambda: next(advice, Advice({1}, borrow=True)))
    require(len(kept.tokens) == k, f"it drafted {len(kept.tokens)} of the {k} tokens that were still wanted")
    trial.expect(trial.prompt + stems[1].tokens, kept.tokens)


def catches_up_with_a_long_sequence(trial: DraftTrial) -> int:
    """Returns how many calls it spent reading."""
    chunk, k = prefill_chunk(trial), trial.terms.lookahead
    prompt, more = trial.long_prompt(chunk + 3), trial.long_prompt(42)  # more than a round can settle
    trial.open("a", prompt, cold("long"), room=len(more) + k)
    trial.engine.extend("a", more)
    for calls in trial.patience:
        if said := trial.draft([Stem("a", (), k)])[0].tokens:
            require(len(said) == k, f"it drafted {len(said)} of {k} tokens")
            trial.expect(prompt + more, said)
            return calls
    raise NonconformanceError("it never finished reading a prompt")


def ends_a_proposal_at_its_context(trial: DraftTrial) -> None:
    context, stems = trial.terms.capacity.context, [Stem("a", (), trial.terms.lookahead)]
    trial.engine.open("a", trial.tokens(3) * (context - 1), GREEDY, 2 * context)  # The target's may be longer.
    near = trial.draft(stems)[0].tokens
    trial.engine.extend("a", (*trial.tokens(3, 3), trial.terms.vocab_size))
    past = trial.draft(stems)[0].tokens
    trial.engine.close("a")
    require(len(near) <= 2 and not past, f"it drafted {near} near the end of its context, and {past} past it")


DRAFT_CHECKS = (
    Check(drafts_each_branch_as_the_model_would_go_on),
    Check(follows_whichever_tokens_are_settled),
    Check(samples_by_the_shared_noise),
    Check(ranks_candidates_at_every_step),
    Check(finishes_a_wanted_stem_when_the_others_are_dropped),
    Check(catches_up_with_a_long_sequence),
    Check(gives_the_memory_of_a_closed_sequence_back),
    Check(ends_a_proposal_at_its_context, slow=True),
)
