"""Random tools, and turns that call them with awkward arguments."""

import json
import re

from tests.support.real_answers import Turn, fitted
from tests.support.real_templates import FAMILIES

NAMES = ["run", "run_code", "get-weather", "Read", "mcp__files__edit2"]
KEYS = ["a", "ab", "city", "file_path", "Name", "name", "type", "-n", "año", "two words", "xml:lang"]
FURTHER_KEY = "other"  # No schema names it.
NUMBERS = [0, 1, -7, 1500, 2**53 + 1, 0.5, -0.25, 1e-05, 6.02e23]
WORDS = [
    "Lima",
    "It is on the coast.",
    "a < b",
    "[1]",
    "x > 0",
    "München",
    "東京",
    "🦜",
    '"',
    "\\",
    "\\n",
    "$name",
    "{}",
]
SPACES = [" ", "  ", "\n", "\n\n", "\t", "\r\n", "\N{NO-BREAK SPACE}"]
CODE = [
    '    if a["b"] < 1:\n        return {"c": "\\n"}\n',
    "\tfor (;;) {}\n\n",
    "```json\n{}\n```",
    "<p>\n  <b>x</b>\n</p>",
]
OTHER_TYPES = [
    "3",
    "-0.5",
    "007",
    "1e3",
    "true",
    "False",
    "null",
    "None",
    "[1, 2]",
    '{"a": 1}',
    '"quoted"',
    ",",
    "}",
    "]",
]
MARKERS = {
    "think": ["<think>", "</think>"],
    "hermes": ["<tool_call>", "</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "run", "arguments": '],
    "llama3": ["<|python_tag|>", '{"name": "run", "parameters": {}}', "<|eot_id|>"],
    "qwen-xml": ["<function=run>", "</function>", "<parameter=a>", "</parameter>", "\n</parameter>\n", "</param"],
    "glm": ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"],
    "gemma4": ["<|tool_call>call:run{", "<tool_call|>", '<|"|>', "<|channel>thought\n", "<channel|>", "a:1"],
    "harmony": ["<|channel|>final<|message|>", "<|end|>", "<|start|>assistant", " to=functions.run", "<|call|>"],
    "mistral": ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "</s>"],
    "granite": ["<|tool_call|>", "<response>", "</response>"],
    "deepseek": [
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁end｜>",
        "</｜DSML｜parameter>",
        "</｜DSML｜ parameter>",
        "</｜DSML｜invoke>",
    ],
    "kimi": ["<|tool_calls_section_begin|>", "<|tool_call_end|>", "<|close|>argument<|sep|>", "<|open|>", "<|im_end|>"],
}
_LOOKALIKES = [marker for markers in MARKERS.values() for marker in markers]

# A value cannot hold its own closing directly before the next key's marker or the call's end. Where those are no
# tokens, their first characters are enough, and the value's real closing may be what follows.
_DSML_ENDING = r"</｜DSML｜ ?parameter>\n(<[/｜]|\Z)"
_ENDINGS = {
    "qwen-xml": r"</parameter>(\n<[/p]|\n?\Z)",
    "glm": r"</arg_value>\n?(<[/a]|\Z)",
    "gemma4": r'<\|"\|>[,}\]]',
    "kimi-k3": r"<\|close\|>argument<\|sep\|>(<\|[oc]|\Z)",
    **dict.fromkeys(["deepseek-v3.2", "deepseek-v4", "deepseek-v4.1"], _DSML_ENDING),
}
_WITHOUT_TYPES = ("qwen-xml", "glm")
# A thought ends at the first marker of its closing, and a text at that of its own closing or of a call.
_THOUGHT_CLOSINGS = {
    "gemma4": "<channel|>",
    "harmony": "<|end|>",
    "mistral": "[/THINK]",
    "kimi-k3": "<|close|>",
}
_NO_TEXTS_START = (
    r"^<think>|^\[THINK\]|^(</think>|\[/THINK\]|<channel\|>)\n"  # These open a thought, or close it again.
)
_TEXT_ENDINGS = {
    **dict.fromkeys(["hermes", "prompted", "glm"], "<tool_call>"),
    **dict.fromkeys(["mistral", "mistral-json"], r"\[TOOL_CALLS\]"),
    **dict.fromkeys(["deepseek-v3", "deepseek-v3.1"], "<｜tool▁calls▁begin｜>"),
    "llama3": r'^\{"name": |^<\|python_tag\|>',
    "qwen-xml": "<tool_call>|<function=",
    "gemma4": r"<\|tool_call>|^<\|channel>",
    "harmony": r"<\|end\|>",
    "granite": r"<\|tool_call\|>|<tool_call>|</response>",
    "kimi-k3": r"<\|close\|>",
    "kimi-k2": r"<\|tool_calls_section_begin\|>",
}


def own_markers(family):
    named = (markers for name, markers in MARKERS.items() if FAMILIES[family].format.startswith(name))
    return next(named, MARKERS["hermes"])


