"""Gives an adapter that comes alone a folder of links, in which it lies beside its base like any other."""

import hashlib
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from platformdirs import user_cache_path

from triton_ssd.checkpoints.folder import TEMPLATE_FILES, TOKENIZER_EXTRAS, TOKENIZER_MODELS, Checkpoint
from triton_ssd.errors import StartupError

# Otherwise the adapter's files win. Its config.json often describes the base as quantized for training.
_OF_THE_BASE = ("config.json", "model*.safetensors*", "pytorch_model*")


def overlay(adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
    links = _files(base, without=_replaced(adapter)) | _files(adapter, without=_OF_THE_BASE)
    digest = hashlib.sha256(b"\0".join(sorted(map(os.fsencode, links.values())))).hexdigest()
    # It keeps the last part of its name, which for a model from the hub is the commit.
    folder = user_cache_path("triton-ssd") / "adapters" / digest[:32] / adapter.folder.resolve().name
    try:
        for name, file in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder / name).symlink_to(file)
    except OSError as error:
        remedy = "Set XDG_CACHE_HOME to a folder that can be written, or copy the adapter into its base's folder."
        raise StartupError(f"Cannot link {adapter.name} to its base: {error}", remedy) from error
    return Checkpoint(adapter.name, folder, base.pending + adapter.pending, adapter.remote_code, (base, adapter))


def _replaced(adapter: Checkpoint) -> tuple[str, ...]:
    """The base's files that would win over what the adapter keeps under another name."""
    if adapter.has_tokenizer:
        return (*TOKENIZER_MODELS, *TOKENIZER_EXTRAS, *TEMPLATE_FILES)
    return TEMPLATE_FILES if adapter.read_json("tokenizer_config.json").get("chat_template") else ()


def _files(checkpoint: Checkpoint, without: tuple[str, ...]) -> dict[str, Path]:
    folder = checkpoint.folder
    found = (file for pattern in ("*", *TEMPLATE_FILES) for file in folder.glob(pattern) if file.is_file())
    names = {*(str(file.relative_to(folder)) for file in found), *dict(checkpoint.pending)}
    return {name: folder / name for name in names if not any(fnmatch(name, pattern) for pattern in without)}
