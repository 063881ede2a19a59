"""Random schemas, values and spellings, and a schema's grammar over bytes."""

import json
from decimal import Decimal
from fractions import Fraction

import jsonschema
import numpy as np
from llguidance import LLTokenizer

from triton_ssd.sampling.grammar import matcher_for
from triton_ssd.text.chat.formats.schema_trial import Job, write_schemas
from triton_ssd.text.grammars.schemas import Strictness

BYTES = LLTokenizer("byte")
_WEIGHTS = np.array([1.0 if 32 < byte < 127 else 0.05 for byte in range(256)])
_WEIGHTS[list(b'"]},')], _WEIGHTS[list(b"\\.e-0ab")] = (25, 8, 8, 6), 4


class Grammar:
    def __init__(self, schema, strictness=Strictness.STRICT, ordered=False):
        job = Job("schema", json.dumps(schema), strictness, ordered)
        (name,), rules, self.left_out, _ = write_schemas("schema", [job])
        self._matcher = matcher_for(BYTES, f"start: {name}\n{rules}")

    def allows(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def allowed(self, *texts):
        return [text for text in texts if self.allows(text)]

    def sample(self, rng, longest=300):
        """A random walk along the masks, which must never come to a dead end. None if it goes on too long."""
        matcher, text = self._matcher.deep_copy(), b""
        while len(text) < longest:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:255])
            assert not matcher.is_error(), (text, matcher.get_error()[:200])
            if matcher.is_accepting() and (not len(allowed) or rng.random() < 0.3):
                return text.decode()
            assert len(allowed), text
            (byte,) = rng.choices(allowed.tolist(), _WEIGHTS[allowed].tolist())
            matcher.consume_token(byte)
            text += bytes([byte])
        return None


def _exact(number):
    value = Fraction(number) if len(number.lower().partition("e")[2].lstrip("+-0")) < 4 else float(number)
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else value


def oracle(schema):
    """Says whether a text is valid. Numbers are read exactly, so that 0.3 is a multiple of 0.1."""
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=_exact))
    return lambda text: validator.is_valid(json.loads(text, parse_float=_exact))


def spelt(rng, value):
    """With keys in any order, and any of the layouts, escapes and notations that encoders write."""
    comma, colon, inner = rng.choice(
        [(", ", ": ", ""), (",", ":", ""), (",\n    ", " : ", "\r\n\t"), (" ,", ": ", " ")]
    )

    def spell(value):
        if isinstance(value, dict):
            pairs = [spell(key) + colon + spell(value[key]) for key in rng.sample(list(value), len(value))]
            return "{" + inner + comma.join(pairs) + inner * bool(value) + "}"
        if isinstance(value, list):
            return "[" + inner + comma.join(map(spell, value)) + inner * bool(value) + "]"
        if isinstance(value, str):
            return '"' + "".join(rng.choice(escapes(each, letters=False)) for each in value) + '"'
        if type(value) in (int, float):
            return rng.choice(notations(value))
        return json.dumps(value)

    return spell(value)


