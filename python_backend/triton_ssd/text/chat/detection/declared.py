"""The format that a tokenizer declares in its `response_template`, as far as a `Format` can express it.

That declaration has patterns, which can parse an answer but cannot tell a grammar what to write. So they only find the
thought and the calls in the template's samples, and the spellings are what the template has written there.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from os.path import commonprefix
from typing import Any, TypeVar

import regex

from triton_ssd.text.chat.conversation import THOUGHT_KEYS, Json
from triton_ssd.text.chat.detection.samples import ARGUMENTS, CALL_ID, FUNCTION, PARAMETERS, TEXT, THOUGHT, Samples
from triton_ssd.text.chat.formats.catalog import PROMPTED
from triton_ssd.text.chat.formats.declaration import Calls, Format, Span, Tags
from triton_ssd.text.chat.formats.grammar import Form, Function, write_grammar
from triton_ssd.text.chat.formats.layout import Layout
from triton_ssd.text.chat.formats.spellings import ID, KEY, MARKER, NAME, markers_in, trigger
from triton_ssd.text.grammars import sandbox

DECLARED = "declared"

_Found = TypeVar("_Found")
_MARKER_START = re.compile(r"<|\[[A-Z]")
_PIECE = re.compile(rf"{MARKER.pattern}|\$[a-z]+|.", re.DOTALL)  # No marker or slot may be cut in two.


def declared_format(declaration: object, samples: Samples) -> Format:
    """The calls and the thought count only if the samples bear them out. Otherwise it is `prompted`, or has none."""
    if not declaration:
        return replace(PROMPTED, thought=None)
    found = _in_sandbox(_with_calls, declaration, samples)
    thought = _in_sandbox(_thought, declaration, samples)
    return replace(found if found and _compiles(found) else PROMPTED, thought=thought)


def _in_sandbox(work: Callable[[Any, Samples], _Found | None], declaration: object, samples: Samples) -> _Found | None:
    """The patterns are a stranger's, and may take any time or memory. An error only means that they are of no use."""
    trial = sandbox.submit(work, declaration, samples)
    return None if trial.exception() else trial.result()


def _thought(declaration: Any, samples: Samples) -> Span | None:
    (field,) = (declaration["fields"][name] for name in THOUGHT_KEYS if name in declaration["fields"])
    before, after = samples.answer.split(THOUGHT)
    *_, opening = _anchor(field, "open").finditer(before)
    closing = after.partition(TEXT)[0].strip()
    is_right = opening[0].strip() and not before[opening.end() :].strip() and _anchor(field, "close").fullmatch(closing)
    return Span((opening[0].strip(),), (closing,)) if is_right and closing and TEXT in after else None


def _with_calls(declaration: Any, samples: Samples) -> Format | None:
    field = declaration["fields"]["tool_calls"]
    (opening, closing), tags = _around_arguments(field, samples.call)
    # Where the declared close reaches the end of the turn, its last marker is what ends the answer.
    ends_turn = samples.call.rstrip().endswith(closing) and samples.answer.partition(TEXT)[2].strip()
    end = markers_in(closing)[-1] if ends_turn else ""
    calls = Calls(Span((opening,), (closing.removesuffix(end),)))
    if samples.two_calls:
        (_, between, _), _ = _around_arguments(field, samples.two_calls)
        calls = _several(opening, between, closing.removesuffix(end)) or calls
    # Only a marker can tell a call from the text before it. Without one, a call must start right where the model does.
    calls = replace(calls, tags=tags, in_text=bool(_MARKER_START.match(opening)))
    is_placed = calls.in_text or samples.call.startswith(samples.opening + trigger(opening))
    is_right = is_placed and opening.count(NAME) == 1 and NAME not in closing and samples.are_read_by(calls)
    return Format(DECLARED, calls, None, ends=(end,) if end else ()) if is_right else None


def _around_arguments(field: Json, answer: str) -> tuple[list[str], Tags | None]:
    """The fixed text before, between and after the arguments of the answer's calls."""
    start = next(_anchor(field, "open").finditer(answer)).start()
    end = [*_anchor(field, "close").finditer(answer, start)][-1].end()
    text = answer[start:end].strip().replace(FUNCTION, NAME).replace(CALL_ID, ID)
    tags = _tags(field, text) if field["content"] == "xml-inline" else None
    if tags:
        written = (tags.opening[0].replace(KEY, key) + f"{value}{tags.closing[0]}" for key, value in ARGUMENTS.items())
        return text.split("".join(written)), tags
    start = text.rindex("{", 0, text.index(json.dumps(next(iter(ARGUMENTS)))))
    return text.split(text[start : json.JSONDecoder().raw_decode(text, start)[1]]), None


def _tags(field: Json, text: str) -> Tags:
    """The tags around the first argument, which is a string."""
    first, second, *_ = regex.finditer(field["content_args"]["tag_pattern"], text, regex.DOTALL)
    key, value = next(iter(ARGUMENTS.items()))
    opening, closing = text[first.start() : second.start()].split(str(value))
    return Tags((opening.replace(key, KEY),), (closing,))


def _several(before: str, between: str, after: str) -> Calls | None:
    """What stands between two calls is a closing, a separator and an opening. The rest belongs to the section."""
    closing = "".join(commonprefix([_PIECE.findall(between), _PIECE.findall(after)]))  # noqa: RUF071
    further = between.removeprefix(closing)
    backwards = [_PIECE.findall(text)[::-1] for text in (further, before)]
    opening = "".join(reversed(commonprefix(backwards)))  # noqa: RUF071
    section = Span((before.removesuffix(opening),), (after.removeprefix(closing),))
    return Calls(Span((opening,), (closing,)), section, (further.removesuffix(opening),)) if NAME in opening else None


def _anchor(field: Json, side: str) -> regex.Pattern[str]:
    """The pattern for a field's "open" or "close". It is declared as a literal, as several, or as a pattern."""
    if side not in field:
        return regex.compile(field[f"{side}_pattern"], regex.DOTALL)
    literals = [field[side]] if isinstance(field[side], str) else field[side]
    return regex.compile("|".join(map(regex.escape, sorted(literals, key=len, reverse=True))))


def _compiles(found: Format) -> bool:
    from triton_ssd.text.grammars.rules import fault_of

    form = Form(functions=[Function(FUNCTION, PARAMETERS, strict=False)], layout=Layout(calls=found.calls))
    try:
        return not fault_of(write_grammar(form, {}).text)
    except Exception:  # The writer counts on a declaration that makes sense.
        return False
