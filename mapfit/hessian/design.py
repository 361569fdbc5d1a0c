"""Design matrices: how a predictor depends on the parameters, and the product X'g."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression.node import ONE
from mapfit.graph.tracing.program import RowStage, as_matrix
from mapfit.graph.tracing.slots import SMALL_MATRIX
from mapfit.hessian.predictors import Predictor


class NotRowwise(Exception):
    """Some parameters reach a function through something other than its own linear predictors."""


def as_slice(positions: np.ndarray) -> slice | np.ndarray:
    """A slice if the positions are consecutive, which is much quicker to index by."""
    count = len(positions)
    first = int(positions[0]) if count else 0
    consecutive = count < 2 or positions.tobytes() == np.arange(first, first + count, dtype=positions.dtype).tobytes()
    return slice(first, first + count) if consecutive else positions


def _multiplier(matrix: Any) -> Callable[[Any], Any]:
    """`dot` is the quicker, ten times so for one column, but it copies a block of a larger matrix."""
    return matrix.dot if isinstance(matrix, np.ndarray) and matrix.flags.forc else matrix.__matmul__


@dataclass(frozen=True, eq=False)
class Part:
    """One summand of a predictor: ``matrix @ source[columns]``, where `source` is numbered as on the tape.

    The matrix is dense or sparse. A `shared` part is the same in every row: its matrix has one row, or is None for a
    single element of the source. In a Hessian's design, ``matrix @ through`` may stand for the matrix.
    """

    source: int
    columns: np.ndarray
    matrix: Any
    shared: bool = False
    through: np.ndarray | None = None

    @cached_property
    def where(self) -> slice | np.ndarray:
        """`columns`, as a slice if possible."""
        return as_slice(self.columns)

    @cached_property
    def first(self) -> int:
        """The first of the `columns`."""
        return int(self.columns[0])

    @property
    def is_a_parameter(self) -> bool:
        """Whether it is one element of the parameter vector."""
        return self.matrix is None and not self.source

    @property
    def is_sparse(self) -> bool:
        """Whether it has a sparse matrix."""
        return not (self.matrix is None or isinstance(self.matrix, np.ndarray))

    @cached_property
    def transposed(self) -> Any:
        """X'."""
        return self.matrix.T

    @cached_property
    def forward(self) -> Callable[[Any], Any]:
        """The product with X."""
        return _multiplier(self.matrix)

    @cached_property
    def backward(self) -> Callable[[Any], Any]:
        """The product with X'."""
        return _multiplier(self.transposed)

    @cached_property
    def column_sums(self) -> np.ndarray:
        """X'1."""
        return self.backward(np.ones(self.matrix.shape[0]))

    @cached_property
    def gram(self) -> Any:
        """X'X."""
        return self.transposed @ self.matrix

    def rows(self, rows: slice) -> "Part":
        """The part for these rows only. It drops columns that they do not use, if those outnumber its entries."""
        if self.shared:
            return self
        matrix = self.matrix[rows]
        if not sparse.issparse(matrix) or matrix.shape[1] <= matrix.nnz or not matrix.nnz:
            return Part(self.source, self.columns, matrix)
        first, last = matrix.indices.min(), matrix.indices.max()
        if last - first < matrix.nnz:  # as in data that are sorted by group
            used, indices = np.arange(first, last + 1), matrix.indices - first
        else:
            used, indices = np.unique(matrix.indices, return_inverse=True)
        narrow = sparse.csr_array((matrix.data, indices, matrix.indptr), (matrix.shape[0], len(used)))
        return Part(self.source, self.columns[used], narrow)

    def times(self, source: np.ndarray) -> Any:
        """The part's value, given its source; or its Jacobian, given the source's."""
        if self.matrix is None:
            return source[self.first]
        read = source[self.where]
        if self.source and not np.isfinite(read.sum()):
            # A stage's element that has no value must not reach the rows that a dense matrix gives none of it.
            product = sparse.csr_array(self.matrix) @ read
        elif read.ndim == 2 and isinstance(self.matrix, np.ndarray):
            product = (read.T @ self.transposed).T  # stored by columns, which NumPy scales by rows far sooner
        else:
            product = self.forward(read)
        return product[0] if self.shared else product

    def vjp(self, derivatives: Any, count: int) -> Any:
        """X'g, where g is an array over `count` rows, or a scalar that they share."""
        if not self.shared:
            return self.backward(derivatives) if derivatives.ndim else derivatives * self.column_sums
        total = total_of(derivatives, count)
        return total if self.matrix is None else total * self.matrix[0]


