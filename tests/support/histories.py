"""Histories in the shapes in which clients send them back. Each text in one is a word that starts with Q."""

import json
import re

from tests.support.schemas import record

TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Q{name}", "parameters": parameters}}
    for name, parameters in {"look": record(city={"type": "string"}), "wait": record()}.items()
]


def system(text, **rest):
    return {"role": "system", "content": text, **rest}


def user(text, **rest):
    return {"role": "user", "content": text, **rest}


def assistant(text, *calls, **rest):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **rest}


def call(key, arguments=None, name="look"):
    arguments = json.dumps({"city": f"Qcall{key}"}) if arguments is None else arguments
    return {"id": f"call_{key}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(key):
    return {"role": "tool", "tool_call_id": f"call_{key}", "content": f"Qresult{key}"}


def words(value):
    return re.findall(r"Q[a-z]+[0-9]*", value if isinstance(value, str) else json.dumps(value))


RULE, ASK, MORE, REPLY = system("Qrule"), user("Qask"), user("Qmore"), assistant("Qreply")
ONE_CALL, TWO_CALLS = assistant("", call("a")), assistant("", call("a"), call("b"))
HISTORIES = {
    "question": [ASK],
    "turns": [RULE, ASK, REPLY, MORE],
    "two rules": [RULE, system("Qsecond"), ASK],
    "late rule": [RULE, ASK, REPLY, system("Qlate"), MORE],
    "last rule": [ASK, REPLY, MORE, system("Qlate")],
    "only a rule": [RULE],
    "two questions": [ASK, MORE],
    "two replies": [ASK, REPLY, assistant("Qagain"), MORE],
    "greeting": [RULE, REPLY, ASK],
    "reply last": [RULE, ASK, REPLY],
    "names": [user("Qask", name="Qann"), assistant("Qone", name="Qbot"), assistant("Qtwo", name="Qcat"), MORE],
    "mention": [ASK, assistant("Qbefore `</think>` Qafter"), MORE],
    "prefix": [RULE, ASK, assistant("Qstart", prefix=True)],
    "one call": [RULE, ASK, ONE_CALL, result("a")],
    "two calls": [ASK, TWO_CALLS, result("a"), result("b"), REPLY, MORE],
    "results swapped": [ASK, TWO_CALLS, result("b"), result("a")],
    "one result of two": [ASK, TWO_CALLS, result("b")],
    "text beside a call": [ASK, assistant("Qtext", call("a")), result("a"), REPLY, MORE],
    "thought beside a call": [ASK, assistant("Qtext", call("a"), reasoning_content="Hm."), result("a")],
    "calls apart": [ASK, ONE_CALL, assistant("", call("b")), result("b"), result("a")],
    "user after a result": [ASK, ONE_CALL, result("a"), MORE],
    "rule after a result": [RULE, ASK, ONE_CALL, result("a"), system("Qlate")],
    "call first": [ONE_CALL, result("a"), ASK],
    "result first": [RULE, result("a"), REPLY, ASK],
    "no result": [ASK, ONE_CALL, MORE],
    "no arguments": [ASK, assistant("", call("a", "", "wait")), result("a")],
    "arguments cut short": [ASK, assistant("", call("a", '{"city": "Qcut')), result("a")],
}
