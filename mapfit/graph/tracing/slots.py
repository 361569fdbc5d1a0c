"""The data columns and linear inputs of one stage, each stored once."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from scipy import sparse

from mapfit.graph.expression.algebra import add
from mapfit.graph.expression.node import Node, Sign, constant, data_slot, input_slot, sign_of_range
from mapfit.graph.tracing.program import Linear
from mapfit.numerics.threads import row_sums

# SciPy spends longer on calling a sparse product than BLAS does on a dense one of this many elements.
SMALL_MATRIX = 50_000
# Nor does a sparse matrix pay unless it has over this many elements for each that is not zero.
LEAST_SPARSITY = 4
# Rows that lie more than this many of their own lengths apart waste most of what each pass fetches from memory.
MOST_SPREAD = 2


@dataclass(eq=False)
class Positions:
    """For each row of a stage, a position along one axis. None stands for 0, 1, 2, ..."""

    size: int
    chosen: np.ndarray | None = None

    @cached_property
    def array(self) -> np.ndarray:
        """The positions, of shape (size,)."""
        return np.arange(self.size) if self.chosen is None else self.chosen


type Index = tuple[int | Positions, ...]
type Question = tuple[Variable, Index]  # what is this element of this tensor?
# A generator that yields questions, is sent the expression that answers each, and returns a T.
type Asking[T] = Generator[Question, Node, T]

# Up to these lengths an axis is written out: within rows, where each copy works on whole columns,
# and outside them, where the axis is more likely to be the rows themselves.
SHORT_AXIS = 64
SHORT_SCALAR_AXIS = 8
# A sum of more terms is a stage if they have more predictors too, since each pair of those has a second derivative.
FEW_TERMS = 16


def take(array: ArrayLike, index: Index) -> np.ndarray:
    """The elements that `index` picks on the leading axes. A row axis comes first, if it is needed."""
    array = np.asarray(array)
    index = tuple(i if array.strides[axis] and array.shape[axis] > 1 else 0 for axis, i in enumerate(index))
    moving = [i for i in index if isinstance(i, Positions)]
    if len(moving) == 1 and moving[0].chosen is None:
        return array[tuple(slice(i.size) if isinstance(i, Positions) else i for i in index)]
    return array[tuple(i.array if isinstance(i, Positions) else i for i in index)]


def _memory(array: np.ndarray) -> tuple:
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype.kind


def leaf_for(values: np.ndarray, slot: int) -> Node:
    """All that an expression knows of a column: its one value, or else its `slot`, its sign and if it is finite."""
    low, high = float(values.min()), float(values.max())
    if low == high or values.ndim == 0:
        return constant(low)
    return data_slot(
        slot, sign=sign_of_range(low, high), finite=math.isfinite(high - low), boolean=values.dtype == bool
    )


def as_column(values: np.ndarray) -> np.ndarray:
    """A column as kernels take it."""
    return np.ascontiguousarray(values, bool if values.dtype == bool else float)


def as_design(weights: np.ndarray) -> np.ndarray:
    """A design matrix as products take it. One that is thinly spread in memory, as X[:, j, :] is, is gathered."""
    weights = np.asarray(weights, float)
    is_spread = weights.ndim == 2 and weights.strides[0] > MOST_SPREAD * weights.itemsize * weights.shape[1]
    return np.asfortranarray(weights) if is_spread else weights


def is_finite_design(matrix: np.ndarray) -> bool:
    """Whether the sum of a matrix is finite, which BLAS tells sooner than NumPy tests each element."""
    return math.isfinite(row_sums(matrix).sum())


class Slots:
    """Turns arrays into the leaves of an expression over `size` rows."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.every_row = Positions(size)
        self.data: list[np.ndarray] = []
        self.inputs: list[Linear] = []
        self._positions: dict[tuple, list[Positions]] = {}
        self._leaves: dict[tuple, tuple[Node, object]] = {}  # holds the array too, so its address stays unique

    def positions(self, array: np.ndarray | np.integer) -> int | Positions:
        """The one object for these positions, so that an index can be a dictionary key."""
        if not isinstance(array, np.ndarray) or array.ndim == 0:
            return int(array)
        low, high = int(array.min()), int(array.max())
        if low == high:
            return low
        if (low, high) == (0, self.size - 1) and np.array_equal(array, self.every_row.array):
            return self.every_row
        similar = self._positions.setdefault((low, high, int(array[0]), int(array[-1])), [])
        found = next((known for known in similar if np.array_equal(known.array, array)), None)
        if found is None:
            found = Positions(self.size, array.astype(np.intp, copy=False))
            similar.append(found)
        return found

    def column(self, array: ArrayLike, index: Index | None = None) -> Node:
        """A leaf for data: a number if it is the same in every row."""
        array = np.asarray(array)
        if array.size == 1:
            return constant(float(array.item()))
        key = (_memory(array), index)
        if key not in self._leaves:
            self._leaves[key] = self._new_column(array if index is None else take(array, index)), array
        return self._leaves[key][0]

    def _new_column(self, values: np.ndarray) -> Node:
        leaf = leaf_for(values, len(self.data))
        if leaf.op == "data":
            self.data.append(as_column(values))
        return leaf

    def element(self, source: int, columns: np.ndarray, sign: int, finite: bool) -> Node:
        """A leaf for one element of a source (see `program`): at one position, or at one for each row."""
        where = self.positions(columns)
        key = (source, where)
        if key not in self._leaves:
            if isinstance(where, int):
                linear = Linear(source, np.array([where]))
            else:
                linear = self._scattered(source, where.array[:, None], np.ones(1))
            self._leaves[key] = self._input(linear, isinstance(where, Positions), sign, finite), None
        return self._leaves[key][0]

    def weighted_sum(self, source: int, columns: np.ndarray, weights: np.ndarray) -> Node:
        """A leaf for a sum over the last axis. Either array has a first axis only if it differs by row."""
        key = (source, _memory(weights), columns.tobytes() if columns.ndim == 1 else _memory(columns))
        if key not in self._leaves:
            rows = columns.ndim == 2 or weights.ndim == 2
            kept = (weights, columns)
            weights = as_design(weights)
            unusable = np.zeros(())
            if not is_finite_design(weights):
                # The fault moves to a column of its own, where it is reported only if its row uses it.
                unusable = np.where(np.isfinite(weights).all(axis=-1), 0.0, np.nan)
                weights = np.where(np.isfinite(weights), weights, 0.0)
            if columns.ndim == 1:
                linear = Linear(source, columns, np.atleast_2d(weights))
            else:
                linear = self._scattered(source, columns, weights)
            self._leaves[key] = (
                add(self._input(linear, rows, finite=source == 0), self.column(unusable)),
                kept,
            )
        return self._leaves[key][0]

    def sparse_sum(self, source: int, columns: np.ndarray, matrix: sparse.csr_array) -> Node:
        """A leaf for the rows of a sparse matrix times a vector."""
        return self._input(Linear(source, columns, matrix), rows=True, finite=source == 0)

    def _scattered(self, source: int, columns: np.ndarray, weights: np.ndarray) -> Linear:
        first = columns.min()
        width = columns.shape[1]
        span = np.arange(first, columns.max() + 1)
        shape = (self.size, len(span))
        entries = (weights + np.zeros(columns.shape)).ravel()
        if math.prod(shape) <= SMALL_MATRIX or len(span) <= LEAST_SPARSITY * width:
            places = columns + (np.arange(self.size) * len(span) - first)[:, None]
            return Linear(source, span, np.bincount(places.ravel(), entries, math.prod(shape)).reshape(shape))
        starts = np.arange(self.size + 1) * width
        matrix = sparse.csr_array((entries, (columns - first).ravel(), starts), shape)
        if source:  # a product with a matrix of counts or of indicators is mostly zeros
            matrix.eliminate_zeros()
        return Linear(source, span, matrix)

    def _input(self, linear: Linear, rows: bool, sign: int = Sign.UNKNOWN, finite: bool = True) -> Node:
        self.inputs.append(linear)
        return input_slot(len(self.inputs) - 1, rows=rows, sign=sign, finite=finite)
