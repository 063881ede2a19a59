"""The public `parts`: an answer's thought, its content and its calls, whatever the target's format."""

from collections.abc import Iterable
from itertools import groupby

from triton_ssd.text.chat.formats.parser import Kind, Part

PublicPart = dict[str, str | int | bool]  # as its JSON has it

_TYPES = {Kind.THOUGHT: "thought", Kind.CONTENT: "content"}


class PartCollector:
    def __init__(self) -> None:
        self._new: list[tuple[Kind, int, str]] = []  # each with the index of the latest call
        self._names: list[str] = []  # of all calls so far
        self._complete = 0  # the calls that earlier responses have marked as complete

    def add(self, parts: Iterable[Part]) -> None:
        for kind, text, _ in parts:
            if kind is Kind.CALL:
                self._names.append(text)
                self._new.append((Kind.ARGUMENTS, len(self._names) - 1, ""))
            elif text:
                self._new.append((kind, len(self._names) - 1, text))

    def take(self, complete: int) -> tuple[PublicPart, ...]:
        """The parts since the last response, with runs of one kind joined. The first `complete` calls are closed."""
        new, self._new = self._new, []
        # A call whose closing is all that is new gets a part with no arguments.
        first_with_news = new[0][1] if new else len(self._names)
        closed = [(Kind.ARGUMENTS, index, "") for index in range(self._complete, min(complete, first_with_news))]
        self._complete = complete
        return tuple(
            self._joined(kind, index, "".join(text for *_, text in run))
            for (kind, index), run in groupby([*closed, *new], lambda each: each[:2])
        )

    def _joined(self, kind: Kind, index: int, text: str) -> PublicPart:
        if kind is Kind.ARGUMENTS:
            complete = index < self._complete
            return {"type": "call", "index": index, "name": self._names[index], "arguments": text, "complete": complete}
        return {"type": _TYPES[kind], "text": text}
