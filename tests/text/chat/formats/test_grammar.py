"""Whatever a format's grammar allows, its parser reads as valid calls. `test_round_trip.py` goes the other way."""

import json
import random
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.answers import read_answer
from tests.support.json_grammar import oracle, random_schema
from triton_ssd.errors import RequestError
from triton_ssd.sampling.grammar import Grammars, error_of
from triton_ssd.text.chat.formats.catalog import FORMATS
from triton_ssd.text.chat.formats.grammar import Form, Function, write_grammar
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.markers import Markers
from triton_ssd.text.chat.formats.schema_trial import Job, write_schemas
from triton_ssd.text.chat.formats.spellings import SLOT, joined, trigger
from triton_ssd.text.chat.formats.writer import Call, write_calls
from triton_ssd.text.grammars.schemas import Strictness

TOKENS = ["special", "tags", "spelt"]  # how a tokenizer has the markers
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class Speaker:
    """Writes along the masks of a format's grammars."""

    def __init__(self, folder, name, tokens):
        self.format = own = FORMATS[name]
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self._tokenizer = tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        markers = {"｜DSML｜" if "DSML" in each else each for each in own.markers if "function>" not in each}
        markers = sorted(markers - {"</parameter>"}) if tokens != "spelt" else []
        (tokenizer.add_special_tokens if tokens == "special" else tokenizer.add_tokens)(markers)
        tokenizer.save(str(file := folder / f"{name}-{tokens}.json"))
        self._grammars, self._letters = (
            Grammars(file),
            {byte: tokenizer.encode(chr(byte)).ids[0] for byte in range(128)},
        )
        self._phrases = [piece for spelling in own.spellings for piece in SLOT.split(spelling)[::2] if piece]
        self._phrases += joined(own.calls.tags.closing, own.calls.tag_followers) * 3 if own.calls.tags else ()
        self._phrases += [*'"]},{[:01-.ab\n ', "true", "None", "é", "🦜"]

    def start(self, schema, strict=True, start=Start.BEFORE_THOUGHT, **form):
        """A matcher, and the layout for the parser."""
        layout = Layout(self.format.thought, self.format.frame, self.format.calls, start)
        functions = [Function("f", schema, strict), Function("f:1", None, strict)]
        form = Form(functions=functions, layout=layout, **form)
        text, layout = write_grammar(form, self._grammars.special, self._grammars.tags)
        return self._grammars.compiled(text).matcher(), layout

    def tokens(self, text, spelt=False):
        if spelt and text.isascii():
            return [self._letters[byte] for byte in text.encode()]
        return self._tokenizer.encode(text).ids

    def walk(self, matcher, rng, longest=150):
        """It must never come to a dead end. None if it goes on too long."""
        matcher, written = matcher.deep_copy(), []
        for _ in range(longest):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self._grammars.size])
            assert not matcher.is_error(), (self._tokenizer.decode(written, False), error_of(matcher))
            if matcher.is_accepting() and (not len(allowed) or rng.random() < 0.5):
                return self._tokenizer.decode(written, skip_special_tokens=False)
            phrases = (self.tokens(each, spelt=rng.random() < 0.2) for each in rng.choices(self._phrases, k=12))
            fitting = (each for each in phrases if each[0] in allowed and matcher.validate_tokens(each) == len(each))
            tokens = next(fitting, None) or [rng.choice(allowed.tolist())]
            assert matcher.consume_tokens(tokens), (self._tokenizer.decode(written + tokens, False), error_of(matcher))
            written += tokens
        return None

    def allowed_part(self, matcher, text):
        tokens = self.tokens(text)
        return self._tokenizer.decode(tokens[: matcher.deep_copy().try_consume_tokens(tokens)], False)


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speakers")
    return cache(lambda name, tokens="tags": Speaker(folder, name, tokens))


def arguments_of(rng):
    inner = random_schema(rng)
    shared = {"$defs": inner.pop("$defs"), "type": "object"}
    if inner.get("type") == "object":
        return shared | inner
    properties = {"a": inner, "ab": rng.choice([STRING, {}, {"type": ["string", "integer", "null"]}])}
    required = rng.sample(list(properties), rng.randrange(3))
    return shared | {"properties": properties, "required": required, "additionalProperties": rng.random() < 0.3}


def check_walks(speaker, seeds):
    seen = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        schema = arguments_of(rng)
        start = rng.choice([Start.BEFORE_THOUGHT, Start.IN_THOUGHT, Start.BEFORE_TEXT])
        with suppress(RequestError):  # A strict schema may be refused.
            matcher, layout = speaker.start(schema, start=start, must_call=seed % 3 > 0, several_calls=seed % 2 > 0)
            for text in filter(None, (speaker.walk(matcher, rng) for _ in range(4))):
                answer = read_answer(layout, [text])
                assert read_answer(layout, [*text, ""]) == answer, (seed, text)
                assert answer.has_called == bool(answer.calls), (seed, text)
                assert layout.free_text or (answer.calls and not answer.content), (seed, text)
                for name, arguments in answer.calls:
                    assert oracle(schema)(arguments) if name == "f" else json.loads(arguments) == {}, (seed, text)
                    seen[name] += 1
    assert seen["f"] >= len(seeds) / 4


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(speaker, name, tokens):
    calls = FORMATS[name].calls
    check_walks(speaker(name, tokens), range(12 if calls.tags or calls.quote else 6))


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma4", "deepseek-v4", "kimi-k3", "harmony"])
def test_the_same_for_many_schemas(speaker, name, tokens):
    check_walks(speaker(name, tokens), range(100, 250))


