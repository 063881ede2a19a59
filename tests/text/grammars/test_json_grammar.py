"""A schema's grammar allows what is valid, however it is spelt, and nothing else. `jsonschema` is the oracle."""

import json
import math
import random
import re
from collections import Counter
from itertools import permutations, product

import pytest

from tests.support.json_grammar import (
    TEXTS,
    Grammar,
    escapes,
    notations,
    oracle,
    random_schema,
    spelt,
    value_near,
)
from tests.support.schemas import DIGIT, FLAG, record
from triton_ssd.errors import RequestError
from triton_ssd.text.grammars.schemas import Strictness
from triton_ssd.text.grammars.validation import broken_constraint

STRING = {"type": "string"}


def check(schema, allowed, refused, **options):
    texts = [each if isinstance(each, str) else json.dumps(each) for each in (*allowed, *refused)]
    assert Grammar(schema, **options).allowed(*texts) == texts[: len(allowed)]


def grammar_for(schema):
    """With whether it enforces all. None if no value is valid."""
    for strictness in (Strictness.STRICT, Strictness.LENIENT):
        try:
            return Grammar(schema, strictness), strictness is Strictness.STRICT
        except RequestError as error:
            assert re.search("no JSON value satisfies|as strict demands", str(error)), schema
    return None, True


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.exhaustive)], ids=len)
def test_a_random_schema_allows_just_the_valid_values(seeds):
    seen = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_schema(rng)
        (grammar, whole), is_valid = grammar_for(schema), oracle(schema)
        for _ in range(25):
            text = spelt(rng, value_near(rng, schema, schema))
            valid, allowed = is_valid(text), bool(grammar) and grammar.allows(text)
            assert allowed == valid or (allowed and not whole), (seed, text)
            seen[valid] += 1
        for text in filter(None, (grammar.sample(rng) for _ in range(4 * bool(grammar)))):
            assert is_valid(text) or not whole, (seed, text)
            seen["sampled"] += whole
    assert min(seen[True], seen[False]) > 5 * len(seeds) and seen["sampled"] > 2 * len(seeds)


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_number_is_allowed_in_every_notation_just_within_its_bounds(kind):
    rng = random.Random(0)
    edges = [0, 1, -1, 0.25, 0.001, -7.5, 99, 100, 12345.678, 2**53 - 1, -(2**63), 1e22, 5e-324, 1.7976931348623157e308]
    for _ in range(40):
        low, high = sorted(rng.sample(edges, 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum", "x"]): low}
        schema = {"type": kind, **bounds, rng.choice(["maximum", "exclusiveMaximum", "y"]): high}
        grammar, is_valid = grammar_for(schema)[0], oracle(schema)
        near = [each for edge in (low, high) for each in (math.nextafter(edge, 0), edge / 10, edge + 1, edge * 1.01)]
        values = [each for each in (*edges, *near) if abs(each) < (1e300 if kind == "integer" else math.inf)]
        for text in (text for value in values for text in notations(value)):
            assert (bool(grammar) and grammar.allows(text)) == is_valid(text), (schema, text)
        for text in filter(None, (grammar.sample(rng) for _ in range(5 * bool(grammar)))):
            assert is_valid(text), (schema, text)


def test_a_multiple_is_allowed_in_every_notation():
    rng = random.Random(0)
    for step in (0.001, 0.07, 0.25, 2.5, 3, 8, 60, 1000):
        low, high = sorted(round(step * rng.uniform(-300, 900), 3) for _ in range(2))
        for schema in ({"multipleOf": step}, {"multipleOf": step, "minimum": low, "maximum": high}):
            grammar, is_valid = Grammar(schema | {"type": "number"}), oracle(schema)
            values = [round(step * rng.randrange(-700, 1900) / 2, 4) for _ in range(30)]
            texts = [text for value in values for text in notations(value)]
            assert grammar.allowed(*texts) == list(filter(is_valid, texts)), schema
            assert all(map(is_valid, filter(None, (grammar.sample(rng) for _ in range(10))))), schema


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": "number", "minimum": 0}, ["1e-05", "6.02E+23", "-0.0", "12345e-7"], ["-1e-05", "01", "1.", "+1"]),
        ({"type": "number", "maximum": 0.25}, ["0.2", "0.250", "2.5e-1", "-25e2", "-0.5e1"], ["0.2501", "2.6e-1"]),
        ({"type": "number", "exclusiveMinimum": 0}, ["5e-324"], ["0.0", "1e-999"]),  # A client would read 0.
        ({"type": "number", "exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999999"]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, ["1.1"], ["1"]),
        ({"type": "integer"}, ["5.0", "1e3", "15e2", "8.1e9", "-0", "9" * 30], ["5.5", "1.25e1", "1e-1", "1e999"]),
        ({"type": "number", "multipleOf": 0.01}, ["19.99", "-0.5", "1.500", "1e-2"], ["0.001", "1e-3"]),
        ({"type": "integer", "multipleOf": 7}, ["-14", "0", "7007"], ["-15", "8", "-"]),
        ({"type": "number", "multipleOf": 0.25, "minimum": 0}, ["0.5", "0.50", "3", "3.0", "1.75"], ["0.2", "-1"]),
        ({"enum": [1, 2.5, 1000]}, ["1.0", "2.50", "1e3"], ["true", "10", "2"]),
    ],
)
def test_spellings_of_numbers(schema, allowed, refused):
    check(schema, allowed, refused)


