"""Model files as a stub must name them.

The stub starts Python without a locale, so its file names are ASCII whatever LANG says, and other bytes stand as
lone surrogates. Python's own calls take those, but the libraries that read weights and tokenizers do not.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.settings import Settings
from triton_ssd.text.chat.templates.files import read_template
from triton_ssd.text.chat.tokenizer import Tokenizer


def as_file_name(text: str) -> str:
    return os.fsdecode(text.encode())


def fetch(checkpoint: Checkpoint) -> Checkpoint:
    """Download what `serve` has not, and give the folder a name that every library can open."""
    checkpoint = download(checkpoint)
    if str(checkpoint.folder).isascii():
        return checkpoint
    return replace(checkpoint, folder=Path(f"/proc/{os.getpid()}/fd/{os.open(checkpoint.folder, os.O_RDONLY)}"))


def given_template(settings: Settings) -> str | None:
    return read_template(settings.chat_template and as_file_name(settings.chat_template))


def load_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Tokenizer:
    """For a stub that runs no model. It keeps Transformers from importing torch, which costs 2 seconds and 230 MB."""
    if not checkpoint.remote_code:  # A model's own code may need torch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # about torch being missing
    variables = json.loads(settings.chat_template_kwargs or "{}")
    return Tokenizer(checkpoint, given_template(settings), variables, settings.tool_format)
