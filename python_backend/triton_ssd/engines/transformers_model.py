"""Loads a checkpoint as a model of Transformers: with all of its tensors, no others, and its adapter merged."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from triton_ssd.checkpoints.adapter import ADAPTER_CONFIG, Adapter
from triton_ssd.checkpoints.folder import Checkpoint, unaccounted
from triton_ssd.engines.lora import merge_adapter
from triton_ssd.engines.native.tensors import map_tensors
from triton_ssd.errors import StartupError


def load_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """On the CPU."""
    options: dict[str, Any] = {}
    if checkpoint.text_config.get("attn_logit_softcapping"):  # The default attention leaves the cap out.
        options["attn_implementation"] = "eager"
    if checkpoint.text_config.get("tie_word_embeddings") and _has_own_head(checkpoint):  # Version 4 would drop it.
        options["tie_word_embeddings"] = False
    with _base_folder(checkpoint) as folder:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=checkpoint.remote_code, output_loading_info=True, **options
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # Transformers would fill them with random numbers.
        raise StartupError(f"{checkpoint.name} lacks the tensor {missing[0]}.", "Download or copy it again.")
    if not checkpoint.is_quantized and (unused := _of_the_decoder(model, report["unexpected_keys"])):
        raise unaccounted(checkpoint.name, unused[0])
    if checkpoint.adapter:
        _merge(model, checkpoint.adapter)
    return model.eval()


def _has_own_head(checkpoint: Checkpoint) -> bool:
    stored = map_tensors(checkpoint) if checkpoint.has_safetensors else {}
    head, embeddings = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    return head is not None and embeddings is not None and not torch.equal(head, embeddings)


@contextmanager
def _base_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """Transformers applies an adapter that it sees if PEFT is installed, and otherwise ignores it."""
    if not checkpoint.adapter:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory(prefix="triton-ssd-") as scratch:
        (folder := Path(scratch, "base")).mkdir()
        for file in checkpoint.folder.absolute().iterdir():
            if file.name != ADAPTER_CONFIG:
                (folder / file.name).symlink_to(file)
        yield folder


def _of_the_decoder(model: Any, skipped: Iterable[str]) -> list[str]:
    """Old buffers, further heads, towers for images and layers that predict further tokens do no harm."""
    modules = dict(model.named_modules())
    stacks = tuple(f"{name}." for name, module in modules.items() if isinstance(module, torch.nn.ModuleList))
    config = model.config.get_text_config(decoder=True)
    further = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    predictors = tuple(f"{stack}{config.num_hidden_layers + index}." for stack in stacks for index in further)

    def matters(name: str) -> bool:
        in_a_layer = name.startswith(stacks) and not name.startswith(predictors) and name.endswith(".weight")
        return in_a_layer or hasattr(modules.get(name.rpartition(".")[0]), "weight")

    return sorted(name for name in skipped if matters(name) or matters(f"{model.base_model_prefix}.{name}"))


@torch.no_grad()
def _merge(model: Any, adapter: Adapter) -> None:
    weights = {module: f"{name}.weight" for name, module in model.named_modules()}
    embeddings, head = weights[model.get_input_embeddings()], weights[model.get_output_embeddings()]
    base = model.state_dict()
    if model.get_parameter(embeddings) is model.get_parameter(head):
        base[head] = base[embeddings]
    transposed = {name for module, name in weights.items() if isinstance(module, Conv1D)}
    changes = merge_adapter(adapter, base, embeddings, head, transposed)
    dtypes = {name: base.get(name, base[head]).dtype for name in changes}
    del base  # so that each old tensor is freed as its new one comes
    if embeddings in changes:
        model.resize_token_embeddings(len(changes[embeddings]), mean_resizing=False)
    for name, dtype in dtypes.items():
        module, _, parameter = name.rpartition(".")
        merged = torch.nn.Parameter(changes.pop(name).to(dtype), requires_grad=False)
        setattr(model.get_submodule(module), parameter, merged)
