"""The one reader of the JSON that clients send, on any port.

It takes UTF-8, perhaps after a byte order mark. It refuses NaN and Infinity, lone surrogates, more than 200 levels,
integers of more than 4,300 digits, and a key that occurs twice in an object. Each exception keeps clients working.
"""

import json
from typing import Any

from pydantic_core import from_json


def read_json(sent: str | bytes, *, last_key_wins: bool = False, checked_later: bool = False) -> Any:
    """Raises ValueError.

    `last_key_wins` is for OpenAI's and Anthropic's formats, whose clients are used to servers that allow repeated keys.
    `checked_later` leaves NaN, surrogates and depth to the checks of the fields. A refusal then names its field, and a
    key that is ignored may hold anything, such as a logprob of -Infinity in a message that a client sends back.
    """
    text = (sent.decode() if isinstance(sent, bytes) else sent).removeprefix("\N{BYTE ORDER MARK}")
    if not checked_later:
        value = from_json(text.encode(), allow_inf_nan=False)
        if last_key_wins:
            return value
    hook = None if last_key_wins else _without_repeats
    try:
        return json.loads(text, object_pairs_hook=hook, parse_int=_integer, parse_float=_real)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """JSON parsers disagree on which of two values counts, so a filter in front of us may have seen the other."""
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} occurs twice")
        found[key] = value
    return found


def _integer(text: str) -> int:
    """With `int` or `float` itself, the parser would stay in C for a whole list of numbers, and keep the GIL."""
    return int(text)


def _real(text: str) -> float:
    return float(text)
