"""Decides how a checkpoint will run, before anything heavy is imported or loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from triton_ssd.checkpoints.config import switch_length
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import CAPABILITIES, Capabilities, Dtype, EngineName
from triton_ssd.engines.external.support import Prepared
from triton_ssd.engines.native.architecture import Architecture, count_weights
from triton_ssd.engines.native.costs import cpu_costs, gpu_costs
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.native.support import missing_feature
from triton_ssd.engines.planning.capacity import Capacity, StoreCosts, StoreSizes
from triton_ssd.engines.planning.devices import Placement
from triton_ssd.engines.transformers.costs import cache_costs, full_attention_costs
from triton_ssd.engines.trtllm import support as trtllm
from triton_ssd.engines.vllm import support as vllm
from triton_ssd.errors import StartupError
from triton_ssd.text.tokens.files import file_for_grammars

_VLLM = "`scripts/setup vllm` installs vllm, which runs a target."
_QUANTIZED = (Dtype.INT4, Dtype.INT8)
_WEIGHT_BYTES = {Dtype.INT4: 9 / 16, Dtype.INT8: 1, Dtype.BFLOAT16: 2, Dtype.FLOAT16: 2, Dtype.FLOAT32: 4}


@dataclass(frozen=True)
class EnginePlan:
    checkpoint: Checkpoint
    engine: EngineName  # never auto
    dtype: Dtype  # never auto
    placement: Placement
    capacity: Capacity
    obstacle: str = ""  # what kept `auto` from the fastest engine
    options: Mapping[str, Any] = field(default_factory=dict)  # further arguments for an engine that takes any
    interpreter: Path | None = None  # of an engine that runs in another than ours
    drafts_for: Checkpoint | None = None  # the target, in a draft's plan
    shortlists: bool = True  # A draft may leave out the logits of rare tokens.

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.engine]

    @property
    def tokenizer_file(self) -> Path | None:
        """The tokenizer that grammars use. It is the target's, also in a draft's plan."""
        return file_for_grammars(self.drafts_for or self.checkpoint)

    @property
    def max_context(self) -> int:
        return self.checkpoint.context_within(self.capacity.context)

    @property
    def switch_length(self) -> int | None:
        return switch_length(self.checkpoint.text_config, self.max_context)

    @property
    def is_exact(self) -> bool:
        """Whether a row's logits are the same bit for bit in any pass, as they are from our own CPU kernels."""
        return self.engine == EngineName.NATIVE and self.placement.gpu is None

    @property
    def store_costs(self) -> StoreCosts:
        config, value_bytes, gpus = self.checkpoint.text_config, self.kv_value_bytes, len(self.placement.gpus)
        match self.engine:
            case EngineName.TRANSFORMERS:
                return cache_costs(config, self.max_context, value_bytes)
            case EngineName.TRTLLM:
                return full_attention_costs(config, value_bytes)
            case EngineName.VLLM:
                return vllm.kv_costs(config, self.max_context, value_bytes, self.capacity.lookahead, gpus, self.options)
        shape = Architecture.of(config, self.max_context)
        if gpus:
            return gpu_costs(shape, value_bytes)
        return cpu_costs(shape, value_bytes, rotations=2 if self.switch_length else 1)

    @property
    def store_sizes(self) -> StoreSizes:
        return self.store_costs.sizes(self.capacity)

    @property
    def kv_value_bytes(self) -> int:
        return 4 if self.dtype == Dtype.FLOAT32 else 2

    @property
    def bytes_per_weight(self) -> float:
        if self.options.get("quantization"):  # An engine that quantizes as it loads keeps 8 bits at most.
            return 1
        if self.is_exact and not self.checkpoint.quantization:  # Our CPU kernels do not widen floats of 16 bits.
            return min(_WEIGHT_BYTES[self.dtype], self._stored_bytes)
        return _WEIGHT_BYTES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        if self.capabilities.own_loop and self.checkpoint.is_packed:
            return self.checkpoint.weight_bytes
        config = self.checkpoint.text_config
        if self.engine == EngineName.NATIVE or self.is_unpacked:
            count = count_weights(config).total
        else:
            count = self.checkpoint.weight_bytes // self._stored_bytes
        if self.dtype not in _QUANTIZED:
            return int(count * self.bytes_per_weight)
        shape = Architecture.of(config, self.max_context)
        embeddings = shape.vocab_size * shape.hidden_size  # They stay in 16 bits, also beside a tied head.
        layer_embeddings = shape.vocab_size * len(shape.layers) * shape.layer_input_size  # These take 8 bits.
        matrices = count - layer_embeddings - (0 if shape.tied_embeddings else embeddings)
        return int(matrices * self.bytes_per_weight + 2 * embeddings + layer_embeddings)

    @property
    def is_unpacked(self) -> bool:
        """Whether `transformers` gets packed weights as floats, so that the size of their files tells little."""
        is_mxfp4 = self.checkpoint.quantization.get("quant_method") == "mxfp4"
        is_gpt_oss = self.checkpoint.text_config.get("model_type") == "gpt_oss"  # No other class unpacks it.
        return self.checkpoint.is_gguf or (self.engine == EngineName.TRANSFORMERS and is_mxfp4 and is_gpt_oss)

    @property
    def fallback_dtype(self) -> Dtype | None:
        """The checkpoint's own 16 bits, if `auto` takes them where float32 would not fit."""
        if self.engine != EngineName.TRANSFORMERS or self.placement.gpu is not None:
            return None
        if self._stored_bytes == 2:
            return Dtype(str(self.checkpoint.stored_dtype))
        return Dtype.BFLOAT16 if self.is_unpacked else None

    @property
    def smaller_dtypes(self) -> list[Dtype]:
        """The dtypes that the engine could also run, in less memory. The smallest is last."""
        integers = () if _why_no_integers(self.engine, self.placement) else (Dtype.INT8, Dtype.INT4)
        return [each for each in (Dtype.BFLOAT16, *integers) if _WEIGHT_BYTES[each] < _WEIGHT_BYTES[self.dtype]]

    @property
    def _stored_bytes(self) -> int:
        return 2 if self.checkpoint.stored_dtype in (Dtype.BFLOAT16, Dtype.FLOAT16) else 4

    @property
    def kv_bytes(self) -> int:
        return self.store_costs.bytes(self.capacity)

    @property
    def is_sized_by_options(self) -> bool:
        """Whether an engine option decides how much memory it takes, whatever its capacity is."""
        return not self.options.keys().isdisjoint(self.capabilities.memory_options)

    def with_capacity(self, **changes: Any) -> Self:
        return replace(self, capacity=replace(self.capacity, **changes))

    def __str__(self) -> str:
        return f"{self.checkpoint.name} ({self.engine}, {self.dtype}, {self.placement})"


