"""Loads a checkpoint as a model of Transformers: with all of its tensors, no others, and its adapter merged."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils.quantization_config import Mxfp4Config

from triton_ssd.checkpoints.adapter import ADAPTER_CONFIG, Adapter
from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, Checkpoint, unaccounted
from triton_ssd.checkpoints.quantization import misread_by
from triton_ssd.checkpoints.tensors.lora import merge_adapter
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError


def check_model(plan: EnginePlan) -> None:
    checkpoint = plan.checkpoint
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.remote_code)
    model_class = _model_class(type(config))
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    if is_encoder or not (model_class or _has_own_code(checkpoint)):
        raise StartupError(
            f"{checkpoint.name} ({config.model_type}) is no model that writes text from left to right.",
            "Choose a decoder-only model with causal attention.",
        )
    if config.is_encoder_decoder:
        raise cannot_roll_back(checkpoint, "it has an encoder")
    if not _has_own_code(checkpoint) and not _takes_the_usual_cache(model_class):
        raise cannot_roll_back(checkpoint, f"in Transformers {version('transformers')} it has a cache of its own kind")
    if checkpoint.quantization:
        _check_quantizer(plan)


def cannot_roll_back(checkpoint: Checkpoint, cause: str) -> StartupError:
    model = f"{checkpoint.name} ({checkpoint.config['model_type']})"
    without_code = "Leave --trust-remote-code out if Transformers has its architecture, or choose another model."
    return StartupError(
        f"{model} has no KV cache that can roll back a rejected token: {cause.rstrip('.')}.",
        without_code if _has_own_code(checkpoint) else "Choose a model of another family.",
    )


def _has_own_code(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.remote_code and checkpoint.model_code)


def _model_class(config_class: Any) -> Any:
    """Some wrappers for images have no class for text alone. They run with their towers idle."""
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    return next((mapping[config_class] for mapping in mappings if config_class in mapping), None)


def _takes_the_usual_cache(model_class: Any) -> bool:
    """`generate` asks the same of a class. One that cannot generate at all takes no cache."""
    return hasattr(model_class, "generate") and bool(model_class._supports_default_dynamic_cache())


def _check_quantizer(plan: EnginePlan) -> None:
    """Transformers would take the tensors of a scheme that it does not know for plain weights."""
    try:
        scheme = _unpacking(plan.checkpoint) or dict(plan.checkpoint.quantization)
        quantizer = AutoHfQuantizer.from_config(scheme, pre_quantized=True)
        quantizer.validate_environment(device_map=None, dtype=getattr(torch, plan.dtype), weights_only=True)
    except Exception as error:  # Each scheme refuses in its own way.
        said = " ".join(str(error).split())
        first = f"{plan.obstacle[:1].upper()}{plan.obstacle[1:]}, and " if plan.obstacle else ""
        raise StartupError(
            f"Cannot load the quantized {plan.checkpoint.name}. {first}Transformers says: {said:.200}",
            "Install what it asks for, or choose a copy that is unquantized, FP8, AWQ, GPTQ or GGUF.",
        ) from error
    if plan.checkpoint.quantization.get("quant_method") == "gptq":
        _check_gptq(plan.checkpoint)


def _unpacking(checkpoint: Checkpoint) -> Any:
    """To keep MXFP4 packed, Transformers would download kernels and run them, though nobody has trusted that code."""
    return Mxfp4Config(dequantize=True) if checkpoint.quantization.get("quant_method") == "mxfp4" else None


def _check_gptq(checkpoint: Checkpoint) -> None:
    with suppress(PackageNotFoundError):  # Transformers 4 can also use AutoGPTQ.
        if part := misread_by(checkpoint.quantization, installed := version("gptqmodel")):
            raise StartupError(
                f"Cannot load {checkpoint.name}: Transformers with GPTQModel {installed} misreads {part}.",
                "Choose a copy of 4 or 8 bits without a rotation. The native engine also reads every copy of 3 bits.",
            )


def load_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if checkpoint.text_config.get("attn_logit_softcapping"):  # The default attention leaves the cap out.
        options["attn_implementation"] = "eager"
    if checkpoint.text_config.get("tie_word_embeddings") and _has_own_head(checkpoint):  # Version 4 would drop it.
        options["tie_word_embeddings"] = False
    if unpacking := _unpacking(checkpoint):
        options["quantization_config"] = unpacking
    load = _from_gguf if checkpoint.is_gguf else _from_folder
    model, report = load(checkpoint, options)
    if missing := sorted(report["missing_keys"]):  # Transformers would fill them with random numbers.
        raise StartupError(f"{checkpoint.name} lacks the tensor {missing[0]}.", DOWNLOAD_AGAIN)
    if not checkpoint.quantization and (unused := _of_the_decoder(model, report["unexpected_keys"])):
        raise unaccounted(checkpoint.name, unused[0])
    if checkpoint.adapter:
        _merge(model, checkpoint.adapter)
    return model.eval()


def _from_folder(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    with _base_folder(checkpoint) as folder:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=checkpoint.remote_code)
        text = config.get_text_config(decoder=True)
        if text is not config and options.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings")):
            text.tie_word_embeddings = True  # The wrapper may be the only one to say so, and a class may leave it out.
            options = options | {"config": config}
        is_for_text = _has_own_code(checkpoint) or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class: Any = AutoModelForCausalLM if is_for_text else AutoModelForImageTextToText
        return auto_class.from_pretrained(folder, trust_remote_code=checkpoint.remote_code, **options)


def _from_gguf(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    """Our own reader gives the tensors, so that both engines run the same model."""
    from triton_ssd.checkpoints.tensors.gguf_joins import as_transformers_stores

    config = AutoConfig.from_pretrained(checkpoint.folder)
    tensors = {name: tensor.to(options["dtype"]) for name, tensor in stored_tensors(checkpoint).items()}
    tensors = as_transformers_stores(checkpoint.config, tensors)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, **options)


def _has_own_head(checkpoint: Checkpoint) -> bool:
    stored = {} if checkpoint.is_pickled or checkpoint.quantization else stored_tensors(checkpoint)
    head, embeddings = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    return head is not None and embeddings is not None and not torch.equal(head, embeddings)


@contextmanager
def _base_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """Transformers applies an adapter that it sees if PEFT is installed, and otherwise ignores it."""
    if not checkpoint.adapter:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory(prefix="triton-ssd-") as scratch:
        folder = Path(scratch, "base")
        folder.mkdir()
        for file in checkpoint.folder.absolute().iterdir():
            if file.name != ADAPTER_CONFIG:
                (folder / file.name).symlink_to(file)
        yield folder


def _of_the_decoder(model: Any, skipped: Iterable[str]) -> list[str]:
    """The skipped tensors that matter, unlike old buffers, further heads, towers for images and MTP layers."""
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
    del base  # Each old tensor is then freed as its new one comes.
    if embeddings in changes:
        model.resize_token_embeddings(len(changes[embeddings]), mean_resizing=False)
    for name, dtype in dtypes.items():
        module, _, parameter = name.rpartition(".")
        merged = torch.nn.Parameter(changes.pop(name).to(dtype), requires_grad=False)
        setattr(model.get_submodule(module), parameter, merged)
