"""Writes the grammar of an answer that must be JSON, may call tools, or both. The syntax is llguidance's Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from triton_ssd.errors import RequestError
from triton_ssd.text.chat_format import (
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
from triton_ssd.text.schema_trial import TooComplexError, faults

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
_TEXT = "(?s:.*)"
# One line, spaced as models have mostly seen JSON. With free whitespace a model can emit nothing else for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_NAME = re.compile("[a-zA-Z0-9_-]+")
_MOST_UNORDERED = 32  # llguidance compares each pair of patterns.
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}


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
    functions: Sequence[Function] = ()
    must_call: bool = False
    several_calls: bool = True
    thought: Thought = Thought.NONE
    strict: bool = False  # whether all of `schema` must be enforced


@dataclass(frozen=True)
class GrammarWriter:
    syntax: CallSyntax
    special: Mapping[str, int]  # the special tokens, by spelling

    def __call__(self, form: Form) -> str:
        """Raises RequestError for a schema that cannot be enforced."""
        rules = [f"TEXT: /{_TEXT}/", r"GAP: /\n{1,2}/"]
        rules += [f"plain: %json {_answer_schema(form.schema)}" if form.schema is not None else "plain: TEXT"]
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
        schemas = json.dumps([form.schema, form.functions], ensure_ascii=False)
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
        rules = [
            f"call_{index}: {_quoted(function.name + self.syntax.arguments_key)} %json {schema}"
            for index, (function, schema) in enumerate(zip(functions, _argument_schemas(functions), strict=True))
        ]
        return [f"named: {' | '.join(f'call_{index}' for index in range(len(rules)))}", *rules]

    def _text_up_to(self, rule: str, marker: str) -> list[str]:
        """A model may spell a marker out even if it has a token for it, and a reader cannot tell."""
        own_token = "" if (token := self.special.get(marker)) is None else f" | TEXT? <[{token}]>"
        return [f"{rule}: {rule}_spelt{own_token}", f"{rule}_spelt[lazy]: TEXT {_quoted(marker)}"]

    def _marker(self, marker: str) -> str:
        return _quoted(marker) if (token := self.special.get(marker)) is None else f"<[{token}]>"


def _is_free(form: Form) -> bool:
    return form.schema is None and not form.must_call


def _answer_schema(schema: Schema) -> str:
    written = _written(schema, strict=True)
    if fault := _tried("guided_decoding_guide", [written])[0]:
        raise RequestError(f"guided_decoding_guide: the schema cannot be enforced: {fault}")
    return written


def _argument_schemas(functions: Sequence[Function]) -> list[str]:
    """A function that is not strict is held to as much of its schema as can be enforced."""
    written = [_written(_arguments(function), function.strict) for function in functions]
    for index, fault in enumerate(_tried("tools", written)):
        if fault and functions[index].strict:
            raise RequestError(f"tools.{index}.function.parameters: the schema cannot be enforced: {fault}")
        if fault:
            written[index] = _written(ANY_OBJECT, strict=True)
    return written


def _arguments(function: Function) -> Schema:
    """JSON Schema allows further keys unless it says otherwise, but a function takes no argument that it lacks."""
    schema = {**(function.parameters or {"properties": {}}), **ANY_OBJECT}
    named, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(named, dict) and isinstance(required, list) and _COMBINING.isdisjoint(schema)):
        return schema
    if not all(isinstance(name, str) and name in named for name in required):
        return schema
    schema = {"additionalProperties": False, **schema}
    return schema if function.strict else _in_any_order(schema, named, required)


def _in_any_order(schema: Schema, named: Schema, required: Sequence[str]) -> Schema:
    """Properties come in order, so an optional one that the model skips is lost. Keys that match patterns do not."""
    optional = [name for name in named if name not in required and _PLAIN_NAME.fullmatch(name)]
    if not 0 < len(optional) <= _MOST_UNORDERED or "#/properties/" in json.dumps(schema):
        return schema
    ordered = {name: each for name, each in named.items() if name not in optional}
    return {**schema, "properties": ordered, "patternProperties": {f"^{name}$": named[name] for name in optional}}


def _written(schema: Schema, strict: bool) -> str:
    return json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": not strict}})


def _tried(name: str, schemas: Sequence[str]) -> Sequence[str]:
    try:
        return faults(tuple(schemas))
    except TooComplexError as error:
        raise RequestError(f"{name}: a schema is {error}") from error


def _quoted(text: str) -> str:
    return json.dumps(text)
