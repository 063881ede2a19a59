"""A chat on its way to the template."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from triton_ssd.text.chat.formats.catalog import PROMPTED
from triton_ssd.text.chat.formats.declaration import THINK, Format, Span

Json = Mapping[str, Any]

MAX_CALLS = 1024  # in one message
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # the names by which templates know a thought

_QUOTES = (" ", "`", "'", '"')


class Chat(NamedTuple):
    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    documents: Sequence[Json] = ()
    format: Format = PROMPTED

    @property
    def thought(self) -> Span:
        """Even if a model does not think, its template may come from one that does, and look for the usual markers."""
        return self.format.thought or THINK

    def with_messages(self, messages: Sequence[Json]) -> Self:
        return self._replace(messages=messages)

    def map_messages(self, change: Callable[[Json], Json]) -> Self:
        return self.with_messages([*map(change, self.messages)])


def is_continued(messages: Sequence[Json]) -> bool:
    return bool(messages and messages[-1].get("prefix"))


def opens_thought(content: str, thought: Span) -> bool:
    return content.lstrip().startswith(thought.opening)


def split_thought(content: str, thought: Span) -> tuple[str, str]:
    """The thought with which an answer starts, markers included, and the rest. The first is empty if it has none.

    A template may have opened the thought, so its closing can stand alone. After a space or a quote, that is only a
    mention.
    """
    is_opened = opens_thought(content, thought)
    for closing in re.finditer(rf"{re.escape(thought.closing[0])}\s*", content):
        if is_opened or not content.endswith(_QUOTES, 0, closing.start()):
            return content[: closing.end()], content[closing.end() :]
    return "", content


def without(message: Json, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in keys}


def map_arguments(change: Callable[[Any], object], message: Json) -> Json:
    calls = [
        {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Change every string in a JSON value. That includes the keys, since a template may write those too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
    return [map_strings(change, item) for item in value] if isinstance(value, list | tuple) else value
