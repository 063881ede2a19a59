"""A few shared bytes that reach the draft during a call, which Triton cannot cancel.

When the outcomes arrive before the branches are done, the orchestrator posts which stems won, and the draft
drops the others at its next step. It is only advice: a missed or torn post costs time, never correctness.
"""

from collections.abc import Iterable

_NUMBER_BYTES = 8
_MASK_BYTES = 256  # a bit for each stem of a call
MAILBOX_BYTES = _NUMBER_BYTES + _MASK_BYTES


class Mailbox:
    def __init__(self, memory: memoryview | None = None) -> None:
        """Without `memory` that another process maps too, the mailbox works within this one."""
        memory = memory or memoryview(bytearray(MAILBOX_BYTES))
        self._number, self._mask = memory[:_NUMBER_BYTES], memory[_NUMBER_BYTES:]

    def post(self, call: int, winners: Iterable[int]) -> None:
        # The number goes last: a reader that finds it finds its mask.
        self._mask[:] = sum(1 << stem for stem in winners).to_bytes(_MASK_BYTES)
        self._number[:] = call.to_bytes(_NUMBER_BYTES)

    def winners(self, call: int) -> set[int] | None:
        """The stems of that call that are still wanted, or None while the target is verifying."""
        if int.from_bytes(self._number) != call:
            return None
        mask = int.from_bytes(self._mask)
        return {stem for stem in range(mask.bit_length()) if mask >> stem & 1}
