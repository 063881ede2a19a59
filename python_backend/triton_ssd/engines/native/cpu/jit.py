"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic as numba_intrinsic
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Halves = NDArray[np.uint16]  # float16 bits: Numba has no such type on a CPU
Kv = Halves | Floats

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: sums run in the order that they are written in, which makes the pass reproducible.
# No runtime (_nrt): kernels allocate nothing, and threads would fight over atomic reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def entry_point(function: Function) -> Function:
    """A kernel that Python calls."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def specialized(function: Function, *examples: Any) -> Function:
    """An entry point for exactly the types of these arguments. It skips the check of them, which takes 0.1 ms."""
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, examples))))


def kernel(function: Function) -> Function:
    """A kernel that only other kernels call. Leaving out its Python wrapper saves compile time.

    Unless told otherwise, Numba inlines it everywhere if its first caller happens to be inlined.
    """
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=False, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel so small that a call would cost more than its work."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def spliced(function: Function) -> Function:
    """A kernel that is compiled only as part of its caller. It is for those that lead to the matrix product.

    Numba compiles each other kernel together with all that it calls, and the product alone takes over a second.
    """
    return cast(Function, numba.njit(no_cpython_wrapper=True, inline="always", **_OPTIONS)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written as LLVM IR. `definition` maps argument types to a signature and an emitter."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


@inlined
def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