def plan_engine(
    checkpoint: Checkpoint,
    engine: EngineName,
    dtype: Dtype,
    placement: Placement,
    capacity: Capacity,
    options: Mapping[str, Any] | None = None,
    vllm_python: str | None = None,
) -> EnginePlan:
    """Resolve `auto` among our own engines. What was asked for by name is either kept to or refused."""
    _check_model(checkpoint, engine, placement)
    options = options or {}
    if engine == EngineName.TRTLLM:
        prepared = trtllm.prepare(checkpoint, placement, options)
    elif engine == EngineName.VLLM:
        prepared = vllm.prepare(checkpoint, placement, options, vllm_python)
    else:  # Most CPUs emulate 16-bit floats, several times slower than float32. See also `config/context.py`.
        prepared = Prepared(Dtype.BFLOAT16 if placement.gpus else Dtype.FLOAT32, options)
    _check_setup(checkpoint, engine, placement, prepared.options)
    engine, obstacle = _choose_engine(checkpoint, engine, placement, capacity)
    if engine == EngineName.TRANSFORMERS and checkpoint.adapter and checkpoint.quantization:
        raise StartupError(
            f"Cannot merge the adapter of {checkpoint.name}: its base has a quantization_config, "
            f"and {obstacle or 'only the native engine unpacks that'}.",
            "Name the unquantized base as base_model_name_or_path in its adapter_config.json, or put it beside that.",
        )
    no_integers = _why_no_integers(engine, placement)
    if dtype in _QUANTIZED and no_integers:
        raise StartupError(
            f"Cannot run {checkpoint.name} in {dtype}: {obstacle or no_integers}.",
            "Use the dtype auto, or bfloat16, which takes the least memory of those that are left.",
        )
    if dtype == Dtype.AUTO:
        dtype = prepared.dtype if no_integers else Dtype.INT8
    return EnginePlan(checkpoint, engine, dtype, placement, capacity, obstacle, prepared.options, prepared.interpreter)


def _check_model(checkpoint: Checkpoint, engine: EngineName, placement: Placement) -> None:
    if checkpoint.adapter and not CAPABILITIES[engine].adapters:
        raise checkpoint.adapter.refusal(f"the {engine} engine reads the weights itself")
    if checkpoint.is_gguf and not CAPABILITIES[engine].gguf:
        raise StartupError(f"The {engine} engine cannot read {checkpoint.name}, which is GGUF.", "Use the engine auto.")
    if not CAPABILITIES[engine].own_models and not checkpoint.is_known_to_transformers:
        on_vllm = f" Or try --target-engine vllm. {_VLLM}" if placement.gpus else ""
        raise StartupError(
            f"Transformers does not know the model_type of {checkpoint.name}, {checkpoint.config['model_type']!r:.60}.",
            f"Upgrade Transformers, or choose another model.{on_vllm}",
        )


def _check_setup(checkpoint: Checkpoint, engine: EngineName, placement: Placement, options: Mapping[str, Any]) -> None:
    if placement.further_gpus and not CAPABILITIES[engine].several_gpus:
        raise StartupError(
            f"Cannot run {checkpoint.name} on {placement}: only the engines trtllm and vllm spread a model over GPUs.",
            f"Name one GPU, or one of those engines. {_VLLM}",
        )
    if options and not CAPABILITIES[engine].options:
        raise StartupError(
            f"{checkpoint.name} has engine options, which only the engines trtllm and vllm take.",
            "Drop them, or name the engine that they are for.",
        )


def _choose_engine(
    checkpoint: Checkpoint, engine: EngineName, placement: Placement, capacity: Capacity
) -> tuple[EngineName, str]:
    if engine not in (EngineName.AUTO, EngineName.NATIVE):
        return engine, ""
    feature: str | None = "a CPU without AVX2"
    if placement.gpus or instruction_sets():
        feature = missing_feature(checkpoint, checkpoint.context_within(capacity.context), bool(placement.gpus))
    if not feature:
        return EngineName.NATIVE, ""
    obstacle = f"the native engine does not support {feature}"
    if engine == EngineName.NATIVE:
        raise StartupError(f"Cannot run {checkpoint.name}: {obstacle}.", "Use the transformers engine.")
    return EngineName.TRANSFORMERS, obstacle


def _why_no_integers(engine: EngineName, placement: Placement) -> str:
    if engine != EngineName.NATIVE:
        return "only the native engine has integer kernels"
    return "" if placement.gpu is None else "the integer kernels run on a CPU"
