"""Finds a `tritonserver` that can run here, and the environment in which its stubs find our Python."""

import importlib.metadata
import os
import platform
import shutil
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from triton_ssd.errors import StartupError
from triton_ssd.processes.variables import USERS_PREFIX

_PYTHONS = ("3.11", "3.12")  # The bundled server pins numpy < 2, which later Pythons lack.
_GLIBC = (2, 35)
_DOCKER = "run it in Docker, for example in the python:3.12-bookworm image"


@dataclass(frozen=True)
class Runtime:
    program: Path
    bundle: Path | None = None  # the wheel's folder of server files, unless the server is the system's
    libraries: tuple[Path, ...] = ()

    def command(self, scratch: Path) -> list[str]:
        """For the bundled server, this lays out in `scratch` the backend folder that the wheel leaves to its user."""
        if self.bundle is None:
            return [str(self.program)]
        backend = scratch / "backends" / "python"
        backend.mkdir(parents=True)
        for file in ("libtriton_python.so", "triton_python_backend_utils.py"):
            (backend / file).symlink_to(self.bundle / "backends" / "python" / file)
        stub = self.bundle / "python_backend_stubs" / _python_version() / "triton_python_backend_stub"
        if os.statvfs(backend).f_flag & os.ST_NOEXEC:
            (backend / stub.name).symlink_to(stub)
        else:  # Triton changes the mode of a stub that fails to start, so it gets a copy where one can run.
            shutil.copy(stub, backend)
        return [str(self.program), f"--backend-directory={backend.parent}"]

    def environment(self, scratch: Path) -> dict[str, str]:
        """The models inherit our variables, such as HF_TOKEN and HF_HOME. Their temporary files go in `scratch`."""
        environment = os.environ | {"TMPDIR": str(scratch)}
        search_first = {"PATH": (_mirror_python(scratch / "python"),), "LD_LIBRARY_PATH": self.libraries}
        for name, folders in search_first.items():
            environment[USERS_PREFIX + name] = environment.get(name, "")
            environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))
        return environment


def _mirror_python(folder: Path) -> Path:
    """Make a virtual environment that imports what this process does, and return its `bin`.

    The stub embeds Python in isolated mode, which ignores PYTHONPATH and `pip install --user`. It takes its
    packages from the first python3 on the PATH, which need not be this one.
    """
    venv.create(folder, symlinks=True)
    paths = [path for path in map(Path, sys.path) if path.is_absolute() and path != Path.cwd()]
    for index, path in enumerate(paths):
        if not str(path).isascii():  # The stub's file names are ASCII, and torch fails to import from any other.
            paths[index] = folder / f"path{index}"
            paths[index].symlink_to(path)
    packages = folder / "lib" / f"python{_python_version()}" / "site-packages"
    (packages / "mirror.pth").write_text("".join(f"{path}\n" for path in paths))
    return folder / "bin"


def find_runtime() -> Runtime:
    """A server on the PATH wins. Otherwise NVIDIA's wheel serves, if this system suits it."""
    if program := shutil.which("tritonserver"):
        return Runtime(Path(program))
    _check_system()
    libpython = _find_libpython()
    try:
        packages = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    except importlib.metadata.PackageNotFoundError as error:
        remedy = "Run `pip install nvidia-pytriton==0.7.0`, or put a tritonserver on the PATH."
        raise StartupError("No Triton server is installed.", remedy) from error
    bundle = packages / "pytriton" / "tritonserver"
    return Runtime(bundle / "bin" / "tritonserver", bundle, (packages / "nvidia_pytriton.libs", libpython.parent))


def _check_system() -> None:
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        remedy = f"On an x86-64 machine, {_DOCKER}."
        if system == "Windows":
            remedy = "Install it inside WSL2, with Ubuntu 22.04 or later."
        raise StartupError(f"The Triton server needs Linux on x86-64, and this is {system} on {machine}.", remedy)
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _GLIBC:
        found = f"glibc {version}" if library == "glibc" else "another C library"
        raise StartupError(
            f"The Triton server needs glibc 2.35 or later, and this system has {found}.",
            f"Use Ubuntu 22.04, Debian 12 or later, or {_DOCKER}.",
        )
    if _python_version() not in _PYTHONS:
        raise StartupError(
            f"The Triton server needs Python {' or '.join(_PYTHONS)}, and this is {_python_version()}.",
            f"Install triton-ssd under one of those (`conda create -n ssd python=3.12`), or {_DOCKER}.",
        )


def _find_libpython() -> Path:
    name = f"libpython{_python_version()}.so.1.0"
    for folder in (Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")):
        if (folder / name).is_file():
            return folder / name
    raise StartupError(
        f"Triton's Python backend needs {name}, which the Python in {sys.base_prefix} lacks.",
        f"Debian, Ubuntu: apt install libpython{_python_version()}. conda: conda install libpython. "
        "pyenv: reinstall with PYTHON_CONFIGURE_OPTS=--enable-shared.",
    )


def _python_version() -> str:
    return ".".join(platform.python_version_tuple()[:2])


if __name__ == "__main__":  # scripts/setup runs this before it installs anything.
    try:
        _find_libpython()
    except StartupError as error:
        sys.exit(f"error: {error}")
