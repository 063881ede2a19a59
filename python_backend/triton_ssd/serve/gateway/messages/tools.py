"""The tools of `/v1/messages`, as functions."""

import json

from pydantic import Field

from triton_ssd.api.messages import Closed, Text, ToolName
from triton_ssd.serve.gateway.shapes import BoundedList, Json, of_kind
from triton_ssd.serve.gateway.translation import Function

# How the types start of the tools that Anthropic would run itself. Each type ends in a date.
HOSTED_SEARCH = "tool_search_tool"
_HOSTED = (HOSTED_SEARCH, "web_search", "web_fetch", "code_execution", "advisor")


class _Tool(Closed):
    type: str = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: Json
    input_examples: BoundedList[Json] = Field(default_factory=list)
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = True  # Arguments always stream as they come.


def is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)


def function_of(fields: Json, place: str) -> Function:
    tool = of_kind({"custom": _Tool}, fields, place, default="custom")
    examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    definition = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return Function({key: value for key, value in definition.items() if value is not None}, place, tool.defer_loading)
