"""What a random model cannot show: `scripts/test -m default_pair tests/gateway`."""

import json

import pytest

from tests.support.schemas import SCHEMAS, assert_valid, record, tool
from triton_ssd.config.settings import Settings

pytestmark = [pytest.mark.default_pair, pytest.mark.timeout(1800)]

WEATHER = tool("get_weather", record(city={"type": "string"}), description="Get the current weather in a city.")
STOCK = tool("get_stock_price", record(ticker={"type": "string"}), description="Get the price of a share.")


@pytest.fixture(scope="module")
def chat(start):
    with start(target=Settings().target, dtype="int8", mode="auto").openai() as api:
        yield lambda messages, **fields: api.chat.completions.create(
            model="any", messages=messages, temperature=0, **{"max_tokens": 80} | fields
        ).choices[0]


def test_a_conversation_calls_a_tool_and_then_uses_its_result(chat):
    messages = [{"role": "user", "content": "What is the weather like in Lima right now?"}]
    first = chat(messages, tools=[STOCK, WEATHER])
    assert first.finish_reason == "tool_calls", first
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lima"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "foggy"}'}]
    second = chat(messages, tools=[STOCK, WEATHER])
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None), second
    assert "23" in second.message.content


@pytest.mark.parametrize(
    ("question", "offered"),
    [("What is the weather in Lima?", WEATHER), ("Do I need a coat in Kyiv?", WEATHER), ("Quote me MSFT.", STOCK)],
)
def test_a_single_tool_is_called_without_being_required(chat, question, offered):
    answer = chat([{"role": "user", "content": question}], tools=[offered])
    assert [call.function.name for call in answer.message.tool_calls or ()] == [offered["function"]["name"]], answer


def test_every_schema_gives_one_valid_answer_in_every_mode(chat):
    finished = 0
    for schema in SCHEMAS.values():
        messages = [{"role": "user", "content": f"Give an example in JSON for this schema: {json.dumps(schema)}"}]
        described = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        plain, *others = (
            chat(messages, response_format=described, extra_body={"mode": mode}) for mode in ("ar", "sd", "ssd", "auto")
        )
        assert others == [plain] * 3
        if plain.finish_reason == "stop":
            assert_valid(plain.message.content, schema)
            finished += 1
    assert finished >= 30
