"""Writes the rules for JSON schemas and patterns and tries them out in the sandbox, before any engine compiles them."""

import json
import re
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple

from llguidance import regex_to_lark

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.formats.argument_grammar import QuotedWriter, TaggedWriter
from triton_ssd.text.chat.formats.declaration import Calls
from triton_ssd.text.chat.formats.layout import ArgumentTypes
from triton_ssd.text.chat.formats.markers import Markers
from triton_ssd.text.grammars import sandbox
from triton_ssd.text.grammars.rules import Rules, UnenforceableError, fault_of
from triton_ssd.text.grammars.schemas import Reader, SchemaError, Strictness
from triton_ssd.text.grammars.writer import SchemaWriter

_TOKEN = re.compile(r"<\[\d+\]>")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")


class Job(NamedTuple):
    field: str  # of the request
    schema: str  # as JSON
    strictness: Strictness
    ordered: bool = False  # whether keys keep the schema's order
    syntax: tuple[Calls, Markers] | None = None  # of arguments that are not JSON


class Written(NamedTuple):
    names: list[str]  # of each job's rule
    rules: str
    left_out: bool = False  # whether the rules may allow a value that breaks a constraint
    types: tuple[ArgumentTypes, ...] = ()  # of each job's arguments, if they stand in tags


def schema_rules(field: str, *jobs: Job) -> Written:
    """The rules' names start with the field's first letter. Raises RequestError."""
    return _result(_trial(write_schemas, field, jobs), f"{field}: a schema")


def regex_rules(field: str, regex: str) -> Written:
    return _result(_trial(_write_regex, field, regex), f"{field}: the pattern")


@lru_cache(64)
def _trial(write: Callable[..., Written], *arguments: Hashable) -> Future[Written]:
    return sandbox.submit(write, *arguments)


def _result(trial: Future[Written], subject: str) -> Written:
    error = trial.exception()
    if isinstance(error, sandbox.OverLimitError):
        raise RequestError(f"{subject} is too complex: it does not compile within {sandbox.LIMITS}")
    if isinstance(error, RequestError):
        raise RequestError(str(error))  # The cached error would collect the frames of every request that raised it.
    if error:  # The trial itself failed, which is no verdict.
        _trial.cache_clear()
    return trial.result()


def write_schemas(field: str, jobs: Sequence[Job]) -> Written:
    """Runs in the caller's process, with no limits."""
    rules = Rules(field[0])
    names, types, left_out = [], [], False
    for job in jobs:
        reader = Reader(json.loads(job.schema), job.strictness)
        if job.syntax:
            kind = TaggedWriter if job.syntax[0].tags else QuotedWriter
            writer: SchemaWriter = kind(rules, reader, job.ordered, *job.syntax)
        else:
            writer = SchemaWriter(rules, reader, job.ordered)
        try:
            names.append(writer.write())
        except (SchemaError, UnenforceableError) as error:
            raise RequestError(f"{job.field}: {error}") from error
        left_out |= reader.left_out
        if isinstance(writer, TaggedWriter):
            types.append(writer.types)
    text = rules.text(*names)
    # The trial's tokenizer has only bytes, so the token 0 stands in for each marker.
    if fault := fault_of(f"start: {' | '.join(names)}\n{_TOKEN.sub('<[0]>', text)}"):
        raise RequestError(f"{field}: a schema is too complex: {fault:.200}")
    return Written(names, text, left_out, tuple(types))


def _write_regex(field: str, regex: str) -> Written:
    if "\n" in regex and _VERBOSE.search(regex):  # Lark has no room for a real line break.
        raise RequestError(f"{field}: with the flag x, it must stand on one line")
    if regex.replace("\\\\", "").endswith("\\"):  # llguidance would drop it.
        raise RequestError(f"{field}: not a regular expression: it ends in a lone backslash")
    text = f"matched: /{regex_to_lark(regex, use_ascii='')}/"
    if (fault := fault_of(f"start: matched\n{text}")).startswith("NoExtension"):
        raise RequestError(f"{field}: no text matches it")
    if "lookarounds not supported" in fault:  # llguidance's word for any assertion
        fault = "it has a word boundary, or an anchor that is not at its start or its end"
    if fault:
        raise RequestError(f"{field}: not a regular expression that can be enforced: {fault:.200}")
    return Written(["matched"], text)
