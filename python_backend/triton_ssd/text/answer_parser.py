"""Splits an answer into its thought, its content and its tool calls. The parts are the same however the text is cut.

The grammar has fixed how a call is written, so this only looks for markers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from triton_ssd.text.markers import LLAMA3_STARTS, THINK, THINK_END, TOOL_CALL, CallSyntax


@dataclass
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str = ""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)
    source: str = ""  # the text that these were read from, with its markers
    content_start: int = 0  # in `source`


class AnswerParser:
    """Each step takes what it can from the text, and says whether it has handed over to another."""

    def __init__(self, thinks: bool, syntax: CallSyntax | None) -> None:
        """Without a `syntax`, nothing is a call."""
        self._syntax = syntax
        self._call_starts = LLAMA3_STARTS if syntax and not syntax.opening else ()  # Such a call is the whole answer.
        self._step: Callable[[], bool] = self._before_thought if thinks else self._before_content
        self._text, self._last, self._parts = "", False, Parts()
        self._begun = self._ended = 0  # calls

    @property
    def has_called(self) -> bool:
        """Whether there are calls, and all are complete."""
        return 0 < self._begun == self._ended

    def read(self, text: str, last: bool) -> Parts:
        self._text, self._last = self._text + text, last
        self._parts = parts = Parts(source=self._text)
        while self._step():
            pass
        parts.source = parts.source if last else parts.source.removesuffix(self._text)
        return parts

    def would_be_content(self, text: str) -> bool:
        """If it came next."""
        if self._step == self._content:
            return not self._begun
        start = text.lstrip() if self._step == self._after_thought else self._text + text
        may_call = any(each.startswith(start) or start.startswith(each) for each in self._call_starts)
        at_start = self._step in (self._before_thought, self._after_thought, self._before_content)
        return at_start and bool(start) and not may_call

    def _before_thought(self) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text = text.removeprefix(THINK)
            return self._go(self._opened_thought)
        return not self._may_become(text, THINK) and self._go(self._before_content)

    def _opened_thought(self) -> bool:
        return self._after_space(self._thought)

    def _thought(self) -> bool:
        text, ended = self._up_to(THINK_END, trim=True)
        self._parts.reasoning += text
        return ended and self._go(self._after_thought)

    def _after_thought(self) -> bool:
        return self._after_space(self._before_content)

    def _before_content(self) -> bool:
        if self._text.startswith(self._call_starts):
            return self._go(self._name)
        if any(self._may_become(self._text, start) for start in self._call_starts):
            return False
        return self._go(self._content)

    def _content(self) -> bool:
        start = len(self._parts.source) - len(self._text)
        if self._syntax and self._syntax.opening:
            text, ended = self._up_to(TOOL_CALL, trim=True)
        else:
            text, ended, self._text = self._text, False, ""
        if not self._begun:  # After a call, the grammar allows only line breaks.
            self._parts.content, self._parts.content_start = text, start
        return ended and self._go(self._name)

    def _name(self) -> bool:
        assert self._syntax
        head, found, rest = self._text.partition(self._syntax.arguments_key)
        if not found:
            return False
        self._parts.calls.append(CallPart(self._begun, head.rpartition('"')[2]))
        self._text, self._begun = rest, self._begun + 1
        return self._go(self._arguments)

    def _arguments(self) -> bool:
        """A string cannot hold a line break, and a tag can stand only in a string, so no closing is within them."""
        assert self._syntax
        closing, calls = self._syntax.closing, self._parts.calls
        if self._syntax.opening:
            text, ended = self._up_to(closing)
        else:
            text = self._text.removesuffix(closing)
            self._text = self._text[len(text) :]
            ended = self._last and bool(self._text)
        if text and not calls:
            calls.append(CallPart(self._begun - 1, None))
        if text:
            calls[-1].arguments += text
        self._ended += ended
        return ended and bool(self._syntax.opening) and self._go(self._content)

    def _up_to(self, marker: str, trim: bool = False) -> tuple[str, bool]:
        """Hold back what may be the marker's start, and with `trim` the space before it, which a marker swallows."""
        text, found, rest = self._text.partition(marker)
        if found:
            self._text = rest
            return text.rstrip() if trim else text, True
        if not self._last:
            starts = range(max(0, len(text) - len(marker) + 1), len(text) + 1)
            text = text[: next(start for start in starts if marker.startswith(text[start:]))]
            text = text.rstrip() if trim else text
        self._text = self._text[len(text) :]
        return text, False

    def _may_become(self, text: str, marker: str) -> bool:
        return not self._last and marker.startswith(text)

    def _after_space(self, step: Callable[[], bool]) -> bool:
        self._text = self._text.lstrip()
        return bool(self._text) and self._go(step)

    def _go(self, step: Callable[[], bool]) -> bool:
        self._step = step
        return True
