"""Shortens a sum of squares to about one row for each effect, by an orthogonal transformation of its rows.

Suppose that the rows add up to

    c(theta) |e|^2 + sum_m g_m(theta) sum_r d_mr,    e = sum_k s_k(theta) X_k z + sum_j t_j(theta) y_j,

with scalars c, g, s and t, and data d, X and y. If the orthonormal columns of Q span all of X and y, then |e| = |Q'e|,
so Q'X and Q'y can stand for the data. Rows that read the same elements of z form a cell, and Q has a few columns for
each cell. What those leave of the dense columns goes through one QR decomposition. Unlike cross products, this loses
no digits (Golub 1965, Numerische Mathematik 7, 206-216; Pinheiro and Bates 2000, Mixed-Effects Models, section 2.2).
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import lapack

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, constant, data_slot, input_slot
from mapfit.graph.tracing.inlining import separated_form
from mapfit.graph.tracing.program import Linear, RowStage, inputs_in, without_unused_inputs
from mapfit.graph.tracing.summands import Summand, slope
from mapfit.numerics.threads import blas_for

# A pass over fewer rows than this is mostly the interpreter's time, which shortening them would not save.
FEWEST_ROWS = 2_000
# The rows are kept as they are unless at most this share of them would be left.
MOST_LEFT = 0.5
# Orthogonalising takes a pass for each pair of the sparse entries in a row, so there may be only so many.
MOST_ENTRIES = 40
# What is left of a column in a cell is rounding, if it is less than this share of the column.
DEPENDENT = 1e-14
# LAPACK's block size for a tall QR decomposition.
QR_BLOCK = 16

# A factor that all rows share, and an expression of the data.
type _Product = tuple[Node, Node]


class _Square(NamedTuple):
    """A row as ``scale * weight * e ** 2`` plus the `rest`. e is the sum of the `offsets` and the `slopes` * inputs."""

    scale: Node
    weight: Node
    slopes: list[tuple[Node, Node, Linear]]
    offsets: list[_Product]
    rest: list[_Product]


class _Entries(NamedTuple):
    """A sparse matrix of n rows, as the `columns` and `values` of each row's k entries, both (k, n)."""

    columns: np.ndarray
    values: np.ndarray


