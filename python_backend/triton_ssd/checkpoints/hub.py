"""Finds a model by folder or hub name, and downloads only the files that it needs.

`huggingface_hub` reads HF_TOKEN, HF_HOME and HF_HUB_OFFLINE. A complete copy in its cache is used without
asking the hub, so a start needs no network and a model does not change under a running deployment.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from triton_ssd.checkpoints.folder import WEIGHT_FORMATS, Checkpoint
from triton_ssd.errors import StartupError

_TIMEOUT_SECONDS = 30
_DESCRIPTIONS = ("generation_config.json", *(f"{name}.index.json" for name in WEIGHT_FORMATS))
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_SLOW_TOKENIZER_FILES = ("tokenizer.model", "merges.txt", "vocab.json")


def find_model(name: str, revision: str | None, *, with_tokenizer: bool) -> Checkpoint:
    """Check access and read the config. What is left to download is in the result's `pending`."""
    if is_folder_name(name):
        checkpoint = _find_folder(name, revision)
    else:
        with _explained(name, revision):
            checkpoint = _find_cached(name, revision, with_tokenizer) or _find_on_hub(name, revision, with_tokenizer)
    if "model_type" not in checkpoint.config:
        raise StartupError(
            f"{name} has no model_type in its config.json.", "Name a model in the format of Transformers."
        )
    if missing := checkpoint.missing(with_tokenizer):
        raise StartupError(f"{name} lacks {missing}.", "Name a complete model in the format of Transformers.")
    return checkpoint


def download(checkpoint: Checkpoint) -> Checkpoint:
    commit = checkpoint.folder.name
    with _explained(checkpoint.name, commit):
        for file, _ in checkpoint.pending:
            hf_hub_download(checkpoint.name, file, revision=commit)
    return Checkpoint(checkpoint.name, checkpoint.folder)


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Where the cache keeps that revision. The folder's name is the commit."""
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def is_folder_name(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)  # noqa: PTH110 (Path raises on a long name)


def _find_folder(name: str, revision: str | None) -> Checkpoint:
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir():
        raise StartupError(f"{name} is not a folder.", "Name the folder that holds config.json, or a hub model.")
    if revision:
        raise StartupError(f"{name} is a folder, which has no revision {revision}.", "Leave the revision out.")
    return Checkpoint(name, folder)


def _find_cached(name: str, revision: str | None, with_tokenizer: bool) -> Checkpoint | None:
    if (folder := cached_folder(name, revision)) is None:
        return None
    checkpoint = Checkpoint(name, folder)
    return None if checkpoint.missing(with_tokenizer) else checkpoint


def _find_on_hub(name: str, revision: str | None, with_tokenizer: bool) -> Checkpoint:
    if constants.HF_HUB_OFFLINE:
        raise StartupError(
            f"{name} is not complete in {constants.HF_HUB_CACHE}, and offline mode is on.",
            "Unset HF_HUB_OFFLINE for one start, or set HF_HOME to the cache that has it.",
        )
    listing = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or () if "/" not in file.rfilename}
    # A gated model lists its files to anyone. Downloading one is the test of access.
    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    for file in _matching(sizes, _DESCRIPTIONS):
        hf_hub_download(name, file, revision=folder.name)
    listed = Checkpoint(name, folder, tuple(sizes.items()))
    # Files that mark a copy as complete come last, so that an interrupted download is taken up again.
    needed = _tokenizer_files(sizes) if with_tokenizer else []
    needed += [file.name for file in listed.weight_files if file.name in sizes]
    return Checkpoint(name, folder, tuple((file, sizes[file]) for file in needed if not (folder / file).is_file()))


def _tokenizer_files(files: dict[str, int]) -> list[str]:
    models = ("tokenizer.json",) if "tokenizer.json" in files else _SLOW_TOKENIZER_FILES
    return _matching(files, _TOKENIZER_FILES + models)


def _matching(files: dict[str, int], patterns: tuple[str, ...]) -> list[str]:
    return [file for pattern in patterns for file in files if fnmatch(file, pattern)]


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        remedy = f"Accept its terms at https://huggingface.co/{name}, and set HF_TOKEN to a token of that account."
        raise StartupError(f"{name} is gated.", remedy) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision}.", "Name a branch, a tag or a full commit.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"{name} has no config.json.", "Name a model in the format of Transformers.") from error
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise StartupError(
                f"{name} is neither a folder nor a model that the hub shows us.",
                "Check the spelling. A private or gated model needs HF_TOKEN.",
            ) from error
        raise StartupError(
            f"Cannot download {name}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}",
            f"Check the network and the space in {constants.HF_HUB_CACHE}, or name a folder.",
        ) from error
