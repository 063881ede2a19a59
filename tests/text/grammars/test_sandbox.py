"""The processes that try schemas and patterns."""

import json
import os
import signal

import psutil
import pytest

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.formats.schema_trial import Job, regex_rules, schema_rules
from triton_ssd.text.grammars import sandbox
from triton_ssd.text.grammars.schemas import Strictness


def call(function, *arguments):
    return sandbox.submit(function, *arguments).result(120)


def test_new_schemas_and_refusals_cost_no_new_process():
    process = call(os.getpid)
    for number in range(3):
        assert schema_rules("schema", Job("schema", json.dumps({"const": number}), Strictness.STRICT)).names
    with pytest.raises(RequestError, match="no JSON value satisfies it"):
        schema_rules("schema", Job("schema", '{"enum": []}', Strictness.STRICT))
    assert call(os.getpid) == process != os.getpid()


class TimerWhenRead:
    def __reduce__(self):
        return signal.getitimer, (signal.ITIMER_PROF,)


def test_the_timer_of_one_call_cannot_end_the_next():
    call(os.getpid)
    assert call(tuple, TimerWhenRead()) == (0, 0)


@pytest.mark.parametrize(
    "excess", [(bytearray, 2**32), (json.loads, "[" * 10**6), (signal.raise_signal, signal.SIGPROF)]
)
def test_a_process_that_passes_a_limit_is_replaced(excess):
    process = call(os.getpid)
    with pytest.raises(sandbox.OverLimitError):
        call(*excess)
    assert not psutil.pid_exists(process)
    assert call(abs, -1) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_from_outside_is_no_verdict(number):
    with pytest.raises(OSError, match=f"the code -{number}"):
        call(signal.raise_signal, number)


@pytest.mark.parametrize(
    ("regex", "reason"),
    [
        ("(", "unclosed group"),
        ("a" + "\\" * 3, "a lone backslash"),
        ("a{5,2}", "the start must be <= the end"),
        ("a(?=b)", "look-around"),
        (r"(a)\1", "backreferences"),
        (r"a\bb", "a word boundary"),
        (r"[^\s\S]", "no text matches it"),
        (r"a[^\s\S]", "no text matches it"),
    ],
)
def test_a_pattern_is_refused_with_the_reason(regex, reason):
    with pytest.raises(RequestError, match=f"^guided_regex: .*{reason}"):
        regex_rules("guided_regex", regex)
