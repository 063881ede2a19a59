"""A last message with `prefix`, which the model continues."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import Json, is_continued, opens_thought, split_thought
from triton_ssd.text.chat.formats.declaration import Format


class Spacing(NamedTuple):
    """The white space that a template puts around a thought."""

    after_opening: str = ""
    before_closing: str = ""
    after_closing: str = ""


class Prefix(NamedTuple):
    """The thought and the text of that message, without their markers."""

    thought: str | None
    text: str | None  # None while the thought goes on
    is_spaced: bool = True  # It came with its markers, so it has the white space beside them.

    @classmethod
    def of(cls, messages: Sequence[Json], chat_format: Format) -> Self | None:
        """Unless the format has a thought, all of it is text."""
        for index, message in enumerate(messages):
            if message.get("prefix") and (index < len(messages) - 1 or "tool_calls" in message):
                raise RequestError(f"messages.{index}.prefix: only a last message without tool_calls can be continued")
        if not is_continued(messages):
            return None
        content, reasoning = messages[-1]["content"], messages[-1].get("reasoning_content")
        thought, text = chat_format.thought, unframed(content, chat_format)
        if not thought:
            return cls(None, text or reasoning or "")
        if reasoning:
            return cls(reasoning, text if content else None, is_spaced=False)
        is_opened = opens_thought(content, thought)
        is_framed = text != content
        closes_thought = not is_framed and bool(split_thought(content, thought)[0])  # The template has opened it.
        if not (is_opened or closes_thought):
            return cls(None, text)
        inside, closing, rest = content.partition(thought.closing[0])
        inside = inside.partition(thought.opening[0])[2] if is_opened else inside
        return cls(inside, unframed(rest, chat_format) if closing else None)

    def after(self, prompt: str, chat_format: Format, spacing: Spacing) -> str:
        """Append a prefix that has a thought, which a template would drop or close, to a prompt that opens a turn."""
        thought, frame = chat_format.thought, chat_format.required_frame
        assert thought
        spacing = Spacing() if self.is_spaced else spacing
        begun = f"{_before_answer(prompt, chat_format)}{thought.opening[0]}{spacing.after_opening}{self.thought}"
        if self.text is None:
            return begun
        closing = f"{spacing.before_closing}{thought.closing[0]}{spacing.after_closing}"
        return f"{begun}{closing}{frame.opening[0] if frame else ''}{self.text}"


def unframed(text: str, chat_format: Format) -> str:
    openings = chat_format.required_frame.opening if chat_format.required_frame else ()
    return next((text.removeprefix(each) for each in openings if text.startswith(each)), text)


def _before_answer(prompt: str, chat_format: Format) -> str:
    """The prompt without what its template has written of the answer: a thought's markers, or a frame's opening."""
    thought, frame = chat_format.thought, chat_format.required_frame
    assert thought
    opening, closing = (rf"{re.escape(each[0].rstrip())}\s*" for each in (thought.opening, thought.closing))
    written = f"{opening}|{re.escape(frame.opening[0])}" if frame else f"{opening}({closing})?|{closing}"
    return re.sub(rf"({written})\Z", "", prompt)
