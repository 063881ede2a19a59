"""Each format through the real server and the real clients, from a parrot under its family's real template.

That shows what the server does with a text, and not what real weights would write. Each family needs a server of its
own, so most of them run only under `-m exhaustive`.
"""

import json
from contextlib import closing, contextmanager
from itertools import takewhile
from typing import NamedTuple

import anthropic
import pytest

from tests.support.chat_apis import ChatCompletions, Messages, Responses
from tests.support.commands import TIMEOUT
from tests.support.parrot import WINDOW, add_parrot
from tests.support.random_turns import own_markers, typed
from tests.support.real_answers import Turn, fitted, rendered, style_of, written
from tests.support.real_targets import Target
from tests.support.real_templates import FAMILIES, Family, Vocabulary
from tests.support.serving import Serve
from triton_ssd.text.chat.formats.layout import Start

pytestmark = pytest.mark.real_models

BY_DEFAULT = ("gpt-oss", "qwen3-coder", "ministral-3")
STRINGS = {name: {"type": "string"} for name in ("code", "empty", "flag", "marker", "number")}
OTHERS = {"count": {"type": "integer"}, "options": {"type": "object", "additionalProperties": True}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}
    for name, parameters in {
        "weather": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        "run": {"type": "object", "properties": STRINGS | OTHERS, "required": ["code"]},
    }.items()
]
WEATHER = ("weather", {"city": "Lima"})
THOUGHT, BUDGET = "It is on the coast.", 6
# A parrot sees only the last tokens of a prompt. These fill that window, so it answers only if they have reached it.
CAPITAL = "Which city is the capital of Peru, if you would be so kind?"
WORK = "Run my program, and look up what the sky above Peru is like."
RESULT = "Nothing went wrong, and the sky is grey from May until November."
FINAL = "Wear a coat."

_XML = "<function=weather>\n<parameter=city>\nLima\n</parameter>\n</function>"
_ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
# What real models write, and their templates do not.
UNTEMPLATED = {
    "qwen3-coder": [
        (f"{_XML}\n</tool_call><|im_end|>", Turn(calls=[WEATHER])),
        (f"I look.\n\n{_XML}<|im_end|>", Turn("", "I look.", [WEATHER])),
    ],
    "gpt-oss": [
        (
            "<|channel|>commentary<|message|>I look.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Lima"}<|call|>',
            Turn("", "I look.", [WEATHER]),
        ),
        (
            f'{_ANALYSIS}<|channel|>commentary to=functions.run <|constrain|>json<|message|>{{"code":""}}<|call|>',
            Turn(THOUGHT, "", [("run", {"code": ""})]),
        ),
    ],
}


class Scene(NamedTuple):
    question: str
    tools: list | None
    answer: str  # with its end
    turn: Turn


def scenes_of(family):
    """A text, calls with awkward arguments, and then any answers that the template does not write."""
    awkward = {
        "code": '    if a["b"] < 1:\n        return "東京\\n"\n',
        "count": 3,
        "empty": "",
        "flag": "true",
        "marker": f" {own_markers(family)[1]} ",
        "number": "007",
        "options": {"paths": ["a b", {"deep": None}], "ratio": 0.5},
    }
    text = fitted(family, Turn(THOUGHT, "Lima."))
    calls = fitted(family, Turn("Two things to do.", "I start.", [("run", awkward), WEATHER]))
    scenes = [
        Scene(CAPITAL, None, "".join(written(family, text)), text),
        Scene(WORK, TOOLS, "".join(written(family, calls, TOOLS)), calls),
    ]
    return scenes + [Scene(f"{WORK} ({at})", TOOLS, *each) for at, each in enumerate(UNTEMPLATED.get(family, ()))]


def request_for(target, tools, *messages):
    asked = {"role": "user", "content": messages[0]}
    return target.request(tools, True, messages=[asked, *messages[1:]], reasoning_effort="high")


