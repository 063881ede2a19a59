"""Schemas and tools of the kinds that clients send, and tiny models that can be asked to use them."""

import json

import jsonschema
from transformers import AutoTokenizer

from tests.support.models import END_TOKEN, write_model


def record(*required, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required or properties),
        "additionalProperties": False,
    }


def text(**limits):
    return {"type": "string", "maxLength": 6, **limits}


def array(items, **limits):
    return {"type": "array", "items": items, "maxItems": 3, **limits}


DIGIT, FLAG = {"type": "integer", "minimum": 0, "maximum": 9}, {"type": "boolean"}
_NODE = record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})

SCHEMAS = {
    "boolean": FLAG,
    "null": {"type": "null"},
    "integer": {"type": "integer", "minimum": -300, "maximum": 4000},
    "exclusive": {"type": "integer", "exclusiveMinimum": 10, "exclusiveMaximum": 13},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    "number": record(x={"type": "number", "minimum": 0.5, "maximum": 2.5}),
    "string": text(minLength=3),
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "date": {"type": "string", "format": "date"},
    "uuid": {"type": "string", "format": "uuid"},
    "ipv4": {"type": "string", "format": "ipv4"},
    "enum": {"enum": ["red", "reddish", 3, None, [1]]},
    "const": {"const": {"a": [1, "two"]}},
    "unicode": record(名前={"enum": ["🦜", "é\u2028"]}),
    "quotes": record(**{'a "b" \\': {"const": '}\n</tool_call> "<|end|>"'}}),
    "nullable": {"type": ["string", "null"], "maxLength": 4},
    "array": array(DIGIT, minItems=1),
    "tuple": {"type": "array", "prefixItems": [DIGIT, FLAG, text()], "items": False, "minItems": 3},
    "matrix": array(array(DIGIT, minItems=2), minItems=2),
    "empty": record(),
    "person": record(name=text(), age=DIGIT, admin=FLAG),
    "optional": record("b", a=DIGIT, b=FLAG, c=text()),
    "nested": record(outer=record(inner=record(leaf=FLAG))),
    "records": array(record(id=DIGIT, tags=array({"enum": ["x", "y"]})), minItems=1),
    "map": {"type": "object", "patternProperties": {"^[ab]$": DIGIT}, "additionalProperties": False},
    "any-of": {"anyOf": [DIGIT, text(), array(FLAG)]},
    "one-of": {"oneOf": [DIGIT, text()]},
    "all-of": {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 50}]},
    "tagged": {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, good=FLAG)]},
    "defs": {"$defs": {"digit": DIGIT}, **record(a={"$ref": "#/$defs/digit"}, b={"$ref": "#/$defs/digit"})},
    "recursive": {"$defs": {"node": _NODE}, "$ref": "#/$defs/node"},
    "described": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Answer",
        **record(ok={"type": "boolean", "description": "Whether it\nworked // really", "default": True}),
    },
}


# It has 2**40 alternatives.
ENDLESS = {"allOf": [{"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]} for index in range(40)]}


def tool(name, parameters=None, **rest):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **rest},
    }


WEATHER = tool("get_weather", record(city={"enum": ["Lima", "Oslo"]}, days=DIGIT), description="The forecast.")
CLOCK = tool("get_time")

_TURNS = """{% for message in messages %}<|start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}CALL{% endfor %}<|end|>{% endfor %}<|start|>assistant
"""
_ARGUMENTS = "{{ call.function.arguments | tojson }}"
HERMES_TEMPLATE = (
    "{{ tools | tojson if tools }}"
    + _TURNS.replace(
        "CALL", '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": ' + _ARGUMENTS + "}\n</tool_call>"
    )
    + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif begin_thought %}<think>\n{% endif %}"
)
LLAMA_TEMPLATE = "{{ 'Environment: ipython' ~ tools | tojson if tools }}" + _TURNS.replace(
    "CALL", '{"name": "{{ call.function.name }}", "parameters": ' + _ARGUMENTS + "}"
)
MARKER_TOKENS = {"<think>": 258, "</think>": 259, "<tool_call>": 260, "</tool_call>": 261, "<|python_tag|>": 262}


def write_tool_user(folder, template, special=False):
    """With a token for each marker, as Qwen has, or with a special one."""
    write_model(folder, vocab_size=270, max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([marker for marker in MARKER_TOKENS if "|" not in marker], special_tokens=special)
    tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


# A random model has no wish to end anything. These ids are those of the tiny tokenizer: " , ] } and the end token,
# and then {, tab, line feed, carriage return and space.
BRIEF = {1: 4.0, 11: 3.0, 60: 3.0, 92: 4.0, END_TOKEN: 20.0} | dict.fromkeys((90, 197, 198, 201, 220), -8.0)


def assert_valid(answer, schema):
    jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
