"""Coordinates in which the posterior is close to a standard normal, so that NUTS needs few steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.totals import first_order
from mapfit.hessian.transforms import Transform
from mapfit.optimize.newton import trust_region
from mapfit.optimize.objective import Blend, Evaluation, Objective
from mapfit.starts.search import Starts, first_start
from mapfit.target import Target

# The centre need only be within a hundredth of a standard deviation of the mode.
NEAR_THE_MODE = 1e-4
# Where the curvature is to be believed, one standard deviation along it lowers the density by 0.5, within this factor.
CURVATURE_AGREEMENT = 10.0


class LogJacobian(Objective):
    """A transform's `log_jac_det`, as an objective that can be added to a density."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        return self.transform.log_jac_det(x, order, basis)


@dataclass(frozen=True)
class Frame:
    """The coordinates are ``centre + cov_factor @ z``. Unless it is `curved`, `cov_factor` is diagonal."""

    transform: Transform
    jacobian: Objective
    centre: np.ndarray
    cov_factor: np.ndarray
    curved: bool

    def backward(self, z: np.ndarray) -> np.ndarray:
        return self.transform.backward(self.centre + self.cov_factor.dot(z))


@dataclass(frozen=True)
class Whitened:
    """A log posterior with its gradient, and the parameter vector, as functions of `size` coordinates.

    It is `constrained` if its support has edges that the coordinates do not remove.
    """

    size: int
    log_density: Callable[[np.ndarray], tuple[float, np.ndarray]]
    backward: Callable[[np.ndarray], np.ndarray]
    constrained: bool = False

    @cached_property
    def departure(self) -> float:
        """How far from a standard normal it is: the SD of the difference in log density, at draws from that normal."""
        points = np.random.default_rng(0).normal(size=(40, self.size))
        spread = float(np.std([self.log_density(z)[0] + z @ z / 2 for z in points]))
        return spread if math.isfinite(spread) else math.inf


def whiten(target: Target, frame: Frame) -> Whitened:
    centre, cov_factor, backward, vjp = frame.centre, frame.cov_factor, frame.transform.backward, frame.transform.vjp
    density, jacobian = first_order(target.density), frame.transform.log_jac_det

    def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        x = centre + cov_factor.dot(z)
        (value, gradient), (volume, slope, _) = density(backward(x)), jacobian(x, 1)
        return value + volume, (vjp(x, gradient) + slope).dot(cov_factor)

    return Whitened(len(centre), log_density, frame.backward, bool(target.density.constraints))


def frame_of(target: Target, mode: Estimate) -> Frame:
    """Centre on the posterior's mode in the transform, and scale by the curvature there.

    With its Jacobian the density has a mode inside the support even when the estimate is on an edge.
    """
    transform, centre = target.transform_at(mode.unconstrained)
    jacobian, density = LogJacobian(transform), TransformedDensity(target.density, transform)
    posterior = Blend(density, jacobian, 1.0)
    if not transform.size:  # only random effects are left
        return Frame(transform, jacobian, centre, np.eye(0), True)

    def plain_start() -> np.ndarray:
        """The estimate, with each parameter that has no standard error back at the model's initial value."""
        x = first_start(target, np.where(mode.has_se, mode.theta, target.fixed_values))
        x = transform.forward(target.transform.backward(x))
        return Starts(density, x, np.zeros(len(x), bool), np.random.default_rng(0)).usable()

    for again in (False, True):
        start = plain_start() if again else centre
        end = trust_region(posterior, start, 100, NEAR_THE_MODE)
        if end.status == "stationary" and end.model.concave and _believable(posterior, end.x, end.model.cov_factor):
            return Frame(transform, jacobian, end.x, end.model.cov_factor, True)
        # Where the density has no upper limit, as in the neck of a funnel, high is not typical.
        if not mode.at_maximum or end.status == "unbounded":
            centre = start
        elif end.value > posterior.value(centre):
            centre = end.x
    return Frame(transform, jacobian, centre, widths(posterior, centre), False)


def _believable(posterior: Objective, x: np.ndarray, cov_factor: np.ndarray) -> bool:
    top = posterior.value(x)
    drops = np.array([top - max(posterior.value(x + step), posterior.value(x - step)) for step in cov_factor.T[:50]])
    return bool(((drops > 0.5 / CURVATURE_AGREEMENT) & (drops < 0.5 * CURVATURE_AGREEMENT)).all())


def widths(posterior: Objective, x: np.ndarray) -> np.ndarray:
    """A diagonal root, for where the curvature is no guide."""
    return np.diag([_width(posterior, x, axis) for axis in np.eye(len(x))])


def _width(posterior: Objective, x: np.ndarray, axis: np.ndarray) -> float:
    """The step along an axis over which the log density falls by a half on its gentler side, to a factor of two."""
    top = posterior.value(x)

    def is_short(step: float) -> bool:
        sides = np.array([posterior.value(x + step * axis), posterior.value(x - step * axis)]) - top
        return bool(np.abs(sides).min() < 0.5 and sides.max() < 0.5)

    step, growing = 1.0, is_short(1.0)
    for _ in range(60):
        trial = 2 * step if growing else step / 2
        if is_short(trial) != growing:
            return min(step, trial)
        step = trial
    return 1.0
