"""Real models that have a format of their own: `scripts/test -m tool_users -n 0 -s`. It prints what they say."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from tests.docs.markdown import PAGES, examples, on
from tests.docs.shell import shell_examples
from tests.support.schemas import record, tool
from tests.support.serving import Serve

pytestmark = [pytest.mark.tool_users, pytest.mark.timeout(3600)]

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = {SMOLLM3: "hermes", GRANITE: "granite"}
PATIENCE = 1200  # A thought can have a thousand tokens.
TOOLS = [
    tool("get_weather", record(city={"type": "string"}), description="Get the current weather in a city."),
    tool("get_stock_price", record(ticker={"type": "string"}), description="Get the price of a share."),
]
# Each is a question, the call that it needs, the result, and a part of the answer.
LOOP = [
    ("What is the weather like in Lima right now?", ("get_weather", {"city": "Lima"}), {"celsius": 23}, "23"),
    ("And what is the share price of MSFT?", ("get_stock_price", {"ticker": "MSFT"}), {"dollars": 417}, "417"),
]


@pytest.fixture(scope="module", params=FORMATS)
def server(request, tmp_path_factory):
    settings = {"target": request.param, "dtype": "int8", "draft": "ngram", "mode": "auto", "max_context": 4096}
    with closing(Serve(tmp_path_factory.mktemp("serve"), **settings, request_timeout=PATIENCE)) as serve:
        serve.target = request.param
        yield serve.wait_for("Ready")


def test_the_start_names_the_format(server):
    assert f"Chat format: {FORMATS[server.target]}" in server.stderr


@pytest.mark.parametrize("effort", ["none", "medium"])
def test_a_loop_of_calls_ends_in_answers(server, effort):
    thinks, messages = server.target == SMOLLM3 and effort != "none", []

    def reply():
        fields = {"tools": TOOLS, "temperature": 0, "reasoning_effort": effort, "timeout": PATIENCE}
        (choice,) = api.chat.completions.create(model="any", messages=messages, **fields).choices
        messages.append(choice.message)
        print(choice.message.model_dump(exclude_none=True))
        return choice

    with server.openai() as api:
        for question, expected, result, said in LOOP:
            messages.append({"role": "user", "content": question})
            calling = reply()
            assert calling.finish_reason == "tool_calls"
            assert bool(getattr(calling.message, "reasoning_content", None)) == thinks
            (call,) = calling.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == expected
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
            answering = reply()
            assert answering.finish_reason == "stop"
            assert said in answering.message.content


def printed(*command, typed=""):
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    print(f"{done.stdout:.300}")
    assert "think>" not in done.stdout
    return done.stdout


def test_the_first_commands_print_an_answer(server):
    first = [each for each in shell_examples() if each.page == "getting-started.md"]
    ours = [sys.executable, "-m", "triton_ssd"]
    (generate,) = [each for each in first if each.arguments == ["generate", "Why is the sky blue?"]]
    (curl,) = [each for each in first if each.program == "curl" and "chat/completions" in each.arguments[0]]
    assert "scatter" in printed(*ours, *generate.arguments, f"--url={server.url('grpc')}").lower()
    assert printed(*ours, "chat", f"--url={server.url('grpc')}", typed="Hello\n").strip()
    answer = printed("curl", "--noproxy", "*", *(on(server, each) for each in curl.arguments))
    assert json.loads(answer)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("place", [0, 1], ids=["openai", "anthropic"])
def test_the_first_programs_print_an_answer(server, place):
    (page,) = [each for each in PAGES if each.name == "clients.md"]
    said = printed(sys.executable, "-c", on(server, examples(page, "python")[place]))
    assert said.strip() and not said.startswith("None")
