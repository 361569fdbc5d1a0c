"""Sums over rows at many points, in one native call: a loop over the points, and in it one over each table of rows.

A short table costs NumPy a call for each operation, and many points cost it a pass through memory for each.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.native import address_of
from mapfit.graph.backends.registers import Depth, Listing, Register, type_of
from mapfit.graph.backends.row_loop import LANES, LONGEST_OPTIMISED, in_blocks

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)
# `%sums` has a vector for each sum, and before those one for the rounding error of the first.
_MODULE = """
define void @loop(ptr %data, ptr %lengths, ptr %points, ptr %results, i64 %count) {{
entry:
%sums = alloca [{slots} x {vector}], align 32
br label %next_point
next_point:
%m = phi i64 [0, %entry], [%next_m, %stored]
call void @llvm.memset.p0.i64(ptr %sums, i8 0, i64 {bytes}, i1 false)
%point = getelementptr [{width} x double], ptr %points, i64 %m
call void @add_rows(ptr %data, ptr %lengths, ptr %point, ptr %sums, i64 %count)
br label %store
store:
%k = phi i64 [0, %next_point], [%next_k, %store]
%next_k = add i64 %k, 1
%from = getelementptr {vector}, ptr %sums, i64 %next_k
%to = getelementptr [{size} x double], ptr %results, i64 %m, i64 %k
%lanes = load {vector}, ptr %from
%sum = call double @llvm.vector.reduce.fadd.v{lanes}f64(double -0.0, {vector} %lanes)
store double %sum, ptr %to
%more_sums = icmp slt i64 %next_k, {size}
br i1 %more_sums, label %store, label %stored
stored:
%next_m = add i64 %m, 1
%more_points = icmp slt i64 %next_m, %count
br i1 %more_points, label %next_point, label %done
done:
ret void
}}
define void @add_rows(ptr %data, ptr %lengths, ptr %point, ptr %sums, i64 %length) {{
entry:
{fixed}
{tables}
br label %done
done:
ret void
}}
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare double @llvm.vector.reduce.fadd.v{lanes}f64(double, {vector})
{declarations}
"""
_TABLE = """br label %{name}.head
{name}.head:
%{name}.place = getelementptr i64, ptr %lengths, i64 {number}
%{name}.length = load i64, ptr %{name}.place
%{name}.sums = getelementptr {vector}, ptr %sums, i64 1
br label %{name}
{name}:
%{name}.i = phi i64 [0, %{name}.head], [%{name}.next, %{name}.end]
{step}
br label %{name}.end
{name}.end:
%{name}.next = add i64 %{name}.i, {stride}
%{name}.more = icmp slt i64 %{name}.next, %{name}.length
br i1 %{name}.more, label %{name}, label %{name}.done
{name}.done:"""


class Summand(NamedTuple):
    """`formula` takes a point and a row of a table with so many `columns`, and says what that adds to which sums."""

    formula: Callable[[Sequence[Any], Sequence[Any]], Mapping[int, Any]]
    columns: int


class Tables:
    """The data for each summand: its columns, and then the rows' weights, each of shape (n,) with n > 0."""

    def __init__(self, tables: Sequence[Sequence[np.ndarray]]) -> None:
        self._arrays = [_in_lanes(np.array(columns, float)) for columns in tables]
        self.addresses = (ctypes.c_int64 * len(tables))(*map(address_of, self._arrays))
        self.lengths = (ctypes.c_int64 * len(tables))(*(array.size for array in self._arrays))


def _in_lanes(table: np.ndarray) -> np.ndarray:
    """A table (c, n) in the order of reading, (steps, c, LANES). Spare lanes have the last row, with no weight."""
    width, length = table.shape
    padded = table.take(np.arange(length + -length % LANES), axis=1, mode="clip")
    padded[-1, length:] = 0.0
    return padded.reshape(width, -1, LANES).swapaxes(0, 1).copy()


class PointLoop:
    """The machine code for `size` sums at points of some `width`. Raises NotImplementedError if a formula has none."""

    def __init__(self, summands: Sequence[Summand], width: int, size: int) -> None:
        self._size = size
        listing = Listing(reciprocals=True)
        point = [listing.load(Depth.FIXED, listing.element(Depth.FIXED, "%point", j)) for j in range(width)]
        with np.errstate(all="ignore"):
            tables = [_over_rows(listing, number, summand, point) for number, summand in enumerate(summands)]
        source = _MODULE.format(
            fixed="\n".join(listing.lines[Depth.FIXED]),
            tables="\n".join(tables),
            declarations="\n".join(listing.declarations.values()),
            width=width,
            size=size,
            slots=size + 1,
            bytes=8 * LANES * (size + 1),
            lanes=LANES,
            vector=type_of(LANES),
        )
        self._engine = machine_code(source, LONGEST_OPTIMISED)
        self._loop = _SIGNATURE(self._engine.get_function_address("loop"))

    def __call__(self, tables: Tables, points: np.ndarray) -> np.ndarray:
        """The weighted sums (m, size) at the points (m, width). A sum that is infinite may come out as NaN."""
        points = np.ascontiguousarray(points, float)
        results = np.empty((len(points), self._size))
        if len(points):
            self._loop(tables.addresses, tables.lengths, address_of(points), address_of(results), len(points))
        return results


def _over_rows(listing: Listing, number: int, summand: Summand, point: Sequence[Register]) -> str:
    """The loop over one table."""
    name = f"t{number}"
    start = listing.element(Depth.STEP, listing.array(number), f"%{name}.i")
    places = (listing.element(Depth.STEP, start, LANES * column) for column in range(summand.columns + 1))
    *row, weight = (listing.load(Depth.STEP, place, LANES) for place in places)
    sums = f"%{name}.sums"
    for position, term in summand.formula(point, row).items():
        place = listing.element(Depth.STEP, sums, LANES * position)
        old = listing.load(Depth.STEP, place, LANES)
        if position:
            new = listing.apply("multiply_add", (weight, term, old))
        else:
            # Kahan's summation, since an optimiser compares values that differ in their last digits.
            of_error = listing.element(Depth.STEP, sums, -LANES)
            added = weight * term - listing.load(Depth.STEP, of_error, LANES)
            new = old + added
            listing.store(Depth.STEP, of_error, (new - old) - added, LANES)
        listing.store(Depth.STEP, place, new, LANES)
    lines, listing.lines[Depth.STEP] = listing.lines[Depth.STEP], []
    step = "\n".join(in_blocks(lines, name))
    stride = LANES * (summand.columns + 1)
    return _TABLE.format(name=name, number=number, step=step, stride=stride, vector=type_of(LANES))
