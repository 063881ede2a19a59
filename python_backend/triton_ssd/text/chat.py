"""A chat on its way to the template."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from triton_ssd.text.markers import THINK, THINK_END

Json = Mapping[str, Any]

# A template may have opened the thought, so its end can stand alone. After a space or a quote, that is only a mention.
_THOUGHT = re.compile(rf"\s*{THINK}.*?{THINK_END}\s*|(?!\s*{THINK}).*?(?<![ `'\"]){THINK_END}\s*", re.DOTALL)


class Chat(NamedTuple):
    messages: Sequence[Json]
    tools: Sequence[Json] = ()

    def having(self, messages: Sequence[Json]) -> Self:
        return self._replace(messages=messages)


def split_thought(content: str) -> tuple[str, str]:
    """The whole thought with which an answer starts, if any, with its markers, and the rest."""
    end = match.end() if (match := _THOUGHT.match(content)) else 0
    return content[:end], content[end:]


def without(message: Json, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in keys}


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Keys too, as a template may write any string."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
    return [map_strings(change, item) for item in value] if isinstance(value, list | tuple) else value
