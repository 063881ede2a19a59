"""What sets thoughts and tool calls apart in an answer."""

from typing import NamedTuple

THINK, THINK_END = "<think>", "</think>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
MARKERS = (THINK, THINK_END, TOOL_CALL, TOOL_CALL_END)


class CallSyntax(NamedTuple):
    """A call is the opening, NAME_KEY, the name, `arguments_key`, the arguments, and the closing."""

    opening: str
    arguments_key: str
    closing: str


NAME_KEY = '{"name": "'
LLAMA3_STARTS = (NAME_KEY, '{"type": "function", "name": "')  # The second is how its prompt lists the tools.
HERMES = CallSyntax(f"{TOOL_CALL}\n", '", "arguments": ', f"}}\n{TOOL_CALL_END}")
LLAMA3 = CallSyntax("", '", "parameters": ', "}")  # It is the whole answer.
