"""Finds a model by its folder, its GGUF file or its name on the hub, and downloads only what it needs.

`huggingface_hub` reads HF_TOKEN, HF_HOME and HF_HUB_OFFLINE. A complete copy in its cache is used without
asking the hub, so a start needs no network and a model does not change under a running deployment.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from triton_ssd.checkpoints.adapter import ADAPTER_CONFIG, Adapter
from triton_ssd.checkpoints.folder import NAME_A_MODEL, Checkpoint
from triton_ssd.checkpoints.overlay import overlay
from triton_ssd.checkpoints.rope_spelling import with_rope_as_meant
from triton_ssd.checkpoints.snapshots import CONFIGS, find_snapshot
from triton_ssd.checkpoints.weight_files import check_weight_files
from triton_ssd.errors import StartupError


def find_model(name: str, revision: str | None, *, with_tokenizer: bool, remote_code: bool = False) -> Checkpoint:
    """Check access and read the config. What is left to download is in the result's `pending`.

    Without `with_tokenizer` a model may lack one. If it has one, that is downloaded too, to compare.
    """
    checkpoint = _locate(name, revision, with_tokenizer, remote_code)
    adapter = checkpoint.adapter  # This refuses an unsupported option, before the base is looked for.
    if adapter and checkpoint.is_lone_adapter:
        base = _find_base(adapter, with_tokenizer and not checkpoint.has_tokenizer, remote_code)
        checkpoint = overlay(checkpoint, base)
    checkpoint = with_rope_as_meant(checkpoint)
    if not remote_code:
        needs_tokenizer_code = with_tokenizer and checkpoint.tokenizer_code and not checkpoint.has_standard_tokenizer
        if needs_tokenizer_code or (checkpoint.model_code and not checkpoint.is_known_to_transformers):
            raise checkpoint.code_refused()
    _check_complete(checkpoint, with_tokenizer)
    check_weight_files(checkpoint)
    return checkpoint


def download(checkpoint: Checkpoint, *, weights: bool = True) -> Checkpoint:
    skipped = [] if weights else [file.name for file in checkpoint.weight_files]
    for source in checkpoint.sources or [checkpoint]:
        commit = source.folder.name
        with _explained(source.name, commit):
            for file, _ in source.pending:
                if Path(file).name not in skipped:
                    hf_hub_download(source.name, file, revision=commit)
    return replace(checkpoint, pending=tuple((file, size) for file, size in checkpoint.pending if file in skipped))


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Where the cache keeps that revision. The folder's name is the commit."""
    configs = (try_to_load_from_cache(name, file, revision=revision) for file in CONFIGS)
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def is_folder_name(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)  # noqa: PTH110 (Path raises on a long name)


def _check_complete(checkpoint: Checkpoint, with_tokenizer: bool) -> None:
    if missing := checkpoint.missing(with_tokenizer):
        remedy = "Name a complete model in the format of Transformers."
        raise StartupError(f"{checkpoint.name} lacks {missing}.", remedy)


def _locate(name: str, revision: str | None, with_tokenizer: bool, remote_code: bool) -> Checkpoint:
    if is_folder_name(name):
        return _find_on_disk(name, revision, remote_code)
    with _explained(name, revision):
        if ":" in name:
            from triton_ssd.checkpoints.gguf.sources import on_hub  # late, as a host for the GPU checks lacks `gguf`

            return on_hub(name, revision)
        return find_snapshot(name, revision, cached_folder(name, revision), with_tokenizer, remote_code)


def _find_base(adapter: Adapter, with_tokenizer: bool, remote_code: bool) -> Checkpoint:
    remedy = f"Name its base as base_model_name_or_path in {ADAPTER_CONFIG}, or copy it into its base's folder."
    if not (named := adapter.options.get("base_model_name_or_path")):
        raise StartupError(f"{adapter.name} is an adapter that names no base.", remedy)
    name = os.fsdecode(named.encode())  # The file is in UTF-8, whatever the locale.
    revision = None if is_folder_name(name) else adapter.options.get("revision")
    try:
        base = _locate(name, revision, with_tokenizer, remote_code)
        _check_complete(base, with_tokenizer)
    except StartupError as error:
        cause = f"{adapter.name} is an adapter, whose base is out of reach: {error.cause}"
        raise StartupError(cause, remedy if is_folder_name(name) else error.remedy) from error
    if base.has(ADAPTER_CONFIG):
        raise StartupError(f"{adapter.name} is an adapter, and so is its base {name}.", remedy)
    return base


def _find_on_disk(name: str, revision: str | None, remote_code: bool) -> Checkpoint:
    path = Path(name).expanduser().absolute()
    if not (path.is_dir() or path.is_file()):
        remedy = "Name the folder that holds config.json, a GGUF file, or a hub model."
        raise StartupError(f"{name} is not a folder or a file.", remedy)
    if revision:
        raise StartupError(f"{name} is on this disk, and has no revision {revision}.", "Leave the revision out.")
    checkpoint = Checkpoint(name, path, remote_code=remote_code)
    if path.is_dir() and (checkpoint.weight_files or not any(path.glob("*.gguf"))):
        return checkpoint
    from triton_ssd.checkpoints.gguf.sources import on_disk

    return on_disk(name, path)


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        page = f"https://huggingface.co/{name.partition(':')[0]}"
        remedy = f"Accept its terms at {page}, and set HF_TOKEN to a token of that account."
        raise StartupError(f"{name} is gated.", remedy) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision}.", "Name a branch, a tag or a full commit.") from error
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and status == 404:
            raise StartupError(f"{name} has no config.json.", NAME_A_MODEL) from error
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            remedy = "Check the spelling. A private or gated model needs HF_TOKEN."
            raise StartupError(f"{name} is neither a folder nor a model that the hub shows us.", remedy) from error
        cause = next(iter(str(error).strip().splitlines()), repr(error))
        remedy = f"Check the network and the space in {constants.HF_HUB_CACHE}, or name a folder."
        raise StartupError(f"Cannot download {name}: {cause}", remedy) from error
