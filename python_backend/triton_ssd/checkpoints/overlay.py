"""Folders of links in the cache, in which a model's files lie as Transformers and the engines need them."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.cache import cache_path, fill_folder
from triton_ssd.checkpoints.folder import TEMPLATE_FILES, TOKENIZER_EXTRAS, TOKENIZER_MODELS, Checkpoint

# Of any other file, the adapter's copy wins. Its config.json often describes the base as quantized for training.
_FROM_THE_BASE = ("config.json", "model*.safetensors*", "pytorch_model*")


def overlay(adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
    """One folder with the files of both, as if the adapter had been saved beside its base."""
    links = _files(base, without=_superseded_by(adapter)) | _files(adapter, without=_FROM_THE_BASE)
    folder = _linked("adapters", adapter, links, {})
    return Checkpoint(adapter.name, folder, base.pending + adapter.pending, adapter.remote_code, (base, adapter))


def with_config(checkpoint: Checkpoint, config: dict[str, Any]) -> Checkpoint:
    """The same model with another config.json, for every library that reads the folder itself."""
    links = _files(checkpoint, without=("config.json",))
    folder = _linked("mended", checkpoint, links, {"config.json": json.dumps(config)})
    return replace(checkpoint, folder=folder, sources=checkpoint.sources or (checkpoint,))


def linked_view(kind: str, checkpoint: Checkpoint, files: Iterable[str], config: dict[str, Any]) -> Path:
    """A folder with only these files of the model, and with that config.json. The same input gives the same path."""
    source = checkpoint.folder.resolve()
    links = {name: source / name for name in files if name != "config.json"}
    return _linked(kind, checkpoint, links, {"config.json": json.dumps(config)}, folder_name="model")


def _linked(
    kind: str, model: Checkpoint, links: dict[str, Path], texts: dict[str, str], folder_name: str | None = None
) -> Path:
    """By default the folder has the name of the model's own, which for a model from the hub is the commit."""
    entry = cache_path(kind, sorted(map(os.fsencode, links.values())), texts)
    folder = entry / (folder_name or model.folder.resolve().name)
    fill_folder(model.name, folder, links, texts)
    return folder


def _superseded_by(adapter: Checkpoint) -> tuple[str, ...]:
    """The base's files that would win over what the adapter keeps under another name."""
    if adapter.has_tokenizer:
        return (*TOKENIZER_MODELS, *TOKENIZER_EXTRAS, *TEMPLATE_FILES)
    return TEMPLATE_FILES if adapter.read_json("tokenizer_config.json").get("chat_template") else ()


def _files(checkpoint: Checkpoint, without: tuple[str, ...]) -> dict[str, Path]:
    folder = checkpoint.folder
    found = (file for pattern in ("*", *TEMPLATE_FILES) for file in folder.glob(pattern) if file.is_file())
    names = {*(str(file.relative_to(folder)) for file in found), *dict(checkpoint.pending)}
    return {name: folder / name for name in names if not any(fnmatch(name, pattern) for pattern in without)}
