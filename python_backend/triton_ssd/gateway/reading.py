"""Splits an answer into its thought, its content and its tool calls. The parts are the same however the text is cut.

The grammar has fixed how a call is written, so this only looks for markers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from triton_ssd.text.chat_format import LLAMA3_STARTS, THINK, THINK_END, TOOL_CALL, CallSyntax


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


class AnswerReader:
    """Each step takes what it can from the text, and says whether it has handed over to another."""

    def __init__(self, thinks: bool, syntax: CallSyntax | None) -> None:
        """Without a `syntax`, nothing is a call."""
        self._syntax = syntax
        self._step: Callable[[], bool] = self._before_thought if thinks else self._before_content
        self._text, self._last, self._parts = "", False, Parts()
        self._begun = self._ended = 0  # calls

    @property
    def has_called(self) -> bool:
        """Whether there are calls, and all are complete."""
        return 0 < self._begun == self._ended

    def read(self, text: str, last: bool) -> Parts:
        self._text, self._last, self._parts = self._text + text, last, Parts()
        while self._step():
            pass
        return self._parts

    def _before_thought(self) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text = text.removeprefix(THINK)
            return self._after_space(self._thought)
        return not self._may_become(text, THINK) and self._go(self._before_content)

    def _thought(self) -> bool:
        text, ended = self._up_to(THINK_END, trim=True)
        self._parts.reasoning += text
        return ended and self._after_space(self._before_content)

    def _before_content(self) -> bool:
        """A call that has no opening is the whole answer."""
        if self._syntax and not self._syntax.opening:
            if self._text.startswith(LLAMA3_STARTS):
                return self._go(self._name)
            if any(self._may_become(self._text, start) for start in LLAMA3_STARTS):
                return False
        return self._go(self._content)

    def _content(self) -> bool:
        if not (self._syntax and self._syntax.opening):
            self._parts.content, self._text = self._parts.content + self._text, ""
            return False
        text, ended = self._up_to(TOOL_CALL, trim=True)
        self._parts.content += "" if self._begun else text  # After a call, the grammar allows only line breaks.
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
        """They are on one line, so a closing with a line break cannot be within them."""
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
        def skip() -> bool:
            self._text = self._text.lstrip()
            return bool(self._text) and self._go(step)

        return self._go(skip)

    def _go(self, step: Callable[[], bool]) -> bool:
        self._step = step
        return True
