"""An earlier answer that a client got with its markers still in it, and has sent back as the content."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import MAX_CALLS, Json, opens_thought, split_thought
from triton_ssd.text.chat.formats.declaration import Calls, Format
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind, Part, text_of
from triton_ssd.text.chat.formats.spellings import ID, ID_PATTERN, joined, trigger
from triton_ssd.text.chat.templates.prefix import unframed
from triton_ssd.text.chat.templates.template import MAX_SECONDS

_CHUNK_CHARACTERS = 2048  # The parser copies all that it has not yet read whenever it reads a part.


@dataclass(frozen=True)
class RawAnswers:
    """It serves one request, on one thread, whose CPU time it limits."""

    format: Format
    escape: Callable[[str], str]
    started: float = field(default_factory=time.thread_time)

    def read(self, message: Json) -> Json:
        """The message with its thought and its calls under their own keys, so that the template writes them anew."""
        if message.get("prefix"):
            return {**message, "content": unframed(message["content"], self.format)}
        if message["role"] != "assistant" or not self._needs_reading(message["content"]):
            return message
        found = None if "tool_calls" in message else self._fields(message, self.format.calls)
        return {**message, **(found or self._fields(message, None) or {})}

    def _needs_reading(self, content: str) -> bool:
        """Markers that are not escaped reach the template as they are, unless it would put a frame around them."""
        if frame := self.format.required_frame:
            starts = (*frame.opening, *self.format.calls.first, *(self.format.thought or frame).opening)
            return content.startswith(tuple(map(trigger, starts))) or any(each in content for each in frame.closing)
        return any(marker in content for marker in self._escaped_markers)

    @cached_property
    def _escaped_markers(self) -> list[str]:
        return [marker for marker in self.format.markers if self.escape(marker) != marker]

    def _fields(self, message: Json, calls: Calls | None) -> Json | None:
        """The message's new keys, or None if it has no complete `calls`. The text may only mention a call."""
        parser = AnswerParser(self._layout(message, calls))
        parts = self._parts(parser, message["content"])
        fields: dict[str, Any] = {"content": text_of(parts, Kind.CONTENT)}
        if reasoning := text_of(parts, Kind.THOUGHT):
            fields["reasoning_content"] = reasoning
        if not calls:
            return fields
        found = _calls(parts) if parser.has_called and _ends_in_call(parts, calls) else []
        return fields | {"tool_calls": found} if 0 < len(found) <= MAX_CALLS else None

    def _layout(self, message: Json, calls: Calls | None) -> Layout:
        content = message["content"]
        thought = None if "reasoning_content" in message else self.format.thought
        start = Start.BEFORE_THOUGHT
        if thought and not (self.format.required_frame or opens_thought(content, thought)):
            start = Start.IN_THOUGHT if split_thought(content, thought)[0] else start
        return Layout(thought, self.format.frame, calls, start)

    def _parts(self, parser: AnswerParser, content: str) -> list[Part]:
        parts: list[Part] = []
        for at in range(0, len(content), _CHUNK_CHARACTERS):
            if time.thread_time() - self.started > MAX_SECONDS:
                raise RequestError(f"messages: the markers in earlier answers take over {MAX_SECONDS} s to read")
            parts += parser.read(content[at : at + _CHUNK_CHARACTERS], last=at + _CHUNK_CHARACTERS >= len(content))
        return parts


def _ends_in_call(parts: list[Part], calls: Calls) -> bool:
    """Whether nothing follows the last call. The parser would take any further text for that call's closing."""
    closings = (re.escape(each.strip()) for each in joined(calls.each.closing, calls.section.closing))
    trailing = list(takewhile(lambda part: part.kind is Kind.MARKUP, reversed(parts)))
    rest = "".join(part.source for part in reversed(trailing))
    return bool(re.fullmatch("|".join(closings).replace(re.escape(ID), ID_PATTERN), rest.strip()))


def _calls(parts: list[Part]) -> list[Json]:
    """The calls among these parts. There are none at all if the arguments of any are no JSON object."""
    starts = [at for at, part in enumerate(parts) if part.kind is Kind.CALL]
    calls: list[Json] = []
    for start, end in zip(starts, [*starts[1:], len(parts)], strict=True):
        try:
            arguments = from_json(text_of(parts[start:end], Kind.ARGUMENTS), allow_inf_nan=False)
        except ValueError:
            return []
        calls.append({"type": "function", "function": {"name": parts[start].text, "arguments": arguments}})
    return calls if all(isinstance(call["function"]["arguments"], dict) for call in calls) else []
