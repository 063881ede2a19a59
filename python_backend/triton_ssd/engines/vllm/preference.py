"""When `auto` takes vLLM for a target: where `native` falls short, and vLLM can do all that the others would."""

from pathlib import Path

from triton_ssd.checkpoints.config import switch_length
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.native.support import missing_feature
from triton_ssd.engines.planning.devices import Placement
from triton_ssd.engines.vllm.catalog import architectures, quantization_methods
from triton_ssd.engines.vllm.support import lacks_float16


def why_wanted(checkpoint: Checkpoint, placement: Placement) -> str:
    """Ends the sentence "It runs on vllm, because". Empty if there is no reason."""
    if not placement.gpus:
        return ""
    if placement.further_gpus:
        return f"it is given {len(placement.gpus)} GPUs"
    if checkpoint.is_packed:
        return "it is quantized"
    if not checkpoint.is_known_to_transformers:
        return "Transformers does not know its model_type"
    feature = missing_feature(checkpoint, checkpoint.context_within(None), on_gpu=True)
    return f"the native engine does not support {feature}" if feature else ""


def why_unfit(checkpoint: Checkpoint, dtype: Dtype, rejection_rule: bool) -> str:
    """Ends the sentence "The vllm engine lacks", whichever installation it is."""
    lacking = {
        "the rejection rule": rejection_rule,
        "a way to merge a LoRA adapter": checkpoint.adapter is not None,
        "a reader of GGUF": checkpoint.is_gguf,
        f"{dtype} for most models": dtype not in (Dtype.AUTO, Dtype.BFLOAT16, Dtype.FLOAT16),
        # It goes by the name of the architecture, which tells nothing of what that code has changed.
        "a sure way to run a model's own code": checkpoint.remote_code and bool(checkpoint.model_code),
        # Once the context is longer than the switch, it turns even a short text the long way.
        "longrope's switch at a length": bool(switch_length(checkpoint.text_config, checkpoint.context_within(None))),
    }
    return next((feature for feature, is_needed in lacking.items() if is_needed), "")


def why_unknown(checkpoint: Checkpoint, dtype: Dtype, python: Path) -> str:
    """Ends the same sentence, by what the installation lists."""
    named = checkpoint.config.get("architectures") or []
    if architectures(python).isdisjoint(map(str, named)):
        return f"the architecture {named!r:.80}"
    method = checkpoint.quantization.get("quant_method")
    if method and str(method).lower() not in quantization_methods(python):
        return f"the quantization {method!r:.60}"
    return "float16 for this model" if dtype == Dtype.FLOAT16 and lacks_float16(checkpoint, python) else ""
