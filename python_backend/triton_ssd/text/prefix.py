"""A last message with `prefix`, which the model continues."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.text.chat import Json, split_thought
from triton_ssd.text.markers import THINK, THINK_END

# How a template begins a thought, or turns thinking off.
_OWN_THOUGHT = re.compile(rf"({THINK}\s*({THINK_END}\s*)?|{THINK_END}\s*)\Z")


class Prefix(NamedTuple):
    """Its thought and its text, each with the white space around the markers."""

    thought: str | None
    text: str | None  # None while the thought goes on

    @classmethod
    def of(cls, messages: Sequence[Json], thinks: bool) -> Self | None:
        """Unless the target `thinks` between markers, all of it is text."""
        for index, message in enumerate(messages):
            if message.get("prefix") and (index < len(messages) - 1 or "tool_calls" in message):
                raise RequestError(f"messages.{index}.prefix: only a last message without tool_calls can be continued")
        if not (messages and messages[-1].get("prefix")):
            return None
        content, reasoning = messages[-1]["content"], messages[-1].get("reasoning_content")
        if not thinks:
            return cls(None, content or reasoning or "")
        if reasoning:
            return cls(f"\n{reasoning}\n", f"\n\n{content}") if content else cls(f"\n{reasoning}", None)
        if split_thought(content)[0]:
            thought, _, text = content.partition(THINK_END)
            return cls(thought.split(THINK, 1)[-1], text)
        return cls(content.partition(THINK)[2], None) if content.lstrip().startswith(THINK) else cls(None, content)

    def after(self, prompt: str) -> str:
        """For one with a thought, which templates drop or close. `prompt` ends where the assistant's turn begins."""
        closed = "" if self.text is None else THINK_END + self.text
        return f"{_OWN_THOUGHT.sub('', prompt)}{THINK}{self.thought}{closed}"
