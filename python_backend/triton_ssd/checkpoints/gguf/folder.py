"""Keeps a folder in the cache for each GGUF model, with what its header says and links to its files."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from triton_ssd.checkpoints.cache import cache_path, fill_folder
from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, GGUF_INDEX
from triton_ssd.checkpoints.gguf.config import read_model, translated_config
from triton_ssd.checkpoints.gguf.header import TensorInfo, read_header
from triton_ssd.checkpoints.gguf.names import renamed_tensors
from triton_ssd.checkpoints.gguf.rope import ROPE_TENSORS
from triton_ssd.checkpoints.gguf.tokenizer import StoredTokenizer
from triton_ssd.errors import StartupError

# From a file's keys under "general.sampling." to those of generation_config.json.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

Open = Callable[[Path], IO[bytes]]


def model_folder(model: str, sizes: Mapping[Path, int], name: str, version: object, open_file: Open) -> Path:
    """The folder for these files, which gets that `name`. `version` must change whenever one of the files does."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    folder = cache_path("gguf", list(map(os.fsencode, sizes)), version, files=sources) / name
    if not (folder / GGUF_INDEX).is_file():
        try:
            texts = _describe(model, sizes, open_file)
        except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise StartupError(f"The header of {model} lacks or misstates {error}.", DOWNLOAD_AGAIN) from error
        fill_folder(model, folder, {file.name: file for file in sizes}, texts)
    return folder


def _describe(model: str, sizes: Mapping[Path, int], open_file: Open) -> dict[str, str]:
    """The folder's files by their names. The index comes last, since it marks the folder as complete."""
    metadata: dict[str, Any] = {}
    entries: dict[str, TensorInfo] = {}
    factors = {}
    for path, size in sizes.items():
        with open_file(path) as stream:
            shard_metadata, shard_entries = read_header(stream, str(path), size)
            for name in shard_entries.keys() & ROPE_TENSORS:
                stream.seek(shard_entries[name].offset)
                factors[name] = np.frombuffer(stream.read(shard_entries[name].size), "<f4").tolist()
        metadata = shard_metadata | metadata
        entries |= {name: entry._replace(file=path.name) for name, entry in shard_entries.items()}
    file, architecture = read_model(model, metadata, entries, factors)
    tokenizer, tensors = StoredTokenizer(model, metadata), renamed_tensors(file, architecture)
    weight_map = {name: each.entry.file for name, each in tensors.items()}
    return {
        "config.json": json.dumps(translated_config(file, architecture)),
        "generation_config.json": json.dumps({"eos_token_id": tokenizer.end_tokens(), **_sampling(metadata)}),
        "tokenizer_config.json": json.dumps(tokenizer.config()),
        **tokenizer.chat_templates(),
        "tokenizer.json": tokenizer.tokenizer().to_str(),
        GGUF_INDEX: json.dumps({"weight_map": weight_map, "tensors": tensors}),
    }


def _sampling(metadata: Mapping[str, Any]) -> dict[str, float]:
    """The model's own defaults. Rounding gives back the decimals that were stored as float32."""
    stored = {usual: metadata.get(f"general.sampling.{key}") for key, usual in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in stored.items() if value is not None}
