"""A cache of Transformers in two parts, which nothing changes once they are made.

The KV of full attention serves every shorter text too, so a sequence needs only its latest. All else is a *snapshot*:
recurrent states, the tails of convolutions and the KV of sliding windows. It serves one length, or a few if the cache
was recording its past. Layers are told apart by their class in the cache, and never by the model's family.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers.cache_utils import DynamicLayer

_KV = ("keys", "values")  # A layer replaces these two tensors as it grows. It may change any other in place.
_MOST_WASTE = 1.25  # A view is copied if the memory that it holds on to is more than this many times its own.
_HOLLOW = torch.empty(())

Change = Callable[[str, torch.Tensor], torch.Tensor]  # It also gets the name of the layer's attribute.


@dataclass(frozen=True, eq=False)
class Kv:
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]]  # Each tensor is [1, head, position, value].
    size: int  # in bytes


@dataclass(frozen=True, eq=False)
class Snapshot:
    cache: Any  # Its layers of full attention keep the shape of their KV, and no values.
    length: int  # the tokens that have gone through it
    first: int  # It can go back to each length from `first` to `last`.
    last: int
    size: int  # in bytes

    def resume(self, kv: Kv, length: int) -> Any:
        """A cache of that many tokens, for a model to go on with."""
        cache = self._back_at(length)
        if self.size:
            cache = changed(cache, lambda name, tensor: tensor if name in _KV else tensor.clone())
        for index, (keys, values) in kv.layers.items():
            cache.layers[index].keys, cache.layers[index].values = keys[..., :length, :], values[..., :length, :]
        return cache

    def only_at(self, length: int) -> Self:
        """The snapshot for that length alone, which frees what the other lengths took."""
        if not self.size or self.first == self.length:
            return self
        return self._narrowed(length)

    def _narrowed(self, length: int) -> Self:
        cache = changed(self._back_at(length), lambda _, tensor: _without_waste(tensor))
        return replace(self, cache=cache, length=length, first=length, last=length, size=_size(_tensors(cache)))

    def _back_at(self, length: int) -> Any:
        """A cache of that length. It shares this snapshot's tensors, but for the counters, which `crop` changes."""
        cache = changed(self.cache, lambda _, tensor: tensor if tensor.ndim else tensor.clone())
        for layer in cache.layers:
            if getattr(layer, "record_past", False):
                layer.crop(length - self.length)
        return cache


def take_apart(cache: Any, length: int, first: int, last: int) -> tuple[Kv, Snapshot]:
    """Uses up a cache of `length` tokens. One that holds only full attention can go back to any length."""
    layers = {}
    for index, layer in enumerate(cache.layers):
        if _is_full_attention(layer):
            layers[index] = layer.keys, layer.values
            layer.keys, layer.values = _HOLLOW.expand(layer.keys.shape), _HOLLOW.expand(layer.values.shape)
    kv = Kv(layers, _size(tensor for pair in layers.values() for tensor in pair))
    size = _size(_tensors(cache))
    snapshot = Snapshot(cache, length, first if size else 0, last, size)
    if size and first == last:
        snapshot = snapshot._narrowed(last)
    return kv, snapshot


def changed(cache: Any, change: Change) -> Any:
    cache = copy.copy(cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in cache.layers:
        vars(layer).update({name: _mapped(name, value, change) for name, value in vars(layer).items()})
    return cache


def _is_full_attention(layer: Any) -> bool:
    """A layer that reads another's KV may have an empty cache of its own, which does not count."""
    return isinstance(layer, DynamicLayer) and not layer.is_sliding and layer.keys is not None


def _mapped(name: str, value: Any, change: Change) -> Any:
    if isinstance(value, torch.Tensor):
        return change(name, value)
    if isinstance(value, list | tuple):
        return type(value)(_mapped(name, each, change) for each in value)
    if isinstance(value, dict):
        mapped = value.copy()  # A copy keeps the factory of a defaultdict.
        mapped.update({key: _mapped(name, each, change) for key, each in value.items()})
        return mapped
    return value


def _tensors(cache: Any) -> Iterator[torch.Tensor]:
    values = [value for layer in cache.layers for value in vars(layer).values()]
    while values:
        value = values.pop()
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value


def _size(tensors: Iterable[torch.Tensor]) -> int:
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    storages.pop(_HOLLOW.data_ptr(), None)
    return sum(storages.values())


def _without_waste(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.untyped_storage().nbytes() > _MOST_WASTE * tensor.nbytes else tensor
