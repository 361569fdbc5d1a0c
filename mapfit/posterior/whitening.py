"""Coordinates z in which the posterior is close to a standard normal, so that NUTS needs few steps.

    theta = transform.backward(centre + cov_factor @ z)

The centre is the mode of the density of the unconstrained coordinates, and ``cov_factor @ cov_factor.T`` is the
inverse of minus its Hessian there: Laplace's approximation, used as a preconditioner.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.graph.backends.routines import Routine, compiled, in_python
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.protocols import LogDensity
from mapfit.hessian.recorded import Pullback, native_total
from mapfit.hessian.transforms import Transform
from mapfit.optimize.newton import trust_region
from mapfit.optimize.objective import Blend, Evaluation, Objective
from mapfit.posterior.angles import for_angles
from mapfit.posterior.last_digits import continued, limits_reached
from mapfit.starts.first import first_start, usable_start
from mapfit.target import Target

# The centre need only be within a hundredth of a standard deviation of the mode, and is sought for this many steps.
NEAR_THE_MODE = 1e-4
STEPS_TO_THE_MODE = 100
# Where the Hessian is to be believed, one standard deviation lowers the log density by 0.5, within this factor.
CURVATURE_AGREEMENT = 10.0
# That is checked along this many axes at most, since each costs two evaluations.
MOST_AXES_CHECKED = 50
# A width is sought between 2 to the power of plus and minus this.
MOST_DOUBLINGS = 60
# This many points measure the non-normality to about a tenth, which is enough to choose a warm-up by.
NORMALITY_PROBES = 40
# A map is for tails and necks beyond those points, so it is given up only if it makes them this much less normal.
MUCH_WORSE = 2.0
# Jumps are sought along so many lines through the centre, at these multiples of a standard normal direction.
JUMP_LINES = 3
ALONG_A_LINE = np.linspace(-3, 3, 100)
# They count where the log density is within this of its top, and the size twice over, as nearly all draws are.
REACHED = 10.0
# Jumps of the log density with less than this root sum of squares cost a path under a tenth of its acceptance.
SMALL_JUMPS = 0.25


@dataclass(frozen=True)
class Preconditioner:
    """The affine map x = centre + cov_factor @ z to the n coordinates of `transform`, with shapes (n,) and (n, n).

    It is `dense` if it knows the correlations. If not, `cov_factor` is diagonal.
    """

    transform: Transform
    centre: np.ndarray
    cov_factor: np.ndarray
    dense: bool

    def backward(self, z: np.ndarray) -> np.ndarray:
        """theta (P,) from z (n,)."""
        return self.linearised(z)[0]

    def linearised(self, z: np.ndarray) -> tuple[np.ndarray, float, Pullback]:
        """`Transform.linearised` in z. The log Jacobian leaves out that of `cov_factor`."""
        theta, log_jac, pullback = self.transform.linearised(self.centre + self.cov_factor @ z)
        return theta, log_jac, lambda gradient: pullback(gradient) @ self.cov_factor


@dataclass(frozen=True, eq=False)
class Whitened:
    """A posterior in `size` coordinates z: `formula` gives the log density and its gradient, and `backward` theta.

    Both are NumPy code, written so that they can be recorded and run as machine code.
    It is `constrained` if its support has a boundary that the transform does not remove. Where that is known to be
    flat, each row k of `faces` (m, size) says that ``k @ z < 1``, the nearest first.
    """

    size: int
    formula: Callable[[np.ndarray], tuple[float, np.ndarray]]
    backward: Callable[[np.ndarray], np.ndarray]
    constrained: bool = False
    faces: np.ndarray | None = None
    n_effects: int = 0  # the last coordinates, which stand for random effects
    unbent: "Unbent | None" = None

    @cached_property
    def log_density(self) -> Routine:
        """`formula`, compiled."""
        return compiled(self.formula, self.size, [(), (self.size,)])

    def parameters_at(self, points: np.ndarray) -> np.ndarray:
        """`backward` at each of the `points` (..., size)."""
        rows = points.reshape(-1, self.size)
        shape = self.backward(rows[0]).shape
        (theta,) = compiled(lambda z: (self.backward(z),), self.size, [shape]).at_rows(rows)
        return theta.reshape(*points.shape[:-1], *shape)

    @cached_property
    def non_normality(self) -> float:
        """The standard deviation of log p(z) + z'z / 2 over standard normal z. It is zero for a standard normal p."""
        points = np.random.default_rng(0).normal(size=(NORMALITY_PROBES, self.size))
        spread = float(np.std(self.log_density.at_rows(points)[0] + (points**2).sum(axis=1) / 2))
        return spread if math.isfinite(spread) else math.inf

    @cached_property
    def has_jumps(self) -> bool:
        """Whether the log density changes by more than its gradient explains, as it does at a change point.

        Over a short step, even one across a kink, the change lies between those that the two ends' slopes give.
        """
        squares = 0.0
        for direction in np.random.default_rng(0).normal(size=(JUMP_LINES, self.size)):
            values, gradients = self.log_density.at_rows(np.outer(ALONG_A_LINE, direction))
            values = np.where(np.isfinite(values), values, np.nan)
            slopes = gradients @ direction * (ALONG_A_LINE[1] - ALONG_A_LINE[0])
            excess = np.abs(np.diff(values) - (slopes[1:] + slopes[:-1]) / 2) - np.abs(np.diff(slopes))
            is_reached = np.maximum(values[1:], values[:-1]) > np.fmax.reduce(values) - REACHED - 2 * self.size
            squares += (excess[is_reached & (excess > 0)] ** 2).sum()
        return bool(squares > JUMP_LINES * SMALL_JUMPS**2)


