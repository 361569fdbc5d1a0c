"""A survey of groups: each group's marginal log-likelihood counts by its sampling weight."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mapfit.hessian.density import JointDensity
from mapfit.marginal.independence import independent_parts
from mapfit.marginal.integrands import LOG_ROOT_TWO_PI, Mode, RowIntegrand, Weights
from mapfit.marginal.quadrature import Quadrature
from mapfit.marginal.sums import Sums
from mapfit.marginal.terms import EffectTerm
from mapfit.model.problem import Problem
from mapfit.numerics.sparse_cholesky import Factor
from mapfit.optimize.objective import Evaluation


def without_weights(joint: JointDensity) -> JointDensity:
    """The same elements, each counted once. A group's effects are known no better for its weight."""
    return replace(joint, terms=tuple(replace(term, weights=None) for term in joint.terms))


class SurveyIntegrand(RowIntegrand):
    """Rows whose integral is a product of one L_g for each group, in sum_g w_g log L_g.

    That is the pseudo-likelihood of a design that samples whole groups (Pfeffermann and others 1998, Journal of the
    Royal Statistical Society B 60).
    """

    weights: Weights

    def __init__(self, terms: Sequence[EffectTerm], effects: np.ndarray, sums: Sums, weights: Weights) -> None:
        super().__init__(terms, effects, sums)
        self.weights = weights

    @cached_property
    def coefficients(self) -> np.ndarray:
        """None is known to leave the weighted integral's curvature to that of l."""
        return np.zeros(self.weights.joint.problem.layout.size, bool)

    def factor(self, point: np.ndarray, entries: np.ndarray) -> Factor | None:
        """The factor of H, which is never split, since its inverse is weighted entry by entry."""
        return self.pattern.factor(entries)

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """sum_g w_g l_g at the mode, plus the weighted sum of what each group's integral has beyond that."""
        at_mode = self.weights.joint.evaluate(mode.point, order)
        if nodes > 1:
            return self._by_quadrature(mode, nodes, at_mode)
        value = at_mode.value + self.weights.effects @ (LOG_ROOT_TWO_PI - mode.factor.log_pivots / 2)
        if not order:
            return Evaluation(value)
        covariance = mode.factor.inverse * self.weights.effects[self.pattern.positions[0]]
        return Evaluation(value, self._gradient(mode, covariance, False, at_mode.gradient))

    def _by_quadrature(self, mode: Mode, nodes: int, at_mode: Evaluation) -> Evaluation:
        assert self.stars is not None
        rule = Quadrature(self.stars, mode.point, mode.factor, self.expand(mode.point)[2], nodes)
        value = at_mode.value + self.weights.effects @ rule.beyond_mode()
        if at_mode.gradient is None:
            return Evaluation(value)
        # The rule has the rows that read an effect, so those are taken out of `at_mode`.
        weights = np.append(self.weights.effects, 0.0)
        by_row = [(term, weights[owners]) for term, owners in self.stars.owners.items()]
        direct, covariance = rule.derivatives(weights)
        direct += at_mode.gradient - sum(term.gradient(mode.point, {(): w}) for term, w in by_row)
        return Evaluation(value, self._gradient(mode, covariance, False, direct))


def group_weights(joint: JointDensity, problem: Problem) -> Weights | None:
    """The problem's sampling weights, or None unless they are weights of whole groups."""
    weights, codes = np.unique(np.asarray(problem.weights), return_inverse=True)
    parts = independent_parts(joint, problem.random, codes)
    if parts is None:
        return None
    weights = np.append(weights, 1.0)  # an effect that no row reads has an integral of 1
    by_term = joint.by_term(weights[parts.elements])
    terms = tuple(replace(term, weights=w) for term, w in zip(joint.terms, by_term, strict=True))
    return Weights(replace(joint, terms=terms), weights[parts.effects])
