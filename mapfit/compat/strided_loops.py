"""NumPy's inner loops, which machine code can call without the interpreter's lock.

They come from `ufunc._resolve_dtypes_and_context` and `ufunc._get_strided_loop`, which NumPy offers to compilers.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.linalg import _umath_linalg

from mapfit.compat.capsules import capsule_address

SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)
# The generalised ufuncs behind `np.linalg.cholesky` and `np.linalg.inv`. Their results are NaN where those raise.
CHOLESKY, INVERSE = _umath_linalg.cholesky_lo, _umath_linalg.inv


class StridedLoop(NamedTuple):
    """The C function ``int f(context, char **data, intp *dimensions, intp *strides, auxiliary)``, negative on failure.

    `owner` keeps its code and its two constant arguments alive.
    """

    address: int
    context: int = 0
    auxiliary: int = 0
    owner: object = None


@cache
def loop_of(ufunc: np.ufunc) -> StridedLoop:
    """The loop of a ufunc from doubles to a double. Raises NotImplementedError if it has none."""
    if f"{'d' * ufunc.nin}->d" not in ufunc.types:
        raise NotImplementedError(f"{ufunc.__name__} has no loop for doubles")
    _, capsule = ufunc._resolve_dtypes_and_context((np.dtype(float),) * ufunc.nargs)  # type: ignore[attr-defined]
    ufunc._get_strided_loop(capsule)  # type: ignore[attr-defined]
    fields = (ctypes.c_size_t * 3).from_address(capsule_address(capsule, b"numpy_1.24_ufunc_call_info"))
    return StridedLoop(fields[0], fields[1], fields[2], capsule)
