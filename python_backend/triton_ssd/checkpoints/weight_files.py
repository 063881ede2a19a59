"""Refuses a file of weights that is cut short or is something else, by its first and last bytes alone."""

import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, Checkpoint
from triton_ssd.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"
_PICKLE = b"\x80"  # Before it wrote archives, torch wrote bare pickles.


def check_weight_files(checkpoint: Checkpoint) -> None:
    """Check the files that are on disk. A GGUF file was checked as its header was read."""
    for file in checkpoint.weight_files:
        if file.is_file() and not (checkpoint.is_gguf and file in checkpoint.base_weight_files):
            _check(file)


def first_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}.", "Give this user the right to.") from error
    if start == _LFS_POINTER:
        raise StartupError(f"{file} is a pointer of Git LFS, without the weights.", "Run `git lfs pull` in its folder.")
    return start


def cut_short(file: Path | str, size: int) -> StartupError:
    return StartupError(
        f"{file} is cut short or damaged: its {size:,} bytes are not what its header lists.", DOWNLOAD_AGAIN
    )


def _check(file: Path) -> None:
    start = first_bytes(file)
    if file.suffix != ".safetensors":
        if not (start.startswith(_PICKLE) or zipfile.is_zipfile(file)):
            raise StartupError(f"{file} is cut short, or is no file of PyTorch.", DOWNLOAD_AGAIN)
        return
    if start[8:9] not in (b"{", b""):  # A header of JSON follows its length.
        raise StartupError(f"{file} is not in the safetensors format. It starts with {start!r}.", DOWNLOAD_AGAIN)
    try:
        with safe_open(file, "numpy"):
            pass
    except SafetensorError as error:
        raise cut_short(file, file.stat().st_size) from error
