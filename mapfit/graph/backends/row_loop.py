"""A long kernel as one native loop over the rows, several at a time, which adds up most of its outputs as it goes.

NumPy makes a pass through memory for each of the kernel's operations, and one more for each sum.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.base import Compiled
from mapfit.graph.backends.registers import Depth, Listing

# Rows at a time. Wider vectors would be split on most processors, which makes the code longer and no faster.
LANES = 4

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)
_FUNCTION = """
define void @loop(ptr %shared, ptr %columns, ptr %sums, i64 %length) {{
entry:
{fixed}
br label %rows
rows:
%i = phi i64 [0, %entry], [%next, %rows]
{step}
%next = add i64 %i, {lanes}
%more = icmp slt i64 %next, %length
br i1 %more, label %rows, label %done
done:
ret void
}}
{declarations}
"""


class RowLoop:
    """Runs a `kernel` whose inputs are flagged if they differ `by_row`, and whose outputs are if they are `summed`.

    Raises NotImplementedError if the kernel calls a function that has no native form.
    """

    def __init__(self, kernel: Compiled, by_row: tuple[bool, ...], summed: tuple[bool, ...]) -> None:
        self._shared = [i for i, differs in enumerate(by_row) if not differs]
        self._by_row = [i for i, differs in enumerate(by_row) if differs]
        self._n_sums = sum(summed)
        self._n_columns = len(self._by_row) + 1 + len(summed) - self._n_sums
        self._engine = machine_code(self._source(kernel, summed))
        self._loop = _SIGNATURE(self._engine.get_function_address("loop"))

    def _source(self, kernel: Compiled, summed: tuple[bool, ...]) -> str:
        """The columns are the inputs that differ by row, then the weights, and then the outputs that are not summed."""
        listing = Listing()

        def in_column(number: int) -> str:
            start = listing.element(Depth.FIXED, "%columns", listing.assign(Depth.FIXED, f"mul i64 %length, {number}"))
            return listing.element(Depth.STEP, start, "%i")

        columns = map(in_column, range(self._n_columns))
        inputs = {i: listing.load(Depth.STEP, next(columns), LANES) for i in self._by_row}
        for place, i in enumerate(self._shared):
            inputs[i] = listing.load(Depth.FIXED, listing.element(Depth.FIXED, "%shared", place))
        weights = listing.load(Depth.STEP, next(columns), LANES)
        with np.errstate(all="ignore"):
            outputs = kernel(*(inputs[i] for i in sorted(inputs)))
        sums = (listing.element(Depth.STEP, "%sums", place * LANES) for place in range(self._n_sums))
        for output, is_summed in zip(outputs, summed, strict=True):
            pointer = next(sums if is_summed else columns)
            if is_summed:
                output = listing.apply("multiply_add", (weights, output, listing.load(Depth.STEP, pointer, LANES)))
            listing.store(Depth.STEP, pointer, output, LANES)
        return _FUNCTION.format(
            fixed="\n".join(listing.lines[Depth.FIXED]),
            step="\n".join(listing.lines[Depth.STEP]),
            declarations="\n".join(listing.declarations.values()),
            lanes=LANES,
        )

    def __call__(self, inputs: Sequence[Any], weights: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The weighted sums (m, s), and the other outputs (t, m, n) with no weights, for m sets of n > 0 rows.

        `weights`, unless it is None, and the inputs that differ by row broadcast to `shape`, which is (m, n). The other
        inputs broadcast to (m, 1). A sum that is infinite may come out as NaN.
        """
        count, size = shape
        length = LANES * math.ceil(size / LANES)
        first_output = len(self._by_row) + 1
        shared = np.empty((count, len(self._shared), 1))
        for place, i in enumerate(self._shared):
            shared[:, place] = inputs[i]
        columns = np.empty((count, self._n_columns, length))
        for place, i in enumerate(self._by_row):
            columns[:, place, :size] = inputs[i]
        # The last lanes are filled with copies of a row, which have no weight.
        columns[:, : first_output - 1, size:] = columns[:, : first_output - 1, :1]
        columns[:, first_output - 1, :size] = 1.0 if weights is None else weights
        columns[:, first_output - 1, size:] = 0.0
        sums = np.zeros((count, self._n_sums, LANES))
        for arrays in zip(shared, columns, sums, strict=True):
            self._loop(*(array.ctypes.data for array in arrays), length)
        return sums @ np.ones(LANES), columns[:, first_output:, :size].swapaxes(0, 1)


@lru_cache(maxsize=64)
def row_loop(kernel: Compiled, by_row: tuple[bool, ...], summed: tuple[bool, ...]) -> RowLoop | None:
    """The `RowLoop`, or None if the kernel has no native form."""
    try:
        return RowLoop(kernel, by_row, summed)
    except NotImplementedError:
        return None
