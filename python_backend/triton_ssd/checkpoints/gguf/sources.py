"""Finds the files of a GGUF model, on disk or on the hub."""

import io
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import httpx
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, Checkpoint
from triton_ssd.checkpoints.gguf.choice import Fit, choose, shards
from triton_ssd.checkpoints.gguf.folder import model_folder
from triton_ssd.checkpoints.snapshots import TIMEOUT_SECONDS, check_online, list_files, try_to_list
from triton_ssd.checkpoints.weight_files import first_bytes
from triton_ssd.errors import StartupError

_REQUEST_BYTES = 2**22


def on_disk(name: str, path: Path) -> Checkpoint:
    """`path` is one of its files, or a folder that has no other model."""
    file = path if path.is_file() else path / choose(name, (each.name for each in path.iterdir()), "").files[0]
    files = [file.with_name(shard) for shard in shards(file.name)]
    for each in files:
        if not each.is_file():
            raise StartupError(f"{name} lacks its part {each.name}.", DOWNLOAD_AGAIN)
        first_bytes(each)
    stats = {each: each.stat() for each in files}
    version = [(stat.st_size, stat.st_mtime_ns) for stat in stats.values()]
    sizes = {each: stat.st_size for each, stat in stats.items()}
    return Checkpoint(name, model_folder(name, sizes, "model", version, lambda each: each.open("rb")))


def on_hub(name: str, revision: str | None) -> Checkpoint:
    """`name` is REPOSITORY:TAG. A complete copy in the cache is used without asking the hub."""
    repository, _, tag = name.partition(":")
    validate_repo_id(repository)
    home = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
    reference = home / "refs" / (revision or "main")
    snapshot = home / "snapshots" / (reference.read_text() if reference.is_file() else revision or "main")
    if not (sizes := _cached(repository, snapshot, tag)):
        check_online(name)
        commit, listed = list_files(repository, revision)
        snapshot = home / "snapshots" / commit
        for file in choose(repository, listed, tag).files:
            # A gated model lists its files to anyone, so this request is the test of access.
            sizes[snapshot / file] = get_hf_file_metadata(hf_hub_url(repository, file, revision=commit)).size or 0
        with suppress(OSError):  # The cache may be read-only.
            if revision != commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(commit)

    def open_file(file: Path) -> IO[bytes]:
        if file.is_file():
            return file.open("rb")
        url = hf_hub_url(repository, str(file.relative_to(snapshot)), revision=snapshot.name)
        return io.BufferedReader(_Remote(url, sizes[file]), _REQUEST_BYTES)

    pending = {file: size for file, size in sizes.items() if not file.is_file()}
    downloads = tuple((str(file.relative_to(snapshot)), size) for file, size in pending.items())
    folder = model_folder(name, sizes, snapshot.name, list(sizes.values()), open_file)
    links = tuple((file.name, size) for file, size in pending.items())
    return Checkpoint(name, folder, links, sources=(Checkpoint(repository, snapshot, downloads),))


def _cached(repository: str, snapshot: Path, tag: str) -> dict[Path, int]:
    """The sizes of the model's files, if all are there."""
    with suppress(StartupError, OSError):
        names, fit = choose(repository, (str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf")), tag)
        if fit > Fit.ENDING and (listed := try_to_list(repository, snapshot)):  # The hub may have a better fit.
            names = choose(repository, listed, tag).files
        return {snapshot / name: (snapshot / name).stat().st_size for name in names}
    return {}


class _Remote(io.RawIOBase):
    """A file on the hub, of which only what is read is downloaded."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={self._position}-{self._position + count - 1}"}
        with httpx.stream("GET", self._url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS) as reply:
            reply.raise_for_status()
            # A mirror may ignore the range, and send the file from its start.
            skip = 0 if reply.status_code == httpx.codes.PARTIAL_CONTENT else self._position
            data = bytearray()
            for chunk in reply.iter_bytes():
                data += chunk[skip:]
                skip = max(0, skip - len(chunk))
                if len(data) >= count:
                    break
        count = min(count, len(data))
        buffer[:count] = data[:count]
        self._position += count
        return count
