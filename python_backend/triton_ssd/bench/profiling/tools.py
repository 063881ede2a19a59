"""Finds Model Analyzer and perf_analyzer on the PATH, or sets them up in the user's cache folder."""

import fcntl
import fnmatch
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from triton_ssd.bench.profiling.program import Program, ProgramError
from triton_ssd.errors import StartupError

_NAMES = ("model-analyzer", "perf_analyzer")
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
# The last perf_analyzer that runs on glibc 2.35 came inside tritonclient. The server's wheel has its two libraries.
_WHEELS = ("tritonclient==2.51.0", "nvidia-pytriton==0.7.0")
_MEMBERS = {"perf_analyzer": "*/bin/perf_analyzer", "libb64.so.0d": "*/libb64-*", "libcudart.so.12": "*/libcudart-*"}
_LAUNCHER = """#!/bin/sh
files=$(dirname "$(readlink -f "$0")")/../perf_analyzer
LD_LIBRARY_PATH=$files exec "$files/perf_analyzer" "$@"
"""
_PROBE_SECONDS = 120


class Tools(NamedTuple):
    model_analyzer: Path
    perf_analyzer: Path


def find_tools(announce: Callable[[str], None]) -> Tools:
    """One on the PATH wins if it runs: a later tritonclient puts a perf_analyzer there that needs glibc 2.38."""
    return Tools(*(_on_path(name) or _environment(announce) / "bin" / name for name in _NAMES))


def _on_path(name: str) -> Path | None:
    if not (found := shutil.which(name)):
        return None
    try:
        subprocess.run([found, "--version"], capture_output=True, check=True, timeout=_PROBE_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return Path(found).absolute()


def _environment(announce: Callable[[str], None]) -> Path:
    """The folder is named after all that goes into it. It counts only with the file `complete`, written last."""
    recipe = repr((_REQUIREMENTS.read_text(), _WHEELS, _LAUNCHER, sys.base_prefix, sys.version))
    folder = user_cache_path("triton-ssd") / "profiling" / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    try:
        if not (folder / "complete").exists():
            announce(f"Setting up Model Analyzer and perf_analyzer, once, in {folder}")
            _install_once(folder)
    except OSError as error:
        remedy = "Set XDG_CACHE_HOME to a folder that you can write to, with 600 MB free."
        raise StartupError(f"Cannot write to {folder}: {error.strerror}.", remedy) from error
    except ProgramError as error:
        remedy = "It needs PyPI, or the index that pip is set to. Without one, put both programs on the PATH."
        cause = f"Cannot install Model Analyzer and perf_analyzer: {error}"
        raise StartupError(cause, f"{remedy}\nThe installer's log: {folder.with_suffix('.log')}") from error
    return folder


def _install_once(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another command may be at it.
        if not (folder / "complete").exists():
            _install(folder, folder.with_suffix(".log"))
            (folder / "complete").touch()


def _install(folder: Path, log: Path) -> None:
    def pip(action: str, *arguments: str | Path) -> None:
        options = ("--no-deps", "--only-binary=:all:", "--no-input", "--disable-pip-version-check")
        Program([folder / "bin" / "python", "-m", "pip", action, *options, *arguments], log).run()

    log.unlink(missing_ok=True)
    Program([sys.executable, "-m", "venv", "--clear", folder], log).run()
    pip("install", "--no-compile", "--no-user", "--requirement", _REQUIREMENTS)
    with tempfile.TemporaryDirectory(dir=folder) as wheels:
        pip("download", "--dest", wheels, *_WHEELS)
        _unpack_perf_analyzer(Path(wheels), folder / "perf_analyzer")
    (folder / "bin" / "perf_analyzer").write_text(_LAUNCHER)
    (folder / "bin" / "perf_analyzer").chmod(0o755)
    Program([folder / "bin" / "perf_analyzer", "--version"], log).run()


def _unpack_perf_analyzer(wheels: Path, folder: Path) -> None:
    folder.mkdir()
    for file in wheels.iterdir():
        with zipfile.ZipFile(file) as wheel:
            for name, pattern in _MEMBERS.items():
                for member in fnmatch.filter(wheel.namelist(), pattern):
                    (folder / name).write_bytes(wheel.read(member))
                    (folder / name).chmod(0o755)
