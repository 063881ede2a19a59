"""What every engine does where its model cannot go on: past its context, or past its vocabulary.

The vocabularies of a pair may differ in their padding, so each model can meet an id that it has no row for.
"""

from itertools import takewhile

from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import Tokens


def check_sequence(prompt: Tokens, max_length: int, vocab_size: int, max_context: int) -> None:
    """For the target, which must refuse what it cannot hold."""
    if max_length > max_context:
        raise GenerationError(f"{max_length} tokens exceed the target's context of {max_context}")
    if not all(0 <= token < vocab_size for token in prompt):
        raise GenerationError(f"the prompt has a token outside the target's {vocab_size} ids")


def verifiable(proposal: Tokens, vocab_size: int) -> Tokens:
    """For the target, which could never accept an unknown token."""
    return tuple(takewhile(lambda token: 0 <= token < vocab_size, proposal))


def readable(tokens: Tokens, vocab_size: int) -> Tokens:
    """For the draft, where misreading a token can only spoil a guess."""
    return tuple(token if 0 <= token < vocab_size else 0 for token in tokens)


def unusable(position: int) -> str:
    return f"the target's logits for position {position} are not finite, or allow no token"
