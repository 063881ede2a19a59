"""Splits an answer into its thought, its content and its tool calls. The parts are the same however the text is cut."""

import sys
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from triton_ssd.text.chat.formats.arguments import read_arguments
from triton_ssd.text.chat.formats.declaration import Calls, Span
from triton_ssd.text.chat.formats.layout import ArgumentTypes, Layout, Start
from triton_ssd.text.chat.formats.scanner import Emit, Reading, Scanner
from triton_ssd.text.chat.formats.spellings import Spellings, joined

_PARAGRAPH = "\n\n"


class Kind(Enum):
    THOUGHT = auto()
    CONTENT = auto()
    CALL = auto()  # Its text is the function's name.
    ARGUMENTS = auto()  # of the latest call, as JSON
    MARKUP = auto()  # It has no text.


class Part(NamedTuple):
    kind: Kind
    text: str
    source: str  # what the model has written for it. Joined, the sources are the answer.


def text_of(parts: list[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind is kind)


class AnswerParser:
    def __init__(self, layout: Layout) -> None:
        self.thoughts: list[range] = []  # the characters between the markers of each
        self.within: Kind | None = None  # THOUGHT, CONTENT or CALL, and None before and between them
        self.complete_calls = 0
        self._layout = layout
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._kinds: set[Kind] = set()  # of all parts so far
        self._begun_calls = 0
        self._reading = self._answer()
        self.read("", last=False)

    @property
    def has_called(self) -> bool:
        """Whether there are calls, and all are complete."""
        return 0 < self._begun_calls == self.complete_calls

    def read(self, text: str, last: bool) -> list[Part]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        self._add_markup()
        parts, self._parts = self._parts, []
        return parts

    def would_be_content(self, text: str) -> bool:
        if self._scanner.is_within_markup:
            return False
        if self.within:
            return self.within is Kind.CONTENT
        if self._layout.is_framed or (self.thoughts and not text.strip()):
            return False
        calls = self._layout.calls
        may_open_call = calls and not calls.in_text and self._scanner.may_start_with(calls.first, text)
        return bool(text) and not may_open_call

    def _answer(self) -> Reading[None]:
        """Only where texts have frames can there be more than one of each part."""
        layout, scanner = self._layout, self._scanner
        may_think = layout.may_open_thought
        if layout.thought and layout.start is Start.IN_THOUGHT:
            yield from self._thought(layout.thought)
        elif layout.is_framed and layout.start is Start.IN_TEXT:
            yield from self._content(in_frame=True)
        elif layout.start is Start.BEFORE_TEXT and layout.free_text:  # Some templates end at a thought's closing.
            yield from scanner.accept(("\n\n", "\n"))
        while (yield from scanner.has_more()):
            if layout.thought and may_think and (yield from scanner.accept(layout.thought.opening, after_space=True)):
                yield from self._thought(layout.thought)
            elif layout.calls and (name := (yield from self._opens_calls(layout.calls))):
                yield from self._calls(layout.calls, name)
            else:
                yield from self._content(in_frame=(yield from self._opens_frame()))
            may_think = layout.is_framed

    def _thought(self, thought: Span) -> Reading[None]:
        scanner, start = self._scanner, self._scanner.position
        self.thoughts.append(range(start, sys.maxsize))
        emit = self._begin(Kind.THOUGHT)
        yield from scanner.skip_space()
        if (yield from scanner.until(thought.closing + self._layout.thought_breaks, emit, trim=True)):
            self.thoughts[-1] = range(start, scanner.position)
        self.within = None
        yield from scanner.accept(thought.closing)
        if not self._layout.is_framed:
            yield from scanner.skip_space()
            if self._layout.free_text:
                yield from self._skip_second_closing(thought.closing)

    def _skip_second_closing(self, closing: Spellings) -> Reading[None]:
        """SmolLM3 may close a thought twice, the second time on a line of its own. Any other mention is text."""
        scanner, lines = self._scanner, joined(closing, "\n")
        while not scanner.ended and any(line.startswith(scanner.text) for line in lines):
            yield
        if scanner.text.startswith(lines):
            yield from scanner.accept(lines)
            yield from scanner.skip_space()

    def _opens_calls(self, calls: Calls) -> Reading[str]:
        """The first function's name, if calls come next. The cue is in the text only if special tokens are."""
        opening = yield from self._scanner.accept(joined(("", calls.cue), calls.first), after_space=calls.in_text)
        return opening["name"] if opening else ""

    def _opens_frame(self) -> Reading[bool]:
        """An opening that the format does not know stays in the text."""
        frame = self._layout.frame
        if frame is None or (frame.optional and not self.thoughts):
            return False
        return bool((yield from self._scanner.accept(frame.opening))) or not frame.optional

    def _content(self, in_frame: bool) -> Reading[None]:
        """A frame closes only before the answer's end or another part. Anywhere else its closing is text."""
        layout, scanner = self._layout, self._scanner
        closing = layout.frame.closing if layout.frame and in_frame else ()
        endings = joined(closing, ("", "\n"), self._openings())
        if layout.calls and layout.calls.in_text and layout.free_text:
            endings += layout.calls.first
        yield from scanner.until(endings, self._begin(Kind.CONTENT), trim=bool(endings) and layout.free_text)
        self.within = None
        yield from scanner.accept(joined(closing, ("", "\n")))

    def _openings(self) -> Spellings:
        layout = self._layout
        openings = tuple(opening for span in (layout.thought, layout.frame) if span for opening in span.opening)
        return openings + layout.calls.first if layout.calls else openings

    def _calls(self, calls: Calls, name: str) -> Reading[None]:
        """After the calls, the grammar allows only their closing."""
        scanner, emit = self._scanner, partial(self._add, Kind.ARGUMENTS)
        self.within = Kind.CALL
        while name:
            self._add(Kind.CALL, name)
            self._begun_calls += 1
            is_complete = yield from read_arguments(scanner, calls, self._layout.types.get(name, ArgumentTypes()), emit)
            if is_complete and (yield from scanner.accept(calls.each.closing)):
                self.complete_calls += 1
            opening = yield from scanner.accept(calls.further)
            name = opening["name"] if opening else ""
        while (yield from scanner.has_more()):
            scanner.take(len(scanner.text))

    def _begin(self, kind: Kind) -> Emit:
        """Begin a thought or a text, and return what emits it. A second one of its kind starts a new paragraph."""
        self.within = kind
        gap = _PARAGRAPH if kind in self._kinds else ""

        def emit(text: str) -> None:
            nonlocal gap
            if text:
                self._scanner.taken = self._scanner.taken.removesuffix(text)
                self._add_markup()
                self._add(kind, gap)
                self._parts.append(Part(kind, text, text))
                self._kinds.add(kind)
                gap = ""

        return emit

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text, self._scanner.taken))
            self._scanner.taken = ""

    def _add_markup(self) -> None:
        if self._scanner.taken:
            self._parts.append(Part(Kind.MARKUP, "", self._scanner.taken))
            self._scanner.taken = ""
