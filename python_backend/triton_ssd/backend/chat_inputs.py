"""What the JSON inputs of a chat hold once they are checked: OpenAI's shapes, which chat templates expect."""

from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue

from triton_ssd.text import messages
from triton_ssd.text.messages import ToolName

__all__ = ["JsonObject", "SentMessage", "Tool", "ToolName"]

JsonObject = dict[str, JsonValue]
SentMessage = Annotated[dict[str, Any], BeforeValidator(lambda sent: messages.ChatMessage.model_validate(sent).plain())]
Tool = Annotated[
    dict[str, Any], BeforeValidator(lambda sent: messages.Tool.model_validate(sent).model_dump(exclude_none=True))
]