def qwen(*arguments):
    tagged = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments)
    return f"<tool_call>\n<function=f>\n{tagged}</function>\n</tool_call>"


TWO = {"properties": {"a": STRING, "b": STRING}, "required": ["a", "b"]}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("text", "turned_at"),
    [
        (qwen(("a", "x")), "x\n</parameter>\n<"),
        (qwen(("a", "x"), ("b", "y"), ("c", "z")), "y\n</parameter>\n<"),
    ],
    ids=["a key is missing", "a key too many"],
)
def test_a_model_that_breaks_the_schema_is_turned_before_it_spoils_a_value(speaker, text, turned_at, strict):
    matcher, _ = speaker("qwen-xml").start(TWO, strict, must_call=True)
    assert speaker("qwen-xml").allowed_part(matcher, text).endswith(turned_at)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "3", "3"),
        (STRING, "true", "true"),
        (STRING, '"a"', '"a"'),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "</parameter>", "</parameter>"),
        (STRING, "a\n</parameter>\nb\n</function>\n</tool_call>", "a\n</parameter>\nb\n</function>\n</tool_call>"),
        ({"$ref": "#/$defs/text"}, "007", "007"),
        ({"enum": ["1", "2"]}, "2", "2"),
        (INTEGER, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({}, "[draft] title", "[draft] title"),
        ({}, "[NaN]", "[NaN]"),
        ({}, '[1, {"a": "]"}]', [1, {"a": "]"}]),
        ({}, "", ""),
    ],
)
def test_the_schema_tells_a_string_from_another_value(speaker, schema, text, value):
    matcher, layout = speaker("qwen-xml").start({"properties": {"a": schema}, "$defs": {"text": STRING}}, strict=False)
    answer = qwen(("a", text))
    assert speaker("qwen-xml").allowed_part(matcher, answer) == answer
    ((_, arguments),) = read_answer(layout, [*answer, ""]).calls
    assert json.dumps(json.loads(arguments)) == json.dumps({"a": value})


@pytest.mark.parametrize(("other", "text"), [(INTEGER, "12"), ({"type": "array"}, "[draft")])
def test_a_strict_string_is_never_read_as_the_type_that_another_branch_gives_its_key(speaker, other, text):
    branches = [TWO | {"properties": {"a": {"const": a}, "b": b}} for a, b in (("x", STRING), ("y", other))]
    matcher, _ = speaker("qwen-xml").start({"anyOf": branches})
    plain, mistakable = (qwen(("a", "x"), ("b", each)) for each in ("Lima", text))
    assert speaker("qwen-xml").allowed_part(matcher, plain) == plain
    assert speaker("qwen-xml").allowed_part(matcher, mistakable) != mistakable


@pytest.mark.parametrize("key", [" b", '"b"', "\nb"])
def test_a_bare_key_does_not_take_in_what_json_has_before_one(speaker, key):
    matcher, _ = speaker("gemma4").start({"type": "object"})
    start = "<|tool_call>call:f{a b:1,"
    assert speaker("gemma4").allowed_part(matcher, start + key + ":2}") == start


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", ["qwen-xml", "kimi-k2"])
def test_a_call_ends_a_thought_that_was_not_closed_but_a_mention_does_not(speaker, name, tokens):
    own = speaker(name, tokens)
    matcher, layout = own.start(TWO, start=Start.IN_THOUGHT)
    thought = "Hm." if tokens == "special" else f"Use {trigger(own.format.calls.first[0])}\nnow."
    answer = thought + "\n" + write_calls(own.format.calls, [Call("f", {"a": "x", "b": ""})])
    assert matcher.consume_tokens(own.tokens(answer)) and matcher.is_accepting()
    read = read_answer(layout, [*answer, ""])
    assert (read.thought, read.content, read.has_called) == (thought, "", True)


def test_a_strict_schema_takes_its_keys_sorted_where_the_template_sorts_them(speaker):
    matcher, _ = speaker("gemma4").start({"properties": {"z": INTEGER, "a": INTEGER}, "required": ["a"]})
    answer = "<|tool_call>call:f{a:1,z:2}<tool_call|>"
    assert speaker("gemma4").allowed_part(matcher, answer) == answer


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm", "gemma4", "deepseek-v4", "kimi-k3"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"minLength": 1, "maxLength": 65536}, "<b>Lima</b>\n"),
        ({"format": "uri", "minLength": 1, "maxLength": 2083}, "https://example.com/a"),
        ({"format": "email"}, "ann@example.com"),
        ({"type": ["string", "array"], "maxLength": 50000}, "a [b]"),
    ],
    ids=["a long text", "pydantic's HttpUrl", "an address", "a text or a list"],
)
def test_a_string_with_a_wide_bound_stays_within_the_limits_of_a_mask(speaker, name, schema, value):
    own = speaker(name)
    matcher, _ = own.start(TWO | {"properties": {"a": STRING | schema, "b": STRING}}, must_call=True)
    for token in own.tokens(write_calls(own.format.calls, [Call("f", {"a": value, "b": ""})])):
        assert matcher.compute_logit_bias()[token], error_of(matcher)
        matcher.consume_token(token)
    assert matcher.is_accepting()


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_the_most_tools_fit_in_a_grammar(name):
    """This goes without the sandbox, whose limit is on time."""
    calls = FORMATS[name].calls
    schemas = [{"type": "object", "properties": {f"{at}_{key}": STRING for key in "abcdefghij"}} for at in range(512)]
    syntax = (calls, Markers()) if calls.tags else None
    jobs = [Job("tools", json.dumps(schema), Strictness.FORGIVING, syntax=syntax) for schema in schemas]
    assert len(write_schemas("tools", jobs).names) == 512
