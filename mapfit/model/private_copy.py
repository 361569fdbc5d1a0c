"""The copies of a user's data that a fit holds, which later changes to the user's arrays do not reach.

What a large copy costs is mostly the new memory, which the system hands over a page at a time. So threads share that
work, and an array that is still, bit for bit, what another fit copied is not copied again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.errors import ModelError
from mapfit.graph.expression.scalar_ops import wide
from mapfit.numerics.threads import BLOCK_ELEMENTS, map_blocks

# An array of up to this many elements, which fill one huge page of 2 MB, is simply copied.
SMALL_ARRAY = 262_144

# By the place in memory that each was copied from, for as long as some fit holds it. Nothing writes to these.
_copies: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()


def numeric_copy(name: str, value: Any, original: np.ndarray | None = None) -> Any:
    """A private copy, in double precision, with NaN for what is missing. Each call gives a new object.

    `original` is a private array from which `value` may have been copied. It serves if they are still the same.
    """
    if sparse.issparse(value):
        return value.astype(float)
    array = _array_of(name, value)
    return array.astype(wide(array.dtype)) if array.size <= SMALL_ARRAY else _large_copy(array, original).view()


def numeric_view(name: str, value: Any) -> Any:
    """As `numeric_copy`, for data that no result keeps: it may share the user's memory."""
    if sparse.issparse(value):
        return value.astype(float)
    array = _array_of(name, value)
    return array.astype(wide(array.dtype), copy=False).view()


def _array_of(name: str, value: Any) -> np.ndarray:
    try:
        if isinstance(value, pd.Series | pd.DataFrame) and np.asarray(value[:1]).dtype.kind not in "iub":
            value = value.to_numpy(float, na_value=np.nan)
        array = np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else np.asarray(value)
        return array if array.dtype.kind in "fiubc" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The data for {name!r} must be numbers: {error}.") from None


def _large_copy(array: np.ndarray, original: np.ndarray | None) -> np.ndarray:
    place = (array.ctypes.data, array.shape, array.strides, array.dtype)
    known = _copies.get(place)
    if known is None and original is not None and (original.shape, original.dtype) == (array.shape, wide(array.dtype)):
        known = original
    if known is not None and all(_in_blocks(_same_bits, known, array)):
        return known
    copy = np.empty_like(array, wide(array.dtype))
    _in_blocks(partial(np.copyto, casting="unsafe"), copy, array)
    _copies[place] = copy
    return copy


def _in_blocks[T](work: Callable[[np.ndarray, np.ndarray], T], copy: np.ndarray, array: np.ndarray) -> list[T]:
    """`work` on matching parts of two arrays. Threads that met in one new page would each have to clear it."""
    if copy.flags.f_contiguous:  # as a DataFrame's values are
        copy, array = copy.T, array.T
    if copy.flags.c_contiguous and array.flags.c_contiguous:
        copy, array = copy.ravel(), array.ravel()
    step = max(BLOCK_ELEMENTS * len(array) // array.size, 1)
    return map_blocks(lambda i: work(copy[i : i + step], array[i : i + step]), range(0, len(array), step))


def _same_bits(copy: np.ndarray, array: np.ndarray) -> bool:
    array = array.astype(copy.dtype, copy=False)
    if copy.dtype.kind == "f":  # so that NaN equals itself, and the zeros differ
        copy, array = copy.view(np.int64), array.view(np.int64)
    return np.array_equal(copy, array)
