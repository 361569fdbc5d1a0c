"""The joint log density as a function of the effects, and its integral over them around the mode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse, special

from mapfit.hessian.density import JointDensity
from mapfit.marginal.terms import EffectTerm, Key
from mapfit.numerics.sparse_cholesky import Factor, Pattern, row_pairs

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Mode:
    """The joint vector at the effects' mode, the log density there, and minus its Hessian in the effects."""

    point: np.ndarray
    value: float
    factor: Factor

    @property
    def laplace(self) -> float:
        return self.value + self.factor.pattern.size * LOG_ROOT_TWO_PI - self.factor.log_determinant / 2


class Integrand(Protocol):
    effects: np.ndarray  # their positions in the joint vector
    pattern: Pattern
    gaussian: bool  # in the effects, so that Laplace's formula is exact

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The value, the gradient in the effects, and the entries of minus their Hessian."""

    def integral(self, mode: Mode, nodes: int, order: int) -> tuple[float, Any]:
        """The log of the integral; and at order 1 its gradient, at the other parameters' places in the joint vector."""


class RowIntegrand:
    """Terms in which the effects sit in linear predictors. The Hessian is sparse, and the gradient exact."""

    def __init__(self, terms: Sequence[EffectTerm], effects: np.ndarray) -> None:
        self.terms, self.effects = terms, effects
        self.gaussian = all(term.quadratic for term in terms)
        links = {}
        for term in terms:
            for i, j in term.pairs:
                left, right = term.designs[i], term.designs[j]
                rows, first, second = row_pairs(left, right)
                u, v = left.indices[first], right.indices[second]
                # An entry stands for itself and its mirror image, and so does a pair of different predictors.
                share = np.where(u == v, 1.0, 0.5) * (1 if i == j else 2)
                links[term, (i, j)] = rows, u, v, share * left.data[first] * right.data[second]
        ends = ([np.zeros(0, int), *(link[k] for link in links.values())] for k in (1, 2))
        self.pattern = Pattern(len(effects), *map(np.concatenate, ends))
        # Each maps the rows' second derivatives to the Hessian's entries, and its transpose maps back.
        self._maps = {
            (term, pair): sparse.csr_array(
                (weights, (rows, self.pattern.find(u, v))), (term.size, len(self.pattern.keys))
            )
            for (term, pair), (rows, u, v, weights) in links.items()
        }
        self._transposed = {key: matrix.T for key, matrix in self._maps.items()}
        self._multiplicity = np.where(self.pattern.rows == self.pattern.columns, 1.0, 2.0)

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, entries = 0.0, np.zeros(len(self.effects)), np.zeros(len(self.pattern.keys))
        for term in self.terms:
            derivatives = term.derivatives(point, 2)
            value += derivatives[()].sum()
            for i, design in term.transposed.items():
                gradient += design @ derivatives[i,]
            for pair in term.pairs:
                entries -= self._transposed[term, pair] @ derivatives[pair]
        return value, gradient, entries

    @cached_property
    def groups(self) -> dict[EffectTerm, np.ndarray] | None:
        """The one effect of each row, or one past the last for a row with none. None if a row has several."""
        groups = {}
        for term in self.terms:
            reach = sum(map(abs, term.designs.values()), sparse.csr_array((term.size, len(self.effects))))
            if (counts := np.diff(reach.indptr)).max(initial=0) > 1:
                return None
            groups[term] = np.full(term.size, len(self.effects))
            groups[term][counts > 0] = reach.indices
        return groups

    def integral(self, mode: Mode, nodes: int, order: int) -> tuple[float, Any]:
        if nodes > 1:
            return self._quadrature(mode, nodes, order)
        return mode.laplace, self._gradient(mode, mode.factor.inverse, {(): 1.0}, 0.0) if order else None

    def _gradient(self, mode: Mode, covariance: np.ndarray, own: dict[Key, Any], slope: Any) -> np.ndarray:
        """Add to `slope` what comes from the change in the curvature, and then from the mode's own move."""
        spread = covariance * self._multiplicity / 2
        for term in self.terms:
            weights = own | {pair: self._maps[term, pair] @ spread for pair in term.pairs}
            slope = slope + term.slope(mode.point, weights) if weights else slope
        move = mode.factor.solve(slope[self.effects])
        for term in self.terms:
            if term.designs:
                slope += term.slope(mode.point, {(i,): design @ move for i, design in term.designs.items()})
        return slope

    def _quadrature(self, mode: Mode, nodes: int, order: int) -> tuple[float, Any]:
        """Gauss-Hermite quadrature for each effect, centred on its mode and scaled by its curvature."""
        groups, count, diagonal = self.groups or {}, len(self.effects), self.pattern.diagonal
        scale, (places, masses) = np.sqrt(mode.factor.inverse[diagonal]), special.roots_hermitenorm(nodes)
        points = np.tile(mode.point, (nodes, 1))
        points[:, self.effects] += np.outer(places, scale)
        logs = np.array(
            [sum(np.bincount(groups[t], t.derivatives(x, 0)[()], count + 1) for t in self.terms) for x in points]
        )
        heights = np.where(np.isnan(logs[:, :-1]), -np.inf, logs[:, :-1]) + (np.log(masses) + places**2 / 2)[:, None]
        totals = special.logsumexp(heights, axis=0)
        value = float((totals + np.log(scale)).sum() + logs[0, -1])
        if not order:
            return value, None
        shares = np.column_stack([np.exp(heights - totals), np.full(nodes, 1 / nodes)])
        slopes = np.array(
            [
                sum(t.slope(x, {(): share[groups[t]]}) for t in self.terms)
                for x, share in zip(points, shares, strict=True)
            ]
        )
        covariance = np.zeros(len(self.pattern.keys))
        covariance[diagonal] = scale**2 * (1 + scale * (places @ slopes[:, self.effects]))
        return value, self._gradient(mode, covariance, {}, slopes.sum(axis=0))


class CoupledIntegrand:
    """Effects that a matrix operation ties all together, as in a Gaussian process. Their Hessian is full anyway."""

    # Of the log determinant's differences, in conditional standard errors: its error is then near 1e-8.
    STEP = 2e-4
    gaussian, groups = False, None

    def __init__(self, density: JointDensity, effects: np.ndarray) -> None:
        self.density, self.effects = density, effects
        self.pattern = Pattern(len(effects), *np.tril_indices(len(effects)))
        self._entries = tuple(effects[self.pattern.order[index]] for index in (self.pattern.rows, self.pattern.columns))

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, hessian = self.density.evaluate(point, 2)
        return value, gradient[self.effects], -hessian[self._entries]

    def integral(self, mode: Mode, nodes: int, order: int) -> tuple[float, Any]:
        if not order:
            return mode.laplace, None
        (_, gradient, hessian), bounds = self.density.evaluate(mode.point, 2), self.density.bounds
        spread = mode.factor.inverse * np.where(self.pattern.rows == self.pattern.columns, 0.5, 1.0)
        room = np.minimum(mode.point - bounds.lower, bounds.upper - mode.point)
        for j in np.setdiff1d(np.flatnonzero(hessian.any(axis=0)), self.effects):
            move = np.zeros(len(gradient))
            move[j], move[self.effects] = 1.0, mode.factor.solve(hessian[self.effects, j])
            step = self.STEP * min(abs(hessian[j, j]) ** -0.5, room[j], 1 + abs(mode.point[j]))
            traces = [spread @ self.expand(mode.point + t * step * move)[2] for t in (-1, 1)]
            gradient[j] = gradient @ move - (traces[1] - traces[0]) / (2 * step)
        return mode.laplace, gradient
