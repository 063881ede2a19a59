"""One commit of a model on the hub: which of its files are needed, and which of those the cache has."""

from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download

from triton_ssd.checkpoints.adapter import ADAPTER_CONFIG
from triton_ssd.checkpoints.folder import TEMPLATE_FILES, TOKENIZER_EXTRAS, TOKENIZER_MODELS, WEIGHT_FORMATS, Checkpoint
from triton_ssd.errors import StartupError

CONFIGS = ("config.json", ADAPTER_CONFIG)  # Every model has one of them.
TIMEOUT_SECONDS = 30

_INDEXES = tuple(f"{name}.index.json" for name in WEIGHT_FORMATS)
_BASE_WEIGHTS = WEIGHT_FORMATS + _INDEXES
_DESCRIPTIONS = (*CONFIGS, "generation_config.json", "tokenizer_config.json", "hf_quant_config.json", *_INDEXES)
_SLOW_TOKENIZER_FILES = ("tokenizer.model", "merges.txt", "vocab.json")
_CODE_FILES = ("*.py", "*.tiktoken", "*.model")  # with the vocabularies that such code reads
_OPTIONAL_FILES = (*CONFIGS, "generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def find_snapshot(
    name: str, revision: str | None, cached: Path | None, with_tokenizer: bool, remote_code: bool
) -> Checkpoint:
    """A complete copy in the cache needs no hub.

    But another program may have cached only the files that it knows, without an adapter or a chat template. The hub
    is then asked once for that commit's files. If it is out of reach, the copy runs as it is, with a warning.
    """
    if cached is None or (copy := _snapshot(name, cached, (), remote_code)).missing(with_tokenizer):
        return _find_on_hub(name, revision, remote_code)
    if not (unchecked := _unchecked_files(copy)):
        return copy
    if (listed := try_to_list(name, cached)) is None:
        return replace(copy, unchecked=unchecked)
    sizes = _own_files(listed)
    _note_absences(cached, sizes)
    return _find_on_hub(name, cached.name, remote_code) if sizes.keys() & unchecked else copy


def _snapshot(name: str, folder: Path, pending: tuple[tuple[str, int], ...], remote_code: bool) -> Checkpoint:
    """If an adapter names another base on the hub, any weights beside it are ignored, as in Transformers.

    Such weights mostly have the adapter merged already.
    """
    base = str(Checkpoint(name, folder).read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or name)
    elsewhere = base.lower() != name.lower() and not base.startswith(("/", ".", "~"))
    return Checkpoint(name, folder, pending, remote_code, base_elsewhere=elsewhere)


def _unchecked_files(cached: Checkpoint) -> tuple[str, ...]:
    """Files that would make it another model, and of which the cache does not know whether they exist."""
    files: tuple[str, ...] = _OPTIONAL_FILES
    if cached.is_lone_adapter and not cached.base_elsewhere:
        files += _BASE_WEIGHTS
    if cached.is_lone_adapter and not cached.has_tokenizer:
        files += TOKENIZER_MODELS
    return tuple(file for file in files if not (cached.has(file) or _absence(cached.folder, file).exists()))


@cache
def try_to_list(name: str, snapshot: Path) -> dict[str, int] | None:
    """The files of a cached commit, or None if the hub is out of reach, which must not stop a start."""
    if not constants.HF_HUB_OFFLINE:
        with suppress(Exception):  # The hub's client passes on the errors of whichever HTTP library it uses.
            return list_files(name, snapshot.name)[1]
    return None


def check_online(name: str) -> None:
    if constants.HF_HUB_OFFLINE:
        raise StartupError(
            f"{name} is not complete in {constants.HF_HUB_CACHE}, and offline mode is on.",
            "Unset HF_HUB_OFFLINE for one start, or set HF_HOME to the cache that has it.",
        )


def _find_on_hub(name: str, revision: str | None, remote_code: bool) -> Checkpoint:
    check_online(name)
    _, listed = list_files(name, revision)
    sizes = _own_files(listed)
    if (ggufs := _matching(listed, ("*.gguf",))) and not _matching(sizes, (ADAPTER_CONFIG, *_BASE_WEIGHTS)):
        names = ", ".join(Path(file).stem for file in ggufs)
        raise StartupError(f"{name} has only GGUF files.", f"Add a colon and the end of one's name: {names:.600}.")
    # A gated model lists its files to anyone. Downloading one is the test of access.
    config = next(iter(_matching(sizes, CONFIGS)), CONFIGS[0])
    folder = Path(hf_hub_download(name, config, revision=revision)).parent
    _note_absences(folder, sizes)
    for file in _matching(sizes, _DESCRIPTIONS + (_CODE_FILES if remote_code else ())):  # A config may need its code.
        hf_hub_download(name, file, revision=folder.name)
    # Files that mark a copy as complete come last, so that an interrupted download is taken up again.
    weights = (file.name for file in _snapshot(name, folder, tuple(sizes.items()), remote_code).weight_files)
    needed = _tokenizer_files(sizes) + [file for file in weights if file in sizes]
    pending = tuple((file, sizes[file]) for file in needed if not (folder / file).is_file())
    return _snapshot(name, folder, pending, remote_code)


def list_files(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The commit, and the sizes of its files."""
    listing = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
    return str(listing.sha), {file.rfilename: file.size or 0 for file in listing.siblings or ()}


def _own_files(sizes: dict[str, int]) -> dict[str, int]:
    """Leaves out the subfolders, which hold other copies of the model."""
    templates = _matching(sizes, TEMPLATE_FILES)
    return {file: size for file, size in sizes.items() if "/" not in file or file in templates}


def _absence(folder: Path, file: str) -> Path:
    """The empty file by which the hub's cache remembers that a commit lacks one."""
    return folder.parents[1] / ".no_exist" / folder.name / file


def _note_absences(folder: Path, sizes: dict[str, int]) -> None:
    with suppress(OSError):  # The cache may be read-only.
        for file in {*_OPTIONAL_FILES, *_BASE_WEIGHTS, *TOKENIZER_MODELS} - sizes.keys():
            (mark := _absence(folder, file)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _tokenizer_files(files: dict[str, int]) -> list[str]:
    models = ("tokenizer.json",) if "tokenizer.json" in files else _SLOW_TOKENIZER_FILES
    return _matching(files, TOKENIZER_EXTRAS + TEMPLATE_FILES + models)


def _matching(files: dict[str, int], patterns: tuple[str, ...]) -> list[str]:
    return [file for pattern in patterns for file in files if fnmatch(file, pattern)]
