"""Reads the file that --chat-template names."""

import json
from contextlib import suppress
from pathlib import Path

from triton_ssd.errors import StartupError

_MAX_TEMPLATE_CHARACTERS = 2**20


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
