"""Finds where a request's stop strings end an answer that comes in pieces.

They count in its content. They never cut a thought, a tool call or JSON, whose ends the model and the grammar decide.
"""

from triton_ssd.text.formats.layout import Layout
from triton_ssd.text.formats.parser import AnswerParser, Kind, Part
from triton_ssd.text.formats.spellings import trigger

_FIRST_SURROGATE = 0xD800  # No decoded text has one.


class AnswerStops:
    """Passes an answer's text on, up to the first stop string that counts."""

    def __init__(
        self, words: tuple[str, ...], layout: Layout, special: tuple[tuple[int, str], ...] = (), keep: bool = False
    ) -> None:
        """`special` has the tokens that `words` spell, but that add no text. A surrogate stands in for each.

        With `keep`, the text ends after the stop string.
        """
        self._stand_ins = {token: chr(_FIRST_SURROGATE + index) for index, (token, _) in enumerate(special)}
        self._hide = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._spellings = {ord(self._stand_ins[token]): spelling for token, spelling in special}
        with_stand_ins = words
        for token, spelling in special:
            with_stand_ins = tuple(word.replace(spelling, self._stand_ins[token]) for word in with_stand_ins)
        self._free_text = layout.free_text
        self._in_content = StopStrings(tuple({*words, *with_stand_ins}) if layout.free_text else (), keep)
        # A client that names one of these markers means the place where it stands.
        places = [*(layout.thought.opening + layout.thought.closing if layout.thought else ())]
        places += layout.calls.first if layout.calls and layout.calls.in_text else ()
        markers = set(map(trigger, places))
        self._anywhere = StopStrings(tuple(word for word in words if any(each in word for each in markers)), keep)
        self.parser = AnswerParser(layout)

    @property
    def matched(self) -> bool:
        return self._in_content.matched or self._anywhere.matched

    @property
    def word(self) -> str:
        """The stop string that has matched, if one has."""
        found = self._in_content.word or self._anywhere.word
        return found.translate(self._spellings)

    def would_count(self, text: str) -> bool:
        """Whether a stop counts at this text, if that comes next."""
        return self._free_text and self.parser.would_be_content(text)

    def add(self, token: int, piece: str, may_stop: bool) -> list[Part]:
        """Those that are now safe to send."""
        text = self._anywhere.add(piece + self._stand_ins.get(token, ""), may_stop)
        return self._search(text, may_stop, last=False)

    def flush(self, piece: str, may_stop: bool) -> list[Part]:
        """The text ends with this piece."""
        if self._in_content.matched:
            return []
        text = "" if self._anywhere.matched else self._anywhere.flush() + piece
        return self._search(text, may_stop, last=True) + _content(self._in_content.flush().translate(self._hide))

    def _search(self, text: str, may_stop: bool, last: bool) -> list[Part]:
        """A stop string does not reach across anything but content."""
        passed: list[Part] = []
        for part in self.parser.read(text, last):
            if part.kind is Kind.CONTENT and part.source:
                passed += _content(self._in_content.add(part.text, may_stop))
            else:
                passed += [*_content(self._in_content.flush()), part]
            if self._in_content.matched:
                break
        return [*map(self._without_stand_ins, passed)] if self._hide else passed

    def _without_stand_ins(self, part: Part) -> Part:
        return Part(part.kind, part.text.translate(self._hide), part.source.translate(self._hide))


def _content(text: str) -> list[Part]:
    return [Part(Kind.CONTENT, text, text)] if text else []


class StopStrings:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, words: tuple[str, ...], keep: bool = False) -> None:
        self.word = ""  # that has matched
        self._words, self._keep = words, keep
        self._held = ""  # shorter than the longest word

    @property
    def matched(self) -> bool:
        return bool(self.word)

    def add(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send. A match ends it, and of several the first does."""
        if not self._words:
            return piece
        text, held = self._held + piece, len(self._held)
        # Only a match that ends in this piece is new.
        found = [(start, word) for word in self._words if (start := text.find(word, max(0, held - len(word) + 1))) >= 0]
        if found and may_stop:
            (start, self.word), self._held = min(found), ""
            return text[: start + len(self.word)] if self._keep else text[:start]
        safe = next((start for start in range(len(text)) if self._begins_word(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, when no match can follow."""
        held, self._held = self._held, ""
        return held

    def _begins_word(self, text: str) -> bool:
        return any(len(text) < len(word) and word.startswith(text) for word in self._words)
