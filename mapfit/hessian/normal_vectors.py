"""Terms whose rows are vectors around linear means, with one covariance: their residuals, and that covariance.

A large covariance is a stage. A small one is written out, and is read from the curvature of the rows in their means.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Protocol

import numpy as np

from mapfit.graph.expression.node import ZERO
from mapfit.graph.tracing.program import Address, Linear, OpStage, reads
from mapfit.hessian.function import Function
from mapfit.hessian.gaussian_form import ConditionalBlocks, covariance_order
from mapfit.hessian.predictors import Form, Partials
from mapfit.hessian.tape import Tape
from mapfit.numerics.dense_cholesky import mirrored, triangle
from mapfit.numerics.tolerances import RELATIVE_ROUNDING

# Residuals that miss their linear prediction by less than this share of its move do so by rounding.
LINEAR = 1e-7


class Vectors(Protocol):
    """n vectors whose `length` is k. `locations` are the positions of the parameters that their means read."""

    length: int
    locations: np.ndarray

    def covariance(self, theta: np.ndarray) -> np.ndarray:
        """Their covariance, (k, k)."""

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """Each less its mean, (k, n)."""

    def design(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives of the means along the columns of `basis` (p, w), of shape (k or 1, n or 1, w)."""


class _InAStage(Vectors):
    """Those of the `GaussianForm` just before the last stage."""

    def __init__(self, function: Function, form: OpStage) -> None:
        self._function = function
        self.length = covariance_order(form)
        self._entries, self._values, self._means = form.inputs
        read: list[Linear | Address] = [self._means] if isinstance(self._means, Address) else []
        direct = [np.zeros(0, int)]
        for x in read:
            if x.source:
                read += reads(function.program[x.source - 1])
            else:
                direct.append(x.columns.ravel())
        self.locations = np.unique(np.concatenate(direct))

    def covariance(self, theta: np.ndarray) -> np.ndarray:
        source = self._entries.source
        entries = self._function.tape(theta, last_source=source).values[source][self._entries.columns]
        return mirrored(triangle(entries, self.length))

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        means = self._means
        if isinstance(means, Address):
            means = self._tape(theta, None).values[means.source][means.columns]
        return self._values - means

    def design(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        if not isinstance(self._means, Address):
            return np.zeros((1, 1, basis.shape[1]))
        return self._tape(theta, basis).jacobian(self._means.source)[self._means.columns]

    def _tape(self, theta: np.ndarray, basis: np.ndarray | None) -> Tape:
        return self._function.tape(theta, basis, last_source=self._means.source)


@dataclass(eq=False)
class _InRows(Vectors):
    """Those whose `means` are predictors of the last stage. The rows' gradient in them is inv(K) r."""

    function: Function
    means: list[int]

    def __post_init__(self) -> None:
        self.length = len(self.means)
        self._parts = [self.function.last.parts[i] for i in self.means]
        self.locations = np.unique(np.concatenate([part.columns for parts in self._parts for part in parts]))

    def covariance(self, theta: np.ndarray) -> np.ndarray:
        found = self.function.per_row(theta, tuple(combinations_with_replacement(self.means, 2)))
        precision = [[-found.get((min(i, j), max(i, j)), [0.0])[0] for i in self.means] for j in self.means]
        try:
            return np.linalg.inv(precision)
        except np.linalg.LinAlgError:
            return np.full(np.shape(precision), np.nan)

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        found = self.function.per_row(theta, tuple((i,) for i in self.means))
        return self.covariance(theta) @ [found.get((i,), np.zeros(self.function.size)) for i in self.means]

    def design(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        designs = [np.atleast_2d(sum(part.times(basis) for part in parts)) for parts in self._parts]
        return np.array(np.broadcast_arrays(*designs))


def vectors_of(function: Function) -> Vectors | None:
    """The vectors that a function's form suggests, or None. `has_linear_means` tells whether they are such."""
    forms = [stage for stage in function.program if covariance_order(stage)]
    if forms:
        form = function.program[-2]
        if len(forms) > 1 or forms[0] is not form or isinstance(form, ConditionalBlocks):
            return None
        assert isinstance(form, OpStage)
        # A single vector, as a Gaussian process is, has no scatter matrix to tell what its covariance should be.
        is_few = function.size <= covariance_order(form)
        return None if is_few or isinstance(form.inputs[1], Address) else _InAStage(function, form)
    parts = function.last.parts
    means = [i for i in _equally_curved(function.last.form) if not any(part.source for part in parts[i])]
    return _InRows(function, means) if len(means) > 1 else None


@lru_cache(maxsize=256)
def _equally_curved(form: Form) -> tuple[int, ...]:
    """The predictors in which all rows have one curvature, and slopes of their own."""
    partials = Partials(form, form.expression)
    sloped = (i for i in range(len(form.nodes)) if partials.of((i,)).rows)
    return tuple(i for i in sloped if partials.of((i, i)) is not ZERO and not partials.of((i, i)).rows)


def has_linear_means(vectors: Sequence[Vectors], theta: np.ndarray, other: np.ndarray) -> bool:
    """Whether between two points in general position the residuals change only as their design says."""
    for some in vectors:
        before = some.residuals(theta)
        move = some.design(theta, (other - theta)[:, None])[..., 0]
        misses = np.abs(some.residuals(other) + move - before).max(axis=1)
        if not (misses <= LINEAR * np.abs(move).max(axis=1) + RELATIVE_ROUNDING * np.abs(before).max(axis=1)).all():
            return False
    return True
