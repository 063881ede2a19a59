"""Writes the rules for JSON schemas and patterns and tries them out in the sandbox, before any engine compiles them."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.formats.declaration import Calls
from triton_ssd.text.chat.formats.layout import ArgumentTypes
from triton_ssd.text.chat.formats.markers import Markers
from triton_ssd.text.grammars import sandbox
from triton_ssd.text.grammars.schemas import SchemaError, Strictness

_TOKEN = re.compile(r"<\[\d+\]>")
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")


class Job(NamedTuple):
    field: str  # of the request
    schema: str  # as JSON, or a regular expression
    strictness: Strictness | None  # None for a regular expression, which is a trial's only job
    ordered: bool = False  # whether keys keep the schema's order
    syntax: tuple[Calls, Markers] | None = None  # of arguments that are not JSON


class Written(NamedTuple):
    names: list[str]  # of each job's rule
    rules: str
    left_out: bool = False  # whether the rules may allow a value that breaks a constraint
    types: tuple[ArgumentTypes, ...] = ()  # of each job's arguments, if they stand in tags


def written(field: str, jobs: tuple[Job, ...]) -> Written:
    """The rules' names start with the field's. Raises RequestError. The same jobs share a trial, which is kept."""
    error = (trial := _started(field, jobs)).exception()
    if isinstance(error, sandbox.OverLimitError):
        what = "the pattern" if jobs[0].strictness is None else "a schema"
        raise RequestError(f"{field}: {what} is too complex: it does not compile within {sandbox.LIMITS}")
    if isinstance(error, RequestError):
        raise RequestError(str(error))  # The kept one would collect the frames of every request that raised it.
    if error:  # The trial itself failed, which is no verdict.
        _started.cache_clear()
    return trial.result()


@lru_cache(64)
def _started(field: str, jobs: tuple[Job, ...]) -> Future[Written]:
    return sandbox.submit(write, field, jobs)


def write(field: str, jobs: Sequence[Job]) -> Written:
    """In this process, with no limits."""
    from triton_ssd.text.chat.formats.argument_grammar import QuotedWriter, TaggedWriter
    from triton_ssd.text.grammars.rules import Rules, UnenforceableError, fault_of
    from triton_ssd.text.grammars.writer import SchemaWriter

    if jobs[0].strictness is None:
        return _write_regex(field, jobs[0].schema)
    rules, names, writers = Rules(field[0]), [], []
    for job in jobs:
        kind = SchemaWriter if not job.syntax else TaggedWriter if job.syntax[0].tags else QuotedWriter
        try:
            writer = kind(
                rules, json.loads(job.schema), job.strictness or Strictness.STRICT, job.ordered, *job.syntax or ()
            )
            names.append(writer.write())
        except (SchemaError, UnenforceableError) as error:
            raise RequestError(f"{job.field}: {error}") from error
        writers.append(writer)
    text = rules.text(*names)
    # The trial has only bytes for tokens.
    if fault := fault_of(f"start: {' | '.join(names)}\n{_TOKEN.sub('<[0]>', text)}"):
        raise RequestError(f"{field}: a schema is too complex: {fault:.200}")
    types = tuple(writer.types for writer in writers if isinstance(writer, TaggedWriter))
    return Written(names, text, any(writer.left_out for writer in writers), types)


def _write_regex(field: str, regex: str) -> Written:
    from triton_ssd.text.grammars.rules import fault_of

    if "\n" in regex and _VERBOSE.search(regex):  # Lark has no room for a real line break.
        raise RequestError(f"{field}: with the flag x, it must stand on one line")
    text = f"matched: /{_for_lark(regex)}/"
    if (fault := fault_of(f"start: matched\n{text}")).startswith("NoExtension"):
        raise RequestError(f"{field}: no text matches it")
    if "lookarounds not supported" in fault:  # llguidance's word for any assertion
        fault = "it has a word boundary, or an anchor that is not at its start or its end"
    if fault:
        raise RequestError(f"{field}: not a regular expression that can be enforced: {fault:.200}")
    return Written(["matched"], text)


def _for_lark(regex: str) -> str:
    """With nothing that would end it. A last, lone backslash becomes an escape that no regular expression has."""
    hidden = {"/": r"\x2f", "\n": r"\n", "\r": r"\r", "": r"\y"}
    return re.sub(r"\\(.?)|([/\n\r])", lambda found: hidden.get(found[2] or found[1], found[0]), regex, flags=re.DOTALL)
