"""Decides how a checkpoint will run, before anything heavy is imported or loaded."""

from dataclasses import dataclass
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.devices import Placement
from triton_ssd.engines.native.cpu import INT8_HEAD_MULTIPLE, instruction_sets
from triton_ssd.engines.native.support import missing_feature
from triton_ssd.errors import StartupError


@dataclass(frozen=True)
class Capacity:
    """The most that an engine will be asked to hold."""

    context: int  # tokens in one sequence
    sequences: int
    kv_tokens: int  # in all sequences together, with their proposals and branches
    prefill_chunk: int | None = None  # the most tokens of prompts to read in one call; None: any number


@dataclass(frozen=True)
class EnginePlan:
    checkpoint: Checkpoint
    engine: EngineName  # never auto
    dtype: Dtype  # never auto
    placement: Placement
    capacity: Capacity
    fallback: str = ""  # why `auto` did not choose the fastest way

    @property
    def max_context(self) -> int:
        return self.checkpoint.context_within(self.capacity.context)

    @property
    def token_bytes(self) -> int:
        """The KV of one token."""
        config = self.checkpoint.config.get("text_config") or self.checkpoint.config
        layers = _first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
        heads = _first(config, "num_attention_heads", "n_head", "num_heads", "n_heads")
        size = config.get("head_dim") or _first(config, "hidden_size", "n_embd", "d_model") // heads or 1
        if self.dtype == Dtype.INT8:
            size += -size % INT8_HEAD_MULTIPLE
        values = layers * 2 * int(config.get("num_key_value_heads") or heads) * int(size)
        return values * (4 if self.dtype == Dtype.FLOAT32 else 2)

    def __str__(self) -> str:
        return f"{self.checkpoint.name} ({self.engine}, {self.dtype}, {self.placement})"


def plan_engine(
    checkpoint: Checkpoint, engine: EngineName, dtype: Dtype, placement: Placement, capacity: Capacity
) -> EnginePlan:
    """Resolve `auto`. What was asked for by name is either kept to or refused."""
    fallback = ""
    if engine != EngineName.TRANSFORMERS and (feature := missing_feature(checkpoint)):
        fallback = f"the native engine does not support {feature}"
        if engine == EngineName.NATIVE:
            raise StartupError(f"Cannot run {checkpoint.name}: {fallback}.", "Use the transformers engine.")
        engine = EngineName.TRANSFORMERS
    elif engine == EngineName.AUTO:
        engine = EngineName.NATIVE

    obstacle = _int8_obstacle(engine, placement)
    if dtype == Dtype.INT8 and obstacle:
        raise StartupError(f"Cannot run {checkpoint.name} in int8: {fallback or obstacle}.", "Leave --dtype out.")
    if dtype == Dtype.AUTO and placement.gpu is not None:
        dtype = Dtype.BFLOAT16
    elif dtype == Dtype.AUTO:
        # Most CPUs emulate 16-bit floats, several times slower than they compute float32.
        dtype = Dtype.FLOAT32 if obstacle else Dtype.INT8
        fallback = obstacle if engine == EngineName.NATIVE else fallback
    return EnginePlan(checkpoint, engine, dtype, placement, capacity, fallback)


def _first(config: dict[str, Any], *names: str) -> int:
    """Model families spell their sizes differently."""
    return next((config[name] for name in names if config.get(name)), 1)


def _int8_obstacle(engine: EngineName, placement: Placement) -> str:
    if engine != EngineName.NATIVE:
        return "only the native engine has int8 kernels"
    if placement.gpu is not None:
        return "the int8 kernels run on a CPU"
    return "" if instruction_sets() else "the int8 kernels need AVX2, which this CPU lacks"
