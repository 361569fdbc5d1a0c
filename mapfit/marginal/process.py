"""Laplace's approximation for one vector x ~ N(0, K), of which each row reads one element, and is concave in it.

The mode is sought as x = K a, which needs no factor of K. Each solve begins where the rows' quadratic at an earlier
mode leads, however much K has changed. See Rasmussen and Williams (2006), Gaussian Processes for Machine Learning,
sections 3.4 and 5.5.1. Wherever this has no answer, the effects are solved for as `covariance` describes.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.integrands import moved
from mapfit.marginal.low_rank import LowRank, Skeleton, low_rank_form, skeleton_of
from mapfit.marginal.posteriors import FullPosterior, LowRankPosterior, Posterior, in_single_precision
from mapfit.marginal.steps import AT_MODE, FULL_STEP, nearest
from mapfit.numerics.dense_cholesky import cholesky, packed, triangle
from mapfit.optimize.objective import Evaluation

# Rounding of K is magnified by up to tr(A K), which is therefore limited. A form of low rank has more rounding.
MOST_INFORMATION = 1e8
MOST_LOW_RANK_INFORMATION = 1e4
# A rough solve ends at this decrement,
NEAR_MODE = 1e-3
# and errs by up to a hundredth within these limits. So it does in single precision, within the exact one for low rank.
MOST_ROUGH_INFORMATION = 1e11
MOST_ROUGH_LOW_RANK_INFORMATION = 1e9
MOST_STEPS = 50
MOST_HALVINGS = 10
# A step costs about as much as so many operations of a factorisation. An earlier factor steers while it gains more for
# its cost than a new one would, which leaves about the second share of the decrement.
COST_OF_A_STEP = 2e6
LEFT_BY_NEWTON = 1e-6
# A search takes a few hundred points, and comes back to many of them.
REMEMBERED_POINTS = 256


@dataclass(frozen=True, eq=False)
class ProcessMode:
    """The joint vector with x at its mode, the `weights` a = K^-1 x, (n,), and K's `largest` element.

    `skeleton` is likely to serve nearby, and `form` is that of K in it, if that was used.
    """

    point: np.ndarray
    weights: np.ndarray
    largest: float
    laplace: float
    factor: Posterior
    skeleton: Skeleton | None = None
    form: LowRank | None = None

    def rounding(self, effects: np.ndarray) -> float:
        """About how far rounding moves the gradient of the integral, in standard errors: K's, magnified by R."""
        curvatures = self.factor.curvatures
        precisions = curvatures * (1 - curvatures * self.factor.variances)
        return np.finfo(float).eps * self.largest * float(np.linalg.norm(precisions))


class _Known(NamedTuple):
    """What is kept of every `ProcessMode`. Its factor would take too much memory."""

    point: np.ndarray
    evaluation: Evaluation
    skeleton: Skeleton | None


