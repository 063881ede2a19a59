"""Finds a template's format among the declarations, by what the template writes."""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from triton_ssd.text.formats.catalog import AUTO, FORMATS, PROMPTED
from triton_ssd.text.formats.declaration import Calls, Format, Frame, Span
from triton_ssd.text.formats.layout import ArgumentTypes, Layout
from triton_ssd.text.formats.parser import AnswerParser, Kind
from triton_ssd.text.formats.samples import ARGUMENTS, FUNCTION, TEXT, Samples
from triton_ssd.text.formats.spellings import Spellings, head, markers_in, trigger

_OWN_FORMATS = [each for each in FORMATS.values() if not each.prompted]
_TYPES = {FUNCTION: ArgumentTypes({"count": ("integer",)})}
_WORD = re.compile(r"\w+|\S")


def detect_format(samples: Samples, source: str, tokens: Collection[str], name: str = AUTO) -> Format:
    """`source` is the template's, and `tokens` are the tokenizer's added ones. A `name` chooses only the calls."""
    found = _by_calls(samples, source, tokens) or PROMPTED
    found = replace(found, thought=_thought(found, samples, source), frame=_frame(found, samples, source))
    if name == AUTO:
        return found
    named = FORMATS[name]
    return replace(named, thought=found.thought, frame=found.frame, ends=found.ends + named.ends)


def reads_call(calls: Calls, samples: Samples) -> bool:
    """Whether the parser finds the sample's call, with nothing before it that a plain answer lacks."""
    starts = [at for spelling in calls.first if (at := samples.call.find(head((spelling,)))) >= 0]
    if not starts:
        return False
    before, call = samples.call[: min(starts)], samples.call[min(starts) :]
    if not set(_WORD.findall(before)) <= set(_WORD.findall(samples.opening + samples.answer)):
        return False
    parser = AnswerParser(Layout(calls=calls, types=_TYPES))
    parts = parser.read(call, last=True)
    name, arguments = (
        "".join(part.text for part in parts if part.kind is kind) for kind in (Kind.CALL, Kind.ARGUMENTS)
    )
    try:
        return parser.has_called and name == FUNCTION and json.loads(arguments) == ARGUMENTS
    except ValueError:
        return False


def _by_calls(samples: Samples, source: str, tokens: Collection[str]) -> Format | None:
    if not samples.call:
        return _by_markers(source + samples.tool_prompt) if samples.tool_prompt else None
    found = next((each for each in _OWN_FORMATS if _reads_loosely(each.calls, samples)), None)
    # DeepSeek's templates write calls and list no tools. So do their copies in distilled models, which never learnt
    # to call and have no tokens for it.
    if found and not samples.tool_prompt and trigger(found.calls.first[0]) not in tokens:
        return None
    return found


def _reads_loosely(calls: Calls, samples: Samples) -> bool:
    """Around JSON, white space means nothing, and the templates of fine-tuned models differ in it."""
    if calls.tags or calls.quote:
        return reads_call(calls, samples)
    each, section = (Span(_squeezed(span.opening), _squeezed(span.closing)) for span in (calls.each, calls.section))
    return reads_call(replace(calls, each=each, section=section), Samples(*_squeezed(samples)))


def _squeezed(texts: Spellings) -> Spellings:
    return tuple("".join(text.split()) for text in texts)


def _by_markers(text: str) -> Format | None:
    """For a template that lists tools and writes no calls. Of formats that start alike, the one with most markers."""
    signs = {each: _signs(each.calls) for each in _OWN_FORMATS if markers_in(trigger(each.calls.first[0]))}
    shown = [each for each in signs if all(sign in text for sign in signs[each])]
    return max(shown, key=lambda each: len(signs[each]), default=None)


def _signs(calls: Calls) -> set[str]:
    return {*markers_in(calls.first[0]), *([trigger(calls.tags.opening[0])] if calls.tags else [])}


def _thought(found: Format, samples: Samples, source: str) -> Span | None:
    """Many templates only take thoughts out, or ask for them in some mode, so a mention in the source is enough."""
    text = source + samples.opening + samples.answer
    for each in (found, *_OWN_FORMATS):
        assert each.thought
        # A closing that a text has too says nothing of thoughts.
        closings = set(each.thought.closing) - set(each.frame.closing if each.frame else ())
        if any(spelling.strip() in text for spelling in (*each.thought.opening, *closings)):
            return each.thought
    return None


def _frame(found: Format, samples: Samples, source: str) -> Frame | None:
    """A template writes a frame around each text. It only asks for one that is optional."""
    if found.frame and found.frame.optional:
        return found.frame if found.frame.opening[0] in source else None
    frames = [each.frame for each in _OWN_FORMATS if each.frame and not each.frame.optional]
    return next((frame for frame in frames if any(each + TEXT in samples.answer for each in frame.opening)), None)
