"""The acceptance rule under shared noise: a drafted token stands if the target picks it too."""

from collections.abc import Sequence

from triton_ssd.sampling.sampler import Logits, pick_token
from triton_ssd.sampling.settings import Sampling


def accept(proposal: Sequence[int], logits: Logits, sampling: Sampling, position: int) -> tuple[int, int] | None:
    """The accepted count and the bonus token, or None if the text reaches an unusable row.

    `logits` is [len(proposal) + 1, vocabulary], and its first row picks the token at `position`.
    """
    accepted = 0
    while (token := pick_token(logits[accepted], sampling, position + accepted)) is not None:
        if accepted == len(proposal) or token != proposal[accepted]:
            return accepted, token
        accepted += 1
    if accepted:  # The tokens before that row are good, and one of them may end the request.
        return accepted - 1, proposal[accepted - 1]
    return None