class Process:
    """The integral over the effects of an `integrand` that `is_one_vector`. Its joint vectors hold x, and not v."""

    def __init__(self, integrand: CovarianceIntegrand, others: np.ndarray) -> None:
        self.effects = integrand.effects
        self.coefficients = integrand.coefficients
        self.curvature = integrand.rows.curvature
        self.mixed_derivatives = integrand.rows.mixed_derivatives
        self._transform = integrand.transform
        self._rows = integrand.rows
        self._function = integrand.covariances[0].function
        self._others = others
        self._known: dict[bytes, _Known] = {}
        self._latest: tuple[bytes | None, ProcessMode | None] = None, None
        self.is_concave = True  # as far as is known. Once it is not, there are no more answers.
        self._has_skeletons = True
        self._is_rough = False

    @property
    def _most(self) -> float:
        return MOST_ROUGH_INFORMATION if self._is_rough else MOST_INFORMATION

    @property
    def _most_for_low_rank(self) -> float:
        return MOST_ROUGH_LOW_RANK_INFORMATION if self._is_rough else MOST_LOW_RANK_INFORMATION

    def rough(self) -> "Process":
        """A copy that is right to a few hundredths, and takes it on trust that K is positive definite."""
        rough = copy(self)
        rough._known, rough._is_rough = dict(self._known), True
        return rough

    def integral(self, point: np.ndarray, order: int) -> Evaluation | None:
        """The log of the integral at the parameters in a joint vector, with at least the derivatives of this order."""
        known = self._known.get(point[self._others].tobytes())
        if known is not None and (not order or known.evaluation.gradient is not None):
            return known.evaluation
        mode = self.mode(point)
        if mode is None:
            return None
        evaluation = Evaluation(mode.laplace, self._gradient(mode) if order else None)
        self._known[point[self._others].tobytes()] = _Known(mode.point, evaluation, mode.skeleton)
        return evaluation

    def mode(self, point: np.ndarray) -> ProcessMode | None:
        """That at the parameters in a joint vector."""
        key = point[self._others].tobytes()
        latest, mode = self._latest
        if key != latest:
            mode = self._solved(point) if self.is_concave else None
            self._latest = key, mode
            if mode is not None:
                self._known.setdefault(key, _Known(mode.point, Evaluation(mode.laplace), mode.skeleton))
            if len(self._known) > REMEMBERED_POINTS:
                del self._known[next(iter(self._known))]
        return mode

    def nearest_effects(self, point: np.ndarray) -> np.ndarray:
        """x at the known mode whose parameters are nearest to those in a joint vector."""
        return self._nearest(point).point[self.effects]

    def _nearest(self, point: np.ndarray) -> _Known:
        known = list(self._known.values())
        return known[nearest(np.array([x.point[self._others] for x in known]), point[self._others])]

    def whitened(self, mode: ProcessMode) -> np.ndarray:
        """Its joint vector with v = L'a in the place of x."""
        point = mode.point.copy()
        point[self.effects] = mode.weights @ self._transform(point)
        return point

    def _expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, score, entries = self._rows.expand(point)
        return value, score, entries[self._rows.pattern.diagonal]

    def _solved(self, point: np.ndarray) -> ProcessMode | None:
        start, skeleton = point.copy(), None
        start[self.effects] = 0.0
        if self._known:
            near = self._nearest(point)
            start[self.effects], skeleton = near.point[self.effects], near.skeleton
        expansion = self._expand(start)
        information = float(expansion[2].sum())
        form = skeleton.form(point) if skeleton and self._has_skeletons else None
        if form is not None and form.largest * information < self._most_for_low_rank:
            found = self._newton(partial(LowRankPosterior, form), form.largest, start, expansion)
            return found and replace(found, skeleton=skeleton, form=form)
        matrix = triangle(self._function.values(point), len(self.effects))
        largest = float(matrix.diagonal().max())
        if not largest * information < self._most:
            return None
        form = low_rank_form(matrix) if largest * information < self._most_for_low_rank else None
        # The model has no density unless K is positive definite, which the posterior need not show.
        if form is None and not self._is_rough and cholesky(matrix.copy(order="F")) is None:
            return None
        if form is None and self._is_rough and largest * information < MOST_LOW_RANK_INFORMATION:
            matrix = in_single_precision(matrix)
        given = partial(FullPosterior, matrix) if form is None else partial(LowRankPosterior, form)
        found = self._newton(given, largest, start, expansion)
        skeleton = skeleton_of(self._function, form) if form and self._has_skeletons else None
        return found and replace(found, skeleton=skeleton)

    def _newton(
        self, given: Callable[[np.ndarray], Posterior], largest: float, start: np.ndarray, expansion: tuple
    ) -> ProcessMode | None:
        """The mode, from the rows' `expansion` about a `start` that need be no K a.

        With g the rows' gradient, a step of a is (I + A K)^-1 (g - a). The first goes from zero, by their quadratic.
        """
        _, score, curvatures = expansion
        residual = score + curvatures * start[self.effects]
        point = moved(start, self.effects, -start[self.effects])
        weights = np.zeros(len(score))
        value = self._rows.expand(point)[0]
        posterior = None
        previous = math.inf
        tolerance = NEAR_MODE if self._is_rough else AT_MODE
        for count in range(MOST_STEPS):
            self.is_concave &= not curvatures.min() < 0
            if not (self.is_concave and curvatures.sum() * largest < self._most):
                return None
            posterior = posterior or given(curvatures)
            step = posterior.shrunk(residual)
            move = posterior.prior_times(step)
            decrement = float(residual @ move)
            if count and np.array_equal(curvatures, posterior.curvatures):
                if decrement < tolerance or previous / 2 < decrement < AT_MODE**0.5:
                    laplace = value + (decrement - posterior.log_determinant) / 2
                    return ProcessMode(point, weights, largest, laplace, posterior)
            elif count:
                wanted = LEFT_BY_NEWTON ** (1 / (1 + posterior.cost / COST_OF_A_STEP) ** 0.5)
                if not tolerance < decrement < wanted * min(previous, 1 / wanted):
                    posterior = None
                    continue
            for _ in range(MOST_HALVINGS):
                trial = moved(point, self.effects, move)
                reached, score, curvatures = self._expand(trial)
                reached -= (weights + step) @ trial[self.effects] / 2
                if reached >= value or (decrement < FULL_STEP and math.isfinite(reached)):
                    break
                step, move = step / 2, move / 2
            else:
                return None
            point, weights, value, previous = trial, weights + step, reached, decrement if count else math.inf
            residual = score - weights
        return None

    def _gradient(self, mode: ProcessMode) -> np.ndarray:
        """As `CovarianceIntegrand.integral`, with 2 dF/dK = p a' + a p' - R, and p = (I + A K)^-1 s + a / 2."""
        rows, point, weights, posterior = self._rows, mode.point, mode.weights, mode.factor
        variances = np.zeros(rows.pattern.n_entries)
        variances[rows.pattern.diagonal] = posterior.variances
        gradient = rows.partial_gradients(point, variances, True).sum(axis=0)
        shrunk = posterior.shrunk(gradient[self.effects] - weights)
        gradient += rows.gradient_through_mode(point, posterior.prior_times(shrunk))
        partner = shrunk + weights / 2
        if mode.skeleton and mode.form and isinstance(posterior, LowRankPosterior):
            pair = np.column_stack([partner, weights])
            part = mode.skeleton.gradient(
                point, mode.form, lambda x: pair @ (pair.T @ x)[::-1] - posterior.precision_times(x)
            )
            if part is not None:
                return gradient + part
            self._has_skeletons = False
        # An element below the diagonal of K stands for two, which takes up the half.
        by_entry = blas.dsyr2(-1.0, partner, weights, a=posterior.precision, lower=True)
        np.fill_diagonal(by_entry, by_entry.diagonal() / 2)
        return gradient - self._function.total(point, 1, None, packed(by_entry)).gradient
