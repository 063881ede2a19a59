"""Finds where a request's stop strings end an answer that comes in pieces.

They count in its content. They never cut a thought, a tool call or JSON, whose ends the model and the grammar decide.
One that names the marker at which a part starts or ends counts there too.
"""

from triton_ssd.text.chat.formats.layout import Layout
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind, Part
from triton_ssd.text.chat.formats.spellings import Spellings, markers_in, trigger

_FIRST_SURROGATE = 0xD800  # No decoded text has a surrogate, so one can stand in for a token.


class AnswerStops:
    """Passes an answer on in parts, up to the first stop string that counts.

    Markers are looked for ahead of the parser, which holds an opening back until all of it has come.
    """

    def __init__(
        self, words: tuple[str, ...], layout: Layout, special: tuple[tuple[int, str], ...] = (), keep: bool = False
    ) -> None:
        """`special` has the tokens that `words` spell, but that add no text. A surrogate stands in for each.

        With `keep`, the text ends after the stop string.
        """
        self.parser = AnswerParser(layout)
        self.length = 0  # of the text that the parser has got
        self._free_text = layout.free_text
        self._has_words = bool(words)
        self._stand_ins = {token: chr(_FIRST_SURROGATE + index) for index, (token, _) in enumerate(special)}
        self._hide = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._spellings = {ord(self._stand_ins[token]): spelling for token, spelling in special}
        with_stand_ins = words
        for token, spelling in special:
            with_stand_ins = tuple(word.replace(spelling, self._stand_ins[token]) for word in with_stand_ins)
        self._content_words = tuple({*words, *with_stand_ins}) if layout.free_text else ()
        self._marker_words = _marker_words(words, layout)
        self._in_content, self._at_marker = StopStrings(keep), StopStrings(keep)

    @property
    def matched(self) -> bool:
        return bool(self._in_content.word or self._at_marker.word)

    @property
    def word(self) -> str:
        return (self._in_content.word or self._at_marker.word).translate(self._spellings)

    def would_count(self, text: str) -> bool:
        return self._free_text and self.parser.would_be_content(text)

    def stand_in(self, token: int) -> str:
        """What to add for a token that has no text, if a stop string could go on with it."""
        stand_in = self._stand_ins.get(token, "")
        return stand_in if stand_in and self.would_count(stand_in) else ""

    def add(self, piece: str, may_stop: bool) -> list[Part]:
        """The parts that are now safe to send."""
        if not self._has_words:
            return self._read(piece, last=False)
        text = self._at_marker.add(piece, self._marker_words[self.parser.within], may_stop)
        return self._without_stand_ins(self._search(self._read(text, last=False), may_stop))

    def flush(self, piece: str, may_stop: bool) -> list[Part]:
        if self._in_content.word:
            return []
        text = "" if self._at_marker.word else self._at_marker.flush() + piece
        passed = self._search(self._read(text, last=True), may_stop)
        return self._without_stand_ins(passed + _content(self._in_content.flush()))

    def _read(self, text: str, last: bool) -> list[Part]:
        self.length += len(text)
        return self.parser.read(text, last)

    def _search(self, parts: list[Part], may_stop: bool) -> list[Part]:
        """A stop string does not reach across anything but content."""
        passed: list[Part] = []
        for part in parts:
            if part.kind is Kind.CONTENT and part.source:
                passed += _content(self._in_content.add(part.text, self._content_words, may_stop))
            else:
                passed += [*_content(self._in_content.flush()), part]
            if self._in_content.word:
                break
        return passed

    def _without_stand_ins(self, parts: list[Part]) -> list[Part]:
        if not self._hide:
            return parts
        return [Part(kind, text.translate(self._hide), source.translate(self._hide)) for kind, text, source in parts]


def _marker_words(words: tuple[str, ...], layout: Layout) -> dict[Kind | None, tuple[str, ...]]:
    """The stop strings that name a marker, by the part in which they count. In a call or JSON, markers are text."""

    def naming(spellings: Spellings) -> tuple[str, ...]:
        markers = markers_in(*map(trigger, spellings))
        return tuple(word for word in words if any(marker in word for marker in markers))

    spans = [span for span in (layout.thought, layout.frame) if span]
    borders = tuple(spelling for span in spans for spelling in span.opening + span.closing)
    at_any = naming(borders + (layout.calls.first if layout.calls else ()))
    return {
        None: at_any,
        Kind.THOUGHT: naming(layout.thought.closing) if layout.thought else (),
        Kind.CONTENT: at_any if layout.free_text else (),
        Kind.CALL: (),
    }


def _content(text: str) -> list[Part]:
    return [Part(Kind.CONTENT, text, text)] if text else []


class StopStrings:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, keep: bool) -> None:
        self.word = ""  # the stop string that has matched
        self._keep = keep
        self._held = ""  # shorter than the longest word

    def add(self, piece: str, words: tuple[str, ...], may_stop: bool) -> str:
        """The text that is now safe to send. It ends at the first match."""
        if not words:
            return self.flush() + piece
        text, held = self._held + piece, len(self._held)
        # Only a match that ends in this piece is new.
        found = [(start, word) for word in words if (start := text.find(word, max(0, held - len(word) + 1))) >= 0]
        if found and may_stop:
            start, self.word = min(found)
            self._held = ""
            return text[: start + len(self.word)] if self._keep else text[:start]
        starts = range(max(0, len(text) - max(map(len, words))), len(text))
        safe = next((start for start in starts if _begins_word(text[start:], words)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, when no match can follow."""
        held, self._held = self._held, ""
        return held


def _begins_word(text: str, words: tuple[str, ...]) -> bool:
    return any(len(text) < len(word) and word.startswith(text) for word in words)
