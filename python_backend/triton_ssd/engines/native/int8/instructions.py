"""The instruction sets, each with its way to multiply unsigned activation bytes by signed weight bytes.

Each is a type of its own, so Numba compiles only the code of the one that is passed to a kernel.
`emit_dot` adds 16 inputs to a register of int32 sums, one lane for each output. It gets four registers of
weights ([output][4 inputs]) and four of activations (the same 4 inputs, repeated for every output).
"""

from typing import Any, NamedTuple

from llvmlite import ir

from triton_ssd.engines.native.int8.vectors import call_llvm


def _integers(bits: int, lanes: int) -> Any:
    return ir.VectorType(ir.IntType(bits), lanes)


class Avx2(NamedTuple):
    """AVX2 sums byte products in 16 bits, and widening those sums costs as much as making them.

    So a 16-bit lane takes a *run* of four products first: inputs i, i + 1, i + 4 and i + 5. That cannot overflow,
    because activations keep to 143 levels (7.2 bits), and the weights are scaled so that neither the positive nor
    the negative ones of a run pass `run_limit`: 143 * 229 < 2^15. That split of the 15 bits gives the least error.
    Runs of eight are a tenth faster, but coarsen the weights enough to raise the KL divergence by a third.
    """

    lanes: int = 8
    block: int = 8  # the outputs of a tile, in whole registers
    zero: int = 72  # the byte that stands for an activation of 0
    run_limit: int = 229
    # In cache lines, for few rows. On Zen 3, every other line makes such a pass 1.8 times slower.
    prefetch_step: int = 1

    @staticmethod
    def emit_dot(builder: Any, sums: Any, activations: list[Any], weights: list[Any]) -> Any:
        as_bytes, as_words = _integers(8, 32), _integers(16, 16)
        pairs = [
            call_llvm(
                builder,
                "llvm.x86.avx2.pmadd.ub.sw",
                as_words,
                builder.bitcast(activation, as_bytes),
                builder.bitcast(weight, as_bytes),
            )
            for activation, weight in zip(activations, weights, strict=True)
        ]
        for run in (builder.add(*pairs[:2]), builder.add(*pairs[2:])):
            sums = builder.add(sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, run, as_words([1] * 16)))
        return sums


class Avx512Vnni(NamedTuple):
    """One instruction adds four byte products to a 32-bit lane, so nothing needs limiting."""

    lanes: int = 16
    block: int = 32  # With one register, loading the activations would take longer than multiplying them.
    zero: int = 128
    run_limit: int = 2048  # out of reach
    prefetch_step: int = 2  # More help than every other line hurts.

    @staticmethod
    def emit_dot(builder: Any, sums: Any, activations: list[Any], weights: list[Any]) -> Any:
        for activation, weight in zip(activations, weights, strict=True):
            sums = call_llvm(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, activation, weight)
        return sums


InstructionSet = Avx2 | Avx512Vnni

INSTRUCTION_SETS: dict[str, InstructionSet] = {"avx512-vnni": Avx512Vnni(), "avx2": Avx2()}
