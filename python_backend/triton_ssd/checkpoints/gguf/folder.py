"""Keeps a folder in the cache for each GGUF model, with what its header says and links to its files."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from platformdirs import user_cache_path

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, GGUF_INDEX
from triton_ssd.checkpoints.gguf.config import Translation
from triton_ssd.checkpoints.gguf.header import Header, read_header
from triton_ssd.checkpoints.gguf.rope import ROPE_TENSORS
from triton_ssd.checkpoints.gguf.tokenizer import StoredTokenizer
from triton_ssd.errors import StartupError

# By their names in a file, after "general.sampling."
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

Open = Callable[[Path], IO[bytes]]


def described(model: str, sizes: Mapping[Path, int], label: str, version: object, opened: Open) -> Path:
    """The folder for these files, which is named `label`. `version` changes whenever one of them does."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr([list(map(os.fsencode, sizes)), version, sources]).encode()).hexdigest()
    folder = user_cache_path("triton-ssd") / "gguf" / digest[:32] / label
    if not (folder / GGUF_INDEX).is_file():
        try:
            texts = _describe(model, sizes, opened)
        except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise StartupError(f"The header of {model} lacks or misstates {error}.", DOWNLOAD_AGAIN) from error
        _write(model, folder, texts, sizes)
    return folder


def _describe(model: str, sizes: Mapping[Path, int], opened: Open) -> dict[str, str]:
    whole, factors = Header({}, {}), {}
    for file, size in sizes.items():
        with opened(file) as stream:
            header = read_header(stream, str(file), size)
            for name in header.tensors.keys() & ROPE_TENSORS:
                stream.seek(header.tensors[name].offset)
                factors[name] = np.frombuffer(stream.read(header.tensors[name].size), "<f4").tolist()
        named = {name: entry._replace(file=file.name) for name, entry in header.tensors.items()}
        whole = Header(header.metadata | whole.metadata, whole.tensors | named)
    translation = Translation(model, whole, factors)
    tokenizer, tensors = StoredTokenizer(model, whole.metadata), translation.tensors()
    documents = {
        "config.json": translation.config(),
        "generation_config.json": {"eos_token_id": tokenizer.end_tokens(), **_sampling(whole.metadata)},
        "tokenizer_config.json": tokenizer.config(),
        GGUF_INDEX: {"weight_map": {name: each.entry.file for name, each in tensors.items()}, "tensors": tensors},
    }
    texts = {name: json.dumps(document) for name, document in documents.items()}
    return texts | tokenizer.chat_templates() | {"tokenizer.json": tokenizer.tokenizer().to_str()}


def _sampling(metadata: Mapping[str, Any]) -> dict[str, float]:
    """The model's own defaults. Rounding gives back the decimals that were stored as float32."""
    stored = {usual: metadata.get(f"general.sampling.{key}") for key, usual in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in stored.items() if value is not None}


def _write(model: str, folder: Path, texts: Mapping[str, str], files: Iterable[Path]) -> None:
    """It appears whole, also when two processes make it at once."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "staged")
            for name, text in texts.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(text.encode())
            for file in files:
                (staged / file.name).symlink_to(file)
            if not (folder / GGUF_INDEX).is_file():
                shutil.rmtree(folder, ignore_errors=True)
                staged.rename(folder)
    except OSError as error:
        if not (folder / GGUF_INDEX).is_file():
            remedy = "Set XDG_CACHE_HOME to a folder that can be written."
            raise StartupError(f"Cannot keep the config and the tokenizer of {model}: {error}", remedy) from error
