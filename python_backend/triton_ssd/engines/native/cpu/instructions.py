"""The instruction sets, each with its way to multiply bytes and add up the products, one lane for each output.

Each is a type of its own, so Numba compiles only the code of the one that is passed to a kernel.
A register of weights is [output][4 inputs], and one of activations has the 4 inputs that each output needs.

int8  `emit_dot` adds products of unsigned activations and signed weights to int32 sums.
int4  `emit_products` adds products of unsigned weights and signed activations to a group's sum, which fits 16 bits.
      `emit_scaled` multiplies that by the group's scale, and adds it to the int32 sums.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from triton_ssd.engines.native.cpu.vectors import call_llvm

_BYTES, _WORDS = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)


class Avx2(NamedTuple):
    """AVX2 sums byte products in 16 bits, and widening those sums costs as much as making them.

    So a 16-bit lane takes a *run* of four products first: inputs i, i + 1, i + 4 and i + 5. That cannot overflow,
    because activations keep to 143 levels (7.2 bits), and the weights are scaled so that neither the positive nor
    the negative ones of a run pass `run_limit`: 143 * 229 < 2^15. That split of the 15 bits gives the least error.
    Runs of eight are a tenth faster, but coarsen the weights enough to raise the KL divergence by a third.
    With weights of four bits a run is a whole group, and the widening applies its scale for nothing.
    """

    lanes: int = 8
    block: int = 8  # the outputs of a quantized tile, in whole registers
    float_rows: int = 6  # of a tile of floats: their sums take 12 of the 16 registers
    zero: int = 72  # the byte that stands for an activation of 0
    run_limit: int = 229
    # In cache lines, for few rows. On Zen 3, every other line makes such a pass 1.8 times slower.
    prefetch_step: int = 1
    lane_shift: int = (
        4  # Each lane starts this many bytes further into a pair. That saves a tenth of the time on Zen 3.
    )
    groups_together: int = 2  # The two halves of a lane each sum one group.
    rows_together: int = 8  # They keep their groups' sums in registers, since there is no room for all the weights.

    def emit_dot(self, builder: Any, activations: list[Any], sums: Any, weights: list[Any]) -> Any:
        for first in range(0, len(weights), 2):
            run = builder.add(*(_emit_pairs(builder, activations[at], weights[at]) for at in (first, first + 1)))
            sums = builder.add(sums, _emit_widening(builder, run, _WORDS([1] * 16)))
        return sums

    def emit_products(self, builder: Any, activations: Any, sums: Any, weights: Any) -> Any:
        added = builder.add(builder.bitcast(sums, _WORDS), _emit_pairs(builder, weights, activations))
        return builder.bitcast(_emit_barrier(builder, added), sums.type)

    def emit_scaled(self, builder: Any, sums: Any, groups: Any, scales: Any) -> Any:
        return builder.add(sums, _emit_widening(builder, groups, scales))

    def emit_barrier(self, builder: Any, sums: Any) -> Any:
        return _emit_barrier(builder, sums)


def _emit_barrier(builder: Any, sums: Any) -> Any:
    """No instruction, but nothing moves across it. LLVM would start all loads first, and run out of registers."""
    return builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=v,0,~{memory}", [sums], side_effect=True)


def _emit_pairs(builder: Any, unsigned: Any, signed: Any) -> Any:
    operands = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    return call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", _WORDS, *operands)


def _emit_widening(builder: Any, runs: Any, factors: Any) -> Any:
    operands = builder.bitcast(runs, _WORDS), builder.bitcast(factors, _WORDS)
    return call_llvm(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(ir.IntType(32), 8), *operands)


class Avx512Vnni(NamedTuple):
    """One instruction adds four byte products to a 32-bit lane, so nothing needs limiting."""

    lanes: int = 16
    block: int = 32  # With one register, loading the activations would take longer than multiplying them.
    float_rows: int = 8
    zero: int = 128
    run_limit: int = 2048  # No run gets this large.
    prefetch_step: int = 2  # More help than every other line hurts.
    lane_shift: int = 0  # A whole register that did not start a cache line would straddle two.
    groups_together: int = 1
    rows_together: int = 1  # The weights of a group stay in registers, beside 16 of sums.

    def emit_dot(self, builder: Any, activations: list[Any], sums: Any, weights: list[Any]) -> Any:
        for activation, weight in zip(activations, weights, strict=True):
            sums = call_llvm(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, activation, weight)
        return sums

    def emit_products(self, builder: Any, activations: Any, sums: Any, weights: Any) -> Any:
        return self.emit_dot(builder, [weights], sums, [activations])

    def emit_scaled(self, builder: Any, sums: Any, groups: Any, scales: Any) -> Any:
        """The upper half of each scale is zero, so that of the group's sum may be anything."""
        added = call_llvm(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, groups, scales)
        return _emit_barrier(builder, added)

    def emit_barrier(self, builder: Any, sums: Any) -> Any:
        """For int8 and floats there are registers enough."""
        return sums


InstructionSet = Avx2 | Avx512Vnni

INSTRUCTION_SETS: dict[str, InstructionSet] = {"avx512-vnni": Avx512Vnni(), "avx2": Avx2()}