def test_a_number_that_is_out_of_bounds_cannot_be_begun_for_the_sake_of_an_exponent():
    check({"type": "integer", "minimum": 1, "maximum": 100}, ["15", "1.5e1"], ["150e-1", "0.5e1"])
    check({"type": "integer"}, ["19.0"], ["19.99e2", "1." + "0" * 40])


@pytest.mark.parametrize("text", TEXTS)
def test_every_escape_is_the_character_that_it_stands_for(text):
    rng = random.Random(0)
    spellings = ['"' + "".join(rng.choice(escapes(each)) for each in text) + '"' for _ in range(20)]
    usual = [spelt(rng, text) for _ in range(20)]
    wrong = [json.dumps(text + "é"), '"\\ud83e"', '"\\x41"', '"\n"']
    check(STRING | {"minLength": len(text), "maxLength": len(text)}, spellings, wrong)
    check(STRING | {"pattern": f"^{re.escape(text)}$"}, spellings, wrong)
    check({"enum": [text, "other"]}, usual, wrong)
    check(record(**{text: FLAG}), [f"{{{each}: true}}" for each in usual], [f"{{{each}: true}}" for each in wrong])
    check({"properties": {text: FLAG}, "additionalProperties": DIGIT}, [], [f"{{{each}: 1}}" for each in spellings])


