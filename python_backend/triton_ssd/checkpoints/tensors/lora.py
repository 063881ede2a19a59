"""Merges a LoRA adapter into a model's tensors, so that they compute what PEFT computes with the two apart.

That differs from PEFT's own merge where the head is tied: an update of the embeddings alone must not reach the head.
"""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file

from triton_ssd.checkpoints.adapter import Adapter, Role
from triton_ssd.checkpoints.tensors.deferred import Deferred

# Releases and classes of Transformers nest the same decoder in different ways.
_NESTING = re.compile(r"\b(model|language_model|transformer)\.")
_OTHER_MODALITY = re.compile(r"(^|\.)(vision|visual|audio|multi_modal|embed_vision|embed_audio)")

_Factors = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _Update:
    module: str = ""  # as the adapter names it
    tensors: dict[Role, torch.Tensor] = field(default_factory=dict)


def merge_adapter(
    adapter: Adapter, base: Mapping[str, torch.Tensor], embeddings: str, head: str, transposed: Container[str] = ()
) -> dict[str, torch.Tensor]:
    """The tensors that change, and any biases that the adapter adds. A tied head is the very tensor of the embeddings.

    The weights that are `transposed` are stored as [input, output].
    """
    return _Merger(adapter, base, embeddings, head, transposed).changes()


class _Merger:
    def __init__(
        self, adapter: Adapter, base: Mapping[str, torch.Tensor], embeddings: str, head: str, transposed: Container[str]
    ) -> None:
        self._adapter, self._base, self._transposed = adapter, base, transposed
        self._embeddings, self._head = embeddings, head
        self._tied = base[embeddings] is base[head]
        self._vocab_size = adapter.vocab_size(len(base[embeddings]))
        self._vocab_tensors = {embeddings, head, _bias_of(head)} & base.keys()
        self._updates = _read_updates(adapter, base)
        if self._tied:
            self._share_tied()

    def changes(self) -> dict[str, torch.Tensor]:
        for name in self._base:
            if self._adapter.saves(name.rpartition(".")[0]) and Role.COPY not in self._updates[name].tensors:
                raise self._adapter.refusal(f"modules_to_save covers {name}, which it lacks")
        names = {name for name, update in self._updates.items() if update.tensors}
        if self._vocab_size != len(self._base[self._embeddings]):
            names |= self._vocab_tensors
        return {name: self._merged(name, self._updates[name]) for name in sorted(names)}

    def _share_tied(self) -> None:
        """Give the embeddings and the head what the adapter stores once for both."""
        embeddings, head = self._updates[self._embeddings], self._updates[self._head]
        for source, other in ((embeddings, head), (head, embeddings)):
            if Role.ORIGINAL in source.tensors:
                other.tensors.setdefault(Role.ORIGINAL, source.tensors[Role.ORIGINAL])
        if Role.COPY in embeddings.tensors and self._adapter.options.get("ensure_weight_tying"):
            head.tensors[Role.COPY] = embeddings.tensors[Role.COPY]
        if Role.TOKENS in embeddings.tensors and Role.TOKENS not in head.tensors:
            head.module, head.tensors[Role.TOKENS] = embeddings.module, embeddings.tensors[Role.TOKENS]

    def _merged(self, name: str, update: _Update) -> torch.Tensor:
        tensors, tensor = update.tensors, self._base_tensor(name, update)
        if Role.TOKENS in tensors:
            tokens = torch.tensor(self._adapter.trained_tokens(update.module), dtype=torch.long)
            self._check("trainable_token_indices", update, Role.TOKENS, len(tokens), *tensor.shape[1:])
            tensor = tensor.float().index_copy(0, tokens, tensors[Role.TOKENS].float())
        if not tensors.keys() & {Role.A, Role.B, Role.MAGNITUDE}:
            return tensor
        if name.endswith(".bias"):
            self._check("lora_bias", update, Role.B, len(tensor))
            return tensor.float() + self._adapter.scale(update.module) * tensors[Role.B].float()
        transposed = name == self._embeddings or name in self._transposed
        self._check_factors(name, update, tensor.shape[::-1] if transposed else tensor.shape)
        scale = self._adapter.scale(update.module)
        initialise = _INITIAL_FACTORS.get(self._initialisation(update))
        initial = initialise(tensor.float(), len(tensors[Role.A]), scale) if initialise else None
        merged = partial(_add_factors, tensor, transposed, tensors, scale, initial)
        return Deferred.of(tensor.shape, torch.float32, lambda rows: merged()[rows], block_rows=len(tensor))

    def _base_tensor(self, name: str, update: _Update) -> torch.Tensor:
        if name not in self._base:
            return torch.zeros(len(self._base[name.removesuffix("bias") + "weight"]))
        tensor = self._base[name]
        rows = (self._vocab_size,) if name in self._vocab_tensors else tensor.shape[:1]
        for role in (Role.COPY, Role.ORIGINAL):
            if role in update.tensors:
                self._check("the base", update, role, *rows, *tensor.shape[1:])
                return update.tensors[role]
        if rows == tensor.shape[:1]:
            return tensor
        # Transformers gives an added token the mean of the others.
        mean = tensor.mean(dim=0, dtype=torch.float32).to(tensor.dtype)
        return torch.cat([tensor[: rows[0]], mean.expand(max(0, rows[0] - len(tensor)), *mean.shape)])

    def _check_factors(self, name: str, update: _Update, shape: tuple[int, ...]) -> None:
        adapter, module, rank = self._adapter, update.module, self._adapter.rank(update.module)
        by_tying = name in self._vocab_tensors and adapter.options.get("ensure_weight_tying")
        if len(shape) != 2:
            raise adapter.refusal(f"target_modules covers {module}, which is no matrix")
        if not (adapter.targets(module) or by_tying):
            raise adapter.refusal(f"it adapts {module}, against target_modules, exclude_modules or layers_to_transform")
        self._check("r, rank_pattern and the base", update, Role.A, rank, shape[1])
        self._check("r, rank_pattern and the base", update, Role.B, shape[0], rank)
        if adapter.options.get("use_dora"):
            self._check("use_dora", update, Role.MAGNITUDE, shape[0])
        elif Role.MAGNITUDE in update.tensors:
            raise adapter.refusal(f"it has a magnitude for {module}, without use_dora")
        if name == self._head and self._tied and self._initialisation(update) in _INITIAL_FACTORS:
            raise adapter.refusal("init_lora_weights changed a tied head, which it lacks")

    def _check(self, cause: str, update: _Update, role: Role, *shape: int) -> None:
        found = list(update.tensors[role].shape) if role in update.tensors else "none"
        if found != list(shape):
            reason = f"by {cause}, {update.module} needs a {role} of shape {list(shape)}, but has {found}"
            raise self._adapter.refusal(reason)

    def _initialisation(self, update: _Update) -> str:
        """The initialisation to repeat on the base's weight. A weight that the adapter stores has had it already."""
        return "" if Role.ORIGINAL in update.tensors else str(self._adapter.options.get("init_lora_weights")).lower()


