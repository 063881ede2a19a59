"""Decides how a checkpoint will run, before anything heavy is imported or loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.devices import Placement
from triton_ssd.engines.native.cpu import HEAD_MULTIPLE, instruction_sets
from triton_ssd.engines.native.support import missing_feature
from triton_ssd.engines.trtllm.support import check_setup
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import MAX_LOOKAHEAD


@dataclass(frozen=True)
class Capacity:
    """The most that an engine will be asked to hold."""

    context: int  # tokens in one sequence
    sequences: int
    kv_tokens: int  # in all sequences together, with their proposals and branches
    prefill_chunk: int | None = None  # the most tokens of prompts to read in one call; None: any number
    lookahead: int = MAX_LOOKAHEAD  # Only trtllm fixes this, and the next two, when it loads.
    branches: int = 8
    memory_share: float = 1.0  # of what the weights leave free on a GPU that both models use


@dataclass(frozen=True)
class EnginePlan:
    checkpoint: Checkpoint
    engine: EngineName  # never auto
    dtype: Dtype  # never auto
    placement: Placement
    capacity: Capacity
    fallback: str = ""  # why `auto` did not choose the fastest way
    options: Mapping[str, Any] = field(default_factory=dict)  # further arguments of TensorRT-LLM's `LLM`
    tokenizer_file: Path | None = None  # for grammars: the target's, also in the draft's plan

    @property
    def max_context(self) -> int:
        return self.checkpoint.context_within(self.capacity.context)

    @property
    def token_bytes(self) -> int:
        """The KV of one token."""
        config = self.checkpoint.text_config
        layers = _first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
        heads = _first(config, "num_attention_heads", "n_head", "num_heads", "n_heads")
        size = config.get("head_dim") or _first(config, "hidden_size", "n_embd", "d_model") // heads or 1
        if self.dtype == Dtype.INT8:
            size += -size % HEAD_MULTIPLE
        values = layers * 2 * int(config.get("num_key_value_heads") or heads) * int(size)
        return values * (4 if self.dtype == Dtype.FLOAT32 else 2)

    def __str__(self) -> str:
        return f"{self.checkpoint.name} ({self.engine}, {self.dtype}, {self.placement})"


def plan_engine(
    checkpoint: Checkpoint,
    engine: EngineName,
    dtype: Dtype,
    placement: Placement,
    capacity: Capacity,
    options: Mapping[str, Any] | None = None,
) -> EnginePlan:
    """Resolve `auto`. What was asked for by name is either kept to or refused."""
    fallback = ""
    if engine == EngineName.TRTLLM:
        check_setup(checkpoint, placement, options or {})
    elif placement.further_gpus:
        raise StartupError(
            f"Cannot run {checkpoint.name} on {placement}: only the trtllm engine spreads a model over several GPUs.",
            "Name one GPU, or use that engine.",
        )
    elif options:
        raise StartupError(f"{checkpoint.name} has engine options, which only the trtllm engine takes.", "Drop them.")
    elif engine != EngineName.TRANSFORMERS and (feature := missing_feature(checkpoint)):
        fallback = f"the native engine does not support {feature}"
        if engine == EngineName.NATIVE:
            raise StartupError(f"Cannot run {checkpoint.name}: {fallback}.", "Use the transformers engine.")
        engine = EngineName.TRANSFORMERS
    elif engine == EngineName.AUTO:
        engine = EngineName.NATIVE

    obstacle = _int8_obstacle(engine, placement)
    if dtype == Dtype.INT8 and obstacle:
        raise StartupError(f"Cannot run {checkpoint.name} in int8: {fallback or obstacle}.", "Leave --dtype out.")
    if dtype == Dtype.AUTO and engine == EngineName.TRTLLM:  # A quantized checkpoint's scales are made for its own.
        stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        dtype = Dtype.FLOAT16 if stored == Dtype.FLOAT16 else Dtype.BFLOAT16
    elif dtype == Dtype.AUTO and placement.gpu is not None:
        dtype = Dtype.BFLOAT16
    elif dtype == Dtype.AUTO:
        # Most CPUs emulate 16-bit floats, several times slower than they compute float32.
        dtype = Dtype.FLOAT32 if obstacle else Dtype.INT8
        fallback = obstacle if engine == EngineName.NATIVE else fallback
    return EnginePlan(
        checkpoint, engine, dtype, placement, capacity, fallback, options or {}, checkpoint.tokenizer_file
    )


def _first(config: dict[str, Any], *names: str) -> int:
    """Model families spell their sizes differently."""
    return next((config[name] for name in names if config.get(name)), 1)


def _int8_obstacle(engine: EngineName, placement: Placement) -> str:
    if engine != EngineName.NATIVE:
        return "only the native engine has int8 kernels"
    if placement.gpu is not None:
        return "the int8 kernels run on a CPU"
    return "" if instruction_sets() else "the int8 kernels need AVX2, which this CPU lacks"
