"""A layer on a GPU: a mixer of any kind, and then one dense MLP."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from triton_ssd.engines.native import layers
from triton_ssd.engines.native.cuda.attention import AttentionMixer
from triton_ssd.engines.native.cuda.delta import DeltaMixer
from triton_ssd.engines.native.cuda.layout import DeviceLayout
from triton_ssd.engines.native.cuda.mixer import Mixer, Resources
from triton_ssd.engines.native.cuda.rowwise import Update, add_and_norm, gate
from triton_ssd.engines.native.cuda.weights import check_implemented, unimplemented
from triton_ssd.engines.native.tensors import LayerTensors

_MIXERS: dict[type, Callable[[Any, Any, Resources], Mixer]] = {
    layers.Attention: AttentionMixer,
    layers.GatedDelta: DeltaMixer,
}


class Layer:
    def __init__(
        self, sizes: layers.Layer, tensors: LayerTensors, activation: layers.Activation, resources: Resources
    ) -> None:
        check_implemented(sizes, "mixer", "branches")
        check_implemented(tensors, "mixer_norm", "mixer", "branches", "mixer_update_norm", "branches_update_norm")
        if [len(branch.experts) for branch in tensors.branches] != [1]:
            raise unimplemented("experts")
        if activation != layers.Activation(activation.linear, activation.cubic):
            raise unimplemented("activation")
        (branch,), loader = tensors.branches, resources.loader
        check_implemented(branch, "input_norm", "experts")
        (mlp,) = branch.experts
        self.mixer = _MIXERS[type(sizes.mixer)](sizes.mixer, tensors.mixer, resources)
        self._mixer_norm, self._mlp_norm = loader.floats(tensors.mixer_norm), loader.floats(branch.input_norm)
        self._mixer_update_norm = loader.optional(tensors.mixer_update_norm)
        self._mlp_update_norm = loader.optional(tensors.branches_update_norm)
        self._gate_up, self._down = loader.linear(mlp.gate, mlp.up), loader.linear(mlp.down)
        self._activation, self._epsilon = activation, resources.epsilon

    def __call__(self, plan: DeviceLayout, hidden: torch.Tensor, update: Update, normed: torch.Tensor) -> Update:
        """A norm adds the update before it to `hidden`. So this takes the previous layer's last, and leaves its own."""
        add_and_norm(hidden, update, self._mixer_norm, self._epsilon, normed)
        update = Update(self.mixer(plan, normed), self._mixer_update_norm)
        add_and_norm(hidden, update, self._mlp_norm, self._epsilon, normed)
        gated = gate(functional.linear(normed, *self._gate_up), self._activation)
        return Update(functional.linear(gated, *self._down), self._mlp_update_norm)
