"""A survey of groups: each group's marginal log-likelihood counts by its sampling weight."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.hessian.density import JointDensity
from mapfit.marginal.independence import independent_parts
from mapfit.marginal.integrands import LOG_ROOT_TWO_PI, Integrand, Mode, RowIntegrand
from mapfit.marginal.quadrature import Quadrature
from mapfit.marginal.sums import Sums
from mapfit.model.problem import Problem
from mapfit.optimize.objective import Evaluation


def without_weights(joint: JointDensity) -> JointDensity:
    """The same elements, each counted once. A group's effects are known no better for its weight."""
    return replace(joint, terms=tuple(replace(term, weights=None) for term in joint.terms))


class SurveyIntegrand(RowIntegrand):
    """The `rows` of `joint`, whose integral is a product of one L_g for each group, in sum_g w_g log L_g.

    That is the pseudo-likelihood of a design that samples whole groups (Pfeffermann and others 1998, Journal of the
    Royal Statistical Society B 60). l, its mode and H have no weights. `weights` (q,) has each effect's, and
    `weighted` is sum_g w_g l_g.
    """

    def __init__(self, rows: RowIntegrand, weighted: JointDensity, weights: np.ndarray) -> None:
        super().__init__(rows.terms, rows.effects, Sums(np.zeros((0, weighted.problem.layout.size))))
        self.weighted = weighted
        self.weights = weights

    @cached_property
    def coefficients(self) -> np.ndarray:
        """None is known to leave the weighted integral's curvature to that of l."""
        return np.zeros(self.weighted.problem.layout.size, bool)

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """sum_g w_g l_g at the mode, plus the weighted sum of what each group's integral has beyond that."""
        at_mode = self.weighted.evaluate(mode.point, order)
        if nodes > 1:
            return self._by_quadrature(mode, nodes, at_mode)
        value = at_mode.value + self.weights @ (LOG_ROOT_TWO_PI - np.log(mode.factor.pivots) / 2)
        if not order:
            return Evaluation(value)
        covariance = mode.factor.inverse * self.weights[self.pattern.positions[0]]
        return Evaluation(value, self._gradient(mode, covariance, {}, at_mode.gradient))

    def _by_quadrature(self, mode: Mode, nodes: int, at_mode: Evaluation) -> Evaluation:
        assert self.stars is not None
        rule = Quadrature(self.stars, mode.point, mode.factor, self.expand(mode.point)[2], nodes)
        value = at_mode.value + self.weights @ rule.beyond_mode()
        if at_mode.gradient is None:
            return Evaluation(value)
        # The rule has the rows that read an effect, so those are taken out of `at_mode`.
        weights = np.append(self.weights, 0.0)
        by_row = [(term, weights[owners]) for term, owners in self.stars.owners.items()]
        direct, covariance = rule.derivatives(weights)
        direct += at_mode.gradient - sum(term.gradient(mode.point, {(): w}) for term, w in by_row)
        return Evaluation(value, self._gradient(mode, covariance, {}, direct))


def survey_integrand(rows: Integrand, joint: JointDensity, problem: Problem) -> SurveyIntegrand:
    """The integrand with the problem's sampling weights, or a ModelError unless they are weights of whole groups."""
    weights, codes = np.unique(np.asarray(problem.weights), return_inverse=True)
    parts = independent_parts(joint, problem.random, codes)
    if parts is None or not isinstance(rows, RowIntegrand) or rows.pattern.n_sums:
        raise ModelError(
            f"With the random effects {listing(problem.random)}, sampling_weights= must be those of independent "
            "groups, and so the same in all the rows that share an effect. For weights that differ by row, leave the "
            "effects out of the model, and pass their groups as cluster=."
        )
    weights = np.append(weights, 1.0)  # an effect that no row reads has an integral of 1
    by_term = joint.by_term(weights[parts.elements])
    terms = tuple(replace(term, weights=w) for term, w in zip(joint.terms, by_term, strict=True))
    return SurveyIntegrand(rows, replace(joint, terms=terms), weights[parts.effects])
