"""Writes the rules for JSON schemas and tries them out, in a process of its own, before any engine compiles them.

A short schema can have millions of alternatives, or overflow llguidance's stack, and no thread can be stopped.
"""

import json
import re
import resource
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from triton_ssd.errors import RequestError
from triton_ssd.text.json_grammar.schemas import Rigour, SchemaError

_CPU_SECONDS = 4  # Real schemas take milliseconds.
_TRIALS = ThreadPoolExecutor(4, "schema trials")
_MEMORY_BYTES = 2**31
_STACK_BYTES = 2**20  # less than any thread has that will compile the rules again
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")
_TOO_COMPLEX = f"a schema is too complex: it does not compile within {_CPU_SECONDS} s of a core, 2 GB and 1 MB of stack"


class Job(NamedTuple):
    field: str  # of the request
    schema: str  # as JSON, or a regular expression
    rigour: Rigour | None  # None for a regular expression, which is a trial's only job
    ordered: bool = False  # whether keys keep the schema's order


class Written(NamedTuple):
    names: list[str]  # of each job's rule
    rules: str


def written(field: str, jobs: tuple[Job, ...]) -> Written:
    """The rules' names start with the field's. Raises RequestError. The same jobs share a trial, which is kept."""
    try:
        result = _started(field, jobs).result()
    except (OSError, subprocess.CalledProcessError):  # The trial itself failed, which is no verdict.
        _started.cache_clear()
        raise
    if isinstance(result, str):
        raise RequestError(result)
    return result


@lru_cache(64)
def _started(field: str, jobs: tuple[Job, ...]) -> Future[Written | str]:
    return _TRIALS.submit(_try, field, jobs)


def _try(field: str, jobs: tuple[Job, ...]) -> Written | str:
    """Only its own use of the core counts, so a busy machine refuses no schema."""
    command = [sys.executable, "-P", "-m", __name__]
    trial = subprocess.run(command, input=json.dumps([field, jobs]), capture_output=True, text=True)
    if trial.returncode < 0:
        return f"{field}: {_TOO_COMPLEX}"
    trial.check_returncode()
    result = json.loads(trial.stdout)
    return result if isinstance(result, str) else Written(*result)


def write(field: str, jobs: list[Job]) -> Written:
    """In this process, with no limits."""
    from triton_ssd.text.json_grammar.rules import Rules, UnenforceableError, fault_of
    from triton_ssd.text.json_grammar.writer import SchemaWriter

    if jobs[0].rigour is None:
        if "\n" in jobs[0].schema and _VERBOSE.search(jobs[0].schema):  # Lark has no room for a real line break.
            raise RequestError(f"{field}: with the flag x, it must stand on one line")
        text = f"matched: /{_for_lark(jobs[0].schema)}/"
        if fault := fault_of(f"start: matched\n{text}"):
            raise RequestError(f"{field}: not a regular expression that can be enforced: {fault:.200}")
        return Written(["matched"], text)
    rules, names = Rules(field[0]), []
    for job in jobs:
        try:
            names.append(
                SchemaWriter(rules, json.loads(job.schema), Rigour(job.rigour or Rigour.STRICT), job.ordered).write()
            )
        except (SchemaError, UnenforceableError) as error:
            raise RequestError(f"{job.field}: {error}") from error
    text = rules.text(*names)
    if fault := fault_of(f"start: {' | '.join(names)}\n{text}"):
        raise RequestError(f"{field}: a schema is too complex: {fault:.200}")
    return Written(names, text)


def _for_lark(regex: str) -> str:
    """With nothing that would end it. A last, lone backslash becomes an escape that no regular expression has."""
    hidden = {"/": r"\x2f", "\n": r"\n", "\r": r"\r", "": r"\y"}
    return re.sub(r"\\(.?)|([/\n\r])", lambda found: hidden.get(found[2] or found[1], found[0]), regex, flags=re.DOTALL)


def _main() -> None:
    limits = {"CPU": _CPU_SECONDS, "DATA": _MEMORY_BYTES, "STACK": _STACK_BYTES, "CORE": 0}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    field, jobs = json.load(sys.stdin)
    try:
        result: Written | str = write(field, [Job(*job) for job in jobs])
    except RequestError as error:
        result = str(error)
    except (RecursionError, MemoryError):
        result = f"{field}: {_TOO_COMPLEX}"
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    _main()
