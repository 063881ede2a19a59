"""Keeps a folder in the cache for each GGUF model, with what its header says and links to its files."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from platformdirs import user_cache_path

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, GGUF_INDEX
from triton_ssd.checkpoints.gguf.config import ROPE_TENSORS, Translation
from triton_ssd.checkpoints.gguf.header import Header, read_header
from triton_ssd.checkpoints.gguf.tokenizer import StoredTokenizer
from triton_ssd.errors import StartupError

_SHARD = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)")

Open = Callable[[Path], IO[bytes]]


def shards(name: str) -> list[str]:
    """All the files of the model that this one is a part of."""
    count = int(match["count"]) if (match := _SHARD.search(name)) else 1
    return [_SHARD.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def choose(model: str, files: Iterable[str], tag: str) -> list[str]:
    """The files of the one model among these whose name ends with the tag, such as Q4_K_M, or is the tag."""
    models = {shards(file)[0] for file in files if file.endswith(".gguf") and "mmproj" not in file.lower()}
    models -= {file for file in models if _SHARD.search(file) and _SHARD.sub("", file) in models}  # also there whole
    stems = {file: _SHARD.sub("", Path(file).name).removesuffix(".gguf") for file in sorted(models)}
    ending = re.compile(rf"(^|[-._]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    if len(found := [file for file, stem in stems.items() if not tag or ending.search(stem)]) == 1:
        return shards(found[0])
    if not stems:
        raise StartupError(f"{model} has no GGUF file.", "Leave out the colon and what follows it.")
    names = ", ".join(stems[file] for file in found or stems)
    cause = f"{model} has {'several GGUF models' if found else 'no GGUF model'}{f' for {tag}' if tag else ''}."
    remedy = "After the colon, give the end of one of these names" if tag else "Name the file of one"
    raise StartupError(cause, f"{remedy}: {names:.600}.")


def described(model: str, sizes: Mapping[Path, int], label: str, version: object, opened: Open) -> Path:
    """The folder for these files, which is named `label`. `version` changes whenever one of them does."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr([list(map(os.fsencode, sizes)), version, sources]).encode()).hexdigest()
    folder = user_cache_path("triton-ssd") / "gguf" / digest[:32] / label
    if not (folder / GGUF_INDEX).is_file():
        try:
            texts = _describe(model, sizes, opened)
        except (IndexError, KeyError, TypeError) as error:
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
    translation = Translation(model, whole)
    tokenizer, tensors = StoredTokenizer(model, whole.metadata), translation.tensors()
    documents = {
        "config.json": translation.config(factors),
        "generation_config.json": {"eos_token_id": tokenizer.end_tokens()},
        "tokenizer_config.json": tokenizer.config(),
        GGUF_INDEX: {"weight_map": {name: each.entry.file for name, each in tensors.items()}, "tensors": tensors},
    }
    texts = {name: json.dumps(document) for name, document in documents.items()}
    return texts | tokenizer.chat_templates() | {"tokenizer.json": tokenizer.tokenizer().to_str()}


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
