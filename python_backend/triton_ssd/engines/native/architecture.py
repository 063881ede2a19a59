"""A model's list of layers, from its family and its config. Transformers reads the config, so its defaults hold.

Nothing here needs torch, so a plan can ask what a model will cost.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from triton_ssd.checkpoints.folder import USUAL_CONTEXT, Checkpoint
from triton_ssd.engines.native.families import FAMILIES, LINEAR, SLIDING, Family, Mlp, Settings
from triton_ssd.engines.native.layers import Activation, Attention, Branch, Footprint, GatedDelta, Layer, Mixer

SHARED_ROTATION = "shared"  # Where the kinds of layers differ in their RoPE, a rotation has the name of its kind.


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    max_context: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None  # The logits become cap * tanh(logits / cap).
    activation: Activation
    layer_input_size: int  # of a token's own input to each layer. 0 if there is none.
    tied_embeddings: bool
    config: Mapping[str, Any] = field(compare=False, repr=False)  # for the reader and the rotations alone

    @classmethod
    def read(cls, checkpoint: Checkpoint, max_context: int) -> Self:
        arch = cls.of(checkpoint.text_config, max_context)
        return replace(arch, vocab_size=checkpoint.vocab_size or arch.vocab_size)

    @classmethod
    def of(cls, config: Mapping[str, Any], max_context: int) -> Self:
        """With `longrope`, every position is rotated as it is in a text of `max_context` tokens."""
        family = FAMILIES[config["model_type"]]
        settings = family.settings(config)
        hidden = settings["hidden_size"]
        # Only norms read the residual stream, and they ignore its scale but for their epsilon. So it is kept divided
        # by the factor of the updates, which then need none.
        update_scale = settings.get("residual_multiplier", 1.0)
        embedding_scale = hidden**0.5 if family.scales_embeddings else settings.get("embedding_multiplier", 1.0)
        return cls(
            vocab_size=settings["vocab_size"],
            hidden_size=hidden,
            max_context=max_context,
            layers=tuple(
                _layer(family, settings, index, max_context) for index in range(settings["num_hidden_layers"])
            ),
            norm_epsilon=settings["rms_norm_eps"] / update_scale**2,
            embedding_scale=embedding_scale / update_scale,
            logit_scale=1 / settings.get("logits_scaling", 1.0),
            logit_cap=settings.get("final_logit_softcapping"),
            activation=_activation(family, settings),
            layer_input_size=settings.get("hidden_size_per_layer_input", 0),
            tied_embeddings=bool(settings.get("tie_word_embeddings")),
            config=config,
        )

    @property
    def family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    @property
    def settings(self) -> Settings:
        return self.family.settings(self.config)

    @property
    def footprint(self) -> Footprint:
        return Footprint.total(layer.mixer.footprint for layer in self.layers)


def layer_kinds(settings: Settings) -> list[str]:
    """A family without `layer_types` has its window, if any, in every layer."""
    return settings.get("layer_types") or [SLIDING] * settings["num_hidden_layers"]


def _layer(family: Family, settings: Settings, index: int, max_context: int) -> Layer:
    overrides = {int(layer): own for layer, own in settings.get("per_layer_config", {}).items()}
    settings = settings | overrides.get(index, {})
    is_recurrent = layer_kinds(settings)[index] == LINEAR
    mixer = _gated_delta(settings) if is_recurrent else _attention(family, settings, index, max_context)
    is_wide = settings.get("use_double_wide_mlp", False) and _kv_layer(settings, index) is not None
    return Layer(mixer, tuple(_branch(mlp, settings, is_wide) for mlp in family.mlps_of(settings)))


def _attention(family: Family, settings: Settings, index: int, max_context: int) -> Attention:
    heads: int = settings["num_attention_heads"]
    head_size = settings.get("head_dim", settings["hidden_size"] // heads)
    window = settings.get("sliding_window") if layer_kinds(settings)[index] == SLIDING else None
    return Attention(
        heads=heads,
        kv_heads=settings.get("num_key_value_heads", heads),
        head_size=head_size,
        scale=settings.get("attention_multiplier", settings.get("query_pre_attn_scalar", head_size) ** -0.5),
        rotation=_rotation(settings, index),
        window=window if window and window < max_context else None,
        kv_layer=_kv_layer(settings, index),
        gated=family.gated_attention,
    )


def _rotation(settings: Settings, index: int) -> str | None:
    uses_rope = settings.get("no_rope_layers")  # Despite the name, it has a 1 for each layer with RoPE.
    if settings.get("position_embedding_type", "rope") != "rope" or (uses_rope and not uses_rope[index]):
        return None
    kind = layer_kinds(settings)[index]
    is_by_kind = kind in settings.get("rope_parameters", ()) or "rope_local_base_freq" in settings
    return kind if is_by_kind else SHARED_ROTATION


def _kv_layer(settings: Settings, index: int) -> int | None:
    """The last few layers may store no KV. Each then reads that of the last layer of its kind that does."""
    kinds = layer_kinds(settings)
    storing = len(kinds) - settings.get("num_kv_shared_layers", 0)
    return None if index < storing else max(layer for layer in range(storing) if kinds[layer] == kinds[index])


def _gated_delta(settings: Settings) -> GatedDelta:
    return GatedDelta(
        key_heads=settings["linear_num_key_heads"],
        value_heads=settings["linear_num_value_heads"],
        key_size=settings["linear_key_head_dim"],
        value_size=settings["linear_value_head_dim"],
        conv_size=settings["linear_conv_kernel_dim"],
    )


def _branch(mlp: Mlp, settings: Settings, is_wide: bool) -> Branch:
    size = settings[mlp.size]
    if not mlp.is_mixture:
        return Branch(2 * size if is_wide else size)
    renormalizes = bool(settings.get("norm_topk_prob", True))
    return Branch(size, settings["num_local_experts"], settings["num_experts_per_tok"], renormalizes)


def _activation(family: Family, settings: Settings) -> Activation:
    linear = settings.get("swiglu_alpha", family.activation.linear)
    limit = settings.get("swiglu_limit", family.activation.limit)
    return family.activation._replace(linear=linear, limit=limit)


class WeightCounts(NamedTuple):
    total: int
    active: int  # what a pass over one token reads


def count_weights(config: Mapping[str, Any]) -> WeightCounts:
    """Counts the matrices of a model of one of these families, but for the few rows of its routers."""
    arch = Architecture.of(config, USUAL_CONTEXT)
    hidden, layer_inputs = arch.hidden_size, len(arch.layers) * arch.layer_input_size
    branches = [branch for layer in arch.layers for branch in layer.branches]
    head = arch.vocab_size * hidden
    mixers = sum(_mixer_rows(layer.mixer) for layer in arch.layers) * hidden
    shared = head + mixers + 3 * layer_inputs * hidden
    embeddings = (0 if arch.tied_embeddings else head) + arch.vocab_size * layer_inputs
    return WeightCounts(
        total=shared + embeddings + 3 * hidden * sum(branch.size * branch.experts for branch in branches),
        active=shared + 3 * hidden * sum(branch.size * branch.active for branch in branches),
    )


def _mixer_rows(mixer: Mixer) -> int:
    if isinstance(mixer, GatedDelta):
        return mixer.channels + 2 * mixer.value_heads * (mixer.value_size + 1)
    kv_heads = mixer.kv_heads if mixer.kv_layer is None else 0
    query_sized = 3 if mixer.gated else 2  # the projections for the query, the output and any gate
    return (query_sized * mixer.heads + 2 * kv_heads) * mixer.head_size
