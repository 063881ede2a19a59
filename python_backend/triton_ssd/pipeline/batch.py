"""Continuous batching: which sequences are in the next round."""

from itertools import islice

from triton_ssd.errors import TooLongError
from triton_ssd.pipeline.observer import Ending
from triton_ssd.pipeline.request import MAX_INT
from triton_ssd.pipeline.sequence import Phase, Sequence

# A sequence joins only if all could then grow by this many tokens. Or else it would be read, and preempted at once.
HEADROOM = 32


class Batch:
    """All sequences stand in one line, oldest first, and those at its head run: as many as fit.

    When they outgrow the KV store, the youngest no longer fits, which preempts it. The oldest always fits, because a
    request that could outgrow the store alone is refused. So the oldest always gets on, and each becomes the oldest.
    """

    def __init__(self, max_sequences: int) -> None:
        self.running: list[Sequence] = []
        self.kv_tokens = 0  # the size of the target's store, once it has told
        self._max_sequences = max_sequences
        self._line: dict[Sequence, None] = {}

    def __len__(self) -> int:
        return len(self._line)

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._line)

    def add(self, sequence: Sequence) -> None:
        self._line[sequence] = None
        sequence.on_end.callback(self._remove, sequence)
        if self.kv_tokens:
            _fit(sequence, self.kv_tokens)

    def set_kv_tokens(self, kv_tokens: int) -> None:
        self.kv_tokens = kv_tokens
        for sequence in self.sequences:
            _fit(sequence, kv_tokens)

    def choose(self) -> list[Sequence]:
        """The next round's sequences. Leaving one out of a round closes it in both models."""
        head = list(islice(self._line, self._max_sequences))
        chosen = [sequence for sequence in head if sequence.suspect][:1] or self._fitting(head)
        for sequence in set(self.running).difference(chosen):
            sequence.phase = Phase.CLOSED
            sequence.record.preempted()
        for sequence in set(chosen).difference(self.running):
            sequence.record.admitted()
            sequence.answer.wake()  # Its keep-alives get quicker.
        self.running = chosen
        return chosen

    def _fitting(self, head: list[Sequence]) -> list[Sequence]:
        running, now, soon = set(self.running), 0, 0
        for count, sequence in enumerate(head):
            now, soon = now + sequence.kv_after(0), soon + sequence.kv_after(HEADROOM)
            if (now if sequence in running else soon) > self.kv_tokens:
                return head[:count]
        return head

    def _remove(self, sequence: Sequence) -> None:
        self.running = [other for other in self.running if other is not sequence]  # A round may hold the old list.
        del self._line[sequence]


def _fit(sequence: Sequence, kv_tokens: int) -> None:
    request, prompt = sequence.request, len(sequence.request.prompt)
    if request.max_tokens in (None, MAX_INT):
        sequence.max_length = min(sequence.max_length, max(kv_tokens, prompt + (request.min_tokens or 1)))
    if sequence.max_length > kv_tokens:
        sequence.fail(
            Ending.INVALID,
            f"the prompt's {prompt} tokens and {sequence.max_length - prompt} of output can never fit in the KV store, "
            f"which holds {kv_tokens}; shorten the prompt, lower max_tokens, or raise the server's --kv-memory",
            TooLongError,
        )
