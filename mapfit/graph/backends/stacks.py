"""Linear algebra on a whole stack of small matrices in one call of NumPy, where PyTensor loops over them in Python."""

from typing import Any

import numpy as np
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det

# Above this order the loop costs less than the arithmetic, and NumPy would factorise a triangle in vain.
LARGEST_ORDER = 24


def can_run(op: Any, matrices: np.ndarray) -> bool:
    """Whether `run` takes an Op, with this first input."""
    is_known = type(op) in (Cholesky, MatrixInverse, Det) or (type(op) is Solve and op.assume_a == "gen")
    is_triangular = type(op) is SolveTriangular and not op.unit_diagonal
    return (is_known or is_triangular) and matrices.shape[-1] <= LARGEST_ORDER


def run(op: Any, matrices: np.ndarray, *right: np.ndarray) -> np.ndarray:
    """The Op's result for each of the `matrices`. Raises LinAlgError if one of them has none."""
    if isinstance(op, Det):
        return np.linalg.det(matrices)
    if isinstance(op, MatrixInverse):
        return np.linalg.inv(matrices)
    if isinstance(op, Cholesky):
        return np.linalg.cholesky(matrices, upper=not op.lower)
    if op.b_ndim == 1:
        return _solve(op, matrices, right[0][..., None])[..., 0]
    return _solve(op, matrices, right[0])


def _solve(op: Any, matrices: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Elimination exchanges no rows of an upper triangle, so a lower one is reversed, to be as accurate."""
    if not isinstance(op, SolveTriangular):
        return np.linalg.solve(matrices, columns)
    if not op.lower:
        return np.linalg.solve(np.triu(matrices), columns)
    return np.linalg.solve(np.triu(matrices[..., ::-1, ::-1]), columns[..., ::-1, :])[..., ::-1, :]
