"""What every engine does where its model cannot go on: past its context, or past its vocabulary.

The vocabularies of a pair may differ in their padding, so each model can meet an id that it has no row for.
"""

from dataclasses import replace
from itertools import accumulate, takewhile

from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import DraftRequest, Frontier
from triton_ssd.speculation.paths import Proposal, Tokens, leaves


def check_sequence(prompt: Tokens, max_length: int, vocab_size: int, max_context: int) -> None:
    if max_length > max_context:
        raise GenerationError(f"{max_length} tokens exceed the target's context of {max_context}")
    if not all(0 <= token < vocab_size for token in prompt):
        raise GenerationError(f"the prompt has a token outside the target's {vocab_size} ids")


def verifiable(proposal: Proposal, vocab_size: int) -> Proposal:
    """Cuts each path before the first token that the target lacks, and so could never accept."""
    return leaves(tuple(takewhile(lambda token: 0 <= token < vocab_size, path)) for path in proposal)


def reachable(frontier: Frontier, depth: int, vocab_size: int) -> Frontier:
    """Drops the nodes that are deeper than the draft has context for, or whose path has a token that it lacks."""
    bounds = frontier.bounds._replace(depth=min(depth, frontier.bounds.depth))
    nodes = (node for node in frontier.nodes if len(node.path) <= depth and max(node.path, default=0) < vocab_size)
    lookup = frontier.lookup and frontier.lookup.below(vocab_size)
    return replace(frontier, nodes=tuple(nodes), bounds=bounds, lookup=lookup)


def affordable(request: DraftRequest, room: int) -> DraftRequest:
    """Cuts the request down to `room` tokens of KV, of which the frontiers' own nodes get at most half.

    At worst, a node of a frontier has no KV on its whole path. Every other row, in the first step too, is the child of
    a node that has KV by then, and so takes one token.
    """
    frontiers = {}
    left = room
    for sequence, frontier in request.frontiers.items():
        costs = accumulate(len(node.path) for node in frontier.nodes)
        fitting = [cost for cost in costs if 2 * cost * len(request.frontiers) <= room]
        frontiers[sequence] = replace(frontier, nodes=frontier.nodes[: len(fitting)])
        left -= max(fitting, default=0)
    rows = left + 1  # The very first row is a node of a frontier, which is counted already.
    width = max(1, min(request.budget.width, rows // max(1, request.budget.steps)))
    steps = min(request.budget.steps, max(1, rows // width))
    return DraftRequest(frontiers, replace(request.budget, steps=steps, width=width))


def spare_room(request: DraftRequest, room: int) -> int:
    """What is left of that room after the worst case of an `affordable` request."""
    given = sum(len(node.path) for frontier in request.frontiers.values() for node in frontier.nodes)
    return room - given - (request.budget.steps * request.budget.width - 1)


def readable(tokens: Tokens, vocab_size: int) -> Tokens:
    """Replaces the tokens that the draft lacks by 0, which can only make a proposal worse."""
    return tuple(token if 0 <= token < vocab_size else 0 for token in tokens)


def unusable(position: int) -> str:
    return f"the target's logits for position {position} are not finite, or allow no token"
