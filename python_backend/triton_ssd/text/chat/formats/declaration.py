"""What a format declares. Its detection, its grammar and its parser all follow from that."""

from dataclasses import dataclass

from triton_ssd.text.chat.formats.spellings import Spellings, head, joined, markers_in

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")


@dataclass(frozen=True)
class Span:
    opening: Spellings = ("",)
    closing: Spellings = ("",)


@dataclass(frozen=True)
class Frame(Span):
    """What stands around an answer's text. The answer may end without the closing."""

    optional: bool = False  # A model writes it only after a thought, and not always.
    preamble: str = ""  # the opening of a text before calls, if that is not the first opening


@dataclass(frozen=True)
class Tags(Span):
    """What stands around each argument. A string is written as it is, and any other value as JSON.

    Unless the opening has a TYPE, only the schema tells a string from a number.
    """

    types: tuple[str, ...] = ()  # the word for each of JSON_TYPES


@dataclass(frozen=True)
class Calls:
    """The arguments are a JSON object, unless there are `tags` or a `quote`."""

    each: Span  # This stands around a call's arguments, and its opening has the NAME.
    section: Span = Span()  # around all calls
    separator: Spellings = ()  # Without one, an answer has only one call.
    tags: Tags | None = None
    quote: str = ""  # With this, the JSON has bare keys, and its strings stand unescaped between two of these.
    sorts_keys: bool = False  # The template sorts keys, so the model never sees a schema's order.
    in_text: bool = True  # A call may break into a text. If not, it comes first, or after a frame has closed.
    in_thought: bool = False  # A model may begin its calls without closing its thought.
    cue: str = ""  # a special token that may come before the calls, and that adds no text
    earlier: str = ""  # the section's opening that the server writes in an earlier answer, if not the first
    id: str = ""  # The model was trained on ids of this form in earlier answers. It ends in the ID.

    @property
    def first(self) -> Spellings:
        """All that stands before the first call's arguments."""
        return joined(self.section.opening, self.each.opening)

    @property
    def further(self) -> Spellings:
        return joined(self.separator, self.each.opening)

    @property
    def tag_followers(self) -> tuple[str, str]:
        """How the next argument starts, and how the call's closing does. Only before these does a tag close."""
        assert self.tags
        return head(self.tags.opening), head(self.each.closing)


THINK = Span(("<think>",), ("</think>",))


@dataclass(frozen=True)
class Format:
    """An answer is a thought, then a text, and then calls. Each of them may be missing."""

    name: str
    calls: Calls
    thought: Span | None = THINK
    frame: Frame | None = None
    ends: tuple[str, ...] = ()  # the tokens with which a model waits for the results of its calls
    prompted: bool = False  # The template knows no tools, so the server describes them.
    # A budget writes this before a thought's closing. Without it, SmolLM3 starts over with a second thought.
    thought_end: str = "\n"

    @property
    def required_frame(self) -> Frame | None:
        """The frame, if every text has it."""
        return self.frame if self.frame and not self.frame.optional else None

    @property
    def spellings(self) -> Spellings:
        return spellings_of(self.thought, self.frame, self.calls)

    @property
    def markers(self) -> frozenset[str]:
        return frozenset(markers_in(*self.spellings))

    def has_marker(self, token: str) -> bool:
        return any(token in spelling for spelling in self.spellings)


def spellings_of(thought: Span | None, frame: Frame | None, calls: Calls | None) -> Spellings:
    """All the fixed text that the parser reads."""
    spans = [thought, frame, *((calls.section, calls.each, calls.tags) if calls else ())]
    around = [spelling for span in spans if span for spelling in span.opening + span.closing]
    return tuple(filter(None, [*around, calls.quote if calls else ""]))
