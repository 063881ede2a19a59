"""Writes the client's copy of the schema. The client installs alone, so it cannot import the server's."""

import subprocess
import sys
from dataclasses import fields

from tests.docs.markdown import ROOT
from triton_ssd.api.declaration import tensors_of
from triton_ssd.api.inputs import Inputs
from triton_ssd.pipeline.request import Stats

FILE = ROOT / "client" / "triton_ssd_client" / "schema.py"
_NO_OPTIONS = ("text_input", "messages", "input_ids", "stream")  # They are a call's prompt, and which call it is.
_ELEMENTS = {"BYTES": "str", "BOOL": "bool", "INT32": "int", "UINT64": "int", "FP32": "float"}
_HEAD = '''"""The public model's inputs and stats. `scripts/update-generated` writes this from `triton_ssd.api`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from triton_ssd_client.tensors import Tensor
'''


def source():
    inputs = tensors_of(Inputs)
    options = [
        f"    {name}: {_python_type(tensor)} | None" for name, tensor in inputs.items() if name not in _NO_OPTIONS
    ]
    stats = [
        f"    {each.name}: {each.type.__name__} = {each.default!r}" for each in fields(Stats) if each.name != "timeline"
    ]
    parts = [
        _HEAD,
        f"INPUTS = {_table(inputs)}",
        'class Options(TypedDict, total=False):\n    """What is left out, or None, gets the server\'s default."""\n',
        *options,
        "@dataclass(frozen=True)\nclass Figures:",
        *stats,
    ]
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", FILE]
    return subprocess.run(command, input="\n".join(parts), capture_output=True, text=True, check=True).stdout


def _table(tensors):
    return "{" + "".join(f"{name!r}: {_call(tensor)}," for name, tensor in tensors.items()) + "}"


def _call(tensor):
    changed = (name for name, default in tensor._field_defaults.items() if getattr(tensor, name) != default)
    keywords = [f"{name}={getattr(tensor, name)!r}" for name in changed]
    return f"Tensor({', '.join([repr(tensor.datatype), *keywords])})"


def _python_type(tensor):
    if tensor.json:
        return {"object": "Mapping[Any, Any]", "list": "Sequence[Mapping[str, Any]]"}[tensor.json]
    element = _ELEMENTS[tensor.datatype]
    return f"Sequence[{element}]" if tensor.is_list else element
