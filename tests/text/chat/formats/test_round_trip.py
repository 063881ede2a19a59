"""What a family's real template writes for a random turn is allowed by the masks, and is read back as that turn."""

import json
import random
from functools import cache
from itertools import pairwise, product

import pytest

from tests.support.answers import read_answer
from tests.support.random_turns import CODE, OTHER_TYPES, SPACES, RandomTurns, own_markers, typed
from tests.support.real_answers import Turn, style_of, written
from tests.support.real_targets import Target
from tests.support.real_templates import FAMILIES, KINDS
from triton_ssd.text.chat.formats.catalog import FORMATS

pytestmark = pytest.mark.real_models

# Without the tokens, these templates are those of distilled models, which never learnt the format.
DISTILLED = [("deepseek-r1", "text"), ("deepseek-v3.1", "text")]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return cache(lambda family, kind=None: Target(tmp_path_factory.mktemp("family"), family, kind))


def cuts(rng, pieces):
    """By token, whole, by character, and at random."""
    text = "".join(pieces)
    places = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 9))), len(text)]
    return [pieces, [text], [*text, ""], [text[start:end] for start, end in pairwise(places)]]


def check(target, rng, tools, turn, **inputs):
    request = target.request(tools, bool(turn.thought), **inputs)
    answer, end = written(target.family, turn, tools)
    tokens, indent = target.tokens(answer), style_of(target.family).indent
    assert target.masked(request, tokens + target.tokens(end)) is None
    for pieces in cuts(rng, target.pieces(request, tokens)):
        thought, text, calls, has_called = read_answer(request.layout, pieces)
        assert typed((name, json.loads(arguments)) for name, arguments in calls) == typed(turn.calls)
        assert (thought, text, has_called) == (turn.thought, turn.text and indent + turn.text, bool(turn.calls))


def usable(family, kind):
    """A quote that is no token always ends a string."""
    return lambda text: (family, kind) != ("gemma-4", "text") or '<|"|>' not in text


def test_every_format_has_a_family():
    assert {family.format for family in FAMILIES.values()} == set(FORMATS)


def tools_with(code):
    schema = {"type": "object", "properties": {"code": code}, "required": ["code"]}
    return [{"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": schema}}]


@pytest.mark.parametrize("length", [2, 11])
def test_a_closing_tag_keeps_its_token_after_a_bounded_string(target, length):
    tools = tools_with({"type": "string", "maxLength": length})
    check(target("glm-4.5"), random.Random(0), tools, Turn(calls=[("run", {"code": "ab"})]))


@pytest.mark.parametrize("family", {each.format: name for name, each in FAMILIES.items()}.values())
def test_an_awkward_string_arrives_whole(target, family):
    """In one family of each format."""
    tools = tools_with({"type": "string"})
    padded = [f"{space}東京{space}" for space in SPACES]
    for text in ["", *SPACES, *padded, *CODE, *OTHER_TYPES, *own_markers(family)]:
        check(target(family), random.Random(text), tools, Turn(calls=[("run", {"code": text})]))


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.exhaustive)], ids=["few", "many"]
)
@pytest.mark.parametrize(("family", "kind"), [each for each in product(FAMILIES, KINDS) if each not in DISTILLED])
def test_a_random_turn_is_allowed_and_read_back(target, family, kind, seeds):
    for seed, strict, choice in product(seeds, (False, True), ("auto", "required")):
        rng = random.Random(f"{family} {kind} {seed} {strict} {choice}")
        tools, turn = RandomTurns(rng, family, usable(family, kind))(choice == "required", strict)
        check(target(family, kind), rng, tools, turn, tool_choice=choice)