def final_line(target, scene):
    """Some templates write a call's id after its result, so the cue is what two ids have in common."""
    requests = []
    for call_id in ("a" * 9, "b" * 9):  # Mistral's templates take no other length.
        function = {"name": WEATHER[0], "arguments": json.dumps(WEATHER[1])}
        called = {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        result = {"role": "tool", "tool_call_id": call_id, "content": RESULT}
        requests.append(request_for(target, TOOLS, WORK, called, result))
    pairs = zip(*(reversed(request.prompt) for request in requests), strict=False)
    cue = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
    start, first_start = requests[0].layout.start, request_for(target, TOOLS, scene.question).layout.start
    thought = "Now I know." if start in (first_start, Start.IN_THOUGHT) else ""
    answer = "".join(written(target.family, fitted(target.family, Turn(thought, FINAL)), TOOLS))
    return cue[-WINDOW:], target.tokens(answer[answer.index(thought) :] if start is Start.IN_THOUGHT else answer)


def lines_of(target, scenes):
    lines = [(request_for(target, each.tools, each.question).prompt, target.tokens(each.answer)) for each in scenes]
    if scenes[0].turn.thought:  # After a thought that was cut short, the first scene's answer goes on.
        closing = target.tokenizer.format.thought.closing[0]
        lines.append((target.tokens(closing), target.tokens(scenes[0].answer.partition(closing)[2])))
    return [*lines, final_line(target, scenes[1])]


class Parrot:
    def __init__(self, target, server, api, claude):
        self.target, self.server, self._api, self._claude = target, server, api, claude

    def conversations(self, tools=None, budget=None):
        """A new one in each API, streamed and not."""
        clients = {ChatCompletions: self._api, Responses: self._api, Messages: self._claude}
        return [kind(clients[kind], stream, tools, budget) for kind in clients for stream in (False, True)]


@contextmanager
def serving(scratch, target, lines, **settings):
    options = {"api_key": "none", "timeout": TIMEOUT, "max_retries": 0, "_strict_response_validation": True}
    settings |= {"target": add_parrot(target.folder, lines), "draft": "ngram", "mode": "sd", "max_context": 8192}
    with closing(Serve(scratch, **settings)) as server, server.wait_for("Ready").openai() as api:
        http = anthropic.DefaultHttpxClient(trust_env=False)
        with anthropic.Anthropic(base_url=server.url("openai"), http_client=http, **options) as claude:
            yield Parrot(target, server, api, claude)


@pytest.fixture(
    scope="module",
    params=[each if each in BY_DEFAULT else pytest.param(each, marks=pytest.mark.exhaustive) for each in FAMILIES],
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def parrot(family, tmp_path_factory):
    target = Target(tmp_path_factory.mktemp("parrot"), family)
    # Mistral's own checkpoints come without a template.
    settings = {"chat_template": take_template_out(target.folder)} if family == "ministral-3" else {}
    with serving(tmp_path_factory.mktemp("serve"), target, lines_of(target, scenes_of(family)), **settings) as started:
        yield started


def take_template_out(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (file := folder / "given.jinja").write_text(config.pop("chat_template"), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return file


def assert_is(reply, turn, family):
    text = turn.text and style_of(family).indent + turn.text
    assert (reply.turn.thought, reply.turn.text, typed(reply.turn.calls)) == (turn.thought, text, typed(turn.calls))
    assert reply.wants_results == bool(turn.calls)


def test_the_start_names_the_format(parrot, family):
    assert FAMILIES[family].format in parrot.server.stderr


def test_a_thought_and_a_text_come_apart(parrot, family):
    scene = scenes_of(family)[0]
    for conversation in parrot.conversations():
        assert_is(conversation.ask(scene.question), scene.turn, family)


def test_calls_arrive_whole_and_their_results_lead_to_the_answer(parrot, family):
    for scene in scenes_of(family)[1:]:
        for conversation in parrot.conversations(scene.tools):
            assert_is(conversation.ask(scene.question), scene.turn, family)
            final = conversation.give(RESULT)
            assert_is(final, Turn(final.turn.thought, FINAL), family)


def test_at_its_budget_a_thought_is_closed_and_the_answer_follows(parrot, family):
    """A family that does not think just answers."""
    scene = scenes_of(family)[0]
    replies = [conversation.ask(scene.question) for conversation in parrot.conversations(budget=BUDGET)]
    (thought,) = {reply.turn.thought for reply in replies}
    assert THOUGHT.startswith(thought)
    assert (0 < len(thought) < len(THOUGHT)) == bool(scene.turn.thought)
    for reply in replies:
        assert_is(reply, Turn(thought, "Lima."), family)
        assert reply.reasoning_tokens in (None, BUDGET if thought else 0)


def test_a_template_that_knows_tools_makes_its_own_prompt(parrot, family):
    messages = [{"role": "user", "content": WORK}]
    with parrot.server.client() as client:
        ids = client.generate(messages, tools=TOOLS, max_tokens=1, return_prompt_ids=True).prompt_ids
    prompt, own = parrot.target.tokenizer.decode(ids, with_special=True), rendered(family, messages, TOOLS)
    assert "weather" in prompt
    assert (prompt == own) == ("weather" in own)


def test_unknown_markers_are_named_at_the_start_and_stay_in_the_text(tmp_path):
    vocabulary = Vocabulary("<seed:eos> <seed:bos>", "<seed:think> </seed:think>", "special")
    target = Target(tmp_path / "parrot", Family("ByteDance-Seed-OSS", "prompted", vocabulary))
    text = f"<seed:think>{THOUGHT}</seed:think>Lima."
    line = request_for(target, None, CAPITAL).prompt, target.tokens(f"{text}<seed:eos>")
    with serving(tmp_path, target, [line]) as parrot:
        assert "<seed:think>" in parrot.server.stderr
        for conversation in parrot.conversations():
            assert conversation.ask(CAPITAL).turn == Turn("", text, [])
