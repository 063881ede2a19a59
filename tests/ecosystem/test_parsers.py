"""Other projects' parsers read the same from a random turn as ours does. `parsers.py` drives them."""

import json
import random
import re
from itertools import groupby, islice
from pathlib import Path

import pytest

from tests.support.answers import read_answer
from tests.support.random_turns import FURTHER_KEY, RandomTurns, typed
from tests.support.real_answers import written
from tests.support.real_targets import Target
from tests.support.real_templates import FAMILIES

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(900)]

TURNS = 30
PACKAGES = {
    "transformers": ("transformers==5.27.1", "trl==1.21.0"),
    "renderers": ("renderers==0.1.12", "httpx", "transformers==5.27.1"),
    "harmony": ("openai-harmony==0.0.8", "litellm==1.114.2"),
    "mistral_common": ("mistral-common==1.13.1",),
}
FOR_TRAINING = ("torch", "accelerate", "datasets", "pandas", "pyarrow")  # trl would bring gigabytes of these.
# By oracle and family, with the class or the version that reads it.
READERS = {
    "transformers": {
        **dict.fromkeys(["qwen3", "qwen2.5", "llama-3.1", "qwen3-coder", "qwen3.6", "nemotron-3"]),
        **dict.fromkeys(["glm-4.5", "glm-4.7", "gemma-4", "gpt-oss", "deepseek-r1", "deepseek-v3.1"]),
    },
    "renderers": {
        "qwen3": "qwen3.Qwen3Renderer",
        "llama-3.1": "llama_3.Llama3Renderer",
        "qwen3.6": "qwen36.Qwen36Renderer",
        "glm-4.5": "glm45.GLM45Renderer",
        "glm-4.7": "glm5.GLM5Renderer",
        "gemma-4": "gemma4.Gemma4Renderer",
        "deepseek-r1": "deepseek_r1.DeepSeekR1Renderer",
        "deepseek-v4": "deepseek_v4.DeepSeekV4Renderer",
        "kimi-k2": "kimi_k2.KimiK2Renderer",
    },
    "harmony": {"gpt-oss": None},
    "mistral_common": {"mistral-nemo": "v3", "mistral-7b": "v3", "mistral-small-3.2": "v11", "ministral-3": "v13"},
}
WITH_TAGS = ("qwen-xml", "glm")


def is_plain(text):
    return not re.search(r"<[/|｜a-z]", text)


def is_surely_a_string(text):
    return text == text.strip() and not re.match(r'$|[-\d"[{]|true|false|null|True|False|None', text)


def limits(oracle, family):
    """What the oracle can hold. The round trip covers the other values, without one."""
    if oracle in ("harmony", "mistral_common"):
        return {}
    # The other two take a marker within a value for a real one. Between tags they also strip white space, and read a
    # text as JSON if its field may have another type. Of Gemma's bare names, they read only words.
    has_tags = FAMILIES[family].format in WITH_TAGS
    found = {"strings": lambda text: is_plain(text) and (is_surely_a_string(text) or not has_tags)}
    return found | {"names": str.isidentifier} if family == "gemma-4" else found


def can_hold(oracle, family, turn):
    """Between tags, Transformers knows only the types of named keys, and reads a `number` as a float."""
    if oracle != "transformers" or FAMILIES[family].format not in WITH_TAGS:
        return True
    arguments = [item for _, each in turn.calls for item in each.items()]
    return not any(key == FURTHER_KEY or (isinstance(value, int) and value > 2**53) for key, value in arguments)


def case_of(target, tools, turn):
    """The answer as an oracle takes it, and what our parser reads."""
    request, (answer, end) = target.request(tools, bool(turn.thought)), written(target.family, turn, tools)
    tokens, special = target.tokens(answer + end), target.special_tokens
    runs = groupby(tokens, lambda token: token if token in special else None)
    pieces = [(token is not None, target.tokenizer.decode(list(run), with_special=True)) for token, run in runs]
    case = {"folder": str(target.folder), "tools": tools, "prompt": request.prompt, "tokens": tokens, "pieces": pieces}
    thought, text, calls, _ = read_answer(request.layout, target.pieces(request, tokens[:-1]))
    return case, (thought, text, [(name, json.loads(arguments)) for name, arguments in calls])


def comparable(thought, text, calls):
    """The oracles differ in the white space that they leave around a thought and a text."""
    return (thought or "").strip(), (text or "").strip(), typed(calls)


@pytest.mark.parametrize("oracle", READERS)
def test_an_outside_parser_reads_what_ours_does(environment, tmp_path, oracle):
    cases, ours = [], []
    for family, reader in READERS[oracle].items():
        target = Target(tmp_path / family, family)
        turns = RandomTurns(random.Random(f"{oracle} {family}"), family, **limits(oracle, family))
        held = (each for each in iter(turns, None) if can_hold(oracle, family, each[1]))
        for tools, turn in islice(held, TURNS):
            case, read = case_of(target, tools, turn)
            assert comparable(*read) == comparable(*turn)
            cases.append(case | {"reader": reader, "thinks": bool(turn.thought)})
            ours.append((family, *comparable(*read)))
    (file := tmp_path / "cases.json").write_text(json.dumps(cases))
    (unneeded := tmp_path / "unneeded.txt").write_text("\n".join(FOR_TRAINING))
    outside = environment("--excludes", unneeded, *PACKAGES[oracle])
    output = outside.run("python", Path(__file__).with_name("parsers.py"), oracle, file)
    theirs = json.loads(output.splitlines()[-1])
    assert [(own, other) for own, other in zip(ours, theirs, strict=True) if own[1:] != comparable(*other)] == []
