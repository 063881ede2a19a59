"""A Numba value of 16 floats, which LLVM maps to one AVX-512 register or two AVX2 registers.

Kernels written on it fix their own order of summation, whatever the compiler's vectorizer would choose.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from triton_ssd.engines.native.cpu.jit import intrinsic

WIDTH = 16
WITHOUT_DENORMALS = 0x9FC0  # the default of the register MXCSR, but with denormal operands and results taken as zero

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_HALVES = ir.VectorType(ir.HalfType(), WIDTH)
_INTS = ir.VectorType(_I32, WIDTH)
_BYTES = ir.VectorType(ir.IntType(8), WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Vector")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


register_model(_VectorType)(_VectorModel)
_vector = _VectorType()


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
    return emit_shuffle(builder, single, [0] * lanes)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call_llvm(builder, f"llvm.fma.v{addend.type.count}f32", addend.type, left, right, addend)


def emit_prefetch(builder: Any, address: Any) -> None:
    read, into_l2, data = _I32(0), _I32(2), _I32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, into_l2, data)


def emit_shuffle(builder: Any, value: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _emit_swap(builder: Any, value: Any, stride: int) -> Any:
    return emit_shuffle(builder, value, [lane ^ stride for lane in range(WIDTH)])


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _emit_round(builder: Any, value: Any) -> Any:
    return call_llvm(builder, "llvm.rint.v16f32", _FLOATS, value)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Flat elements index to index + 15 of a contiguous array of float32, int32, int8 or float16 bits."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = {types.float32: _FLOATS, types.int32: _INTS, types.int8: _BYTES, types.uint16: _HALVES}[array.dtype]
        value = builder.load(_emit_address(context, builder, signature, arguments, stored), align=1)
        if stored in (_INTS, _BYTES):
            return builder.sitofp(value, _FLOATS)
        return builder.fpext(value, _FLOATS) if stored is _HALVES else value

    return _vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write into a contiguous array of float32, float16 bits or bytes, rounding to the nearest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored = arguments[2]
        if array.dtype == types.uint16:
            stored = builder.fptrunc(stored, _HALVES)
        elif array.dtype != types.float32:
            stored = builder.trunc(builder.fptosi(_emit_round(builder, stored), _INTS), _BYTES)
        builder.store(stored, _emit_address(context, builder, signature, arguments, stored.type), align=1)

    return types.none(array, types.intp, _vector), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_prefetch(builder, _emit_address(context, builder, signature, arguments, ir.IntType(8)))

    return types.none(array, types.intp), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _vector(types.float32), _lowered(partial(emit_splat, lanes=WIDTH))


def _lowered(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, operands: emit(builder, *operands)


def _unary(emit: Callable[[Any, Any], Any], result: Any = _vector) -> Callable[..., Any]:
    return intrinsic(lambda _, value: (result(_vector), _lowered(emit)))


def _reduction(emit: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def reduce(builder: Any, value: Any) -> Any:
        for half in (8, 4, 2, 1):
            low, high = (emit_shuffle(builder, value, range(start, start + half)) for start in (0, half))
            value = emit(builder, low, high)
        return builder.extract_element(value, _I32(0))

    return _unary(reduce, types.float32)


def _emit_hadamard(builder: Any, value: Any) -> Any:
    for stride in (1, 2, 4, 8):
        signs = _FLOATS([-1.0 if lane & stride else 1.0 for lane in range(WIDTH)])
        value = emit_fma(builder, value, signs, _emit_swap(builder, value, stride))
    return value


def _emit_run_totals(builder: Any, value: Any) -> Any:
    for stride in (1, 4):
        value = builder.fadd(value, _emit_swap(builder, value, stride))
    return value


def _emit_exp(builder: Any, value: Any) -> Any:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2, and a Taylor series for e^r: a relative error under 1e-5."""

    def constant(number: float) -> Any:
        return _FLOATS([number] * WIDTH)

    value = _emit_maximum(builder, constant(-87.0), value)  # In this order, a NaN passes through.
    value = _emit_minimum(builder, constant(87.0), value)
    power = _emit_round(builder, builder.fmul(value, constant(1.4426950408889634)))
    rest = emit_fma(builder, power, constant(-0.6931471805599453), value)
    series = constant(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = emit_fma(builder, series, rest, constant(coefficient))
    exponent = builder.add(builder.fptosi(power, _INTS), _INTS([127] * WIDTH))
    return builder.fmul(series, builder.bitcast(builder.shl(exponent, _INTS([23] * WIDTH)), _FLOATS))


total = _reduction(lambda builder, left, right: builder.fadd(left, right))
largest = _reduction(_emit_maximum)
absolute = _unary(lambda builder, value: call_llvm(builder, "llvm.fabs.v16f32", _FLOATS, value))
exp = _unary(_emit_exp)
rounded = _unary(_emit_round)
hadamard = _unary(_emit_hadamard)  # the 16-point transform, not normalised
run_totals = _unary(_emit_run_totals)  # each lane's run, summed: see instructions.Avx2


@intrinsic
def four_totals(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """The `total` of each, with the same additions in a third of the instructions."""

    def fold(builder: Any, left: Any, right: Any, half: int) -> Any:
        lanes = ([lane for lane in range(2 * WIDTH) if lane & half == side] for side in (0, half))
        return builder.fadd(*(builder.shuffle_vector(left, right, _INTS(side)) for side in lanes))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = fold(builder, fold(builder, values[0], values[1], 8), fold(builder, values[2], values[3], 8), 4)
        for stride in (2, 1):
            value = builder.fadd(value, _emit_swap(builder, value, stride))
        totals = [builder.extract_element(value, _I32(lane)) for lane in range(0, WIDTH, 4)]
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(types.float32, 4)(*[_vector] * 4), emit


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return _vector(_vector, _vector), _lowered(_emit_maximum)


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    return _vector(_vector, _vector), _lowered(_emit_minimum)


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return _vector(_vector, _vector, _vector), _lowered(emit_fma)


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Set this thread's MXCSR, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        old, new = cgutils.alloca_once(builder, _I32), cgutils.alloca_once_value(builder, arguments[0])
        call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), old)
        call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), new)
        return builder.load(old)

    return types.int32(types.int32), emit


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: _vector if left == right == _vector else None)
    lower_builtin(function, _vector, _vector)(lambda c, builder, s, values: getattr(builder, instruction)(*values))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
