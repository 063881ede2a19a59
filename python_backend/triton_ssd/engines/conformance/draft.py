"""What a `DraftEngine` must do."""

from itertools import product

from triton_ssd.engines.conformance.trial import (
    GREEDY,
    Check,
    DraftTrial,
    NonconformanceError,
    chains,
    cold,
    gives_the_memory_of_a_closed_sequence_back,
    picks,
    prefill_chunk,
    require,
    varied_samplings,
)
from triton_ssd.sampling.acceptance import Candidates
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier
from triton_ssd.speculation.paths import Bounds, Node


def drafts_each_branch_as_the_model_would_go_on(trial: DraftTrial) -> None:
    prompts, steps = {"a": trial.prompt, "b": trial.tokens(5)}, min(3, trial.terms.lookahead + 1)
    numbers: dict[str, list[tuple[int, ...]]] = {"a": [(), (1, 2, 3), (1, 2, 4), (1,)], "b": [(9,), ()]}
    paths = {name: [trial.tokens(*path) for path in own] for name, own in numbers.items()}
    for first, second in zip(varied_samplings(trial, prompts["a"]), varied_samplings(trial, prompts["b"]), strict=True):
        samplings = {"a": first, "b": second}
        for name, prompt in prompts.items():
            trial.open(name, prompt, samplings[name])
        proposals = [*trial.propose(paths, steps), *trial.propose(paths, steps)]  # The sequences stay as they were.
        trial.close_all()
        asked = [(name, path) for name, own in paths.items() for path in own]
        for (name, path), said in zip(asked * 2, proposals, strict=True):
            trial.expect(prompts[name] + path, said, samplings[name])


def grows_a_tree_within_its_budget_and_bounds(trial: DraftTrial) -> None:
    frontier = Frontier((Node(1.0, ()),), Bounds(depth=2), by_rank=(0.5, 0.3))
    trial.open("a", trial.prompt)
    result = trial.grow_when_ready(DraftRequest({"a": frontier}, Budget(steps=4, width=2)))
    trial.close("a")
    nodes = result.expansions["a"]
    require(3 <= len(nodes) <= 7 and max(map(len, nodes)) == 2, f"it expanded {list(nodes)} in 4 steps of 2 nodes")
    for path, expansion in nodes.items():
        require(not path or path[-1] in nodes[path[:-1]].candidates, f"it expanded {path}, which is no candidate")
        trial.expect(trial.prompt + path, (next(iter(expansion.candidates)),))


def runs_the_nodes_of_lookup_in_one_step(trial: DraftTrial) -> None:
    """The orchestrator gives only the first of them, and counts on that step to add several levels."""
    found = trial.tokens(1, 2, 3)
    frontier = Frontier((Node(1.0, ()),), Bounds(depth=3), lookup=Lookup((Match(16, found),)))
    trial.open("a", trial.prompt)
    result = trial.grow_when_ready(DraftRequest({"a": frontier}, Budget(steps=1, width=4)))
    trial.close("a")
    paths = sorted(result.expansions["a"])
    require(paths == [found[:depth] for depth in range(4)], f"it expanded {paths} where lookup found {found}")
    trial.expect(trial.prompt + found, picks(result, "a", found))


def follows_whichever_tokens_are_committed(trial: DraftTrial) -> None:
    k = trial.terms.lookahead
    chain_and_tree: list[list[tuple[int, ...]]] = [[(1, 2, 3)], [(1, 2, 3), (1, 4), ()]]
    for paths, numbers in product(chain_and_tree, [(1, 2, 3), (1, 2), (1, 8), (9, 9, 9, 9), ()]):
        trial.open("a", trial.prompt)
        trial.propose({"a": [trial.tokens(*path) for path in paths]}, k)
        committed = trial.tokens(*numbers)
        trial.engine.extend("a", committed)
        (said,) = trial.propose({"a": [()]}, k)
        trial.close("a")
        trial.expect(trial.prompt + committed, said)


def samples_by_the_shared_noise(trial: DraftTrial) -> None:
    """At this temperature the noise alone decides. A draft with other noise than the target's is always rejected."""
    sampling = Sampling(1e5, seed=3)
    trial.open("a", trial.prompt, sampling)
    (said,) = trial.propose({"a": [()]}, trial.terms.lookahead)
    for position, token in enumerate(said, len(trial.prompt)):
        noise = gumbel_noise(sampling.seed, position, trial.terms.vocab_size)
        problem = f"it sampled token {token} at position {position}, where the noise gives {noise.argmax()}"
        require(noise[token] >= noise.max() - 0.01, problem)


def ranks_candidates_at_every_step(trial: DraftTrial) -> list[Candidates]:
    k = trial.terms.lookahead
    trial.open("a", trial.prompt)
    ranked = [
        expansion.candidates for expansion in trial.grow_when_ready(chains({"a": [()]}, k)).expansions["a"].values()
    ]
    require(len(ranked) == k, f"it ranked candidates for {len(ranked)} of {k} steps")
    for probs in (list(candidates.values()) for candidates in ranked):
        require(probs == sorted(probs, reverse=True), f"its candidates are out of order: {probs}")
    return ranked


def takes_a_step_even_when_stopped(trial: DraftTrial) -> None:
    """Otherwise a draft that is slower than the target would never make progress."""
    trial.open("a", trial.prompt)
    said = picks(trial.grow_when_ready(chains({"a": [()]}, trial.terms.lookahead), stopped=lambda: True), "a")
    trial.expect(trial.prompt, said)


def catches_up_with_a_long_sequence(trial: DraftTrial) -> int:
    """Returns how many calls it spent on the prefill."""
    chunk, k = prefill_chunk(trial), trial.terms.lookahead
    prompt, more = trial.long_prompt(chunk + 3), trial.long_prompt(42)  # more than a round can commit
    trial.open("a", prompt, cold("long"), room=len(more) + k)
    trial.engine.extend("a", more)
    for calls in trial.patience:
        if said := picks(trial.grow(chains({"a": [()]}, k)), "a"):
            require(len(said) == k, f"it drafted {len(said)} of {k} tokens")
            trial.expect(prompt + more, said)
            return calls
    raise NonconformanceError("it never finished prefilling a prompt")


def ends_a_proposal_at_its_context(trial: DraftTrial) -> None:
    context, request = trial.terms.capacity.context, chains({"a": [()]}, trial.terms.lookahead)
    trial.engine.open("a", trial.tokens(3) * (context - 1), GREEDY, 2 * context)  # The target's may be longer.
    near = picks(trial.grow(request), "a")
    trial.engine.extend("a", (*trial.tokens(3, 3), trial.terms.vocab_size))
    past = picks(trial.grow(request), "a")
    trial.engine.close("a")
    require(len(near) <= 2 and not past, f"it drafted {near} near the end of its context, and {past} past it")


DRAFT_CHECKS = (
    Check(drafts_each_branch_as_the_model_would_go_on),
    Check(grows_a_tree_within_its_budget_and_bounds),
    Check(runs_the_nodes_of_lookup_in_one_step),
    Check(follows_whichever_tokens_are_committed),
    Check(samples_by_the_shared_noise),
    Check(ranks_candidates_at_every_step),
    Check(takes_a_step_even_when_stopped),
    Check(catches_up_with_a_long_sequence),
    Check(gives_the_memory_of_a_closed_sequence_back),
    Check(ends_a_proposal_at_its_context, slow=True),
)
