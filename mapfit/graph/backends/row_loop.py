"""A long kernel as one native loop over the rows, several at a time, which adds up most of its outputs as it goes.

NumPy makes a pass through memory for each of the kernel's operations, and one more for each sum.
"""

import ctypes
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.base import Compiled
from mapfit.graph.backends.native import address_of
from mapfit.graph.backends.registers import Depth, Listing, Register

# Rows at a time. Wider vectors would be split on most processors, which makes the code longer and no faster.
LANES = 4
# The time to schedule a basic block grows faster than its length, so a step is cut into blocks of this many lines.
BLOCK_LINES = 100
# Up to so many lines, a search then wins back the time that it takes to allocate registers well.
LONGEST_OPTIMISED = 6000

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)
# The last step begins early, so as to end with the last row. Its first `%repeated` lanes then have no weight.
_FUNCTION = """
define void @loop(ptr %shared, ptr %data, ptr %outputs, ptr %sums, i64 %length) {{
entry:
%last = sub i64 %length, {lanes}
{fixed}
br label %rows
rows:
%done_rows = phi i64 [0, %entry], [%next, %end]
%is_last = icmp sgt i64 %done_rows, %last
%i = select i1 %is_last, i64 %last, i64 %done_rows
%overlap = sub i64 %done_rows, %i
%repeated = sitofp i64 %overlap to double
{step}
br label %end
end:
%next = add i64 %done_rows, {lanes}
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
        self._n_outputs = len(summed) - self._n_sums
        self._engine = machine_code(self._source(kernel, summed), LONGEST_OPTIMISED)
        self._loop = _SIGNATURE(self._engine.get_function_address("loop"))

    def _source(self, kernel: Compiled, summed: tuple[bool, ...]) -> str:
        """`%data` points to each input that differs by row, and then to the weights if anything is summed."""
        listing = Listing()

        def column(number: int) -> Register:
            return listing.load(Depth.STEP, listing.element(Depth.STEP, listing.array(number), "%i"), LANES)

        def in_output(number: int) -> str:
            start = listing.element(Depth.FIXED, "%outputs", listing.assign(Depth.FIXED, f"mul i64 %length, {number}"))
            return listing.element(Depth.STEP, start, "%i")

        inputs = {i: column(place) for place, i in enumerate(self._by_row)}
        for place, i in enumerate(self._shared):
            inputs[i] = listing.load(Depth.FIXED, listing.element(Depth.FIXED, "%shared", place))
        if self._n_sums:
            lanes = Register(listing, f"<{', '.join(f'double {lane}.0' for lane in range(LANES))}>", Depth.FIXED, LANES)
            is_new = lanes >= Register(listing, "%repeated", Depth.STEP)
            weights = listing.apply("where", (is_new, column(len(self._by_row)), 0.0))
        with np.errstate(all="ignore"):
            outputs = kernel(*(inputs[i] for i in sorted(inputs)))
        sums = (listing.element(Depth.STEP, "%sums", place * LANES) for place in range(self._n_sums))
        others = map(in_output, range(self._n_outputs))
        for output, is_summed in zip(outputs, summed, strict=True):
            pointer = next(sums if is_summed else others)
            if is_summed:
                output = listing.apply("multiply_add", (weights, output, listing.load(Depth.STEP, pointer, LANES)))
            listing.store(Depth.STEP, pointer, output, LANES)
        return _FUNCTION.format(
            fixed="\n".join(listing.lines[Depth.FIXED]),
            step="\n".join(in_blocks(listing.lines[Depth.STEP], "rows")),
            declarations="\n".join(listing.declarations.values()),
            lanes=LANES,
        )

    def __call__(self, inputs: Sequence[Any], weights: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The weighted sums (m, s), and the other outputs (t, m, n) with no weights, for m sets of n > 0 rows.

        `weights`, unless it is None, and the inputs that differ by row broadcast to `shape`, which is (m, n). The other
        inputs broadcast to (m, 1). A sum that is infinite may come out as NaN.
        """
        count, size = shape
        shared = np.empty((count, len(self._shared), 1))
        for place, i in enumerate(self._shared):
            shared[:, place] = inputs[i]
        columns = [_as_rows(inputs[i], size) for i in self._by_row]
        if self._n_sums:
            columns.append(_as_rows(1.0 if weights is None else weights, size))
        if size < LANES:  # the other lanes are filled with copies, which have no weight
            columns = [x.take(np.arange(LANES) % size, axis=1) for x in columns]
            if self._n_sums:
                columns[-1][:, size:] = 0.0
        length = max(size, LANES)
        outputs = np.empty((count, self._n_outputs, length))
        sums = np.zeros((count, self._n_sums, LANES))
        for i in range(count):
            data = (ctypes.c_void_p * len(columns))(*[address_of(x[i] if len(x) > 1 else x) for x in columns])
            self._loop(address_of(shared[i]), data, address_of(outputs[i]), address_of(sums[i]), length)
        return np.add.reduce(sums, 2), outputs[:, :, :size].swapaxes(0, 1)


def in_blocks(lines: list[str], name: str) -> Iterator[str]:
    """A loop's lines, parted by exits that are never taken. LLVM would join blocks that only a jump parts."""
    for start in range(0, len(lines), BLOCK_LINES):
        if start:
            yield f"%{name}.never{start} = icmp slt i64 %length, -{start}"
            yield f"br i1 %{name}.never{start}, label %done, label %{name}.block{start}\n{name}.block{start}:"
        yield from lines[start : start + BLOCK_LINES]


def _as_rows(x: Any, size: int) -> np.ndarray:
    """Contiguous doubles of shape (1 or m, size). An array that is such already is not copied."""
    x = np.array(x, float, copy=None, ndmin=2)
    return np.ascontiguousarray(x if x.shape[1] == size else np.broadcast_to(x, (len(x), size)), float)


@lru_cache(maxsize=64)
def row_loop(kernel: Compiled, by_row: tuple[bool, ...], summed: tuple[bool, ...]) -> RowLoop | None:
    """The `RowLoop`, or None if the kernel has no native form."""
    try:
        return RowLoop(kernel, by_row, summed)
    except NotImplementedError:
        return None
