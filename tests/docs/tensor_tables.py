"""The tables of the public model's inputs and outputs."""

import re
from dataclasses import fields
from functools import partial

from tests.docs.markdown import code, table
from triton_ssd.api import inputs
from triton_ssd.api.declaration import traits_of
from triton_ssd.api.outputs import OUTPUTS
from triton_ssd.api.stock import StockInputs
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.pipeline.request import Stats
from triton_ssd.ranges import MAX_INT

_GROUPS = {
    "prompt": inputs.PromptInputs,
    "structure": inputs.StructureInputs,
    "stopping": inputs.StoppingInputs,
    "sampling": inputs.SamplingInputs,
    "response": inputs.ResponseInputs,
    "speculation": inputs.SpeculationInputs,
    "stock": StockInputs,
}
assert [name for name in ALL_INPUTS if not any(name in group.model_fields for group in _GROUPS.values())] == []


def _inputs(group):
    rows = [[code(name), _values(name, field), field.description] for name, field in group.model_fields.items()]
    return table(["Name", "Values (default)", "Meaning"], rows)


def _values(name, field):
    """The type, the values that it does not imply, and the default."""
    allowed = re.sub(f"^(true or false|text)$|^an? (integer|number) | to {MAX_INT}$", "", field.title)
    values = ", ".join(filter(None, [_type(ALL_INPUTS[name]), allowed]))
    default = _default(field.default)
    return f"{values} ({default})" if default else values


def _outputs():
    return table(
        ["Name", "Type", "Meaning"], [[code(name), _type(each), each.meaning] for name, each in OUTPUTS.items()]
    )


def _shared():
    return ", ".join(code(name) for name, traits in traits_of(inputs.Inputs).items() if traits.openai)


def _stats():
    return table(["Field", "Meaning"], [[code(each.name), each.metadata["meaning"]] for each in fields(Stats)])


def _type(tensor):
    shape = ", ".join("n" if size == -1 else str(size) for size in (1, *tensor.dims))
    return f"{tensor.datatype} `[{shape}]`" if tensor.is_list else tensor.datatype


def _default(value):
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:g}"
    return code(value) if value else ""


TENSOR_TABLES = {f"{name}-inputs": partial(_inputs, group) for name, group in _GROUPS.items()} | {
    "outputs": _outputs,
    "stats": _stats,
    "shared-fields": _shared,
}
