"""Finds a template's format among the declarations, by what the template writes."""

from collections.abc import Collection
from dataclasses import replace

from triton_ssd.text.chat.detection.declared import declared_format
from triton_ssd.text.chat.detection.samples import TEXT, THOUGHT, Samples
from triton_ssd.text.chat.formats.catalog import AUTO, FORMATS, PROMPTED
from triton_ssd.text.chat.formats.declaration import Calls, Format, Frame, Span
from triton_ssd.text.chat.formats.spellings import Spellings, markers_in, trigger

_NATIVE_FORMATS = [each for each in FORMATS.values() if not each.prompted]


def detect_format(
    samples: Samples, source: str, tokens: Collection[str], declaration: object = None, name: str = AUTO
) -> Format:
    """The catalog's format that reads back the template's call, or else one whose markers the template mentions.

    Failing those, it is the tokenizer's `declaration`, and last `prompted`. The markers of thoughts and frames are
    found apart from the calls, and a `name` chooses only the calls. `source` is the template's text, and `tokens` are
    the tokenizer's added tokens.
    """
    if samples.call:
        found = next((each for each in _NATIVE_FORMATS if writes_calls_as(each.calls, samples)), PROMPTED)
    else:
        found = _by_markers(source + samples.tool_prompt)
    thinking = _by_thought(found, samples, source)
    # Where both are right, the catalog wins. A declaration yields only the one spelling that the template writes, and
    # the catalog also has those that the models write, and the tokens with which they wait for a result.
    if found.prompted or (THOUGHT in samples.answer and not thinking.thought):
        declared = declared_format(declaration, samples)
        found = declared if found.prompted else found
        thinking = declared if declared.thought else thinking
    # DeepSeek's templates write calls and list no tools. So do their copies in distilled models, which never learnt
    # to call and have no tokens for it.
    if not samples.tool_prompt and trigger(found.calls.first[0]) not in tokens:
        found = PROMPTED
    chosen = found if name == AUTO else FORMATS[name]
    ends = tuple(dict.fromkeys(found.ends + chosen.ends))
    frame = _frame(found, samples, source)
    return replace(chosen, thought=thinking.thought, thought_end=thinking.thought_end, frame=frame, ends=ends)


def writes_calls_as(calls: Calls, samples: Samples) -> bool:
    """Whether the template writes calls so. White space around JSON is ignored, since fine-tunes differ in it."""
    if calls.tags or calls.quote:
        return samples.are_read_by(calls)
    each = Span(_without_space(calls.each.opening), _without_space(calls.each.closing))
    section = Span(_without_space(calls.section.opening), _without_space(calls.section.closing))
    return Samples(*_without_space(samples)).are_read_by(replace(calls, each=each, section=section))


def _without_space(texts: Spellings) -> Spellings:
    return tuple("".join(text.split()) for text in texts)


def _by_markers(text: str) -> Format:
    """The format of a template that writes no calls, by the markers in it. If several fit, the one with most wins."""
    signs = {each: _signs(each.calls) for each in _NATIVE_FORMATS if markers_in(trigger(each.calls.first[0]))}
    shown = [each for each in signs if all(sign in text for sign in signs[each])]
    return max(shown, key=lambda each: len(signs[each]), default=PROMPTED)


def _signs(calls: Calls) -> set[str]:
    signs = set(markers_in(calls.first[0]))
    if calls.tags:
        signs.add(trigger(calls.tags.opening[0]))
    return signs


def _by_thought(found: Format, samples: Samples, source: str) -> Format:
    """Many templates only take thoughts out, or ask for them in some mode, so a mention in the source is enough."""
    text = source + samples.opening + samples.answer
    for each in (found, *_NATIVE_FORMATS):
        assert each.thought
        # A closing that a text has too says nothing of thoughts.
        closings = set(each.thought.closing) - set(each.frame.closing if each.frame else ())
        if any(spelling.strip() in text for spelling in (*each.thought.opening, *closings)):
            return each
    return replace(found, thought=None)


def _frame(found: Format, samples: Samples, source: str) -> Frame | None:
    """A template writes a frame around each text. It only asks for one that is optional."""
    if found.frame and found.frame.optional:
        return found.frame if found.frame.opening[0] in source else None
    frames = [each.required_frame for each in _NATIVE_FORMATS if each.required_frame]
    return next((frame for frame in frames if any(each + TEXT in samples.answer for each in frame.opening)), None)
