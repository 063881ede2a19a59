"""Finds the interpreter that has vLLM, and tells its release and the names that it knows.

Importing vLLM takes many seconds, so the release comes from its metadata and the names from its source.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from triton_ssd.errors import StartupError
from triton_ssd.processes.variables import users_variables

VERSION = "0.36.0"
PYTHON_VARIABLE = "TRITON_SSD_VLLM_PYTHON"
INSTALL = f"Run `scripts/setup vllm`, or name an environment that has vLLM {VERSION} in --vllm-python."

# This is beside .venv in the checkout. `sys.prefix` would not find it, since Triton's models run under another.
_DEFAULT = Path(__file__).resolve().parents[4] / ".venv-vllm"
_ASK = (
    "import importlib.metadata as m, importlib.util as u, json; s = u.find_spec('vllm'); "
    "d = next(iter(m.distributions(name='vllm')), None); print('vllm:', json.dumps([d and d.version, s and s.origin]))"
)
_ASK_SECONDS = 60
_MODEL_TABLES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")


def named_python(setting: str | None) -> str | None:
    return setting or os.environ.get(PYTHON_VARIABLE, "").strip() or None


def find_python(setting: str | None) -> Path:
    """Finds the interpreter by its path, its environment's folder or a name on the PATH. It need not exist.

    No link in the path is resolved: an environment's python is a link that leads out of it.
    """
    if not (name := named_python(setting)):
        return _DEFAULT / "bin" / "python"
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (The method raises for an unknown user.)
    for python in (path / "bin" / "python", path / "bin" / "python3", path / "python"):
        if os.path.lexists(python):
            return python
    if os.sep in name or os.path.lexists(path):
        return path
    return Path(found).absolute() if (found := shutil.which(name)) else Path(name)


def check_installation(python: Path) -> str:
    """Gives the release as it names itself, such as 0.36.0+cu129."""
    if not os.path.lexists(python):
        raise StartupError(f"The vllm engine needs an interpreter with vLLM, and there is no {python}.", INSTALL)
    if not (release := _ask(python)[0]):
        raise StartupError(f"The vllm engine needs vLLM {VERSION}, and {python} has no vLLM.", INSTALL)
    if release.partition("+")[0] != VERSION:
        raise StartupError(
            f"The vllm engine needs vLLM {VERSION}, whose private names it uses, and {python} has {release:.60}.",
            INSTALL,
        )
    return release


@cache
def _ask(python: Path) -> list[str | None]:
    """Asks for the release of vLLM and its package's file. It runs in /, so that no checkout passes for one."""
    environment = {name: value for name, value in users_variables().items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    try:
        asked = subprocess.run(
            [python, "-c", _ASK],
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ASK_SECONDS,
            check=False,
        )
    except OSError as error:
        raise _cannot_run(python, "it is a folder with no bin/python" if python.is_dir() else error.strerror) from error
    except subprocess.TimeoutExpired as error:
        raise _cannot_run(python, f"it gave no answer in {_ASK_SECONDS} s") from error
    _, answered, answer = asked.stdout.partition("vllm: ")
    if asked.returncode or not answered:
        raise _cannot_run(python, asked.stderr.strip().rpartition("\n")[2] or "it does not answer as Python does")
    return list(json.loads(answer.partition("\n")[0]))


def _cannot_run(python: Path, cause: object) -> StartupError:
    return StartupError(f"Cannot run {python} as vLLM's interpreter: {cause!s:.300}.", INSTALL)


def argument_names(python: Path) -> set[str]:
    return _members(python, "engine/arg_utils.py", "EngineArgs")


def architectures(python: Path) -> set[str]:
    """The architectures that vLLM lists. It also tries any other through Transformers."""
    return {name for table in _MODEL_TABLES for name in _members(python, "model_executor/models/registry.py", table)}


def quantization_methods(python: Path) -> set[str]:
    return _members(python, "model_executor/layers/quantization/__init__.py", "QuantizationMethods")


def types_without_float16(python: Path) -> set[str]:
    return _members(python, "config/model.py", "_FLOAT16_NOT_SUPPORTED_MODELS")


def _members(python: Path, file: str, name: str) -> set[str]:
    """The fields of a class, the keys of a dict, or the values of a `Literal`."""
    check_installation(python)
    path = Path(_ask(python)[1] or "vllm/__init__.py").parent / file
    for statement in _statements(path):
        match statement:
            case ast.ClassDef(name=found, body=body) if found == name:
                return {ast.unparse(each.target) for each in body if isinstance(each, ast.AnnAssign)}
            case ast.Assign(targets=[ast.Name(id=found)], value=value) if found == name:
                match value:
                    case ast.Dict(keys=members) | ast.Subscript(slice=ast.Tuple(elts=members)):
                        return {str(each.value) for each in members if isinstance(each, ast.Constant)}
    raise StartupError(f"The installation of vLLM is not as it was released: {path} lacks {name}.", INSTALL)


@cache
def _statements(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError) as error:
        raise StartupError(f"The installation of vLLM cannot be read: {error}", INSTALL) from error


if __name__ == "__main__":  # scripts/setup asks whether an environment is done.
    check_installation(find_python(sys.argv[1]))