def parts_of(predictor: Predictor, stage: RowStage) -> tuple[Part, ...]:
    """The matrices that make up a predictor. A large one is used where it lies; small ones are joined."""
    if not predictor.node.rows:
        linear = stage.inputs[predictor.node.slot]
        return (Part(linear.source, linear.columns, linear.matrix, shared=True),)
    parts = []
    narrow = []
    wide: dict[tuple[int, bytes], Part] = {}
    for slot, coefficient in predictor.terms:
        linear = stage.inputs[slot.slot]
        matrix = linear.matrix
        if coefficient is not ONE or not slot.rows:
            column = evaluate_on_data(coefficient, stage.data)
            factor = (column if np.ndim(column) else np.full(stage.size, column))[:, None]
            matrix = factor if matrix is None else matrix * factor
        assert matrix is not None
        if sparse.issparse(matrix):
            parts.append(Part(linear.source, linear.columns, sparse.csr_array(matrix)))
        elif linear.source == 0 and (matrix.shape[1] == 1 or matrix.size <= SMALL_MATRIX):
            narrow.append(Part(0, linear.columns, matrix))
        else:
            # Terms in the same columns are one part, as the sum of each option's predictor times its count is.
            key = linear.source, linear.columns.tobytes()
            wide[key] = Part(linear.source, linear.columns, matrix + wide[key].matrix if key in wide else matrix)
    parts += wide.values()
    if narrow:
        narrow.sort(key=lambda part: part.columns[0])
        joined = np.concatenate([part.matrix.T for part in narrow], dtype=float).T
        parts.append(Part(0, np.concatenate([part.columns for part in narrow]), np.asfortranarray(joined)))
    return tuple(parts)


def sparse_design(parts: Sequence[Part], numbers: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """The sum of the parts' matrices in some of the parameters. `numbers` gives each parameter its column, or -1."""
    designs = []
    for part in parts:
        matrix = as_matrix(part.matrix)
        if part.shared:
            matrix = sparse.csr_array(matrix)[np.zeros(shape[0], int)]
        columns = numbers[part.columns]
        chosen = np.flatnonzero(columns >= 0)
        rows = _stored_by_rows(matrix[:, chosen])
        design = sparse.csr_array((rows.data, columns[chosen][rows.indices], rows.indptr), shape)
        design.sum_duplicates()
        designs.append(design)
    return sum(designs[1:], designs[0])


def _stored_by_rows(matrix: np.ndarray | sparse.sparray) -> sparse.csr_array:
    """A matrix in CSR form. SciPy converts a dense one through a list of coordinates, which takes far longer."""
    if not isinstance(matrix, np.ndarray):
        return sparse.csr_array(matrix)
    height, width = matrix.shape
    layout = np.tile(np.arange(width), height), width * np.arange(height + 1)
    stored = sparse.csr_array((matrix.flatten(), *layout), matrix.shape)
    stored.eliminate_zeros()
    return stored


def total_of(values: Any, count: int) -> Any:
    """The sum over `count` rows of an array, or of a scalar that they share."""
    return np.add.reduce(values) if values.ndim else values * count


def scatter(target: np.ndarray, part: Part, values: Any) -> None:
    """Add `values` to `target` at the part's columns, which may repeat."""
    if part.matrix is None:  # one element, which is far quicker to index than a slice
        target[part.first] += values
    elif isinstance(part.where, slice):
        target[part.where] += values
    else:
        np.add.at(target, part.columns, values)
