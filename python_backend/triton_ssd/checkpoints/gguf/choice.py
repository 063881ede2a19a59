"""Which of the GGUF files in a folder or a repository a name means."""

import re
from collections.abc import Iterable
from enum import IntEnum
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from triton_ssd.errors import StartupError

_SHARD = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=(\.gguf)?$)")
# These files come with a model and are not one: a vision tower, a draft head, or the model's per-layer embeddings
# and the model without them.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|dflash|dspark|eagle3|ple|no-ple)[-_/]", re.IGNORECASE)


class Fit(IntEnum):
    """How well a file fits a tag, from the best to the worst."""

    WHOLE_NAME = 0
    ENDING = 1
    VARIANT = 2  # such as Unsloth's UD-Q4_K_M for Q4_K_M
    IMATRIX = 3  # mostly the statistics that the model was quantized with, but some models have it in their name


class Choice(NamedTuple):
    files: list[str]
    fit: Fit


def shards(name: str) -> list[str]:
    count = int(match["count"]) if (match := _SHARD.search(name)) else 1
    return [_SHARD.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def choose(model: str, files: Iterable[str], tag: str) -> Choice:
    """The one model among these files that fits the tag best. Every model fits an empty tag."""
    models = {shards(file)[0] for file in files if file.endswith(".gguf")}
    # A model may be there both in shards and whole.
    models -= {file for file in models if _SHARD.search(file) and _SHARD.sub("", file) in models}
    names = {file: _name(file) for file in sorted(models)}
    fits = {file: fit for file, name in names.items() if (fit := _fit(name, _name(tag))) is not None}
    best = [file for file, fit in fits.items() if fit == min(fits.values())]
    if len(best) > 1:  # Files in different folders may have the same name.
        best = [file for file in best if names[file].lower() == _name(tag).lower()] or best
    if len(best) == 1:
        return Choice(shards(best[0]), fits[best[0]])
    offered = [names[file] for file in best or filterfalse(_COMPANION.search, names)]
    if not offered:
        raise StartupError(f"{model} has no GGUF file.", "Leave out the colon and what follows it.")
    found = "several GGUF models" if best else "no GGUF model"
    cause = f"{model} has {found} for {tag}." if tag else f"{model} has {found}."
    remedy = "After the colon, give the end of one of these names" if tag else "Name the file of one"
    raise StartupError(cause, f"{remedy}: {', '.join(offered):.600}.")


def _name(file: str) -> str:
    return _SHARD.sub("", file).removesuffix(".gguf")


def _fit(name: str, tag: str) -> Fit | None:
    name, tag = name.lower(), tag.lower()
    if tag and tag in (name, Path(name).name):
        return Fit.WHOLE_NAME
    if _COMPANION.search(name) or (tag and not re.search(rf"[-._/]{re.escape(tag)}$", name)):
        return None
    before_tag = name.removesuffix(tag)
    if "imatrix" in Path(before_tag).name:
        return Fit.IMATRIX
    return Fit.VARIANT if tag and re.search(r"[-._/]ud-$", before_tag) else Fit.ENDING
