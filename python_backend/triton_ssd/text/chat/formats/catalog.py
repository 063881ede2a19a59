"""The formats that the server knows."""

from dataclasses import replace

from triton_ssd.text.chat.formats.declaration import JSON_TYPES, Calls, Format, Frame, Span, Tags
from triton_ssd.text.chat.formats.spellings import joined

_BREAKS = ("\n", "\n\n", "")
_TRAILING_BREAKS = Span(closing=("", "\n", "\n\n"))
_NAMED_JSON = ('{"name": "$name", "arguments": ',)

HERMES = Format(
    "hermes",
    Calls(Span(joined("<tool_call>\n", _NAMED_JSON), ("}\n</tool_call>",)), _TRAILING_BREAKS, _BREAKS),
)

PROMPTED = replace(HERMES, name="prompted", prompted=True)

LLAMA3 = Format(
    "llama3",
    Calls(
        # The model also copies the second opening, with which its prompt lists the tools.
        Span(joined(("{", '{"type": "function", '), '"name": "$name", "parameters": '), ("}",)),
        in_text=False,
        cue="<|python_tag|>",
    ),
)

QWEN_XML = Format(
    "qwen-xml",
    Calls(
        # Qwen3-Coder often leaves out the outer tags.
        Span(joined(("<tool_call>\n", ""), "<function=$name>\n"), joined("</function>", ("\n</tool_call>", ""))),
        _TRAILING_BREAKS,
        _BREAKS,
        Tags(("<parameter=$key>\n",), joined(("\n", ""), "</parameter>\n")),
        in_thought=True,
    ),
)

GLM = Format(
    "glm",
    Calls(
        Span(joined("<tool_call>$name", ("", "\n", "\n\n")), ("</tool_call>",)),
        _TRAILING_BREAKS,
        ("", "\n"),
        Tags(joined("<arg_key>$key</arg_key>", ("", "\n"), "<arg_value>"), joined("</arg_value>", ("", "\n"))),
    ),
    ends=("<|observation|>",),
)

GEMMA4 = Format(
    "gemma4",
    Calls(Span(("<|tool_call>call:$name",), ("<tool_call|>",)), separator=("",), quote='<|"|>', sorts_keys=True),
    Span(("<|channel>thought\n",), ("<channel|>",)),
    ends=("<|tool_response>",),
)

_NEXT_MESSAGE = ("<|end|><|start|>assistant",)
# The template names the function before the channel, and gpt-oss itself after it.
_RECIPIENTS = (
    " to=functions.$name<|channel|>commentary",
    "<|channel|>commentary to=functions.$name",
    "<|channel|>analysis to=functions.$name",
)
_CONTENT_TYPES = (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", "")
_CHANNELS = ("final", "final <|constrain|>json", "final <|constrain|>JSON", "commentary")

HARMONY = Format(
    "harmony",
    Calls(Span(joined(_RECIPIENTS, _CONTENT_TYPES, "<|message|>")), in_text=False),
    Span(("<|channel|>analysis<|message|>",), _NEXT_MESSAGE),
    Frame(joined("<|channel|>", _CHANNELS, "<|message|>"), _NEXT_MESSAGE, preamble="<|channel|>commentary<|message|>"),
    ends=("<|call|>",),
    thought_end="",
)

MISTRAL = Format(
    "mistral",
    Calls(Span(joined("[TOOL_CALLS]$name", ("", "[CALL_ID]$id"), "[ARGS]")), separator=("",)),
    Span(("[THINK]",), ("[/THINK]",)),
    thought_end="",
)

MISTRAL_JSON = Format(
    "mistral-json",
    Calls(Span(_NAMED_JSON, ("}", ', "id": "$id"}')), Span(("[TOOL_CALLS][", "[TOOL_CALLS] ["), ("]",)), (", ",)),
    MISTRAL.thought,
    thought_end="",
)

GRANITE = Format(
    "granite",
    # Granite 3.1 spells out a tag of its own, though its prompt asks for the token. If shown it, it writes neither.
    Calls(Span(_NAMED_JSON, ("}",)), Span(("<|tool_call|>[", "<tool_call>["), ("]",)), (", ",), earlier="<tool_call>["),
    frame=Frame(("<response>",), ("</response>",), optional=True),
)


def _deepseek_json(name: str, before: str, after: str, separator: str) -> Format:
    each = Span((f"<｜tool▁call▁begin｜>{before}",), (f"{after}<｜tool▁call▁end｜>",))
    return Format(name, Calls(each, Span(("<｜tool▁calls▁begin｜>",), ("<｜tool▁calls▁end｜>",)), (separator,)))


def _deepseek_xml(name: str, section: str, space: str = "") -> Format:
    calls, invoke, parameter = (f"｜DSML｜{space}{tag}" for tag in (section, "invoke", "parameter"))
    is_string = tuple("true" if each == "string" else "false" for each in JSON_TYPES)
    return Format(
        name,
        Calls(
            Span(joined(f'<{invoke} name="$name">', ("\n", "\n\n")), (f"</{invoke}>\n",)),
            Span((f"<{calls}>\n",), (f"</{calls}>",)),
            ("",),
            Tags((f'<{parameter} name="$key" string="$type">',), (f"</{parameter}>\n",), is_string),
        ),
    )


DEEPSEEK_V3 = _deepseek_json("deepseek-v3", "function<｜tool▁sep｜>$name\n```json\n", "\n```", "\n")
DEEPSEEK_V3_1 = _deepseek_json("deepseek-v3.1", "$name<｜tool▁sep｜>", "", "")
DEEPSEEK_V3_2 = _deepseek_xml("deepseek-v3.2", "function_calls")
DEEPSEEK_V4 = _deepseek_xml("deepseek-v4", "tool_calls")
DEEPSEEK_V4_1 = _deepseek_xml("deepseek-v4.1", "calls", space=" ")

KIMI_K2 = Format(
    "kimi-k2",
    Calls(
        Span(("<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",), ("<|tool_call_end|>",)),
        Span(("<|tool_calls_section_begin|>",), ("<|tool_calls_section_end|>",)),
        ("",),
        in_thought=True,
        id="functions.$name:$id",
    ),
)

_END_OF_MESSAGE = ("<|close|>message<|sep|>", "")

KIMI_K3 = Format(
    "kimi-k3",
    Calls(
        Span(('<|open|>call tool="$name" index="$id"<|sep|>',), ("<|close|>call<|sep|>",)),
        Span(("<|open|>tools<|sep|>",), joined("<|close|>tools<|sep|>", _END_OF_MESSAGE)),
        ("",),
        Tags(('<|open|>argument key="$key" type="$type"<|sep|>',), ("<|close|>argument<|sep|>",), JSON_TYPES),
        in_text=False,
    ),
    Span(("<|open|>think<|sep|>",), ("<|close|>think<|sep|>",)),
    Frame(("<|open|>response<|sep|>",), joined("<|close|>response<|sep|>", _END_OF_MESSAGE)),
    thought_end="",
)

_ALL = (
    *(HERMES, LLAMA3, QWEN_XML, GLM, GEMMA4, HARMONY, MISTRAL, MISTRAL_JSON, GRANITE),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1, KIMI_K2, KIMI_K3, PROMPTED),
)
FORMATS = {each.name: each for each in _ALL}
AUTO = "auto"  # In the place of a name, this finds the format from the chat template.