class Unbent(NamedTuple):
    """The `posterior` before its skew was removed, and the map `to` its coordinates."""

    posterior: Whitened
    to: Callable[[np.ndarray], np.ndarray]


class _LogJacobian(Objective):
    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        return self.transform.log_jac_det(x, order, basis)


def log_posterior(density: TransformedDensity) -> Objective:
    """The log density of the coordinates x themselves: log p(theta(x)) + log |det J(x)|, up to a constant."""
    return Blend(density, _LogJacobian(density.transform), 1.0)


def native_density(density: LogDensity, near: np.ndarray) -> Routine:
    """A log density and its gradient for a sampler, which will evaluate it about `near`. It may lose a digit or two."""
    joint = density.as_terms
    if joint is None:
        return in_python(lambda theta: density.evaluate(theta, 1)[:2], len(near), [(), near.shape])
    return native_total([(term.function, term.weights) for term in joint.terms], near)


def whiten(target: Target, preconditioner: Preconditioner) -> Whitened:
    """The posterior of a target without random effects, in the coordinates z of `preconditioner`."""
    transform, centre, cov_factor = preconditioner.transform, preconditioner.centre, preconditioner.cov_factor
    size = len(centre)
    density = native_density(target.density, preconditioner.backward(np.zeros(size)))

    def in_x(x: np.ndarray) -> tuple[float, np.ndarray]:
        theta, log_jac, pullback = transform.linearised(x)
        value, gradient = density(theta)
        return value + log_jac, pullback(gradient)

    limits = limits_reached(lambda x: in_x(x)[0], transform, target.full.bounds, centre)
    formula = continued(in_x, *limits) if limits else in_x

    def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = formula(centre + cov_factor @ z)
        return value, gradient @ cov_factor

    return Whitened(size, log_density, preconditioner.backward, bool(target.density.constraints))


def preconditioner_for(target: Target, mode: Estimate) -> Preconditioner:
    """Centre on the mode of `log_posterior`, sought from the maximum `mode`, and scale by the Hessian there.

    With its Jacobian the density has a mode inside the support even when the estimate is on a bound. Where the
    Hessian is no guide, the scale is a width along each axis.
    """
    transform, centre = target.transform_at(mode.unconstrained)
    if not transform.size:  # only random effects are left
        return Preconditioner(transform, centre, np.eye(0), dense=True)
    angular = for_angles(target, mode.theta)
    if angular is not target.transform:
        # An estimate on the cut has no coordinate.
        transform, centre = angular, np.nan_to_num(angular.forward(transform.backward(centre)), posinf=0, neginf=0)
    density = TransformedDensity(target.density, transform)
    posterior = log_posterior(density)
    for from_estimate in (True, False):
        start = centre if from_estimate else _ordinary_start(target, mode, density)
        end = trust_region(posterior, start, STEPS_TO_THE_MODE, NEAR_THE_MODE)
        is_maximum = end.status == "stationary" and end.model.concave
        if is_maximum and hessian_agrees(posterior, end.x, end.model.cov_factor):
            return Preconditioner(transform, end.x, end.model.cov_factor, dense=True)
        # Where the density has no upper limit, as in the neck of a funnel, high is not typical.
        if not (mode.at_maximum or is_maximum) or end.status == "unbounded":
            centre = start
        elif end.value > posterior.value(centre):
            centre = end.x
    return Preconditioner(transform, centre, diagonal_cov_factor(posterior, centre), dense=False)


def _ordinary_start(target: Target, mode: Estimate, density: TransformedDensity) -> np.ndarray:
    """The estimate, with each parameter that has no standard error back at the model's initial value."""
    x = first_start(target, np.where(mode.has_se, mode.theta, target.fixed_values))
    x = density.transform.forward(target.transform.backward(x))
    return usable_start(density, x, np.random.default_rng(0))


def hessian_agrees(posterior: Objective, x: np.ndarray, cov_factor: np.ndarray) -> bool:
    """Whether the density falls about as a normal would, one standard deviation along each column."""
    top = posterior.value(x)
    steps = cov_factor.T[:MOST_AXES_CHECKED]
    drops = np.array([top - max(posterior.value(x + step), posterior.value(x - step)) for step in steps])
    return bool(((drops > 0.5 / CURVATURE_AGREEMENT) & (drops < 0.5 * CURVATURE_AGREEMENT)).all())


def diagonal_cov_factor(posterior: Objective, x: np.ndarray) -> np.ndarray:
    """A diagonal matrix (n, n) of the density's widths at x (n,), found without derivatives."""
    return np.diag([_width(posterior, x, axis) for axis in np.eye(len(x))])


def _width(posterior: Objective, x: np.ndarray, axis: np.ndarray) -> float:
    """The step along an axis over which the log density falls by a half on its gentler side, to a factor of two."""
    top = posterior.value(x)

    def is_short(step: float) -> bool:
        changes = np.array([posterior.value(x + step * axis), posterior.value(x - step * axis)]) - top
        return bool(np.abs(changes).min() < 0.5 and changes.max() < 0.5)

    step = 1.0
    growing = is_short(step)
    for _ in range(MOST_DOUBLINGS):
        trial = 2 * step if growing else step / 2
        if is_short(trial) != growing:
            return min(step, trial)
        step = trial
    return 1.0
