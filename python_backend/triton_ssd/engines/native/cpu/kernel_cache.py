"""Keeps compiled kernels between starts. A stale, damaged or unwritable cache costs only a compile.

Numba's own cache cannot promise that: it misses edits to the files that a kernel calls into, and it loads
damaged machine code. So Numba works in a temporary folder, which we save as one zip file. The file's name
covers all that the code depends on, and the zip format checks its contents.
"""

import hashlib
import logging
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from platformdirs import user_cache_path

from triton_ssd.engines.local.decoder import SPAN

logger = logging.getLogger(__name__)

_lock = threading.Lock()  # Numba's cache folder is a global setting.


@contextmanager
def cached_kernels(variant: str, kernels: Sequence[Any]) -> Iterator[None]:
    """Whatever `kernels` must compile within the block is loaded from the cache, or saved to it."""
    archive = user_cache_path("triton-ssd") / "kernels" / f"{variant}-{_fingerprint()}.zip"
    with _lock, tempfile.TemporaryDirectory() as folder:
        if not _restore(archive, Path(folder)):
            logger.info("compiling kernels for this CPU (%s), which later starts will skip", variant)
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder
        for kernel in kernels:
            kernel.enable_caching()
        numba.config.CACHE_DIR = previous
        compiled = _count_compiles(kernels)
        yield
        if _count_compiles(kernels) > compiled:
            _save(Path(folder), archive)


def _fingerprint() -> str:
    """From outside this folder, kernels take only SPAN and the types of their arguments, which Numba checks."""
    folder = Path(__file__).resolve().parent
    cpu = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    digest = hashlib.sha256(repr((str(folder), SPAN, sys.version, numba.__version__, cpu)).encode())
    for source in sorted(folder.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _count_compiles(kernels: Sequence[Any]) -> int:
    return sum(sum(kernel.stats.cache_misses.values()) for kernel in kernels)


def _restore(archive: Path, folder: Path) -> bool:
    try:
        shutil.unpack_archive(archive, folder)
    except Exception:  # Missing, or damaged in one of many ways that each raise something else.
        shutil.rmtree(folder)
        folder.mkdir(mode=0o700)
        return False
    return True


def _save(folder: Path, archive: Path) -> None:
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.parent) as staging:
            Path(shutil.make_archive(f"{staging}/kernels", "zip", folder)).replace(archive)
    except OSError as error:
        logger.warning("cannot keep the compiled kernels, so the next start compiles them again: %s", error)
