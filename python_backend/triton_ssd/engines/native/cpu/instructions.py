"""The instruction sets, each with its way to multiply unsigned activation bytes by signed weight bytes.

Each is a type of its own, so Numba compiles only the code of the one that is passed to a kernel.
`emit_dot` adds to a register of int32 sums, one lane for each output. It gets registers of weights
([output][4 inputs]) and as many of activations (the same 4 inputs, repeated for every output).
`emit_scaled_dot` is for weights of four bits, and multiplies their sum by each lane's scale.
"""

from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from triton_ssd.engines.native.cpu.vectors import call_llvm, emit_shuffle

_BYTES, _WORDS = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)


class Avx2(NamedTuple):
    """AVX2 sums byte products in 16 bits, and widening those sums costs as much as making them.

    So a 16-bit lane takes a *run* of four products first: inputs i, i + 1, i + 4 and i + 5. That cannot overflow,
    because activations keep to 143 levels (7.2 bits), and the weights are scaled so that neither the positive nor
    the negative ones of a run pass `run_limit`: 143 * 229 < 2^15. That split of the 15 bits gives the least error.
    Runs of eight are a tenth faster, but coarsen the weights enough to raise the KL divergence by a third.
    With weights of four bits a run is eight products, and the widening applies their scale for nothing.
    """

    lanes: int = 8
    block: int = 8  # the outputs of a quantized tile, in whole registers
    float_rows: int = 6  # of a tile of floats: their sums take 12 of the 16 registers
    zero: int = 72  # the byte that stands for an activation of 0
    run_limit: int = 229
    # In cache lines, for few rows. On Zen 3, every other line makes such a pass 1.8 times slower.
    prefetch_step: int = 1

    def emit_dot(self, builder: Any, activations: list[Any], sums: Any, weights: list[Any]) -> Any:
        for first in range(0, len(weights), 2):
            run = slice(first, first + 2)
            sums = builder.add(sums, _emit_run(builder, activations[run], weights[run], _WORDS([1] * 16)))
        return sums

    def emit_scaled_dot(self, builder: Any, activations: list[Any], sums: Any, weights: list[Any], scales: Any) -> Any:
        in_both_halves = emit_shuffle(builder, builder.bitcast(scales, _WORDS), [lane & ~1 for lane in range(16)])
        return builder.add(sums, _emit_run(builder, activations, weights, in_both_halves))

    def emit_barrier(self, builder: Any, sums: Any) -> Any:
        """No instruction, but nothing moves across it. LLVM would start all loads first, and run out of registers."""
        return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=x,0,~{memory}", [sums], side_effect=True)


def _emit_run(builder: Any, activations: list[Any], weights: list[Any], factors: Any) -> Any:
    pairs = (
        call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", _WORDS, *(builder.bitcast(each, _BYTES) for each in both))
        for both in zip(activations, weights, strict=True)
    )
    return call_llvm(builder, "llvm.x86.avx2.pmadd.wd", weights[0].type, reduce(builder.add, pairs), factors)


class Avx512Vnni(NamedTuple):
    """One instruction adds four byte products to a 32-bit lane, so nothing needs limiting."""

    lanes: int = 16
    block: int = 32  # With one register, loading the activations would take longer than multiplying them.
    float_rows: int = 8
    zero: int = 128
    run_limit: int = 2048  # out of reach
    prefetch_step: int = 2  # More help than every other line hurts.

    def emit_dot(self, builder: Any, activations: list[Any], sums: Any, weights: list[Any]) -> Any:
        for activation, weight in zip(activations, weights, strict=True):
            sums = call_llvm(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, activation, weight)
        return sums

    def emit_scaled_dot(self, builder: Any, activations: list[Any], sums: Any, weights: list[Any], scales: Any) -> Any:
        return builder.add(sums, builder.mul(self.emit_dot(builder, activations, sums.type(None), weights), scales))

    def emit_barrier(self, builder: Any, sums: Any) -> Any:
        """There are registers enough."""
        return sums


InstructionSet = Avx2 | Avx512Vnni

INSTRUCTION_SETS: dict[str, InstructionSet] = {"avx512-vnni": Avx512Vnni(), "avx2": Avx2()}
