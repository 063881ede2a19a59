"""How a target writes tool calls and thoughts, as its chat template shows. Grammar and gateway both go by this."""

import json
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import StartupError
from triton_ssd.text.formats.catalog import FORMATS
from triton_ssd.text.formats.declaration import Format

_MAX_TEMPLATE_CHARACTERS = 2**20
_OTHER_CALLS = ("<function=", "<arg_key>")  # what some templates have within the same tags, in place of JSON


AUTO = "auto"
ToolFormat = StrEnum("ToolFormat", {name.upper(): name for name in (AUTO, *FORMATS)})  # type: ignore[misc]


def detect_format(checkpoint: Checkpoint, template: str | None, name: str = AUTO) -> Format:
    """`template` replaces the checkpoint's."""
    template = template or _own_templates(checkpoint)
    found = FORMATS[_tool_format(template) if name == AUTO else name]
    thinks = found.thought and any(each in template for each in found.thought.opening + found.thought.closing)
    return found if thinks else replace(found, thought=None)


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


def _tool_format(template: str) -> str:
    if "tools" in template and "<tool_call>" in template and not any(other in template for other in _OTHER_CALLS):
        return "hermes"
    if "tools" in template and "ipython" in template and '"parameters"' in template:
        return "llama3"
    return "prompted"