class RandomTurns:
    """For one family. `strings` and `names` say which values, and which names of functions and keys, a test can use."""

    def __init__(self, rng, family, strings=lambda _: True, names=lambda _: True):
        self._rng, self._family, self._format = rng, family, FAMILIES[family].format
        self._is_usable, self._names, self._keys = strings, [*filter(names, NAMES)], [*filter(names, KEYS)]
        self._own = own_markers(family)

    def __call__(self, must_call=False, strict=False):
        """Tools, and a turn that is valid for them."""
        rng = self._rng
        functions = {name: self._object(2, is_root=True) for name in rng.sample(self._names, rng.randint(1, 3))}
        called = rng.choices(list(functions), k=rng.choice([1, 1, 2, 3] if must_call else [0, 1, 1, 2, 3]))
        calls = tuple((name, functions[name][1]()) for name in called)
        has_text = not calls or (not must_call and rng.random() < 0.5)
        turn = Turn(self._thought() if rng.random() < 0.6 else "", self._text() if has_text else "", calls)
        tools = [
            {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}
            for name, (schema, _) in functions.items()
        ]
        for tool in tools if strict else ():
            tool["function"]["strict"] = True
        return tools, fitted(self._family, turn)

    def _thought(self):
        return self._prose(re.escape(_THOUGHT_CLOSINGS.get(self._format, "</think>")))

    def _text(self):
        return self._prose("|".join(filter(None, [_NO_TEXTS_START, _TEXT_ENDINGS.get(self._format)])))

    def _prose(self, excluded):
        """Templates and the server both drop the white space around a thought or a text."""
        while not (text := self._pieces().strip()) or re.search(excluded, text):
            pass
        return text

    def _string(self):
        while re.search(_ENDINGS.get(self._format, "(?!)"), text := self._pieces()):
            pass
        return text

    def _pieces(self):
        kinds = [WORDS, SPACES, SPACES, CODE, OTHER_TYPES, _LOOKALIKES, self._own, self._own]
        while True:
            count = self._rng.choice([0, 1, 1, 1, 2, 3, 5])
            if self._is_usable(text := "".join(map(self._rng.choice, self._rng.choices(kinds, k=count)))):
                return text

    def _object(self, depth, is_root=False):
        """Like each of the methods below, it gives a schema and a maker of its values."""
        rng = self._rng
        fields = {
            key: self._field(depth - 1, is_root) for key in rng.sample(self._keys, rng.choice([0, 1, 2, 2, 3, 4]))
        }
        required = [key for key in fields if rng.random() < 0.6]
        schema = {
            "type": "object",
            "properties": {key: each for key, (each, _) in fields.items()},
            "required": required,
        }
        schema["additionalProperties"] = False
        if rng.random() < 0.15:
            schema["additionalProperties"], _ = fields[FURTHER_KEY] = self._field(0, is_root)
        return schema, lambda: {
            key: make() for key, (_, make) in fields.items() if key in required or rng.random() < 0.7
        }

    def _field(self, depth, is_argument=False):
        rng = self._rng
        match rng.choice(["string"] * 5 + ["narrow", "scalar", "scalar", "either"] + ["array", "object"] * depth):
            case "string":
                return {"type": "string"}, self._string
            case "narrow":
                return self._narrow_string()
            case "scalar":
                return self._scalar()
            case "either":
                return self._string_or_other(is_argument)
            case "array":
                items, make = self._field(depth - (rng.random() < 0.5))
                return {"type": "array", "items": items}, lambda: [make() for _ in range(rng.randrange(3))]
        return self._object(depth)

    def _narrow_string(self):
        values = list(dict.fromkeys(self._string() for _ in range(3)))
        lengths = {"minLength": min(map(len, values)), "maxLength": max(map(len, values))}
        return {"type": "string", **self._rng.choice([{"enum": values}, lengths])}, lambda: self._rng.choice(values)

    def _scalar(self):
        integers = [each for each in NUMBERS if isinstance(each, int)]
        schema, values = self._rng.choice(
            [
                ({"type": "integer"}, integers),
                ({"type": "integer", "minimum": -7, "maximum": 1500}, integers[:-1]),
                ({"type": "number"}, NUMBERS),
                ({"type": "boolean"}, [True, False]),
                ({"type": ["integer", "null"]}, [3, None]),
            ]
        )
        return schema, lambda: self._rng.choice(values)

    def _string_or_other(self, is_argument):
        """In a format that writes no types, an argument that spells the other type is read as that."""
        other, value, spelling = self._rng.choice(
            [
                ({"type": "null"}, None, "null|None"),
                ({"type": "integer"}, 3, "-?(0|[1-9][0-9]*)"),
                ({"type": "boolean"}, True, "true|false|True|False"),
                ({"type": "array", "items": {"type": "integer"}}, [1, 2], r"\[(?s:.*)"),
            ]
        )

        def make():
            text = self._string()
            is_ambiguous = is_argument and self._format in _WITHOUT_TYPES and re.fullmatch(spelling, text)
            return value if is_ambiguous or self._rng.random() < 0.4 else text

        return {"anyOf": [{"type": "string"}, other]}, make


def typed(calls):
    """In a form in which 1, 1.0 and true differ, and the order of keys does not count."""
    return [(name, json.dumps(arguments, sort_keys=True, ensure_ascii=False)) for name, arguments in calls]
