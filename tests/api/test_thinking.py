"""From a request's switch, effort and budget to its prompt and to the budget that the engines get."""

import json
from functools import cache

import pytest

from tests.support.real_templates import GLM, MISTRAL, QWEN3, Family, write_tokenizer
from tests.support.schemas import CLOCK, HERMES_TEMPLATE, write_tool_user
from triton_ssd.api.inputs import EFFORTS, Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError
from triton_ssd.ranges import MAX_INT
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.settings import Place
from triton_ssd.text.chat.tokenizer import Tokenizer

ASK = {"messages": [{"role": "user", "content": "Hello"}]}
OFF, ON = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (False, True))
NONE, HIGH = ({"reasoning_effort": value} for value in ("none", "high"))
BEGUN = {"chat_template_kwargs": {"begin_thought": True}}


def maker_of(folder, variables=None, has_grammars=True):
    checkpoint = Checkpoint("tiny", folder)
    tokenizer = Tokenizer(checkpoint, variables=variables)
    grammars = grammars_for(checkpoint.tokenizer_file) if has_grammars else None
    maker = RequestMaker(Prompter(tokenizer, 2**14, grammars), tokenizer.size)

    def make(values):
        encoded = {name: json.dumps(value) if ALL_INPUTS[name].json else value for name, value in values.items()}
        return maker(Inputs.parse(encoded))

    make.prompt = lambda values: tokenizer.decode(make(ASK | values).prompt, with_special=True)
    return make


def budget_of(request):
    return (budget := request.sampling.processors.thought) and budget.tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tool_user(tmp_path_factory.mktemp("thinker"), HERMES_TEMPLATE)


@pytest.fixture(scope="module")
def make(folder):
    return maker_of(folder)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return cache(lambda family: maker_of(write_tokenizer(tmp_path_factory.mktemp("real"), family)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, None),
        (HIGH, None),
        (NONE, 0),
        (OFF, 0),
        ({"chat_template_kwargs": {"thinking": False}}, 0),
        ({"chat_template_kwargs": NONE}, 0),
        (NONE | ON, None),
        (HIGH | OFF, 0),
        ({"thinking_token_budget": 7}, 7),
        (OFF | {"thinking_token_budget": 7}, 7),
        (OFF | {"thinking_token_budget": -1}, None),
        (OFF | {"tools": [CLOCK]}, 0),
    ],
    ids=str,
)
def test_off_is_a_budget_of_0_unless_the_request_has_its_own(make, values, expected):
    assert budget_of(make(ASK | values)) == expected


def test_the_servers_switch_holds_unless_the_request_has_one(folder):
    make = maker_of(folder, {"enable_thinking": False})
    assert [budget_of(make(ASK | values)) for values in ({}, HIGH, ON)] == [0, None, None]
    assert budget_of(make({"text_input": "a<think>"})) is None


def test_a_requests_effort_wins_over_the_servers_also_as_a_variable(folder):
    make = maker_of(folder, NONE)
    assert [budget_of(make(ASK | values)) for values in ({}, HIGH, {"chat_template_kwargs": HIGH})] == [0, None, None]


def test_a_switch_reaches_the_template_under_either_name(folder, make):
    off, on = make.prompt(OFF), make.prompt(ON)
    assert maker_of(folder, {"thinking": False}).prompt({}) == off != on
    assert maker_of(folder, {"enable_thinking": False}).prompt({"chat_template_kwargs": {"thinking": True}}) == on


def test_a_budget_finds_the_thought_that_a_prompt_has_begun_and_adds_nothing_to_the_text(make):
    for values in (ASK | BEGUN, {"text_input": "a<think>\n"}):
        request = make(values | {"thinking_token_budget": 7})
        assert (request.sampling.processors.thought.start, request.echo) == (Place.THOUGHT, "")


def test_an_answer_that_can_have_no_thought_has_no_budget(make, tiny):
    limited = ASK | {"thinking_token_budget": 7}
    assert budget_of(maker_of(tiny())(limited)) is None
    assert budget_of(make(limited | BEGUN | {"guided_choice": ["a"]})) is None
    assert budget_of(make(limited | BEGUN | {"guided_choice": ["a"], "allow_reasoning": True})) == 7
    assert budget_of(make(limited | {"messages": [{"role": "assistant", "content": "So", "prefix": True}]})) is None


def test_without_llguidance_a_budget_is_refused_and_the_switch_still_works(folder):
    make = maker_of(folder, has_grammars=False)
    assert (budget_of(make(ASK | NONE)), make.prompt(NONE).endswith("</think>\n\n")) == (None, True)
    with pytest.raises(RequestError, match=r"^thinking_token_budget: .*tokenizer\.json"):
        make(ASK | {"thinking_token_budget": 7})


def test_a_budget_below_minus_1_is_refused(make):
    with pytest.raises(RequestError, match=r"^thinking_token_budget: expected an integer from -1"):
        make(ASK | {"thinking_token_budget": -2})


MEDIUM, LARGE = (Family(f"trl-mistral_{name}", "mistral", MISTRAL) for name in ("medium_3_5", "large_4"))
GLM_5_3, QWEN_3_8 = Family("trl-glm5_3", "glm", GLM), Family("trl-qwen3_8", "qwen-xml", QWEN3)


@pytest.mark.real_models
@pytest.mark.parametrize(
    ("family", "asked", "given"),
    [
        ("gpt-oss", "none", "low"),
        ("gpt-oss", "high", "high"),
        (GLM_5_3, "none", "low"),
        (MEDIUM, "none", "none"),
        (MEDIUM, "medium", "high"),
        (LARGE, "none", "low"),
        (LARGE, "max", "high"),
        (QWEN_3_8, "high", "xhigh"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(real, family, asked, given):
    make = real(family)
    assert make.prompt({"reasoning_effort": asked}) == make.prompt(
        {"chat_template_kwargs": {"reasoning_effort": given}}
    )


@pytest.mark.real_models
def test_the_switch_wins_also_where_the_template_knows_only_the_effort(real):
    prompt = real(MEDIUM).prompt
    assert prompt(NONE | ON) == prompt(HIGH) != prompt(NONE) == prompt(HIGH | OFF)


@pytest.mark.real_models
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-r1", "deepseek-v4.1", "smollm3", "kimi-k3", GLM_5_3, LARGE])
def test_no_effort_is_refused_and_only_none_turns_thinking_off(real, family):
    budgets = [budget_of(real(family)(ASK | {"reasoning_effort": effort})) for effort in EFFORTS]
    assert budgets == [0] + [None] * (len(EFFORTS) - 1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [({}, MAX_INT), (BEGUN, MAX_INT), (OFF, None), ({"max_tokens": 9}, 9), ({"allow_reasoning": False}, None)],
)
def test_the_default_length_cuts_no_thought_short(make, values, expected):
    assert make(ASK | {"allow_reasoning": True} | values).max_tokens == expected
