"""How a target writes tool calls and thoughts, as its chat template shows. Grammar and gateway both go by this."""

import json
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import StartupError
from triton_ssd.text.markers import HERMES, LLAMA3, THINK, THINK_END, TOOL_CALL, CallSyntax

_MAX_TEMPLATE_CHARACTERS = 2**20
_OTHER_CALLS = ("<function=", "<arg_key>")  # what some templates have within the same tags, in place of JSON


class ToolFormat(StrEnum):
    AUTO = "auto"
    HERMES = "hermes"  # also Qwen's
    LLAMA3 = "llama3"
    PROMPTED = "prompted"  # We describe the tools ourselves, and ask for Hermes' calls.


@dataclass(frozen=True)
class ChatFormat:
    tools: ToolFormat = ToolFormat.PROMPTED  # never auto
    thinks: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint, template: str | None, tools: ToolFormat) -> Self:
        """`template` replaces the checkpoint's."""
        template = template or _own_templates(checkpoint)
        thinks = THINK in template or THINK_END in template
        return cls(_tool_format(template) if tools == ToolFormat.AUTO else tools, thinks)

    @property
    def calls(self) -> CallSyntax:
        return LLAMA3 if self.tools == ToolFormat.LLAMA3 else HERMES


def read_template(file: str | None) -> str | None:
    if file is None:
        return None
    remedy = "Give --chat-template a file of Jinja in UTF-8, as a model's chat_template.jinja is."
    try:
        with Path(file).expanduser().open(encoding="utf-8-sig") as stream:
            template = stream.read(_MAX_TEMPLATE_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the chat template {file}: {error}", remedy) from error
    if len(template) > _MAX_TEMPLATE_CHARACTERS:
        raise StartupError(f"The chat template {file} is over the limit of 1 MiB.", remedy)
    with suppress(ValueError, RecursionError):
        json.loads(template)
        raise StartupError(f"The chat template {file} is JSON.", remedy)
    if "messages" not in template:
        raise StartupError(f"The chat template {file} never uses the variable `messages`.", remedy)
    return template


def processor_template(checkpoint: Checkpoint) -> str | None:
    """Some models that also take images have theirs only in this file, which no tokenizer reads."""
    return checkpoint.read_json("chat_template.json").get("chat_template")


def _own_templates(checkpoint: Checkpoint) -> str:
    """Of several, all: Transformers takes the one for tools when there are any."""
    files = [
        *checkpoint.folder.glob("chat_template.jinja"),
        *checkpoint.folder.glob("additional_chat_templates/*.jinja"),
    ]
    configured = checkpoint.read_json("tokenizer_config.json").get("chat_template") or processor_template(checkpoint)
    return "".join(file.read_text(encoding="utf-8") for file in files) or str(configured or "")


def _tool_format(template: str) -> ToolFormat:
    if "tools" in template and TOOL_CALL in template and not any(other in template for other in _OTHER_CALLS):
        return ToolFormat.HERMES
    if "tools" in template and "ipython" in template and '"parameters"' in template:
        return ToolFormat.LLAMA3
    return ToolFormat.PROMPTED