def test_a_random_pattern_finds_what_pythons_does():
    rng = random.Random(0)
    texts = ["".join(each) for length in range(4) for each in product('a/"é', repeat=length)]

    def pattern(depth):
        if not depth:
            return rng.choice(["a", "/", r"\"", "é", ".", "[^a]", "[é/]", r"\u00e9", "^", "$", "a*", ".+?", "/{1,2}"])
        form = rng.choice(["{}{}", "{}{}", "(?:{}|{})", "({})?{}", "(?={}){}", "(?!{}){}", "({})*{}"])
        return form.format(pattern(depth - 1), pattern(rng.randrange(depth)))

    enforced = 0
    for each in (pattern(3) for _ in range(150)):
        grammar, whole = grammar_for(STRING | {"pattern": each})
        allowed = [text for text in texts if grammar and grammar.allows(spelt(rng, text))]
        assert allowed == [text for text in texts if re.search(each, text) or not whole], each
        enforced += whole
    assert enforced > 60


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        (r"^\p{Lu}\p{L}*$", ["Émile", "Ж"], ["émile", "A1"]),
        (r"^[\w-.]+\d\s\D$", ["a-._1\u00a0x"], ["é1 x", "a1 1"]),
        (r"(?i)^(?<a>x)(?P<b>[é])\u{1F99C}$", ["XÉ🦜"], ["xe🦜"]),
        (r"^a{,2}[^][[]$", ["a{,2}\n["], ["aa\n["]),
        (r"^[[:upper:]]\W[^\W_]$", ["A-b"], ["a-b", "A-_", "Abb"]),
    ],
)
def test_the_syntax_of_patterns(pattern, allowed, refused):
    check(STRING | {"pattern": pattern}, [*map(json.dumps, allowed)], [*map(json.dumps, refused)])


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("date", ["2024-02-29", "2000-02-29", "1999-12-31"], ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"]),
        ("time", ["23:59:60Z", "08:30:00.5+01:00"], ["24:00:00Z", "08:30:00", "08:30:60Z", "23:59:60+01:00"]),
        ("date-time", ["2024-01-01T00:00:00Z"], ["2024-01-01"]),
        ("duration", ["P1Y2M3DT4H", "PT1M5S", "P2W"], ["P", "PT", "P1H", "P1DT", "-P1D", "PT1.5S", "P1Y3D"]),
        ("email", ["a.b+c@d-e.org", '"a b"@[127.0.0.1]'], ["a..b@c", "a@", "a"]),
        ("email", ["x" * 64 + "@" + "a." * 94 + "b"], ["x" * 65 + "@a", "x" * 64 + "@" + "a." * 94 + "bc"]),
        ("hostname", ["a-b.example", "a." * 126 + "b"], ["-a", "a..b", "a.", "x" * 64, "a." * 126 + "bc"]),
        ("ipv4", ["0.10.255.1"], ["256.1.1.1", "01.1.1.1"]),
        ("ipv6", ["::", "1::2:3", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7:8:9", "1:2"]),
        ("uuid", ["123E4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
        ("uri", ["https://u@[::1]:80/a%20b?c=/#d", "urn:a:b", "file:///a"], ["a b:c", "/a", "http://a/%zz"]),
        ("uri-reference", ["", "../a:b?c#d", "//a", "urn:a"], [":a", "1:a", "a b", "\\a"]),
        ("json-pointer", ["", "/a~1b//é"], ["a", "/~2"]),
        ("relative-json-pointer", ["0", "12/a", "1#"], ["", "01", "/a", "1#/a"]),
        ("uuid4", ["anything"], []),
    ],
)
def test_formats(name, allowed, refused):
    rng = random.Random(0)
    check(STRING | {"format": name}, [spelt(rng, each) for each in allowed], [*map(json.dumps, refused)])


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("counts", [{}, {"minProperties": 3}, {"maxProperties": 2}])
def test_each_key_comes_once_and_in_order_only_if_asked(ordered, counts):
    schema = {"type": "array", "items": record("b", a=DIGIT, b=DIGIT, c=DIGIT, ab=DIGIT) | counts}
    grammar, is_valid, order = Grammar(schema, ordered=ordered), oracle(schema), ["a", "b", "c", "ab"]
    for keys in (keys for length in range(5) for keys in product(order, repeat=length)):
        text = "[{" + ", ".join(f'"{key}": 1' for key in keys) + "}]"
        arranged = not ordered or list(keys) == sorted(keys, key=order.index)
        assert grammar.allows(text) == (is_valid(text) and len(set(keys)) == len(keys) and arranged), text


def test_each_of_many_keys_comes_once():
    keys = "abcdefghijklmnop"
    schema = record("p", **dict.fromkeys(keys, DIGIT))
    check(schema, [dict.fromkeys(keys[::-1], 1), {"p": 1}], [{"a": 1}, '{"p": 1, "p": 1}', '{"p": 1, "a": 1, "a": 1}'])


A, B = ({"properties": {name: DIGIT}} for name in "ab")
NEEDS_A, NEEDS_B = A | {"required": ["a"]}, B | {"required": ["b"]}
AB, AC = {"a": 1, "b": 2}, {"a": 1, "c": 3}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (A, [{}, {"a": 1}], [AB]),
        (
            {"items": {"additionalProperties": {"$ref": "#/$defs/A"}}, "$defs": {"A": A}},
            [[{"x": {"a": 1}}]],
            [[{"x": AB}]],
        ),
        ({"allOf": [NEEDS_A, {"$ref": "#/$defs/B"}], "$defs": {"B": NEEDS_B}}, [AB], [AB | AC, {"a": 1}]),
        ({"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]}, [{"x": AB}], [{"x": AC}]),
        ({"anyOf": [NEEDS_A, NEEDS_B]}, [{"a": 1}, {"b": 2}], [AB, AC]),
        (A | {"anyOf": [NEEDS_B, {"required": ["c"]}]}, [AB, AC, AB | AC], [{"a": 1}, AB | {"d": 4}]),
        (A | {"required": ["c"]}, [AC], [AC | AB]),
        (A | {"if": NEEDS_A, "then": NEEDS_B}, [AB], [AC]),
        (A | {"dependentRequired": {"a": ["b"]}}, [AB], [AC]),
        (A | {"minProperties": 2}, [AC], [{"a": 1}]),
        (A | {"additionalProperties": True}, [AC], [{"a": "1"}]),
        (A | {"unevaluatedProperties": False}, [{"a": 1}], [AC]),
        ({"type": "object", "properties": {}}, [AC], []),
        ({"propertyNames": {"enum": ["a", "b"]}}, ['{"b": 1, "a": 2}'], ['{"a": 1, "a": 2}', AC]),
    ],
)
def test_an_object_takes_only_the_keys_that_its_schemas_name(schema, allowed, refused):
    check(schema, allowed, refused, strictness=Strictness.LENIENT, ordered=True)


@pytest.mark.parametrize("keywords", [*permutations(["$ref", "allOf", "properties"])])
def test_combined_schemas_keep_the_order_in_which_they_are_written(keywords):
    parts = {"$ref": ("a", "#/$defs/A"), "allOf": ("b", [B]), "properties": ("c", {"c": DIGIT})}
    schema = {"$defs": {"A": A}} | {keyword: parts[keyword][1] for keyword in keywords}
    keys = [parts[keyword][0] for keyword in keywords]
    check(schema, [dict.fromkeys(keys, 1)], [dict.fromkeys(reversed(keys), 1)], ordered=True)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/a~1b%20c/0", "definitions": {"a/b c": [DIGIT]}},
        {"$ref": "#it", "$defs": {"a": DIGIT | {"$anchor": "it"}}},
        {"$ref": "#it", "$defs": {"enum": DIGIT | {"$anchor": "it"}, "a": {"enum": [FLAG | {"$anchor": "it"}]}}},
        {"$ref": "#it", "definitions": {"a": DIGIT | {"$id": "#it"}}},
        {"$id": "urn:x:y", "$ref": "#/$defs/a", "$defs": {"a": DIGIT}},
        {
            "$id": "https://x.test/a/b",
            "$ref": "c",
            "$defs": {"c": {"$id": "c", "$ref": "#/$defs/d", "$defs": {"d": DIGIT}}},
        },
        {"anyOf": [{"$ref": "#"}, DIGIT, {"not": {}}]},
    ],
)
def test_references(schema):
    check(schema, [5], [10, None])


def test_older_dialects():
    check({"items": [FLAG], "additionalItems": DIGIT | {"nullable": True}}, [[True, 1, None]], [[1], [True, True]])


@pytest.mark.parametrize(
    ("keyword", "schema", "allowed", "refused"),
    [
        ("pattern", STRING | {"pattern": r"(a)\1", "maxLength": 2}, '"b"', '"bbb"'),
        ("pattern", STRING | {"pattern": "(?<!a)b"}, '"ab"', 1),
        ("pattern", STRING | {"pattern": "(a"}, '"b"', 1),
        ("uniqueItems", {"items": DIGIT, "uniqueItems": True}, [1, 1], [10]),
        ("contains", {"items": DIGIT, "contains": {"const": 2}}, [1], [10]),
        ("not", DIGIT | {"not": {"const": 1}}, 1, 10),
        ("oneOf", {"oneOf": [DIGIT, {"const": 1}]}, 1, 10),
        ("multipleOf", {"type": "integer", "minimum": 1, "multipleOf": 9999991}, 1, 0),
        ("minProperties", {"additionalProperties": DIGIT, "minProperties": 2}, '{"a": 1, "a": 1}', {"a": 1}),
        ("patternProperties", A | {"patternProperties": {r"\bx": FLAG}, "additionalProperties": False}, AC, {"a": 10}),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_left_out_alone_or_refused_by_name(keyword, schema, allowed, refused):
    def call(value, urgency="p1"):
        return f'{{"x": {value if isinstance(value, str) else json.dumps(value)}, "urgency": "{urgency}"}}'

    whole = record(x=schema, urgency={"enum": ["p1", "p2"]})
    check(whole, [call(allowed)], [call(refused), call(allowed, "p3"), {}], strictness=Strictness.LENIENT)
    with pytest.raises(RequestError, match=f"^schema: {keyword} at #/properties/x cannot be enforced"):
        Grammar(whole)
    assert Grammar(whole, Strictness.CHECKED).left_out and not Grammar(record(x=DIGIT), Strictness.CHECKED).left_out


@pytest.mark.parametrize("strictness", [Strictness.STRICT, Strictness.CHECKED])
@pytest.mark.parametrize(
    "other", [{"pattern": "^x$"}, {"maxLength": 5}, {"enum": ["x"]}, {"allOf": [{"format": "ipv4"}]}]
)
def test_a_format_never_gives_way_where_a_valid_answer_is_promised(strictness, other):
    date = STRING | {"format": "date"} | other
    check({"anyOf": [date, DIGIT]}, [1], ['"x"', '"2024-01-01"'], strictness=strictness)
    with pytest.raises(RequestError, match="no JSON value satisfies it"):
        Grammar(date, strictness)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "named"),
    [
        (record(x={"uniqueItems": True}), {"x": [1, True]}, {"x": ["a", "b", "a"]}, "uniqueItems at #/properties/x"),
        ({"contains": {"const": 2}}, [1, 2], [1], "contains at #"),
        ({"not": {"const": 1}}, 2, 1, "not at #"),
        ({"oneOf": [DIGIT, {"const": 1}]}, 2, 1, "oneOf at #"),
        ({"if": NEEDS_A, "then": NEEDS_B}, AB, AC, "required at #/then"),
        ({"dependencies": {"a": ["b"]}}, AB, AC, "dependencies at #"),
        (A | {"unevaluatedProperties": False}, {"a": 1}, AB, "unevaluatedProperties at #"),
        ({"multipleOf": 0.1}, 0.3, 0.35, "multipleOf at #"),
        ({"pattern": r"^(?<a>\p{Lu})\k<a>\d$"}, "ÉÉ1", "ÉÉ1\n", "pattern at #"),
        ({"pattern": r"(?<!a)b\b"}, "cbé", "ab", "pattern at #"),
        (
            {"patternProperties": {r"^\p{Lu}": FLAG}},
            {"É": True, "é": 1},
            {"É": 1},
            r"type at #/patternProperties/^\p{Lu}",
        ),
        (
            {"patternProperties": {r"^\d$": {}}, "additionalProperties": False},
            {"1": 1},
            {"٣": 1},
            "additionalProperties at #",
        ),
        ({"not": {"format": "date"}}, "2023-02-29", "2024-02-29", "not at #"),
        (
            {"items": [FLAG], "additionalItems": DIGIT | {"nullable": True}},
            [True, None],
            [True, 10],
            "maximum at #/items",
        ),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1, "exclusiveMinimum at #"),
    ],
)
def test_a_finished_value_is_checked_as_the_grammar_reads_its_schema(schema, valid, invalid, named):
    found = [broken_constraint(json.dumps(schema), json.dumps(value)) for value in (valid, invalid)]
    assert found == ["", named]


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("inner", "valid"),
    [
        ({**DRAFT_7, "type": "string", "pattern": r"^\p{Lu}$"}, "A"),
        ({**DRAFT_7, "type": "number", "multipleOf": 0.1}, 0.3),
        ({"$ref": "#one"}, 1),
        ({"$id": "#/properties/a", "allOf": [{"$ref": "#/definitions/one"}]}, 1),
        ({"const": DRAFT_7}, DRAFT_7),
        ({**record(**{"$schema": STRING}), "additionalProperties": False}, DRAFT_7),
    ],
)
def test_the_check_reads_a_part_in_an_older_draft_as_the_grammar_does(inner, valid):
    schema = {**record(a=inner), "definitions": {"one": {"$id": "#one", "const": 1}}}
    check(schema, [{"a": valid}], [{"a": None}])
    assert not broken_constraint(json.dumps(schema), json.dumps({"a": valid}))
    assert broken_constraint(json.dumps(schema), '{"a": null}')


