"""Finds a model by folder or hub name, and downloads only the files that it needs.

`huggingface_hub` reads HF_TOKEN, HF_HOME and HF_HUB_OFFLINE. A complete copy in its cache is used without
asking the hub, so a start needs no network and a model does not change under a running deployment.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from triton_ssd.checkpoints.folder import NAME_A_MODEL, WEIGHT_FORMATS, Checkpoint
from triton_ssd.errors import StartupError

_TIMEOUT_SECONDS = 30
_DESCRIPTIONS = (
    *("generation_config.json", "tokenizer_config.json", "hf_quant_config.json"),
    *(f"{name}.index.json" for name in WEIGHT_FORMATS),
)
_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "chat_template.*")
_SLOW_TOKENIZER_FILES = ("tokenizer.model", "merges.txt", "vocab.json")
_CODE_FILES = ("*.py", "*.tiktoken", "*.model")  # with the vocabularies that such code reads


def find_model(name: str, revision: str | None, *, with_tokenizer: bool, remote_code: bool = False) -> Checkpoint:
    """Check access and read the config. What is left to download is in the result's `pending`.

    Without `with_tokenizer` a model may lack one. If it has one, that is downloaded too, to compare.
    """
    if is_folder_name(name):
        checkpoint = _find_folder(name, revision, remote_code)
    else:
        with _explained(name, revision):
            cached = _find_cached(name, revision, with_tokenizer, remote_code)
            checkpoint = cached or _find_on_hub(name, revision, remote_code)
    if "model_type" not in checkpoint.config:
        raise StartupError(f"{name} has no model_type in its config.json.", NAME_A_MODEL)
    _check_rope_spelling(checkpoint)
    if not remote_code and _needs_code(checkpoint, with_tokenizer):
        raise checkpoint.code_refused()
    if missing := checkpoint.missing(with_tokenizer):
        raise StartupError(f"{name} lacks {missing}.", "Name a complete model in the format of Transformers.")
    return checkpoint


def download(checkpoint: Checkpoint, *, weights: bool = True) -> Checkpoint:
    commit = checkpoint.folder.name
    left = [] if weights else [file.name for file in checkpoint.weight_files]
    with _explained(checkpoint.name, commit):
        for file, _ in checkpoint.pending:
            if file not in left:
                hf_hub_download(checkpoint.name, file, revision=commit)
    return replace(checkpoint, pending=tuple((file, size) for file, size in checkpoint.pending if file in left))


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Where the cache keeps that revision. The folder's name is the commit."""
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def is_folder_name(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)  # noqa: PTH110 (Path raises on a long name)


def _check_rope_spelling(checkpoint: Checkpoint) -> None:
    """Transformers 4, which TensorRT-LLM pins, would skip the new key and run the model with the default rotation."""
    only_new = checkpoint.config.get("rope_parameters") and "rope_theta" not in checkpoint.config
    if only_new and (installed := version("transformers")).startswith("4."):
        raise StartupError(
            f"{checkpoint.name} has rope_parameters in its config.json, which Transformers {installed} cannot read.",
            "In a copy of the model, give them as rope_theta and rope_scaling instead.",
        )


def _needs_code(checkpoint: Checkpoint, with_tokenizer: bool) -> bool:
    """Many models still name code for an architecture that Transformers has since gained."""
    if with_tokenizer and checkpoint.tokenizer_code and not checkpoint.has_standard_tokenizer:
        return True
    if not checkpoint.model_code:
        return False
    from transformers import CONFIG_MAPPING  # late, since it takes seconds

    return checkpoint.config["model_type"] not in CONFIG_MAPPING


def _find_folder(name: str, revision: str | None, remote_code: bool) -> Checkpoint:
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir():
        raise StartupError(f"{name} is not a folder.", "Name the folder that holds config.json, or a hub model.")
    if revision:
        raise StartupError(f"{name} is a folder, which has no revision {revision}.", "Leave the revision out.")
    return Checkpoint(name, folder, remote_code=remote_code)


def _find_cached(name: str, revision: str | None, with_tokenizer: bool, remote_code: bool) -> Checkpoint | None:
    if (folder := cached_folder(name, revision)) is None:
        return None
    checkpoint = Checkpoint(name, folder, remote_code=remote_code)
    return None if checkpoint.missing(with_tokenizer) else checkpoint


def _find_on_hub(name: str, revision: str | None, remote_code: bool) -> Checkpoint:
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
    needed = sorted(_matching(sizes, _CODE_FILES), key=listed.code_files.__contains__) if remote_code else []
    needed += [file for file in _tokenizer_files(sizes) if file not in needed]
    needed += [file.name for file in listed.weight_files if file.name in sizes]
    pending = tuple((file, sizes[file]) for file in needed if not (folder / file).is_file())
    return Checkpoint(name, folder, pending, remote_code)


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
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and status == 404:
            raise StartupError(f"{name} has no config.json.", NAME_A_MODEL) from error
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise StartupError(
                f"{name} is neither a folder nor a model that the hub shows us.",
                "Check the spelling. A private or gated model needs HF_TOKEN.",
            ) from error
        cause = next(iter(str(error).strip().splitlines()), repr(error))
        raise StartupError(
            f"Cannot download {name}: {cause}",
            f"Check the network and the space in {constants.HF_HUB_CACHE}, or name a folder.",
        ) from error
