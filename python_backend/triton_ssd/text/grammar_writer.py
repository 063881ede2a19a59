"""Writes the grammar of an answer that must be JSON, may call tools, or both. The syntax is llguidance's Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from triton_ssd.errors import RequestError
from triton_ssd.text.json_grammar.schemas import Rigour
from triton_ssd.text.markers import (
    HERMES,
    LLAMA3,
    LLAMA3_STARTS,
    NAME_KEY,
    PYTHON_TAG,
    THINK,
    THINK_END,
    TOOL_CALL,
    TOOL_CALL_END,
    CallSyntax,
)
from triton_ssd.text.schema_trial import Job, written

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
_TEXT = "(?s:.*)"
_GIVING_KEYS = ("allOf", "anyOf", "oneOf", "$ref", "required", "patternProperties", "propertyNames", "minProperties")


class Thought(Enum):
    NONE = auto()
    ALLOWED = auto()
    BEGUN = auto()  # by the prompt


class Function(NamedTuple):
    name: str
    parameters: Schema | None
    strict: bool


@dataclass(frozen=True)
class Form:
    """What an answer may be."""

    schema: Schema | None = None  # of an answer that is no call; None for any text
    regex: str | None = None  # in the place of a schema,
    choices: Sequence[str] = ()  # or of that
    functions: Sequence[Function] = ()
    must_call: bool = False
    several_calls: bool = True
    thought: Thought = Thought.NONE
    rigour: Rigour = Rigour.LENIENT  # for `schema`


@dataclass(frozen=True)
class GrammarWriter:
    syntax: CallSyntax
    special: Mapping[str, int]  # the special tokens, by spelling

    def __call__(self, form: Form) -> str:
        """Raises RequestError for a schema that cannot be enforced."""
        rules = [f"TEXT: /{_TEXT}/", r"GAP: /\n{1,2}/"]
        rules += _answer_rules(form)
        answers = [] if form.must_call else ["plain"]
        if form.functions:
            rules += self._llama_calls(form) if self.syntax == LLAMA3 else self._hermes_calls(form)
            rules += self._named_calls(form.functions)
            answers.append("calls")
        if form.thought is not Thought.NONE:
            rules += self._text_up_to("thinking", THINK_END)
        thought = {
            Thought.NONE: "",
            Thought.ALLOWED: f"({self._marker(THINK)} thinking GAP?)? ",
            Thought.BEGUN: "thinking GAP? ",
        }[form.thought]
        return "\n".join([f"start: {thought}({' | '.join(answers)})", *rules, *self._options(form)])

    def _options(self, form: Form) -> list[str]:
        """Text that leaves no choice is tokenized, which would turn a schema's spelling of a special token into it."""
        schemas = json.dumps([form.schema, form.functions, form.regex, form.choices], ensure_ascii=False)
        return ['%llguidance {"no_forcing": true}'] if any(spelling in schemas for spelling in self.special) else []

    def _hermes_calls(self, form: Form) -> list[str]:
        """Free text may come first. Once it has opened a call, that must be a valid one."""
        opening, closing = self._marker(TOOL_CALL), self._marker(TOOL_CALL_END)
        before_name = _quoted(HERMES.opening.removeprefix(TOOL_CALL) + NAME_KEY)
        after_arguments = _quoted(HERMES.closing.removesuffix(TOOL_CALL_END))
        first = self._text_up_to("first", TOOL_CALL) if _is_free(form) else [f"first: {opening}"]
        more = f" (GAP {opening} call)*" if form.several_calls else ""
        return [f"calls: first call{more} GAP?", f"call: {before_name} named {after_arguments} {closing}", *first]

    def _llama_calls(self, form: Form) -> list[str]:
        """A lazy rule wins over free text as soon as it matches, so an answer that starts as a call is one."""
        if form.schema is not None and not form.must_call:
            raise RequestError(
                "tool_choice: in the llama3 format a JSON answer looks like a call; use none or required"
            )
        tag = "" if (token := self.special.get(PYTHON_TAG)) is None else f"<[{token}]>? "
        return [
            f"calls: {tag}first named {_quoted(LLAMA3.closing)}",
            f"first[lazy]: {' | '.join(map(_quoted, LLAMA3_STARTS))}",
        ]

    def _named_calls(self, functions: Sequence[Function]) -> list[str]:
        names, rules, _ = written("tools", tuple(map(_arguments, range(len(functions)), functions)))
        calls = (
            f"{_quoted(function.name + self.syntax.arguments_key)} {name}"
            for function, name in zip(functions, names, strict=True)
        )
        return [f"named: {' | '.join(calls)}", rules]

    def _text_up_to(self, rule: str, marker: str) -> list[str]:
        """A model may spell a marker out even if it has a token for it, and a reader cannot tell."""
        own_token = "" if (token := self.special.get(marker)) is None else f" | TEXT? <[{token}]>"
        return [f"{rule}: {rule}_spelt{own_token}", f"{rule}_spelt[lazy]: TEXT {_quoted(marker)}"]

    def _marker(self, marker: str) -> str:
        return _quoted(marker) if (token := self.special.get(marker)) is None else f"<[{token}]>"


def schema_to_check(form: Form) -> str:
    """As JSON, if the answer is promised to be valid and its grammar alone does not ensure that."""
    if form.schema is None or form.rigour is not Rigour.CHECKED:
        return ""
    job = _schema_job(form)
    return job.schema if written(job.field, (job,)).left_out else ""


def _schema_job(form: Form) -> Job:
    return Job("guided_decoding_guide", json.dumps(form.schema), form.rigour, ordered=True)


def _is_free(form: Form) -> bool:
    return form.schema is None and not (form.regex or form.choices or form.must_call)


def _answer_rules(form: Form) -> list[str]:
    if form.choices:
        return ["plain: CHOICE", f"CHOICE: {' | '.join(map(_quoted, form.choices))}"]
    if form.regex:
        job = Job("guided_regex", form.regex, None)
    elif form.schema is not None:
        job = _schema_job(form)
    else:
        return ["plain: TEXT"]
    (name,), rules, _ = written(job.field, (job,))
    return [f"plain: {name}", rules]


def _arguments(index: int, function: Function) -> Job:
    """A function that has no properties, and says nothing else of its keys, takes no arguments."""
    schema = {**(function.parameters or {"properties": {}}), **ANY_OBJECT}
    if schema.get("properties") == {} and not any(map(schema.get, _GIVING_KEYS)):
        schema.setdefault("additionalProperties", False)
    rigour = Rigour.STRICT if function.strict else Rigour.FORGIVING
    return Job(f"tools.{index}.function.parameters", json.dumps(schema), rigour, ordered=function.strict)


def _quoted(text: str) -> str:
    return json.dumps(text)