def _add_factors(
    stored: torch.Tensor, transposed: bool, tensors: dict[Role, torch.Tensor], scale: float, initial: _Factors | None
) -> torch.Tensor:
    """Adds B @ A in float32, since much of an update is below the last bit of a 16-bit weight."""
    weight = stored.to(torch.float32, copy=True)
    if initial:
        weight.addmm_(*initial, alpha=-1)
    by_output = weight.T if transposed else weight
    by_output.addmm_(tensors[Role.B].float(), tensors[Role.A].float(), alpha=scale)
    if Role.MAGNITUDE in tensors:
        by_output *= (tensors[Role.MAGNITUDE].float() / by_output.norm(dim=1))[:, None]
    return weight


def _read_updates(adapter: Adapter, base: Mapping[str, torch.Tensor]) -> defaultdict[str, _Update]:
    if not adapter.shapes:
        raise adapter.refusal(f"{adapter.file.name} is empty")
    safe = adapter.file.suffix == ".safetensors"
    stored = load_file(adapter.file) if safe else torch.load(adapter.file, "cpu", weights_only=True)
    names = {_NESTING.sub("", name): name for name in base}
    updates: defaultdict[str, _Update] = defaultdict(_Update)
    for key, tensor in stored.items():
        module, parameter, role = adapter.parse_key(key)
        name = names.get(_NESTING.sub("", f"{module}.{parameter}"))
        if (role, parameter) == (Role.B, "bias") and (weight := names.get(_NESTING.sub("", f"{module}.weight"))):
            name = _bias_of(weight)
        if name:
            updates[name].module, updates[name].tensors[role] = module, tensor.detach()
        elif not _OTHER_MODALITY.search(module):
            raise adapter.refusal(f"its tensor {key} belongs to nothing in the base")
    return updates


def _bias_of(weight: str) -> str:
    return f"{weight.removesuffix('weight')}bias"


def _pissa(weight: torch.Tensor, rank: int, scale: float) -> _Factors:
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank].clone()


def _olora(weight: torch.Tensor, rank: int, scale: float) -> _Factors:
    orthogonal, triangular = torch.linalg.qr(weight)
    return orthogonal[:, :rank] * scale, triangular[:rank].clone()


# These initialisations moved the product of two factors from the base's weight into the adapter, before the training.
# Finding them again decomposes each adapted weight, which takes minutes on a large model.
_INITIAL_FACTORS = {"pissa": _pissa, "olora": _olora}
