"""What one answer may consist of. Its grammar and its parser both go by this, so they cannot disagree."""

from dataclasses import dataclass, field
from enum import StrEnum

from triton_ssd.text.chat.formats.declaration import Calls, Format, Frame, Span, spellings_of
from triton_ssd.text.chat.formats.spellings import Spellings, head


class Start(StrEnum):
    """Where the prompt leaves off."""

    BEFORE_THOUGHT = "before thought"
    IN_THOUGHT = "in thought"
    BEFORE_TEXT = "before text"
    IN_TEXT = "in text"

    @classmethod
    def after(cls, prompt_ending: str, chat_format: Format) -> "Start":
        """A template may begin a thought. To turn thinking off, it opens the text's frame, or else ends a thought."""
        thought, frame = chat_format.thought, chat_format.required_frame
        endings = {
            cls.IN_THOUGHT: thought.opening if thought else (),
            cls.BEFORE_TEXT: thought.closing if thought and not frame else (),
            cls.IN_TEXT: frame.opening if frame else (),
        }
        for start, spellings in endings.items():
            if prompt_ending.rstrip().endswith(tuple(map(str.rstrip, spellings))):
                return start
        return cls.BEFORE_THOUGHT


ANY_STRING = "any string"  # This stands beside "string" if the string may look like one of the other types.


@dataclass(frozen=True)
class ArgumentTypes:
    """The types that a function's schema allows, by their names in JSON Schema, for a format that writes none."""

    named: dict[str, tuple[str, ...]] = field(default_factory=dict)
    others: tuple[str, ...] = ("string",)


@dataclass(frozen=True)
class Layout:
    """The parts of the target's format that apply. By default all of an answer is text."""

    thought: Span | None = None
    frame: Frame | None = None
    calls: Calls | None = None
    start: Start = Start.BEFORE_THOUGHT  # never IN_THOUGHT without a `thought`
    free_text: bool = True  # as opposed to JSON, a pattern, or nothing but calls
    types: dict[str, ArgumentTypes] = field(default_factory=dict)  # by function

    @property
    def required_frame(self) -> Frame | None:
        return self.frame if self.is_framed else None

    @property
    def is_framed(self) -> bool:
        return self.frame is not None and not self.frame.optional

    @property
    def is_bare(self) -> bool:
        """Whether the answer is nothing but JSON or a pattern. Its reader then has no use for a frame."""
        return not (self.free_text or self.thought or self.calls)

    @property
    def spellings(self) -> Spellings:
        return spellings_of(self.thought, self.frame, self.calls) + ((self.calls.cue,) if self.calls else ())

    @property
    def thought_breaks(self) -> Spellings:
        """What ends a thought in the place of its closing: a call's usual opening, up to the name.

        Its first marker is not enough, since a thought may mention that.
        """
        return (head(self.calls.first[:1]),) if self.calls and self.calls.in_thought else ()

    @property
    def may_open_thought(self) -> bool:
        """A model may think even though its template has turned that off. Only a grammar keeps it from that."""
        thinks_anyway = self.start is Start.BEFORE_TEXT and self.free_text
        return bool(self.thought) and (self.start is Start.BEFORE_THOUGHT or thinks_anyway)