def test_the_check_agrees_with_the_oracle_on_random_schemas():
    seen = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        is_valid = oracle(schema := random_schema(rng))
        for text in (spelt(rng, value_near(rng, schema, schema)) for _ in range(10)):
            assert is_valid(text) == (not broken_constraint(json.dumps(schema), text)), (seed, text)
            seen[is_valid(text)] += 1
    assert min(seen[True], seen[False]) > 200


@pytest.mark.parametrize(
    "broken",
    [{"type": "int"}, {"required": True}, {"minimum": "1"}, {"$ref": "#/no"}, {"$ref": "//["}, "integer", {"enum": []}],
)
def test_only_a_tool_that_is_not_strict_is_forgiven_a_broken_property(broken):
    schema = record(a=broken, b=DIGIT)
    check(schema, [AB], [{"a": 1, "b": 10}, {"b": 2}], strictness=Strictness.FORGIVING)
    with pytest.raises(RequestError, match=r"#/properties/a|no JSON value"):
        Grammar(schema, Strictness.LENIENT)


def test_a_tool_is_forgiven_nothing_while_some_value_is_valid():
    schema = {"properties": {"a": {"const": 1}}, "anyOf": [record(a={"const": 2}), NEEDS_B]}
    check(schema, [AB], [{"a": 2}, {"a": 1}], strictness=Strictness.FORGIVING)


