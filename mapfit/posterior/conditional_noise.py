"""The scatter of q random effects about their conditional mode, from q standard normals e and n other coordinates z.

The effects' precision is L D L' in the order of its sparse factor, so the scatter is inv(L') D^(-1/2) e. That factor is
known at the stencil points 0, +I and -I of z.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mapfit.graph.backends.recording import substituted, times
from mapfit.graph.backends.routines import in_python
from mapfit.numerics.sparse_cholesky import RANK_OF_A_SUM, Factor

# L follows z if it has at most this many entries for each effect. More would be most of a gradient's work.
FEW_ENTRIES = 4


class Scatter(NamedTuple):
    """The `values` (q,), their log Jacobian in e up to a constant, and a `pullback` that includes that Jacobian.

    The pullback takes a gradient in the values to those in z and in e.
    """

    values: np.ndarray
    log_jac: float
    pullback: Callable[[np.ndarray], tuple[np.ndarray | float, np.ndarray]]


type Noise = Callable[[np.ndarray, np.ndarray], Scatter]


@dataclass(frozen=True)
class Affine:
    """``intercept + jacobian @ z``, with shapes (q,) and (q, n)."""

    intercept: np.ndarray
    jacobian: np.ndarray

    @staticmethod
    def through(values: np.ndarray) -> "Affine":
        """By central differences, from the values (2n + 1, q) at the stencil. One that is not finite gives zero."""
        ahead, behind = np.split(values[1:], 2)
        return Affine(values[0], np.nan_to_num((ahead - behind).T / 2, posinf=0.0, neginf=0.0))

    def at(self, z: np.ndarray) -> np.ndarray:
        """The value, (q,)."""
        return self.intercept + self.jacobian @ z


def constant_noise(factor: Factor) -> Noise:
    """The scatter with this one factor, whatever z is."""
    pattern = factor.pattern
    if pattern.n_sums:
        return _noise_with_sums(factor)
    spread = factor.pivots**-0.5
    if pattern.independent:
        return lambda z, e: Scatter(spread * e, 0.0, lambda gradient: (0.0, spread * gradient))
    spread = spread[pattern.order]
    below = sparse.coo_array(_below_diagonal(factor))

    def pullback(gradient: np.ndarray) -> tuple[float, np.ndarray]:
        return 0.0, spread * substituted(below.row, below.col, below.data, gradient[pattern.order])

    return lambda z, e: Scatter(substituted(below.col, below.row, below.data, spread * e)[pattern.place], 0.0, pullback)


def following_noise(factors: Sequence[Factor | None]) -> Noise:
    """The scatter with a factor that follows z, from the `factors` at the stencil. The first is not None.

    log D is taken to be linear in z, and so is artanh L where L is between -1 and 1. Along a series L is the
    correlation of neighbours, which must not pass 1. Its other entries are kept as they are at 0.
    """
    middle = factors[0]
    assert middle is not None
    pattern = middle.pattern
    if pattern.n_sums:
        return constant_noise(middle)
    known = [factor or middle for factor in factors]
    log_spread = Affine.through(np.log([factor.pivots[pattern.order] for factor in known]) / -2)
    below = sparse.coo_array(_below_diagonal(middle))
    rows, columns = below.row, below.col
    follows = np.zeros(0, int)
    if 0 < below.nnz <= FEW_ENTRIES * pattern.size:
        entries = np.array([_below_diagonal(factor)[rows, columns] for factor in known])
        follows = np.flatnonzero((np.abs(entries) < 1).all(axis=0))
        link = Affine.through(np.arctanh(entries[:, follows]))

    def noise(z: np.ndarray, e: np.ndarray) -> Scatter:
        log_spreads = log_spread.at(z)
        spread = np.exp(log_spreads)
        weights = below.data
        if len(follows):
            weights = np.array(weights, like=e)
            moving = np.tanh(link.at(z))
            weights[follows] = moving
        values = substituted(columns, rows, weights, spread * e)

        def pullback(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            adjoints = substituted(rows, columns, weights, gradient[pattern.order])
            by_e = spread * adjoints
            by_z = (by_e * e + 1) @ log_spread.jacobian
            if len(follows):
                by_z -= (adjoints[columns[follows]] * values[rows[follows]] * (1 - moving * moving)) @ link.jacobian
            return by_z, by_e

        return Scatter(values[pattern.place], log_spreads.sum(), pullback)

    return noise


def without_inherited(noise: Noise, nesting: sparse.csr_array) -> Noise:
    """(I - nesting) times the scatter. What follows the effects that one is centred on comes through its centre."""
    own = sparse.csr_array(sparse.eye_array(nesting.shape[0]) - nesting)

    def own_noise(z: np.ndarray, e: np.ndarray) -> Scatter:
        values, log_jac, pullback = noise(z, e)
        return Scatter(times(own, values), log_jac, lambda gradient: pullback(times(own.T, gradient)))

    return own_noise


def _below_diagonal(factor: Factor) -> sparse.csr_array:
    """L - I, in the factor's order."""
    order = factor.pattern.order
    below = sparse.csr_array(sparse.tril(factor.root[order] * factor.pivots[order] ** -0.5, -1))
    below.eliminate_zeros()
    return below


def _noise_with_sums(factor: Factor) -> Noise:
    """R = inv(A) G, for the precision A and its `root` G.

    R'AR = G' inv(A) G is the identity but for a few directions, which are found and rescaled.
    """
    size = factor.pattern.size
    lower = factor.root
    upper = sparse.csr_array(lower.T)
    probes = np.random.default_rng(0).normal(size=(size, RANK_OF_A_SUM * factor.pattern.n_sums))
    span = np.linalg.qr(upper @ factor.solve(lower @ probes) - probes).Q
    variances, rotation = np.linalg.eigh(span.T @ (upper @ factor.solve(lower @ span)))
    span = span @ rotation
    correction = span * (variances**-0.5 - 1)

    def rescaled(e: np.ndarray) -> np.ndarray:
        return e + correction @ (e @ span)

    forward = in_python(lambda e: (factor.solve(lower @ rescaled(e)),), size, [(size,)])
    reverse = in_python(lambda gradient: (rescaled(upper @ factor.solve(gradient)),), size, [(size,)])
    return lambda z, e: Scatter(forward(e)[0], 0.0, lambda gradient: (0.0, reverse(gradient)[0]))