def escapes(character, letters=True):
    units = character.encode("utf-16-be").hex(" ", 2).split()
    found = [json.dumps(character, ensure_ascii=False)[1:-1], *["\\/"] * (character == "/")]
    if letters or not (character.isascii() and (character.isalnum() or character in "_.- ")):
        found += ["".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
    return found


def notations(number):
    value = Decimal(repr(number))
    plain, (mantissa, _, power) = f"{value:f}", f"{value.normalize():e}".partition("e")
    zeros = "0" if "." in plain else ".00"
    return [repr(number), plain, plain + zeros, f"{mantissa}e{int(power)}", f"{mantissa}E{int(power):+03}"]


KEYS = ["a", "b", "ab", "é/", 'x"\\', "🦜"]
TEXTS = ["", "a", "ab", "abc", "b.b", "München", "a/b", "東京", "🦜", 'q"\\', "\x00\x7f", "a\nb", "12"]
NUMBERS = [0, 1, -1, 2, 3, 5, 6, 10, 21, 100, -30, 1500, 0.5, -0.25, 0.2, 1.5, 0.3, 99.99, 1e-05, 6.02e23]
PATTERNS = ["^a", "b$", "^[a-c]*$", "ü", "^(?!a)", "^(?=.*b).{2,3}$", "^[^a-z]+$", "a/|🦜", r"^[0-9]{2}$|\\"]
_SCALARS = [None, True, False, *TEXTS, *NUMBERS]


def random_schema(rng):
    """Every object says whether it takes further keys, so that JSON Schema's own meaning is the grammar's."""
    return {"$defs": {"shared": _schema(rng, 2)}, **_schema(rng, 3)}


def _schema(rng, depth, kind=None):
    kinds = ["integer", "number", "string", "boolean", "null", "enum", "any", "$ref"]
    kind = kind or rng.choice(kinds + ["object", "object", "array", "anyOf", "allOf", "oneOf"] * 2 * (depth > 0))

    def inner(kind=None):
        return _schema(rng, depth - 1, kind) if depth > 0 else {}

    def some(chance=0.3, **keywords):
        return {keyword: make() for keyword, make in keywords.items() if rng.random() < chance}

    def count():
        return rng.randrange(4)

    match kind:
        case "integer" | "number":
            bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            keywords = some(**dict.fromkeys(bounds, lambda: rng.choice(NUMBERS)))
            keywords |= some(0.2, multipleOf=lambda: rng.choice([1, 2, 3, 10, 60, 0.1, 0.25, 0.3, 0.01]))
        case "string":
            keywords = some(minLength=count, maxLength=count, pattern=lambda: rng.choice(PATTERNS))
        case "array":
            keywords = some(minItems=count, maxItems=count, prefixItems=lambda: [inner(), inner()])
            keywords |= {"items": inner() if rng.random() < 0.8 else False}
        case "object":
            keywords = {"properties": {key: inner() for key in rng.sample(KEYS, count())}}
            keywords["required"] = [
                key for key in KEYS if rng.random() < (0.4 if key in keywords["properties"] else 0.03)
            ]
            keywords["additionalProperties"] = rng.choice([False, False, True, inner()])
            keywords |= some(0.12, minProperties=count, maxProperties=count, propertyNames=lambda: inner("string"))
            keywords |= some(0.15, patternProperties=lambda: {each: inner() for each in rng.sample(PATTERNS, 2)})
        case "anyOf" | "allOf" | "oneOf":
            alike = rng.choice(["object", "array", "number", "string", *[None] * 4 * (kind != "allOf")])
            return {kind: [inner(alike), inner(alike)]}
        case "enum":
            return rng.choice([{"enum": [random_value(rng, 1) for _ in range(3)]}, {"const": random_value(rng, 1)}])
        case "$ref":  # within an array, since a reference that leads straight to itself has no meaning
            return {"type": "array", "items": {"$ref": rng.choice(["#", "#/$defs/shared"])}}
        case "any":
            return {}
        case _:
            keywords = {}
    return {"type": rng.choice([kind, kind, kind, [kind, "null"]]), **keywords}


def random_value(rng, depth=2):
    kind = rng.choice([None, None, list, dict] if depth else [None])
    if kind is list:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind is dict:
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    return rng.choice(_SCALARS)


def value_near(rng, schema, root, depth=5):
    """Often valid, and otherwise mostly wrong in one place."""
    if not (depth and isinstance(schema, dict)) or rng.random() < 0.04:
        return random_value(rng, 1)

    def near(inner):
        return value_near(rng, inner, root, depth - 1)

    if "$ref" in schema:
        return near(root if schema["$ref"] == "#" else root["$defs"]["shared"])
    if branches := schema.get("anyOf") or schema.get("allOf") or schema.get("oneOf"):
        return near(rng.choice(branches))
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match rng.choice(kind) if isinstance(kind := schema.get("type"), list) else kind:
        case "object":
            named, other = schema["properties"], schema["additionalProperties"]
            keys = [
                key
                for key in KEYS
                if rng.random() < (0.95 if key in schema["required"] else 0.5 if key in named else 0.08)
            ]
            return {key: near(named.get(key, other)) for key in keys}
        case "array":
            return [near(each) for each in (schema.get("prefixItems", []) + [schema["items"]] * 4)[: rng.randrange(5)]]
        case kind:
            choices = {"integer": NUMBERS, "number": NUMBERS, "string": TEXTS, "boolean": [True, False], "null": [None]}
            return rng.choice(choices[kind]) if kind else random_value(rng)
