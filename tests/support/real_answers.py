"""What a family's model writes for a turn, according to its real template. Nothing here uses the server's code."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.real_templates import FAMILIES, real_template

ASK = [{"role": "user", "content": "Hi"}]
# It breaks up whatever looks like a marker within a value, so that neither a template nor a tokenizer takes it for one.
BREAK = "¦"


class Turn(NamedTuple):
    thought: str = ""
    text: str = ""
    calls: tuple = ()  # of a name and its arguments


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _tagged_calls(calls):
    """As the prompts of SmolLM3 and of the server ask for them."""
    return "\n".join(f"<tool_call>\n{_json({'name': name, 'arguments': each})}\n</tool_call>" for name, each in calls)


def _listed_calls(calls):
    """Granite's prompt asks for the marker and a list."""
    return "<|tool_call|>" + _json([{"name": name, "arguments": each} for name, each in calls])


@dataclass(frozen=True)
class AnswerStyle:
    thinks: bool = True
    several_calls: bool = True
    text_with_calls: bool = True
    indent: str = ""  # before a text. It is the space that SentencePiece puts before any first word.
    # Where a template drops thoughts or calls, these write them as its prompt or the model's card prescribes.
    thought: str = ""
    text_after_thought: str = "{}"
    calls: Callable | None = None
    arguments: Callable = dict  # Some templates take them only as JSON.
    ends: tuple[str, str] | None = None  # of a text and of calls, where the template leaves that to the next turn


_NO_THOUGHT = AnswerStyle(thinks=False)
_CALLS_ALONE = AnswerStyle(thinks=False, text_with_calls=False)
_GLM = AnswerStyle(ends=("<|user|>", "<|observation|>"))
_STYLES = {
    "qwen2.5": _NO_THOUGHT,
    "smollm3": AnswerStyle(thought="<think>\n{}\n</think>\n", calls=_tagged_calls),
    "granite-4": _NO_THOUGHT,
    "llama-3.1": AnswerStyle(thinks=False, several_calls=False, text_with_calls=False),
    "qwen3-coder": _NO_THOUGHT,
    "glm-4.5": _GLM,
    "glm-4.7": _GLM,
    "gemma-4": AnswerStyle(text_with_calls=False),  # The text of such a turn is what follows the results.
    "gpt-oss": AnswerStyle(several_calls=False, text_with_calls=False),
    "ministral-3": AnswerStyle(thought="[THINK]{}[/THINK]"),
    "mistral-small-3.2": _CALLS_ALONE,
    "mistral-nemo": _CALLS_ALONE,
    "mistral-7b": AnswerStyle(thinks=False, text_with_calls=False, indent=" "),
    "granite-3.3": AnswerStyle(
        text_with_calls=False,
        thought="<think>{}</think>",
        text_after_thought="<response>{}</response>",
        calls=_listed_calls,
    ),
    "deepseek-r1": AnswerStyle(thought="<think>\n{}\n</think>\n", arguments=_json),
    "deepseek-v3.1": AnswerStyle(thought="{}</think>", arguments=_json),
    "kimi-k2": _NO_THOUGHT,
    "smollm2": AnswerStyle(thinks=False, calls=_tagged_calls),
}


def style_of(family):
    return _STYLES.get(family, AnswerStyle())


def fitted(family, turn):
    """Without the parts that the family cannot write."""
    style = style_of(family)
    return Turn(
        turn.thought if style.thinks else "",
        turn.text if style.text_with_calls or not turn.calls else "",
        turn.calls if style.several_calls else turn.calls[:1],
    )


def switches(thinks):
    """The variables by which templates turn thinking on or off."""
    return {"enable_thinking": thinks, "thinking": thinks}


def rendered(family, messages, tools=None, next_turn=True, **variables):
    row = FAMILIES[family]
    ends = {"eos_token": row.vocabulary.turns.split()[0], "bos_token": row.vocabulary.bos or ""}
    options = {"chat_template": real_template(row.template), "add_generation_prompt": next_turn}
    return render_jinja_template([messages], tools, **options, **ends, **variables)[0][0]


def written(family, turn, tools=None):
    """The answer with its BREAKs, and the token that ends it. Thinking is on if the turn has a thought."""
    style, (thought, text, calls) = style_of(family), _broken(turn)
    before = ""
    if thought and style.thought:
        before, thought = style.thought.format(thought), ""
        text = text and style.text_after_thought.format(text)
    if calls and style.calls:
        text, calls = "\n".join(filter(None, [text, style.calls(calls)])), ()
    answer = _after_prompt(family, _message(Turn(thought, text, calls), style), tools, switches(bool(thought)))
    if style.ends:
        return before + answer, style.ends[bool(calls)]
    ends = "|".join(map(re.escape, FAMILIES[family].vocabulary.turns.split()))
    answer, end, _ = re.split(f"({ends})", answer, maxsplit=1)
    return before + answer, end


def _message(turn, style):
    message = {"role": "assistant", "content": turn.text}
    if turn.thought:
        message |= {"reasoning_content": turn.thought, "thinking": turn.thought}
    calls = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": name, "arguments": style.arguments(each)}}
        for index, (name, each) in enumerate(turn.calls)
    ]
    return message | {"tool_calls": calls} if calls else message


def _after_prompt(family, message, tools, variables):
    prompt = rendered(family, ASK, tools, **variables)
    whole = rendered(family, [*ASK, message], tools, next_turn=False, **variables)
    if not whole.startswith(prompt):  # A prompt may end with an empty thought that earlier turns lack, or abridge.
        prompt = prompt.removesuffix("<|channel>thought\n<channel|>").replace("<think></think>", "</think>")
    assert whole.startswith(prompt), (prompt[-200:], whole[-400:])
    return whole.removeprefix(prompt)


def _broken(value):
    if isinstance(value, str):
        return re.sub("[<[｜]", rf"\g<0>{BREAK}", value)
    if isinstance(value, dict):
        return {key: _broken(each) for key, each in value.items()}
    return [*map(_broken, value)] if isinstance(value, list | tuple) else value
