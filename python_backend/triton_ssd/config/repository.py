"""Writes a Triton model repository for some settings."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_ssd.api.outputs import OUTPUTS
from triton_ssd.api.tensors import ALL_INPUTS, CALL, CHUNK, REPLY, REQUEST
from triton_ssd.checkpoints.drafts import NGRAM
from triton_ssd.checkpoints.hub import is_folder_name
from triton_ssd.config.settings import Settings, flag_name, models_of
from triton_ssd.engines.vllm.installation import find_python
from triton_ssd_client.tensors import MODEL, Tensor

_JSON, _BYTES = Tensor("BYTES"), Tensor("UINT8", length=-1)
_MODEL_PY = "from triton_ssd.backend.{module} import {adapter}\n\n\nclass TritonPythonModel({adapter}):\n    pass\n"


class _Model(NamedTuple):
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    decoupled: bool = False


_STEPS = {
    "preprocessing": _Model(ALL_INPUTS, {REQUEST: _JSON}),
    "orchestrator": _Model({REQUEST: _JSON}, {CHUNK: _JSON}, decoupled=True),
    "postprocessing": _Model({CHUNK: _JSON}, OUTPUTS, decoupled=True),
}
_CALLEES = {
    "target": _Model({CALL: _BYTES}, {REPLY: _BYTES}),
    "draft": _Model({CALL: _BYTES}, {REPLY: _BYTES}),
}
MODEL_NAMES = (MODEL, *_STEPS, *_CALLEES)


def write_repository(settings: Settings, folder: Path) -> None:
    if settings.draft_model is None and (folder / "draft").exists():
        shutil.rmtree(folder / "draft")  # from an earlier export
    for name, text in _files(settings):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def parameters(settings: Settings) -> dict[str, str]:
    """The settings as the models get them, by flag name. The draft is named, and folders are absolute."""
    values = settings.model_dump(exclude_none=True) | {"draft": settings.draft_model or NGRAM}
    for name in ("target", "draft") if settings.draft_model else ("target",):
        if is_folder_name(values[name]):
            path = Path(values[name]).expanduser()  # The name of a GGUF file leads to its other parts.
            values[name] = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    if settings.chat_template:
        values["chat_template"] = Path(settings.chat_template).expanduser().resolve()
    if settings.vllm_python:
        values["vllm_python"] = find_python(settings.vllm_python)
    return {flag_name(name): str(value) for name, value in values.items()}


def _files(settings: Settings) -> Iterator[tuple[str, str]]:
    yield f"{MODEL}/config.pbtxt", _render(_ensemble_config())
    yield f"{MODEL}/1/.keep", ""  # Triton needs the version folder.
    values = parameters(settings)
    for name, model in (_STEPS | _CALLEES).items():
        if name != "draft" or settings.draft_model:
            yield f"{name}/config.pbtxt", _render(_python_config(name, model, values))
            yield f"{name}/1/model.py", _MODEL_PY.format(module=name, adapter=f"{name.title()}Model")


def _config(name: str, model: _Model) -> model_config_pb2.ModelConfig:
    config = model_config_pb2.ModelConfig(name=name, max_batch_size=0 if name in _CALLEES else 1)
    for tensors, declared, optional in ((model.inputs, config.input, ALL_INPUTS), (model.outputs, config.output, ())):
        for tensor_name, tensor in tensors.items():
            data_type = "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"
            options = {"optional": True} if tensor_name in optional else {}
            declared.add(name=tensor_name, data_type=data_type, dims=tensor.dims, **options)
    return config


def _python_config(name: str, model: _Model, values: dict[str, str]) -> model_config_pb2.ModelConfig:
    config = _config(name, model)
    config.backend = "python"
    config.instance_group.add(kind="KIND_CPU", count=1)  # A model picks its own device, from its parameters.
    if model.decoupled:
        config.model_transaction_policy.decoupled = True
    # If the context is left open, whichever model loads first chooses it, and for that it plans as the target does.
    may_choose = "max-context" not in values and name in models_of("max_context")
    roles = {name, "target"} if may_choose else {name}
    needed = {flag_name(each) for each in Settings.model_fields if not roles.isdisjoint(models_of(each))}
    for key in needed & values.keys():
        config.parameters[key].string_value = values[key]
    return config


def _ensemble_config() -> model_config_pb2.ModelConfig:
    config = _config(MODEL, _Model(ALL_INPUTS, OUTPUTS))
    config.platform = "ensemble"
    for name, model in _STEPS.items():
        config.ensemble_scheduling.step.add(
            model_name=name,
            model_version=-1,
            input_map={tensor: tensor for tensor in model.inputs},
            output_map={tensor: tensor for tensor in model.outputs},
        )
    return config


def _render(config: model_config_pb2.ModelConfig) -> str:
    text = text_format.MessageToString(config, use_index_order=True)
    return f"# Written by `triton-ssd export`. The parameters are the flags of `triton-ssd serve`.\n{text}"
