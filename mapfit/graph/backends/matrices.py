"""BLAS and LAPACK in code that can be recorded. A square matrix is a vector that has its columns one after another."""

import ctypes
import math
from functools import cache
from typing import Any

import numpy as np

from mapfit.compat.fortran import address_of
from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import SIGNATURE, StridedLoop
from mapfit.graph.backends.recording import Call, Constant, Vector, called, copying, value_of, view

# Among a routine's arguments: the array that it overwrites, and LAPACK's report.
_RESULT, _INFO = object(), object()


def cholesky(matrix: Any) -> Any:
    """The lower factor, from a lower triangle. If there is none, its diagonal is not all positive."""
    n = math.isqrt(matrix.size)
    return _call("dpotrf", matrix, "L", n, _RESULT, n, _INFO)


def inverse_from(lower: Any) -> Any:
    """The lower triangle of the inverse of L L'."""
    n = math.isqrt(lower.size)
    return _call("dpotri", lower, "L", n, _RESULT, n, _INFO)


def lower_times(lower: Any, vector: Any, transposed: bool = False) -> Any:
    """L or L' times a vector."""
    n = vector.size
    return _call("dtrmv", vector, "L", "T" if transposed else "N", "N", n, lower, n, _RESULT, 1)


def times_lower(matrix: Any, lower: Any) -> Any:
    """A matrix times L."""
    n = math.isqrt(lower.size)
    return _call("dtrmm", matrix, "R", "L", "N", "N", n, n, 1.0, lower, n, _RESULT, n)


def outer(left: Any, right: Any) -> Any:
    """The matrix x y'."""
    n = left.size
    return _call("dger", np.zeros(n * n), n, n, 1.0, left, 1, right, 1, _RESULT, n)


def over_upper(matrix: Any, lower: Any) -> Any:
    """A matrix times the inverse of L'."""
    n = math.isqrt(lower.size)
    return _call("dtrsm", matrix, "R", "L", "T", "N", n, n, 1.0, lower, n, _RESULT, n)


def symmetric_times(matrix: Any, vector: Any) -> Any:
    """The product with the symmetric matrix that has this lower triangle."""
    n = vector.size
    return _call("dsymv", vector, "L", n, 1.0, matrix, n, vector, 1, 0.0, _RESULT, 1)


def plus_products(matrix: Any, left: Any, right: Any) -> Any:
    """The lower triangle of S + X Y' + Y X', for two vectors or two matrices."""
    n = math.isqrt(matrix.size)
    return _call("dsyr2k", matrix, "L", "N", n, left.size // n, 1.0, left, n, right, n, 1.0, _RESULT, n)


def _call(routine: str, target: Any, *arguments: Any) -> Any:
    """What a routine leaves in a copy of `target`. Its report goes into one more element, which is dropped."""
    size = target.size
    loop = _loop(routine, len(arguments))
    places = {id(_RESULT): 0, id(_INFO): size}
    if any(isinstance(x, Vector) for x in (target, *arguments)):
        operands = [places[id(x)] if id(x) in places else _operand(x) for x in arguments]
        result = called(size + 1, copying(value_of(target), 0, size), Call(loop, operands))
        return Vector(view(result, 0, size), (size,))
    copy = np.append(target, 0.0)
    arrays = [copy[places[id(x)] :] if id(x) in places else _array(x) for x in arguments]
    data = (ctypes.c_size_t * len(arrays))(*(array.ctypes.data for array in arrays))
    SIGNATURE(loop.address)(loop.context, ctypes.addressof(data), None, None, None)
    return copy[:size]


def _array(x: Any) -> np.ndarray:
    if isinstance(x, str):
        return np.array([ord(x)], np.uint8)
    return np.ascontiguousarray(x, np.int32 if isinstance(x, int) else float)


def _operand(x: Any) -> Any:
    if isinstance(x, Vector):
        return x.value
    array = _array(x)
    return Constant(array.size, (), array)


@cache
def _loop(routine: str, count: int) -> StridedLoop:
    """The loop that passes its `count` operands to a routine, which is its context."""
    loads = "\n".join(f"%x{i} = extractvalue [{count} x ptr] %all, {i}" for i in range(count))
    engine = machine_code(f"""
define i32 @forward(ptr %context, ptr %data, ptr %dimensions, ptr %strides, ptr %auxiliary) {{
%all = load [{count} x ptr], ptr %data
{loads}
call void %context({", ".join(f"ptr %x{i}" for i in range(count))})
ret i32 0
}}""")
    return StridedLoop(engine.get_function_address("forward"), address_of(routine), owner=engine)