@np.errstate(all="ignore")
def shortened(summand: Summand, is_effect: np.ndarray) -> Summand:
    """An equal sum of far fewer rows, if it has the form of the module's docstring. Otherwise `summand` itself."""
    stage = summand.stages[-1]
    assert isinstance(stage, RowStage)
    square = _as_square(stage) if stage.size >= FEWEST_ROWS else None
    if square is None:
        return summand

    def column(x: Node) -> np.ndarray:
        return np.broadcast_to(evaluate_on_data(x, stage.data), stage.size)

    counts = 1.0 if summand.weights is None else summand.weights
    root = np.sqrt(counts * column(square.weight))
    narrow: list[tuple[Node, Linear, _Entries]] = []
    wide: list[tuple[Node, Linear | None, np.ndarray, np.ndarray]] = []  # a matrix, and a factor for each row
    for scalar, data, linear in square.slopes:
        matrix: Any = linear.matrix
        if not sparse.issparse(matrix):
            wide.append((scalar, linear, matrix, root * column(data)))
        elif matrix.shape[1] <= MOST_ENTRIES and not linear.source and not is_effect[linear.columns].any():
            wide.append((scalar, linear, matrix.toarray(), root * column(data)))
        elif np.diff(matrix.indptr).max() > MOST_ENTRIES:
            return summand
        else:
            narrow.append((scalar, linear, _entries_of(matrix, root * column(data))))
    wide += [(scalar, None, column(data)[:, None], root) for scalar, data in square.offsets]
    if sum(len(entries.values) for *_, entries in narrow) > MOST_ENTRIES:
        return summand
    cells = _Cells([entries for *_, entries in narrow], stage.size)
    ends = np.cumsum([0, *(matrix.shape[1] for _, _, matrix, _ in wide)])
    if cells.most_rows + ends[-1] > MOST_LEFT * stage.size:
        return summand
    columns = np.empty((ends[-1], stage.size))
    for (*_, matrix, factors), (first, end) in zip(wide, pairwise(ends), strict=True):
        np.multiply(matrix.T, factors, out=columns[first:end])
    if not np.isfinite(columns.sum() + sum(np.square(x).sum() for x in cells.columns)):
        return summand

    projected = _projected(cells.basis, columns)
    size = len(projected)
    inputs = list(stage.inputs)
    data_columns: list[np.ndarray] = []

    def as_input(linear: Linear, matrix: Any) -> Node:
        inputs.append(replace(linear, matrix=matrix))
        return input_slot(len(inputs) - 1, rows=True, finite=not linear.source)

    def as_data(values: np.ndarray) -> Node:
        data_columns.append(np.ascontiguousarray(values))
        return data_slot(len(data_columns) - 1, finite=True)

    parts = []
    for scalar, linear, entries in narrow:
        matrix = cells.projected(entries, (size, len(linear.columns)))
        parts.append(a.multiply(scalar, as_input(linear, matrix)))
    for (scalar, source, *_), (first, end) in zip(wide, pairwise(ends), strict=True):
        mine = projected[:, first:end]
        parts.append(a.multiply(scalar, as_data(mine[:, 0]) if source is None else as_input(source, mine.copy())))
    terms = [a.multiply(square.scale, a.product([(a.add(*parts), 2.0)]))]
    for scalar, data in square.rest:
        terms.append(a.multiply(scalar, as_data(np.full(size, np.sum(counts * column(data)) / size))))
    checks = tuple((check, words) for check, words in stage.checks if not check.rows)
    short = RowStage(size, a.add(*terms), checks, tuple(data_columns), tuple(inputs))
    return Summand((*summand.stages[:-1], without_unused_inputs(short)), None)


def _as_square(stage: RowStage) -> _Square | None:
    """The stage's expression in the form of the module's docstring, or None if it has no such form."""
    for check, _ in stage.checks:
        if check.rows and (check.varies or not np.all(evaluate_on_data(check, stage.data))):
            return None
    rest, squares = _products(stage.expression)
    if len(squares) != 1:
        return None
    bases = [base for base, power in a.factors_of(squares[0][0]) if power == 2 and base.rows and base.varies]
    if len(bases) != 1:
        return None
    others = a.product(factor for factor in a.factors_of(squares[0][0]) if factor[0] is not bases[0])
    multiplier = separated_form(others)
    if multiplier is None or len(multiplier) != 1:
        return None
    slots = [slot for slot in inputs_in(bases[0]) if slot.rows]
    slopes = []
    for slot in slots:
        derivative = slope(bases[0], slot)
        products = None if derivative is None else separated_form(derivative)
        if products is None:
            return None
        slopes += [(scalar, data, stage.inputs[slot.slot]) for scalar, data in products]
    offsets, unseparated = _products(a.substitute(bases, dict.fromkeys(slots, ZERO))[0])
    scale, weight = multiplier[0]
    return None if unseparated else _Square(a.scale(scale, squares[0][1]), weight, slopes, offsets, rest)


def _products(x: Node) -> tuple[list[_Product], list[tuple[Node, float]]]:
    """The terms of a sum that are products of a shared factor and data; and the others, with their weights."""
    offset, terms = a.terms_of(x)
    products = [(ONE, constant(offset))] if offset else []
    others = []
    for term, weight in terms:
        found = separated_form(term)
        if found is None:
            others.append((term, weight))
        else:
            products += [(scalar, a.scale(data, weight)) for scalar, data in found]
    return products, others


