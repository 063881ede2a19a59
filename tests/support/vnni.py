"""A stand-in for CPUs without AVX-512 VNNI."""

from typing import NamedTuple

from llvmlite import ir

from triton_ssd.engines.native.cpu.instructions import Avx512Vnni


class SpeltOutVnni(NamedTuple):
    """VNNI's layout and limits, with `vpdpbusd` spelt out in portable IR."""

    lanes: int = Avx512Vnni().lanes
    block: int = Avx512Vnni().block
    float_rows: int = Avx512Vnni().float_rows
    zero: int = Avx512Vnni().zero
    run_limit: int = Avx512Vnni().run_limit
    prefetch_step: int = Avx512Vnni().prefetch_step

    emit_scaled_dot, emit_barrier = Avx512Vnni.emit_scaled_dot, Avx512Vnni.emit_barrier

    def emit_dot(self, builder, activations, sums, weights):
        for activation, weight in zip(activations, weights, strict=True):
            sums = builder.call(_vpdpbusd(builder.module, sums.type), [sums, activation, weight])
        return sums


def _vpdpbusd(module, register):
    """A function of its own, since hundreds of copies would take a minute to compile."""
    if "vpdpbusd" not in module.globals:
        function = ir.Function(module, ir.FunctionType(register, [register] * 3), "vpdpbusd")
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder, (sums, activation, weight) = ir.IRBuilder(function.append_basic_block()), function.args
        bits = [register([count] * 16) for count in (0, 8, 16, 24)]
        for shift in bits:
            unsigned = builder.lshr(builder.shl(activation, shift), bits[-1])
            signed = builder.ashr(builder.shl(weight, shift), bits[-1])
            sums = builder.add(sums, builder.mul(unsigned, signed))
        builder.ret(sums)
    return module.globals["vpdpbusd"]
