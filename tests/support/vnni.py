"""A stand-in for CPUs without AVX-512 VNNI."""

from typing import NamedTuple

from triton_ssd.engines.native.int8.instructions import Avx512Vnni


class SpeltOutVnni(NamedTuple):
    """VNNI's layout and limits, with `vpdpbusd` spelt out in portable IR."""

    lanes: int = Avx512Vnni().lanes
    block: int = Avx512Vnni().block
    zero: int = Avx512Vnni().zero
    run_limit: int = Avx512Vnni().run_limit
    prefetch_step: int = Avx512Vnni().prefetch_step

    @staticmethod
    def emit_dot(builder, sums, activations, weights):
        bits = [sums.type([count] * 16) for count in (0, 8, 16, 24)]
        for activation, weight in zip(activations, weights, strict=True):
            for shift in bits:
                unsigned = builder.lshr(builder.shl(activation, shift), bits[-1])
                signed = builder.ashr(builder.shl(weight, shift), bits[-1])
                sums = builder.add(sums, builder.mul(unsigned, signed))
        return sums
