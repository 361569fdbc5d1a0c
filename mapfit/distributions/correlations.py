"""Correlation matrices as vectors of their correlations, which a table can show and a test can hold fixed.

A matrix is block diagonal, with blocks of the given `sizes`. Its vector has each block's pairs (i, j), i < j, in turn.
Row j of its Cholesky factor L follows from the partial correlations p[i, j] of i and j given all before i:

    L[j, i] = p[i, j] sqrt(v[i, j]),    L[j, j] = sqrt(v[j, j]),    v[i, j] = product over m < i of (1 - p[m, j]^2).

Each p may be anywhere in (-1, 1), whatever the others are (Lewandowski, Kurowicka and Joe 2009).
"""

import math
from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from mapfit.compat.pymc import printed_as
from mapfit.distributions.base import DrawnRV

# Added to each squared pivot. It is the size of their rounding, and keeps a factor smooth at a correlation of 1.
PIVOT_ROUNDING = 1e-14

type Triangle = dict[tuple[int, int], Any]  # the entries of a lower triangular matrix that are not zero


def pairs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The position (i, j) in the matrix of each element of the vector."""
    found: list[tuple[int, int]] = []
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        found += combinations(range(end - size, end), 2)
    return found


def _inner(lower: Triangle, i: int, j: int) -> Any:
    """The product of the rows i <= j, over the columns before i."""
    return sum(lower[i, m] * lower[j, m] for m in range(i) if (i, m) in lower)


def _factor(correlations: TensorVariable, sizes: Sequence[int]) -> Triangle:
    """Cholesky's recurrence, written out in scalars so that it can be traced."""
    position = {pair: k for k, pair in enumerate(pairs(sizes))}
    lower: Triangle = {}
    for j in range(sum(sizes)):
        earlier = [i for i in range(j) if (i, j) in position]
        for i in earlier:
            lower[j, i] = (correlations[..., position[i, j]] - _inner(lower, i, j)) / lower[i, i]
        lower[j, j] = pt.sqrt(1 + PIVOT_ROUNDING - _inner(lower, j, j)) if earlier else np.float64(1)
    return lower


def covariance_factor(sds: TensorVariable, correlations: TensorVariable, sizes: Sequence[int]) -> TensorVariable:
    """The Cholesky factor (n, n) of the covariance matrix with these standard deviations (n,) and correlations."""
    lower, span = _factor(correlations, sizes), range(sum(sizes))
    zero = pt.constant(np.float64(0))
    return pt.stack([pt.stack([sds[j] * lower[j, i] if (j, i) in lower else zero for i in span]) for j in span])


def _from_partials(partials: TensorVariable, sizes: Sequence[int]) -> TensorVariable:
    lower: Triangle = {}
    variances: list[Any] = [np.float64(1)] * sum(sizes)
    correlations = []
    for k, (i, j) in enumerate(pairs(sizes)):
        lower[j, i] = partials[..., k] * pt.sqrt(variances[j])
        correlations.append(_inner(lower, i, j) + lower[j, i] * pt.sqrt(variances[i]))
        variances[j] = variances[j] * (1 - partials[..., k] ** 2)
    return pt.stack(correlations, axis=-1)


def _to_partials(correlations: TensorVariable, sizes: Sequence[int]) -> TensorVariable:
    lower = _factor(correlations, sizes)
    partials = []
    for i, j in pairs(sizes):
        explained = sum(lower[j, m] ** 2 for m in range(i) if (j, m) in lower)
        partials.append(lower[j, i] / pt.sqrt(np.float64(1) - explained))
    return pt.stack(partials, axis=-1)


def _later_in_block(sizes: Sequence[int]) -> np.ndarray:
    """For each pair (i, j), the number of variables in its block that come after i, other than j."""
    ends = np.repeat(np.cumsum(sizes), sizes)
    return np.array([ends[i] - i - 2 for i, _ in pairs(sizes)], float)


class PartialCorrelations(Transform):
    """Keeps a matrix positive definite. The coordinates are Fisher's z, arctanh p, of the partial correlations."""

    name = "partial"
    ndim_supp = 1

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)

    def forward(self, value: Any, *inputs: Any) -> TensorVariable:
        """The coordinates of a vector of correlations."""
        return pt.arctanh(_to_partials(value, self.sizes))

    def backward(self, value: Any, *inputs: Any) -> TensorVariable:
        """The correlations at these coordinates."""
        return _from_partials(pt.tanh(value), self.sizes)

    def log_jac_det(self, value: Any, *inputs: Any) -> TensorVariable:
        """The sum of (1 + c / 2) log(1 - p^2), where c counts the later variables of the pair's block."""
        log_unexplained = 2 * (math.log(2) - value - pt.softplus(-2 * value))
        return ((1 + _later_in_block(self.sizes) / 2) * log_unexplained).sum(axis=-1)


def _one_block(vector: TensorVariable) -> tuple[int]:
    """The size of the matrix that has as many pairs as the vector has elements."""
    return (math.isqrt(2 * vector.type.shape[-1]) + 1,)


@printed_as("LKJCorrelations")
class LKJCorrelationsRV(DrawnRV):
    """Its parameter is the shape b of each partial correlation, whose (p + 1) / 2 is Beta(b, b)."""

    name = "lkj_correlations"
    extended_signature = "[rng],[size],(m)->[rng],(m)"

    @staticmethod
    def draw(rng: Any, size: Any, shapes: Any) -> tuple[Any, TensorVariable]:  # type: ignore[override]
        """The next state of the generator, and the correlations of independent partial ones."""
        whole = (*size, shapes.type.shape[-1])
        rng, shares = pt.random.beta(shapes, shapes, size=whole, rng=rng, return_next_rng=True)
        return rng, _from_partials(2 * shares - 1, _one_block(shapes))


class LKJCorrelations(pm.Continuous):
    """The correlations of an n by n matrix R whose density is proportional to det(R) ** (eta - 1)."""

    rv_type = LKJCorrelationsRV
    rv_op = LKJCorrelationsRV.rv_op

    @classmethod
    def dist(cls, n: int, eta: Any, **kwargs: Any) -> TensorVariable:  # type: ignore[override]
        """The distribution, which is `pymc.LKJCorr` as a vector of correlations."""
        return super().dist([pt.as_tensor(eta) + _later_in_block([n]) / 2], **kwargs)

    def support_point(rv: Any, size: Any, shapes: Any) -> TensorVariable:
        """No correlation."""
        return pt.zeros(shapes.type.shape[-1:])

    def logp(value: Any, shapes: Any) -> TensorVariable:
        """The density of the partial correlations, over the Jacobian of the correlations in them."""
        sizes = _one_block(shapes)
        log_unexplained = pt.log1p(-(_to_partials(value, sizes) ** 2))
        log_beta = 2 * pt.gammaln(shapes) - pt.gammaln(2 * shapes)
        powers = shapes - 1 - _later_in_block(sizes) / 2
        return (powers * log_unexplained - (2 * shapes - 1) * math.log(2) - log_beta).sum(axis=-1)
