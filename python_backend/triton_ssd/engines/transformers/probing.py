"""Tries a loaded model on a dozen tokens, to find the fastest way of using its cache that gives the right logits.

No config says these things. Some models start a pass of several tokens from an empty state, whatever the cache holds.
Some ignore that they should record their past, and some, such as RecurrentGemma, keep a state in their own modules.
"""

from typing import Any

import numpy as np
import torch

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.transformers.model import cannot_roll_back
from triton_ssd.engines.transformers.passes import METHODS, Passes
from triton_ssd.engines.transformers.snapshots import changed, take_apart
from triton_ssd.errors import StartupError
from triton_ssd.sampling.sampler import Logits

_TEXT, _OTHER_TEXT = [*range(4, 16)], [4, *range(16, 27)]
_PREFIX, _ACCEPTED, _REJECTED = 2, 8, 2  # The second pass ends with rejected tokens, if it can take them back.
_STATES = ("recurrent_states", "conv_states")  # attributes of a cache's layer
_LOUD = 100.0  # A state of such values drowns what the model's own inputs add, in any dtype.
# How far a row may be from that of a pass without a cache, relative to its norm. Rounding in 16 bits, or of quantized
# activations, is large enough to hide a lost state. So the checks for one compare passes of the same shape.
_FLOAT32_ERROR, _ROUGH_ERROR = 0.01, 0.25


@torch.inference_mode()
def probe(model: Any, is_plain: bool, checkpoint: Checkpoint) -> Passes:
    expected, other = Passes(model, is_plain, METHODS[0]).run(None, 0, [_TEXT, _OTHER_TEXT], len(_TEXT))
    if _differ(model, other[0], expected[0]):  # The logits would depend on the proposal.
        raise StartupError(
            f"{checkpoint.name} ({model.config.model_type}) lets a token attend to later ones.",
            "Choose a decoder-only model with causal attention.",
        )
    allowed = _FLOAT32_ERROR if model.dtype == torch.float32 and not checkpoint.quantization else _ROUGH_ERROR
    for method in METHODS:
        passes = Passes(model, is_plain, method)
        try:
            fault = _fault(passes, expected, allowed)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Each model fails in its own way, and may work with the next method.
            fault = f"it fails on that cache with {type(error).__name__}: {' '.join(str(error).split()):.200}"
        if not fault:
            return passes
    raise cannot_roll_back(checkpoint, fault)


def _fault(passes: Passes, expected: Logits, allowed: float) -> str:
    model, undoes = passes.model, passes.method.undoes
    proposed = _TEXT[_PREFIX:_ACCEPTED] + (_OTHER_TEXT[-_REJECTED:] if undoes else [])
    end = _PREFIX + len(proposed)

    def run(cache: Any, start: int, tokens: list[int], undoable: int = 0) -> Logits:
        logits: Logits = passes.run_in_spans(cache, start, [tokens], undoable)[0]
        return logits

    def go_on(cache: Any) -> Logits:
        return run(cache, _PREFIX, proposed, undoable=end - _ACCEPTED)[: _ACCEPTED - _PREFIX]

    cache = passes.new_cache()
    run(cache, 0, _TEXT[:_PREFIX])
    kv, prefix = take_apart(cache, _PREFIX, _PREFIX, _PREFIX)
    cache = prefix.resume(kv, _PREFIX)
    second = go_on(cache)
    if undoes and not _has_recorded(cache, _REJECTED):
        return "it does not record its past states"
    longer_kv, longer = take_apart(cache, end, _ACCEPTED, end)
    cache, round_ = longer.resume(longer_kv, _ACCEPTED), _TEXT[_ACCEPTED + 1 :]
    single = run(cache, _ACCEPTED, [_TEXT[_ACCEPTED]])  # A lone token and a round each take their own code.
    third = np.concatenate([single, run(cache, _ACCEPTED + 1, round_, undoable=len(round_) - 1)])

    run(passes.new_cache(), 0, _OTHER_TEXT)
    if _differ(model, go_on(prefix.resume(kv, _PREFIX))[0], second[0]):
        return "it keeps a state outside its cache, which all requests would share"
    for state in _STATES:
        if passes.method.widest != 1 and _holds(prefix.cache, state):
            loud = _with_loud(state, prefix.resume(kv, _PREFIX))
            if not _differ(model, go_on(loud)[0], second[0]):
                return "a pass of several tokens ignores its state"
    for logits, exact in ((second, expected[_PREFIX:_ACCEPTED]), (third, expected[_ACCEPTED:])):
        if np.median(_errors(logits, exact)) > allowed:  # Rounding may send a single row to other experts.
            return "its logits with a cache differ from those without"
    return ""


def _holds(cache: Any, state: str) -> bool:
    return any(tensor is not None for layer in cache.layers for tensor in getattr(layer, state, {}).values())


def _has_recorded(cache: Any, rows: int) -> bool:
    return all(
        len(layer.recurrent_states_history[index]) >= rows
        for layer in cache.layers
        for index, state in getattr(layer, "recurrent_states", {}).items()
        if state is not None
    )


def _with_loud(state: str, cache: Any) -> Any:
    generator = torch.Generator().manual_seed(0)

    def loud(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name != state or not tensor.is_floating_point():  # Some tails hold the ids of tokens.
            return tensor
        return (_LOUD * torch.randn(tensor.shape, generator=generator)).to(tensor)

    return changed(cache, loud)


def _differ(model: Any, row: Logits, other: Logits) -> bool:
    """Compares passes of the same shape, which round alike except for the order of some sums on a GPU."""
    rounding = max(1e-3, 8 * torch.finfo(model.dtype).eps)
    overflowed = np.isnan(row).any() != np.isnan(other).any()
    return bool(overflowed or _errors(row, other) > rounding)


def _errors(logits: Logits, exact: Logits) -> Any:
    """The error of each row, relative to its norm. A model may give some tokens a logit of minus infinity."""
    logits, exact = (np.where(np.isneginf(exact), 0, each).astype(np.float64) for each in (logits, exact))
    return np.linalg.norm(logits - exact, axis=-1) / np.maximum(np.linalg.norm(exact, axis=-1), 1e-30)
