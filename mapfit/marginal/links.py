"""The linear map from the rows' second derivatives in two predictors to the entries of the effects' Hessian."""

from functools import cached_property

import numpy as np
from scipy import sparse

from mapfit.graph.backends.recording import DENSE_PER_ENTRY, Vector, times
from mapfit.numerics.elimination import LARGEST_CORNER, TooDense
from mapfit.numerics.sparse_cholesky import Pattern
from mapfit.numerics.sparse_steps import row_pairs

# A column of a design is dense if its products with the others come to over this many for each row of the design.
DENSE_PRODUCTS = 2
# With fewer dense columns than this, BLAS gains nothing.
FEWEST_DENSE = 8


class Link:
    """For the designs Z_i and Z_j, (n, q): the map from f, (n,), to Z_i' diag(f) Z_j, plus its transpose if i != j.

    Each pair of entries in a row is listed, at `rows` and `columns` of the result. But the product of the designs'
    `dense` columns, such as a spline's, is left to BLAS. Call `bind` before the map is used.
    """

    def __init__(self, left: sparse.csr_array, right: sparse.csr_array) -> None:
        self._count = 1 if left is right else 2
        self._size = left.shape[0]
        self._dense_columns = _dense_columns(left, right), _dense_columns(right, left)
        self._blocks: list[np.ndarray] = []
        products = [(left, right)]
        if min(map(len, self._dense_columns)) >= FEWEST_DENSE:
            if len(self.dense) > LARGEST_CORNER:
                raise TooDense(len(self.dense))
            self._blocks = [
                x[:, chosen].toarray() for x, chosen in zip((left, right), self._dense_columns, strict=True)
            ]
            left_rest, right_rest = map(_without, (left, right), self._dense_columns)
            products = [(left_rest, right), (left - left_rest, right_rest)]
        else:
            self._dense_columns = np.zeros(0, int), np.zeros(0, int)
        listed = [_listed(*designs, symmetric=left is right) for designs in products]
        self._data_rows, self.rows, self.columns, self._values = map(np.concatenate, zip(*listed, strict=True))

    @property
    def dense(self) -> np.ndarray:
        """The effects that the product ties all together."""
        return np.union1d(*self._dense_columns)

    def bind(self, pattern: Pattern) -> None:
        """Find the map's entries in a pattern that has them all."""
        entries = pattern.find(self.rows, self.columns)
        # An entry stands for itself and its mirror image, and so does a pair of different predictors.
        values = self._values * (self._count / pattern.multiplicity[entries])
        self._to_rows = sparse.csr_array((values, (self._data_rows, entries)), (self._size, pattern.n_entries))
        self._to_entries = self._to_rows.T
        del self._data_rows, self.rows, self.columns, self._values
        left, right = np.meshgrid(*self._dense_columns, indexing="ij")
        self._block_entries = pattern.find(left.ravel(), right.ravel())
        self._block_shares = self._count / pattern.multiplicity[self._block_entries]

    @property
    def numbers_read(self) -> int:
        """The listed pairs, and as many as the dense ones cost."""
        return self._to_rows.nnz + self._size * len(self._block_entries) // DENSE_PER_ENTRY

    @cached_property
    def _block_products(self) -> np.ndarray:
        """The dense columns' part of the transposed map as a matrix, since only products with vectors are recorded."""
        left, right = self._blocks
        return (left[:, :, None] * right[:, None]).reshape(self._size, -1) * self._block_shares

    def entries(self, derivatives: np.ndarray) -> np.ndarray:
        """The map itself, onto the pattern's entries. Where all the rows have one curvature, it is only a multiple."""
        if isinstance(derivatives, Vector):
            return self._weighted_products(derivatives)
        if len(derivatives) and derivatives[0] == derivatives[-1] and (derivatives == derivatives[0]).all():
            return derivatives[0] * self._cross_products
        return self._weighted_products(derivatives)

    @cached_property
    def _cross_products(self) -> np.ndarray:
        return self._weighted_products(np.ones(self._size))

    def _weighted_products(self, derivatives: np.ndarray) -> np.ndarray:
        entries = times(self._to_entries, derivatives)
        if self._blocks and isinstance(derivatives, Vector):
            np.add.at(entries, self._block_entries, derivatives @ self._block_products)
        elif self._blocks:
            left, right = self._blocks
            product = (left.T * derivatives) @ right
            entries += np.bincount(self._block_entries, product.ravel() * self._block_shares, len(entries))
        return entries

    def by_row(self, entries: np.ndarray) -> np.ndarray:
        """The transposed map, (n,). Of C times `Pattern.multiplicity` it is diag(Z_i C Z_j'), doubled if i != j."""
        result = times(self._to_rows, entries)
        if self._blocks and isinstance(entries, Vector):
            result += self._block_products @ entries[self._block_entries]
        elif self._blocks:
            left, right = self._blocks
            block = (entries[self._block_entries] * self._block_shares).reshape(left.shape[1], -1)
            result += np.einsum("ij,ij->i", left @ block, right)
        return result


def _dense_columns(design: sparse.csr_array, other: sparse.csr_array) -> np.ndarray:
    widths = np.diff(other.indptr)
    if widths.max(initial=0) < FEWEST_DENSE:
        return np.zeros(0, int)
    products = np.bincount(design.indices, np.repeat(widths, np.diff(design.indptr)))
    return np.flatnonzero(products > DENSE_PRODUCTS * design.shape[0])


def _without(design: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    rest = design.copy()
    rest.data[np.isin(rest.indices, columns)] = 0.0
    rest.eliminate_zeros()
    return rest


def _listed(left: sparse.csr_array, right: sparse.csr_array, symmetric: bool) -> tuple[np.ndarray, ...]:
    """For each pair of entries in a row: that row, their columns and their product. Mirror images are merged."""
    rows, first, second = row_pairs(left, right)
    u, v = left.indices[first], right.indices[second]
    values = left.data[first] * right.data[second]
    if not symmetric:
        return rows, u, v, values
    lower = u >= v
    return rows[lower], u[lower], v[lower], np.where(u == v, values, 2 * values)[lower]
