"""A checkpoint's tensors under one set of names, with its adapter merged. Each must be taken, in a known shape."""

import re
from collections.abc import Mapping, Sequence

import torch

from triton_ssd.checkpoints.adapter import Adapter
from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, unaccounted
from triton_ssd.checkpoints.tensors.deferred import blocks, concatenated, split_rows, transposed
from triton_ssd.checkpoints.tensors.lora import merge_adapter
from triton_ssd.engines.native.tensors import Linear
from triton_ssd.errors import StartupError

EMBEDDINGS, HEAD, LAYER_EMBEDDINGS = "embed_tokens.weight", "lm_head.weight", "embed_tokens_per_layer.weight"

_NESTING = re.compile(r"^((language_)?model\.)+")
_UNUSED = re.compile(
    r"^(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio)\."
    r"|^mtp\."  # a head that predicts further tokens
    r"|rotary_emb\.inv_freq$"  # It follows from the config.
    r"|\.(kv|[qkv])_(scale|zero_point)$"  # for a KV store of 8 bits
)
# Families, and releases of Transformers, have their own names for the same parts. These apply in their order.
_SYNONYMS = {
    ".block_sparse_moe.": ".mlp.",
    ".mlp.gate.": ".mlp.router.",
    ".router.layer.": ".router.",
    ".router.proj.": ".router.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".input_linear.": ".gate_up_proj.",
    ".output_linear.": ".down_proj.",
}


class Inventory:
    def __init__(
        self, model: str, stored: Mapping[str, torch.Tensor], is_tied: bool, adapter: Adapter | None = None
    ) -> None:
        base, changes = _text_part(stored, is_tied), {}
        if adapter and {EMBEDDINGS, HEAD} <= base.keys():
            changes = merge_adapter(adapter, base, EMBEDDINGS, HEAD, transposed={LAYER_EMBEDDINGS})
        self._model = model
        self._left = {_usual_name(name): tensor for name, tensor in (base | changes).items()}
        self._added = set(map(_usual_name, changes.keys() - base.keys()))  # biases that only the adapter has

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor, which is not read from its file yet."""
        tensor = self._left.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "none" if tensor is None else list(tensor.shape)
            cause = f"{self._model} needs a tensor {name} of shape {list(shape)}, but has {found}."
            raise StartupError(cause, DOWNLOAD_AGAIN)
        return tensor

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """A copy, so that its file does not stay mapped."""
        return self.take(name, *shape).to(torch.float32, copy=True)

    def linear(self, module: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        bias = f"{module}.bias"
        biased = biased or bias in self._added
        if not biased and bias in self._left and not self._left[bias].any():
            del self._left[bias]  # AutoGPTQ gave every projection one, of zeros.
        weight = self.take(f"{module}.weight", outputs, inputs)
        return Linear(weight, self.floats(bias, outputs) if biased else None)

    def unstack(self, experts: str, name: str, count: int, outputs: int, inputs: int, is_transposed: bool) -> None:
        """Where one tensor holds that projection of all experts, gives each expert its own."""
        stacks = {}
        if (stack := f"{experts}.{name}") in self._left:
            weights = self.take(stack, count, *((inputs, outputs) if is_transposed else (outputs, inputs)))
            stacks["weight"] = [transposed(weights[each]) if is_transposed else weights[each] for each in range(count)]
        if f"{stack}_bias" in self._left:
            stacks["bias"] = list(self.floats(f"{stack}_bias", count, outputs))
        for part, tensors in stacks.items():
            self._left |= {f"{experts}.{index}.{name}.{part}": tensor for index, tensor in enumerate(tensors)}

    def discard(self, *modules: str) -> None:
        for module in modules:
            self._left.pop(f"{module}.weight", None)
            self._left.pop(f"{module}.bias", None)

    def check_all_taken(self) -> None:
        if self._left:
            raise unaccounted(self._model, next(iter(self._left)))


def split(joint: Linear, sizes: Sequence[int], groups: int = 1) -> list[Linear]:
    """The projections with so many outputs that are stored as one. See `split_rows`."""
    weights = split_rows(joint.weight, sizes, groups)
    biases = [None] * len(sizes) if joint.bias is None else split_rows(joint.bias, sizes, groups)
    return list(map(Linear, weights, biases))


def join(parts: Sequence[Linear]) -> Linear:
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(concatenated([part.weight for part in parts]), torch.cat(biases) if biases else None)


def _text_part(stored: Mapping[str, torch.Tensor], is_tied: bool) -> dict[str, torch.Tensor]:
    """A tied pair may be stored under either name. If both are stored and differ, it is not tied after all."""
    named = ((_NESTING.sub("", name), tensor) for name, tensor in stored.items())
    tensors = {name: tensor for name, tensor in named if not _UNUSED.search(name)}
    pair = [tensors[name] for name in (EMBEDDINGS, HEAD) if name in tensors]
    if is_tied and pair and (len(pair) == 1 or _are_equal(*pair)):
        tensors[EMBEDDINGS] = tensors[HEAD] = pair[0]
    return tensors


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and all(map(torch.equal, blocks(left), blocks(right)))


def _usual_name(name: str) -> str:
    for other, usual in _SYNONYMS.items():
        name = name.replace(other, usual)
    return name
