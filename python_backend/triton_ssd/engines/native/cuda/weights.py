"""Brings weights to their device in floating point, with the projections of one input joined. Gains are float32."""

from dataclasses import fields
from typing import Any, NamedTuple

import torch

from triton_ssd.checkpoints.tensors.deferred import blocks
from triton_ssd.engines.native.tensors import Linear
from triton_ssd.errors import StartupError


class Loader(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def matrix(self, *parts: torch.Tensor) -> torch.Tensor:
        joined = torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        first = 0
        for block in (block for part in parts for block in blocks(part)):
            joined[first : first + len(block)] = block
            first += len(block)
        return joined

    def linear(self, *linears: Linear) -> Linear:
        biases = [torch.zeros(len(weight)) if bias is None else bias for weight, bias in linears]
        biased = any(linear.bias is not None for linear in linears)
        return Linear(self.matrix(*(linear.weight for linear in linears)), self.matrix(*biases) if biased else None)

    def floats(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device, torch.float32).contiguous()

    def optional(self, values: torch.Tensor | None) -> torch.Tensor | None:
        return None if values is None else self.floats(values)


def check_implemented(part: Any, *implemented: str) -> None:
    """Every other field of this dataclass must have its default, so a new one is refused until a kernel has it."""
    for field in fields(part):
        value = getattr(part, field.name)
        if field.name not in implemented and (isinstance(value, torch.Tensor) or value != field.default):
            raise unimplemented(f"{type(part).__name__}.{field.name}")


def unimplemented(feature: str) -> StartupError:
    return StartupError(
        f"The native engine has no GPU kernel for this model's {feature}.",
        "Run the model on a CPU, or with the transformers engine.",
    )
