"""Arranges a checkpoint's tensors as the parts of `tensors.py`. Each is checked against the architecture."""

import math
from collections.abc import Mapping

import torch

from triton_ssd.checkpoints.adapter import Adapter
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.engines.native.architecture import Architecture, layer_kinds
from triton_ssd.engines.native.families import FULL, Mlp
from triton_ssd.engines.native.inventory import EMBEDDINGS, HEAD, LAYER_EMBEDDINGS, Inventory, join, split
from triton_ssd.engines.native.layers import Attention, Branch, GatedDelta, Layer
from triton_ssd.engines.native.tensors import (
    AttentionTensors,
    BranchTensors,
    DeltaTensors,
    Expert,
    LayerEmbeddings,
    LayerInputTensors,
    LayerTensors,
    Linear,
    ModelTensors,
    RouterTensors,
)


def read_tensors(checkpoint: Checkpoint, arch: Architecture) -> ModelTensors:
    return arrange_tensors(checkpoint.name, stored_tensors(checkpoint), arch, checkpoint.adapter)


def arrange_tensors(
    model: str, stored: Mapping[str, torch.Tensor], arch: Architecture, adapter: Adapter | None = None
) -> ModelTensors:
    """`stored` has the names that Transformers gives them."""
    return _Reader(Inventory(model, stored, arch.tied_embeddings, adapter), arch).model()


