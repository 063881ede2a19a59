"""What is derived from a model's files, and kept in the user's cache for other processes and for the next start.

An entry is named after all that it depends on, so it never changes and nothing has to be invalidated.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from triton_ssd.errors import StartupError


def cache_path(kind: str, *values: object, files: Iterable[Path] = ()) -> Path:
    """The entry for these values and the contents of these files, which should include the code that derives it."""
    key = repr([values, [hashlib.sha256(file.read_bytes()).digest() for file in files]])
    return user_cache_path("triton-ssd") / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def write_atomically(file: Path, text: str) -> None:
    """No process sees a part of the file, also when several write it at once."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        staged = Path(scratch, file.name)
        staged.write_bytes(text.encode())
        staged.replace(file)


def fill_folder(model: str, folder: Path, links: Mapping[str, Path], texts: Mapping[str, str]) -> None:
    """Add what the folder lacks: first the links, and then the texts in their order."""
    try:
        for name, file in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder / name).symlink_to(file)
        for name, text in texts.items():
            if not (folder / name).is_file():
                write_atomically(folder / name, text)
    except OSError as error:
        remedy = "Set XDG_CACHE_HOME to a folder that can be written."
        raise StartupError(f"Cannot keep the files of {model} in the cache: {error}", remedy) from error
