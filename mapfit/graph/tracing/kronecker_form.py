"""The Op for the quadratic forms and the log determinant of K = A_1 ⊗ ... ⊗ A_d + s I, from the factors' eigenvectors.

Those have no derivatives where eigenvalues repeat, as a kernel's do at any short or long length. The results have.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op


class KroneckerForm(Op):
    """r' inv(K) r for each row r of the residuals (n, k), and log det K. The other inputs are s and `count` factors."""

    __props__ = ("count",)

    def __init__(self, count: int) -> None:
        self.count = count
        self.gufunc_signature = f"(n,k),(),{','.join(f'(k{i},k{i})' for i in range(count))}->(n),()"

    def make_node(self, *inputs: Variable) -> Apply:
        """The node, with a vector and a scalar as its results."""
        return Apply(self, list(inputs), [pt.dvector(), pt.dscalar()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:  # type: ignore[override]
        """Decompose each factor."""
        outputs[0][0], outputs[1][0] = diagonalised(*inputs).forms()


class Diagonalised(NamedTuple):
    """K in the basis of its eigenvectors. Each array over the k elements has an axis for each factor, last."""

    vectors: list[np.ndarray]  # of each factor
    values: list[np.ndarray]  # of each factor, along its own axis
    variances: np.ndarray  # the eigenvalues of K, or NaN where one is not positive
    residuals: np.ndarray  # (n, k_1, ..., k_d)

    def forms(self) -> tuple[np.ndarray, np.ndarray]:
        """The results of `KroneckerForm`."""
        squares = (self.residuals**2 / self.variances).reshape(len(self.residuals), -1)
        return squares.sum(axis=1), np.array(np.log(self.variances).sum())


def diagonalised(residuals: np.ndarray, noise: np.ndarray, *factors: np.ndarray) -> Diagonalised:
    """From the inputs of a `KroneckerForm`."""
    spectra = [np.linalg.eigh(x) if np.isfinite(x).all() else (np.full(len(x), np.nan), x) for x in factors]
    values, vectors = list(np.meshgrid(*(x for x, _ in spectra), indexing="ij", sparse=True)), [x for _, x in spectra]
    variances = reduce(np.multiply, values) + noise
    rotated = times_each([x.T for x in vectors], residuals.reshape(-1, *variances.shape))
    return Diagonalised(vectors, values, np.where(variances > 0, variances, np.nan), rotated)


def times_each(matrices: list[np.ndarray], array: np.ndarray) -> np.ndarray:
    """The Kronecker product of d matrices, times the last d axes of an array."""
    for matrix in matrices:
        array = np.tensordot(array, matrix, (-len(matrices), 1))
    return array