class _Reader:
    def __init__(self, stored: Inventory, arch: Architecture) -> None:
        self._stored, self._arch, self._hidden = stored, arch, arch.hidden_size
        self._family, self._settings = arch.family, arch.settings
        self._attention_bias = bool(self._settings.get("attention_bias"))
        self._mlp_bias = bool(self._settings.get("mlp_bias"))

    def model(self) -> ModelTensors:
        arch = self._arch
        embeddings = self._stored.take(EMBEDDINGS, arch.vocab_size, self._hidden)
        inputs = self._layer_inputs() if arch.layer_input_size else [None] * len(arch.layers)
        tensors = ModelTensors(
            embeddings=embeddings,
            layers=[self._layer(index, layer, inputs[index]) for index, layer in enumerate(arch.layers)],
            final_norm=self._gains("norm") * arch.logit_scale,
            head=self._stored.take(HEAD, arch.vocab_size, self._hidden),
            layer_embeddings=self._layer_embeddings() if arch.layer_input_size else None,
        )
        self._stored.check_all_taken()
        return tensors

    def _layer(self, index: int, layer: Layer, layer_input: LayerInputTensors | None) -> LayerTensors:
        prefix, family = f"layers.{index}", self._family
        mixer: AttentionTensors | DeltaTensors
        if isinstance(layer.mixer, GatedDelta):
            mixer = self._gated_delta(f"{prefix}.linear_attn", layer.mixer)
        else:
            keys_are_values = self._settings.get("attention_k_eq_v") and layer_kinds(self._settings)[index] == FULL
            mixer = self._attention(f"{prefix}.self_attn", layer.mixer, bool(keys_are_values))
        return LayerTensors(
            mixer_norm=self._gains(f"{prefix}.input_layernorm"),
            mixer=mixer,
            branches=self._branches(prefix, layer.branches),
            mixer_update_norm=self._gains(f"{prefix}.post_attention_layernorm") if family.update_norms else None,
            branches_update_norm=self._gains(f"{prefix}.post_feedforward_layernorm") if family.update_norms else None,
            layer_input=layer_input,
            scale=self._stored.floats(f"{prefix}.layer_scalar", 1).item() if family.scales_layers else 1.0,
        )

    def _attention(self, prefix: str, mixer: Attention, keys_are_values: bool) -> AttentionTensors:
        family, size, has_kv = self._family, mixer.head_size, mixer.kv_layer is None
        queries, keys = mixer.heads * size, mixer.kv_heads * size
        outputs = {"q_proj": 2 * queries if mixer.gated else queries}
        if has_kv:
            outputs |= {"k_proj": keys} if keys_are_values else {"k_proj": keys, "v_proj": keys}
        else:  # Published files keep these, though nothing reads them.
            self._stored.discard(*(f"{prefix}.{name}" for name in ("k_proj", "v_proj", "k_norm")))
        query, *kv = self._joined(prefix, "qkv_proj", outputs, self._attention_bias or family.qkv_biases)
        query, gate = split(query, [queries, queries], mixer.heads) if mixer.gated else (query, None)
        return AttentionTensors(
            query=query,
            key=kv[0] if has_kv else None,
            value=kv[-1] if has_kv else None,
            out=self._stored.linear(f"{prefix}.o_proj", self._hidden, queries, self._attention_bias),
            gate=gate,
            query_norm=self._gains(f"{prefix}.q_norm", size) if family.head_norms else None,
            key_norm=self._gains(f"{prefix}.k_norm", size) if family.head_norms and has_kv else None,
            value_norm=torch.ones(size) if family.value_norms and has_kv else None,
            sinks=self._stored.floats(f"{prefix}.sinks", mixer.heads) if family.sinks else None,
        )

    def _gated_delta(self, prefix: str, mixer: GatedDelta) -> DeltaTensors:
        stored, heads = self._stored, mixer.value_heads
        qkv, gate, beta, decay = self._delta_projections(prefix, mixer)
        return DeltaTensors(
            qkv=qkv,
            gate=gate,
            beta=beta,
            decay=decay,
            conv=stored.floats(f"{prefix}.conv1d.weight", mixer.channels, 1, mixer.conv_size)[:, 0],
            decay_rates=-stored.floats(f"{prefix}.A_log", heads).exp(),
            decay_biases=stored.floats(f"{prefix}.dt_bias", heads),
            norm=stored.floats(f"{prefix}.norm.weight", mixer.value_size),  # This one has no offset.
            out=stored.linear(f"{prefix}.out_proj", self._hidden, heads * mixer.value_size),
        )

    def _delta_projections(self, prefix: str, mixer: GatedDelta) -> list[Linear]:
        """The projections are stored each by itself, or in two tensors that are ordered by key head."""
        keys, values, heads = mixer.key_heads * mixer.key_size, mixer.value_heads * mixer.value_size, mixer.value_heads

        def projection(name: str, outputs: int) -> Linear:
            return self._stored.linear(f"{prefix}.in_proj_{name}", outputs, self._hidden)

        if f"{prefix}.in_proj_qkvz.weight" in self._stored:
            sizes = [keys, keys, values, values]
            *parts, gate = split(projection("qkvz", sum(sizes)), sizes, mixer.key_heads)
            qkv = join(parts)
        else:
            qkv, gate = projection("qkv", mixer.channels), projection("z", values)
        if f"{prefix}.in_proj_ba.weight" in self._stored:
            return [qkv, gate, *split(projection("ba", 2 * heads), [heads, heads], mixer.key_heads)]
        return [qkv, gate, projection("b", heads), projection("a", heads)]

    def _branches(self, prefix: str, branches: tuple[Branch, ...]) -> list[BranchTensors]:
        mlps = self._family.mlps_of(self._settings)
        norms = {name: self._gains(f"{prefix}.{name}") for name in {mlp.input_norm for mlp in mlps}}
        return [
            BranchTensors(
                input_norm=norms[mlp.input_norm],
                experts=self._experts(f"{prefix}.{mlp.module}", mlp, branch),
                router=self._router(f"{prefix}.{mlp.router}", branch, norms[mlp.input_norm]) if mlp.router else None,
                output_norm=self._gains(f"{prefix}.{mlp.output_norm}") if mlp.output_norm and len(mlps) > 1 else None,
            )
            for mlp, branch in zip(mlps, branches, strict=True)
        ]

    def _router(self, prefix: str, branch: Branch, input_norm: torch.Tensor) -> RouterTensors:
        scores = self._stored.linear(prefix, branch.experts, self._hidden, self._mlp_bias)
        if not self._family.scaled_router:
            return RouterTensors(input_norm, scores)
        norm = self._stored.floats(f"{prefix}.scale", self._hidden) / math.sqrt(self._hidden)
        return RouterTensors(norm, scores, self._stored.floats(f"{prefix}.per_expert_scale", branch.experts))

    def _experts(self, prefix: str, mlp: Mlp, branch: Branch) -> list[Expert]:
        if not mlp.is_mixture:
            return [self._expert(prefix, branch.size)]
        interleaved = self._family.interleaved_experts
        self._stored.unstack(prefix, "gate_up_proj", branch.experts, 2 * branch.size, self._hidden, interleaved)
        self._stored.unstack(prefix, "down_proj", branch.experts, self._hidden, branch.size, interleaved)
        return [self._expert(f"{prefix}.{index}", branch.size) for index in range(branch.experts)]

    def _expert(self, prefix: str, size: int) -> Expert:
        groups = size if self._family.interleaved_experts else 1
        gate, up = self._joined(prefix, "gate_up_proj", {"gate_proj": size, "up_proj": size}, self._mlp_bias, groups)
        return Expert(gate, up, self._stored.linear(f"{prefix}.down_proj", self._hidden, size, self._mlp_bias))

    def _layer_inputs(self) -> list[LayerInputTensors]:
        """An input is the sum of an embedding and a projection, divided by the root of 2."""
        stored, size, layers = self._stored, self._arch.layer_input_size, len(self._arch.layers)
        projections = split(stored.linear("per_layer_model_projection", layers * size, self._hidden), [size] * layers)
        projection_norm = self._gains("per_layer_projection_norm", size) / math.sqrt(2)
        return [
            LayerInputTensors(
                projection=projection,
                projection_scale=self._hidden**-0.5,
                projection_norm=projection_norm,
                gate=stored.linear(f"layers.{index}.per_layer_input_gate", size, self._hidden),
                down=stored.linear(f"layers.{index}.per_layer_projection", self._hidden, size),
                update_norm=self._gains(f"layers.{index}.post_per_layer_input_norm"),
            )
            for index, projection in enumerate(projections)
        ]

    def _layer_embeddings(self) -> LayerEmbeddings:
        """The embeddings are scaled by the root of their size, and then divided like the rest of an input."""
        arch, size = self._arch, self._arch.layer_input_size
        table = self._stored.take(LAYER_EMBEDDINGS, arch.vocab_size, len(arch.layers) * size)
        return LayerEmbeddings(table, math.sqrt(size / 2))

    def _joined(
        self, prefix: str, joint_name: str, outputs: dict[str, int], biased: bool, groups: int = 1
    ) -> list[Linear]:
        stored, sizes = self._stored, list(outputs.values())
        if f"{prefix}.{joint_name}.weight" in stored:
            return split(stored.linear(f"{prefix}.{joint_name}", sum(sizes), self._hidden, biased), sizes, groups)
        return [stored.linear(f"{prefix}.{name}", size, self._hidden, biased) for name, size in outputs.items()]

    def _gains(self, norm: str, size: int | None = None) -> torch.Tensor:
        return self._stored.floats(f"{norm}.weight", size or self._hidden) + self._family.gain_offset
