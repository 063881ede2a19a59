"""A stand-in for CPUs without AVX-512 VNNI."""

from typing import NamedTuple

from llvmlite import ir

from triton_ssd.engines.native.cpu.instructions import Avx512Vnni


class SpeltOutVnni(NamedTuple):
    """VNNI's layout and limits, with `vpdpbusd` and `vpdpwssd` spelt out in portable IR."""

    lanes: int = Avx512Vnni().lanes
    block: int = Avx512Vnni().block
    float_rows: int = Avx512Vnni().float_rows
    zero: int = Avx512Vnni().zero
    run_limit: int = Avx512Vnni().run_limit
    prefetch_step: int = Avx512Vnni().prefetch_step
    lane_shift: int = Avx512Vnni().lane_shift
    groups_together: int = Avx512Vnni().groups_together
    rows_together: int = Avx512Vnni().rows_together

    emit_products, emit_barrier = Avx512Vnni.emit_products, Avx512Vnni.emit_barrier

    def emit_dot(self, builder, unsigned, sums, signed):
        for operands in zip(unsigned, signed, strict=True):
            sums = builder.call(_dot(builder.module, sums.type, "vpdpbusd", 8, "lshr"), [sums, *operands])
        return sums

    def emit_scaled(self, builder, sums, groups, scales):
        return builder.call(_dot(builder.module, sums.type, "vpdpwssd", 16, "ashr"), [sums, groups, scales])


def _dot(module, register, name, bits, widen_left):
    """A function of its own, since hundreds of copies would take a minute to compile."""
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(register, [register] * 3), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder, (sums, left, right) = ir.IRBuilder(function.append_basic_block()), function.args
        shifts = [register([count] * 16) for count in range(0, 32, bits)]
        for shift in shifts:
            of_left = getattr(builder, widen_left)(builder.shl(left, shift), shifts[-1])
            of_right = builder.ashr(builder.shl(right, shift), shifts[-1])
            sums = builder.add(sums, builder.mul(of_left, of_right))
        builder.ret(sums)
    return module.globals[name]