def _entries_of(matrix: sparse.csr_array, factors: np.ndarray) -> _Entries:
    """diag(factors) times the matrix. A short row is filled up with the column -1 and the value 0."""
    widths = np.diff(matrix.indptr)
    positions = np.arange(widths.max())[:, None]
    if widths.min() == len(positions):
        shape = len(widths), len(positions)
        return _Entries(matrix.indices.reshape(shape).T, matrix.data.reshape(shape).T * factors)
    places = np.minimum(matrix.indptr[:-1] + positions, matrix.nnz - 1)
    is_stored = positions < widths
    return _Entries(np.where(is_stored, matrix.indices[places], -1), is_stored * matrix.data[places] * factors)


def _distinct(vectors: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for vector in vectors:
        if not any(vector[-1] == other[-1] and np.array_equal(vector, other) for other in kept):
            kept.append(vector)
    return kept


class _Cells:
    """The sets of rows that have their entries in the same columns of each of some matrices.

    `codes` (n,) has each row's cell, `first` has a row of each cell, and `columns` are the distinct vectors of values.
    """

    def __init__(self, matrices: list[_Entries], size: int) -> None:
        self.codes = np.zeros(size, np.int64)
        for columns in _distinct([x for entries in matrices for x in entries.columns]):
            self.codes = pd.factorize(self.codes * (int(columns.max()) + 2) + columns)[0]
        sizes = np.bincount(self.codes)
        self.first = np.empty(len(sizes), int)
        self.first[self.codes] = np.arange(size)
        self.columns = _distinct([x for entries in matrices for x in entries.values])
        self.most_rows = int(np.minimum(sizes, len(self.columns)).sum())

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, values)

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """Vectors (k, n) that span `columns` in each cell, where each is of unit length or zero; and which, (cells, k).

        They come from Gram and Schmidt's method, applied twice so that they are orthogonal to rounding.
        """
        units: list[np.ndarray] = []
        is_used = np.empty((len(self.first), len(self.columns)), bool)
        for k, column in enumerate(self.columns):
            left = column
            for unit in units * 2:
                left = left - unit * self._sums(unit * left)[self.codes]
            squares = self._sums(left**2)
            is_used[:, k] = squares > DEPENDENT**2 * self._sums(column**2)
            units.append(left * np.where(is_used[:, k], squares**-0.5, 0.0)[self.codes])
        return np.reshape(units, (-1, len(self.codes))), is_used

    @cached_property
    def basis(self) -> sparse.csc_array:
        """The cells' part of Q', with a row for each unit vector."""
        units, is_used = self._units
        numbers = np.maximum(np.cumsum(is_used).reshape(is_used.shape) - 1, 0)
        layout = numbers[self.codes].ravel(), len(units) * np.arange(len(self.codes) + 1)
        return sparse.csc_array((units.T.ravel(), *layout), (is_used.sum(), len(self.codes)))

    def projected(self, entries: _Entries, shape: tuple[int, int]) -> sparse.csr_array:
        """Q' times one of the matrices, with empty rows below it."""
        values = self.basis @ entries.values.T
        # An entry that cancels exactly stays, as rounding. Variances of predictions need its place in the factor.
        values = np.where(values == 0, np.finfo(float).eps ** 2 * np.abs(values).max(axis=0, initial=0), values)
        columns = entries.columns.T[self.first[np.nonzero(self._units[1])[0]]]
        is_stored = columns >= 0
        return sparse.csr_array((values[is_stored], (np.nonzero(is_stored)[0], columns[is_stored])), shape)


def _projected(basis: sparse.csc_array, columns: np.ndarray) -> np.ndarray:
    """Q' times the m `columns`, (m, n), which are overwritten, above the triangle (m, m) of what Q leaves of them."""
    count, transposed = len(columns), basis.T
    top = np.empty((basis.shape[0], count))
    for j, column in enumerate(columns):
        top[:, j] = basis @ column
        column -= transposed @ top[:, j]
    if not count:
        return top
    with blas_for(count):
        triangle = lapack.dgeqrt(min(QR_BLOCK, count), columns.T, overwrite_a=True)[0][:count]
    return np.vstack([top, np.triu(triangle)])
