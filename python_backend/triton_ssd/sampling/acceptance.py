"""The acceptance rule under shared noise: a drafted token stands if the target picks it too."""

from collections.abc import Callable, Sequence


def accept(proposal: Sequence[int], pick: Callable[[int], int | None]) -> tuple[int, int] | None:
    """The accepted count and the bonus token, or None if the text reaches an unusable row.

    `pick(i)` is the target's token after proposal[:i], or None if that row is unusable.
    """
    accepted = 0
    while (token := pick(accepted)) is not None:
        if accepted == len(proposal) or token != proposal[accepted]:
            return accepted, token
        accepted += 1
    if accepted:  # The tokens before that row are good, and one of them may end the request.
        return accepted - 1, proposal[accepted - 1]
    return None
