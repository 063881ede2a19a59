"""Writes the grammar of an answer that has a form, may call tools, or both. The syntax is llguidance's Lark."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.formats.declaration import Calls, Frame, Span
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.markers import Markers, literal, words
from triton_ssd.text.chat.formats.schema_trial import Job, Written, regex_rules, schema_rules
from triton_ssd.text.chat.formats.spellings import NAME, Spellings, trigger
from triton_ssd.text.grammars.schemas import Strictness

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
_TEXT, _GAP = "TEXT", "GAP?"
_TERMINALS = ("TEXT: /(?s:.*)/", r"GAP: /\n{1,2}/")
_GIVING_KEYS = ("allOf", "anyOf", "oneOf", "$ref", "required", "patternProperties", "propertyNames", "minProperties")


class Function(NamedTuple):
    name: str
    parameters: Schema | None
    strict: bool


@dataclass(frozen=True)
class Form:
    """What an answer may be."""

    schema: Schema | None = None  # of an answer that is no call; None for any text
    regex: str | None = None  # in the place of a schema
    choices: Sequence[str] = ()  # in the place of a schema
    functions: Sequence[Function] = ()  # They need a layout with calls.
    must_call: bool = False
    several_calls: bool = True
    layout: Layout = field(default_factory=Layout)
    strictness: Strictness = Strictness.LENIENT  # for `schema`

    @property
    def is_free(self) -> bool:
        return self.schema is None and not (self.regex or self.choices or self.must_call)


class Grammar(NamedTuple):
    text: str
    layout: Layout  # the form's, with all that the parser must know of it


def write_grammar(form: Form, tokens: Mapping[str, int], tags: Collection[str] = ()) -> Grammar:
    """`tokens` are those that a grammar names by id, and `tags` those of them that are text too.

    Raises RequestError for a schema that cannot be enforced.
    """
    markers = Markers.within(form.layout.spellings, tokens, tags)
    writer = _Writer(form, markers)
    lines = [f"start: {writer.answer()}", *_TERMINALS, *writer.definitions]
    if _forcing_may_err(form, tokens, markers):
        lines.append('%llguidance {"no_forcing": true}')
    return Grammar("\n".join(lines), writer.layout)


def _forcing_may_err(form: Form, tokens: Collection[str], markers: Markers) -> bool:
    """Where a text leaves no choice, llguidance tokenizes it and allows only those tokens.

    That turns a schema's spelling of a special token into the token. It also spells out a closing tag, though the model
    writes the tag's token, and that tag leaves no choice after a string of the greatest length.
    """
    schemas = json.dumps([form.schema, form.functions, form.regex, form.choices], ensure_ascii=False)
    if any(json.dumps(spelling, ensure_ascii=False)[1:-1] in schemas for spelling in tokens):
        return True
    calls = form.layout.calls
    closings = "".join(calls.tags.closing) if calls and calls.tags else ""
    return '"maxLength"' in schemas and any(tag in closings for tag in markers.tags)


def schema_to_check(form: Form) -> str:
    """The schema as JSON, if the answer is promised to be valid and its grammar alone does not ensure that."""
    if form.schema is None or form.strictness is not Strictness.CHECKED:
        return ""
    return json.dumps(form.schema) if _schema_rules(form).left_out else ""


class _Writer:
    """Its methods give expressions, and collect the definitions that those need."""

    def __init__(self, form: Form, markers: Markers) -> None:
        self.definitions: list[str] = []
        self.layout = replace(form.layout, free_text=form.is_free)
        self._form, self._markers = form, markers
        self._names: dict[tuple[str, str], str] = {}
        self._gap = "" if self.layout.is_framed else _GAP
        self._calls = self.layout.calls if form.functions else None
        self._arguments = self._argument_rules(self._calls) if self._calls else []

    def answer(self) -> str:
        layout = self.layout
        after_thought = self._framed(layout.required_frame) if layout.required_frame else self._unframed()
        rest = self._define("answer", " | ".join(after_thought))
        if not layout.thought:
            return rest
        if layout.start is Start.IN_THOUGHT:
            return self._from_thought(layout.thought, rest)
        if not layout.may_open_thought:
            return rest
        return f"{rest} | {self._after(self._gap, layout.thought.opening)} {self._from_thought(layout.thought, rest)}"

    def _from_thought(self, thought: Span, rest: str) -> str:
        """A thought that has begun, and all that follows it."""
        ways = [f"{self._after(_TEXT, thought.closing)} {self._gap} {rest}"]
        if self._calls and self.layout.thought_breaks:
            ((start, call),) = self._by_start(self._calls, self._calls.first[:1])
            ways.append(f"{self._text_up_to(start)} {call} {self._after_first_call(self._calls)}")
        return f"({' | '.join(ways)})"

    def _text_up_to(self, start: str) -> str:
        """Text and then `start`, which ends the text only once it is whole, or at a leading special token."""
        spelt = self._define("spelt", f"{_TEXT} {literal(start)}", "[lazy]")
        is_special = not self._markers.split(start, tags_as_text=True)[0]
        return f"({spelt} | {_TEXT} {self._markers.fixed(start)})" if is_special else spelt

    def _unframed(self) -> list[str]:
        form, calls = self._form, self._calls
        ways = [] if form.must_call else [self._text()]
        if calls and calls.in_text:
            ways.append(self._all_calls(calls, _TEXT if form.is_free else _GAP))
        elif calls and form.schema is not None and not form.must_call:
            raise RequestError("tool_choice: in this format a JSON answer looks like a call; use none or required")
        elif calls:
            cue = self._markers.either((calls.cue, "")) if calls.cue in dict(self._markers.tokens) else ""
            ways.append(f"{cue} {self._all_calls(calls, '')}")
        return ways

    def _framed(self, frame: Frame) -> list[str]:
        """Free text may take several frames, as when a model says what it will do before it does it."""
        form, opening = self._form, self._after("", frame.opening)
        calls = [self._all_calls(self._calls, "")] if self._calls else []
        if form.is_free:
            later = " | ".join([f"{opening} framed", *calls])
            ways = [_TEXT, f"{self._after(_TEXT, frame.closing)} ({later})?"]
            ways += [self._all_calls(self._calls, _TEXT)] if self._calls and self._calls.in_text else []
        else:
            closing = self._markers.either(frame.closing)
            ways = [] if form.must_call else [f"{self._text()} {closing}?"]
            ways += [f"{closing} {each}" for each in calls]
        self.definitions.append(f"framed: {' | '.join(ways)}")
        return ["framed"] if self.layout.start is Start.IN_TEXT else [f"{opening} framed", *calls]

    def _text(self) -> str:
        form = self._form
        if form.choices:
            return self._define("CHOICE", " | ".join(map(literal, form.choices)))
        if form.schema is None and not form.regex:
            return _TEXT
        result = regex_rules("guided_regex", form.regex) if form.regex else _schema_rules(form)
        self.definitions.append(result.rules)
        return result.names[0]

    def _all_calls(self, calls: Calls, before: str) -> str:
        """Once a model has opened a call, that must be a valid one."""
        first = [f"{self._after(before, (start,))} {rest}" for start, rest in self._by_start(calls, calls.first)]
        return self._define("calls", f"({' | '.join(first)}) {self._after_first_call(calls)}")

    def _after_first_call(self, calls: Calls) -> str:
        further = [f"{self._markers.fixed(start)} {rest}" for start, rest in self._by_start(calls, calls.further)]
        more = f"({' | '.join(further)})*" if further and self._form.several_calls else ""
        return f"{more} {self._markers.either(calls.section.closing)}"

    def _by_start(self, calls: Calls, openings: Spellings) -> list[tuple[str, str]]:
        """What may stand before a function's name, each with the rule for the rest of the call."""
        tails = defaultdict(list)
        for opening in openings:
            start, _, tail = opening.partition(NAME)
            tails[start].append(tail)
        written_end = calls.tag_followers[1] if calls.tags else ""
        closing = self._markers.either(tuple(each.removeprefix(written_end) for each in calls.each.closing))
        return [(start, f"{self._named(tuple(each))} {closing}") for start, each in tails.items()]

    def _named(self, tails: Spellings) -> str:
        either = self._markers.either(tails)
        tail = self._define("tail", either) if either else ""
        functions = zip(self._form.functions, self._arguments, strict=True)
        return self._define("named", " | ".join(f"{words(each.name)} {tail} {rule}" for each, rule in functions))

    def _argument_rules(self, calls: Calls) -> list[str]:
        functions = self._form.functions
        jobs = (_arguments_job(index, function, calls, self._markers) for index, function in enumerate(functions))
        result = schema_rules("tools", *jobs)
        self.definitions.append(result.rules)
        if calls.tags and not calls.tags.types:
            types = {function.name: each for function, each in zip(functions, result.types, strict=True)}
            self.layout = replace(self.layout, types=types)
        return result.names

    def _after(self, before: str, spellings: Spellings) -> str:
        """One of the spellings, after the text `before`, if any."""
        rests = defaultdict(list)
        for spelling in spellings:
            rests[trigger(spelling)].append(spelling.removeprefix(trigger(spelling)))
        ways = [f"{self._triggered(before, each)} {self._markers.either(tuple(rests[each]))}" for each in rests]
        return f"({' | '.join(ways)})"

    def _triggered(self, before: str, marker: str) -> str:
        """A lazy rule wins over free text as soon as it matches.

        Where free text may stand, a model can spell a marker out even if it has a token, and a parser cannot tell.
        """
        text = str(self._markers.split(marker)[0])
        may_be_spelt = before == _TEXT or (self._form.is_free and not self.layout.is_framed)
        if not (before or may_be_spelt):
            return self._markers.fixed(marker)
        ways = []
        if may_be_spelt or text == marker:
            ways.append(self._define("spelt", f"{before} {literal(marker)}", "[lazy]"))
        if text != marker:
            lead = self._define("LEAD", f"{before} {literal(text)}") if text else before
            ways.append(f"{lead} {self._markers.fixed(marker.removeprefix(text))}")
        return f"({' | '.join(ways)})"

    def _define(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self.definitions.append(f"{name}{attributes}: {body}")
        return self._names[kind, body]


def _schema_rules(form: Form) -> Written:
    job = Job("guided_decoding_guide", json.dumps(form.schema), form.strictness, ordered=True)
    return schema_rules(job.field, job)


def _arguments_job(index: int, function: Function, calls: Calls, markers: Markers) -> Job:
    """A function that has no properties, and says nothing else of its keys, takes no arguments."""
    schema = {**(function.parameters or {"properties": {}}), **ANY_OBJECT}
    if schema.get("properties") == {} and not any(map(schema.get, _GIVING_KEYS)):
        schema.setdefault("additionalProperties", False)
    strictness = Strictness.STRICT if function.strict else Strictness.FORGIVING
    ordered = function.strict and not calls.sorts_keys
    syntax = (calls, markers) if calls.tags or calls.quote else None
    return Job(f"tools.{index}.function.parameters", json.dumps(schema), strictness, ordered, syntax)