def test_a_spoiled_schema_is_served_or_refused_but_never_crashes():
    rng, junk = random.Random(0), [None, True, -1, 1.5, 10**400, 1e308, "", "[", "#", [], [[]], [1], {}, {"a": None}]
    keywords = ["format", "$id", "$ref", "if", "dependencies", "discriminator", "not", "additionalItems", "multipleOf"]

    def spoiled(value):
        if rng.random() < 0.05:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: spoiled(each) for key, each in value.items()} | {
                rng.choice(keywords + ["x"] * 20): rng.choice(junk)
            }
        return list(map(spoiled, value)) if isinstance(value, list) else value

    outcomes = Counter()
    for strictness in [*Strictness] * 100:
        try:
            Grammar({"allOf": [spoiled(random_schema(rng))]}, strictness).sample(rng, 40)
            outcomes[strictness] += 1
        except RequestError as error:
            assert "too complex" not in str(error)
    assert 10 < outcomes[Strictness.STRICT] <= 99 and outcomes[Strictness.FORGIVING] == 100


@pytest.mark.parametrize("ordered", [True, False])
def test_an_object_may_have_a_thousand_optional_keys(ordered):
    keys = [f"key_{index}" for index in range(1001)]
    schema = {"type": "object", "properties": dict.fromkeys(keys[:-1], FLAG), "required": ["key_700"]}
    grammar, given = Grammar(schema, ordered=ordered), dict.fromkeys(keys[::70], True)
    assert grammar.allows(json.dumps(given)) and not grammar.allows('{"key_1": true}')
    assert grammar.allows(json.dumps(dict(reversed(given.items())))) != ordered
    assert "key_700" in json.loads(grammar.sample(random.Random(0), longest=10_000))
    with pytest.raises(RequestError, match="# has 1001 keys; the limit is 1000"):
        Grammar({"properties": dict.fromkeys(keys, FLAG)}, ordered=ordered)


def test_space_is_bounded():
    check({"type": "array"}, [json.dumps([[[{"a": []}]]], indent=8)], ["[" + " " * 9 + "]", "[\n\n\n]", " []", "[] "])
