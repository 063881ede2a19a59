"""Tries JSON schemas out in a process of its own, before any engine compiles them.

llguidance's limits miss some short schemas: `{"multipleOf": 9999991}` takes it minutes, and no thread can be stopped.
"""

import json
import re
import resource
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

_CPU_SECONDS = 2  # Real schemas take milliseconds.
_TRIALS = ThreadPoolExecutor(4, "schema trials")
_MEMORY_BYTES = 2**31
_PREAMBLE = re.compile(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?")


class TooComplexError(ValueError):
    pass


def faults(schemas: tuple[str, ...]) -> tuple[str, ...]:
    """For each schema, why it cannot be enforced, or nothing. The same ones share a trial, and its verdict is kept."""
    try:
        return _started(schemas).result()
    except (OSError, subprocess.CalledProcessError):  # The trial itself failed, which is no verdict.
        _started.cache_clear()
        raise


@lru_cache(64)
def _started(schemas: tuple[str, ...]) -> Future[tuple[str, ...]]:
    return _TRIALS.submit(_try, schemas)


def _try(schemas: tuple[str, ...]) -> tuple[str, ...]:
    """Only its own use of the core counts, so a busy machine refuses no schema."""
    command = [sys.executable, "-P", "-m", __name__]
    trial = subprocess.run(command, input=json.dumps(schemas), capture_output=True, text=True)
    if trial.returncode < 0:
        raise TooComplexError(f"too complex: it does not compile within {_CPU_SECONDS} s of a core and 2 GB")
    trial.check_returncode()
    return tuple(json.loads(trial.stdout))


def _main() -> None:
    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tokenizer, found = LLTokenizer("byte"), []  # The target's would take longer to load than most schemas to compile.
    for schema in json.load(sys.stdin):
        matcher = LLMatcher(tokenizer, f"start: %json {schema}", log_level=0)
        matcher.compute_bitmask()
        fault = _PREAMBLE.sub("", matcher.get_error().partition("\n")[0])[:300]
        found.append("no JSON value satisfies it" if fault.startswith("NoExtension") else fault)
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    _main()
