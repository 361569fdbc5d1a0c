"""Climbing at one gradient a step, for an objective whose Hessian costs a gradient for each coordinate.

The curvature B = -H is learnt from the steps, by the BFGS update. It only steers: Newton's method judges the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import scipy
from scipy.linalg import lapack

from mapfit.numerics.dense_cholesky import equilibrated
from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, SAME_ON_LINE
from mapfit.optimize.newton import ACCEPTED_RATIO, ROUGH_TOLERANCE, Log, Until, escaping
from mapfit.optimize.objective import Evaluation, Objective, least_noise
from mapfit.optimize.subproblem import STEEP_SADDLE, Quadratic

# With fewer coordinates than this, Newton's steps take no more gradients in all.
FEWEST_COORDINATES = 5
# A step teaches about one direction. A climb takes at most so many, and so many more for each coordinate.
LEAST_STEPS = 60
STEPS_EACH = 6
# The learnt decrement is only a guess at the true one, and so has to be this share of the tolerance.
SHARE_OF_TOLERANCE = 0.1
# Once the gains are lost in rounding, a climb ends when so many steps have not halved the decrement.
MOST_IDLE_STEPS = 4
# Each further climb frees some scales from their bounds. What so many have not settled is left to Newton's method.
MOST_CLIMBS = 4
# An eigenvalue of the scaled first Hessian is taken to be at least this in size, and up to the second at a saddle.
LEAST_CURVATURES = (1e-6, 0.1)
# A step's curvature is taken to be at least this share of what B had along it (Powell's damping).
LEAST_SHARE = 0.2
# A step that loses is cut to the top of a parabola, but to between these shares of itself, and at most so often.
CUTS = (0.1, 0.5)
MOST_CUTS = 8

# A logarithm or a logit with more variance than this is within a standard error of its bound.
WEAK_VARIANCE = 1.0
# Unless it is a logit with this much curvature given the others, as towards a simplex's face, which is straight in x.
STIFF_CURVATURE = 3.0
# A step leaves at least this share of the distance. On its bound a scale has no gradient that could bring it back.
LEAST_REMAINDER = 0.1
# The longest step in a logarithm or a logit. A curvature that was learnt further off says little here.
LONGEST_STEP = 1.5
# From a saddle it may go all the way back to its start, but no further than this, which is still a number.
LONGEST_RETURN = 200.0
# A unit direction whose parts that leave their bounds add up to less than this is not one that does so.
CLEAR_LEAN = 0.1
# A scale whose logarithm has risen by this is taken to be heading for infinity, and not for zero.
RISEN = 2.0


class Climb(NamedTuple):
    """The points of a climb, the evaluation `at` the last with the learnt Hessian, and any early `ending`."""

    path: list[np.ndarray]
    at: Evaluation
    ending: Literal["unbounded", "stopped"] | None = None


def learnt_model(at: Evaluation) -> Quadratic:
    """The quadratic model of an evaluation whose Hessian has been learnt."""
    return Quadratic(at, lambda basis: basis.T @ at.hessian @ basis)


def gains_from_bfgs(objective: Objective, size: int) -> bool:
    """Whether a climb in so many coordinates takes fewer gradients than Newton's method."""
    return objective.has_differenced_hessian() and size >= FEWEST_COORDINATES


def bfgs(
    objective: Objective,
    x: np.ndarray,
    log: Log,
    tolerance: float = NEWTON_TOLERANCE,
    *,
    at: Evaluation | None = None,
    until: Until | None = None,
    checked: bool = False,
) -> Climb:
    """Climb from `x` (n,) to a decrement of `tolerance`. `at` is the evaluation there, whose Hessian may be a guess.

    If `checked`, it goes on wherever the true Hessian at its end shows a saddle, or much that is left to gain. A learnt
    curvature cannot see a saddle, and Newton's method is slow to bring scales back from their bounds.
    `until` is asked only within a standard error of the top and away from bounds, where B can be trusted.
    """
    if at is None:
        at = objective.evaluate(x, 2)
        log.evaluations += 1
    if not at.finite:
        return Climb([x], at)
    climber = _Climber(objective, log, x, at)
    for _ in range(MOST_CLIMBS):
        climb = climber.climb(tolerance, until)
        if not checked or climb.ending or not climber.goes_on(tolerance):
            break
    return climb


class _Factor(NamedTuple):
    """B = D C C' D, for the `lower` triangle C and the diagonal `scale` (n,) of D, unless the factoring `failed`."""

    lower: np.ndarray
    scale: np.ndarray
    failed: bool


@dataclass(frozen=True)
class _Frame:
    """The coordinates of a step s from `x`, in which a parameter near its bound moves on its own scale.

    There the objective is about quadratic in the distance d from the bound. In log d its curvature fades with d, faster
    than any update could learn. So where `inwards` is 1 or -1, the way that x leaves the bound, a step multiplies d by
    1 + inwards * s. Where it is 0 a step adds s to x. To first order the two are the same.

    A covariance is the same if one of the `columns` of its Cholesky factor changes sign. So a pivot's bound is no edge,
    and a search that stopped on it would end too low. A step through it turns the column round.
    """

    x: np.ndarray
    inwards: np.ndarray
    columns: Sequence[np.ndarray]
    factor: _Factor  # of the curvature in these coordinates

    @property
    def pivots(self) -> list[int]:
        """The coordinates that may pass through their bounds."""
        return [column[0] for column in self.columns if self.inwards[column[0]] > 0]

    def ratios(self, step: np.ndarray) -> np.ndarray:
        """The unit of each coordinate after a step, in those from before it."""
        ratios = 1 + self.inwards * step
        for column in self.columns:
            ratios[column[1:]] = np.copysign(1.0, ratios[column[0]])
        return ratios

    def point(self, step: np.ndarray) -> np.ndarray:
        """The end of a step, in the objective's coordinates."""
        ratios = self.ratios(step)
        return np.where(self.inwards, self.x + self.inwards * np.log(np.abs(ratios)), ratios * (self.x + step))


class _Climber:
    """The `path` so far, the evaluation `at` its end, and the `matrix` B there, in the units of a `_Frame`."""

    def __init__(self, objective: Objective, log: Log, x: np.ndarray, at: Evaluation) -> None:
        self.objective = objective
        self.log = log
        self.path = [x]
        self.at = at
        self.matrix = _positive_definite(-at.hessian)
        self.columns = objective.factor_columns()
        self.is_limited = np.isfinite(objective.longest_steps(x))
        self.middles = np.where(objective.scales(x), x + RISEN, 0.0)

    def climb(self, tolerance: float, until: Until | None = None) -> Climb:
        """Take steps until the decrement is below `tolerance`, or no longer falls."""
        least = math.inf  # of the decrements
        idle_steps = 0
        for _ in range(LEAST_STEPS + STEPS_EACH * len(self.matrix)):
            before, frame = self.at, self._frame()
            step = self._step(frame)
            decrement = float(step @ before.gradient)
            if not decrement > SHARE_OF_TOLERANCE * tolerance or not self._advanced(frame, step):
                break
            is_idle = decrement > least / 2 and self.at.value < before.value + NOISE_MARGIN * least_noise(before.value)
            idle_steps = idle_steps + 1 if is_idle else 0
            least = min(least, decrement)
            x, at = self.path[-1], self.at._replace(hessian=-self.matrix)
            if escaping(self.objective, x, at).any():
                return Climb(self.path, at, "unbounded")
            if until and decrement < ROUGH_TOLERANCE and not frame.inwards.any() and until(x, at, learnt_model(at)):
                return Climb(self.path, at, "stopped")
            if idle_steps == MOST_IDLE_STEPS:
                break
        return Climb(self.path, self.at._replace(hessian=-self.matrix))

    def goes_on(self, tolerance: float) -> bool:
        """Start afresh from the true Hessian, and leave any saddle by a standard error. False if nothing is to gain."""
        at = self.objective.evaluate(self.path[-1], 2)
        self.log.evaluations += 1
        if not at.finite:
            return False
        self.matrix = _positive_definite(-at.hessian)
        frame = self._frame()
        scale, values, vectors = _spectrum(-at.hessian)
        rising = vectors[:, values < -STEEP_SADDLE]
        # Of the two ways along a direction, the one that leaves the bounds has more room.
        leans = frame.inwards @ rising
        signs = np.copysign(1.0, np.where(np.abs(leans) > CLEAR_LEAN, leans, at.gradient / scale @ rising))
        lower, upper = self._box(frame, np.clip(np.abs(frame.x - self.middles) - RISEN, LONGEST_STEP, LONGEST_RETURN))
        lower[frame.pivots] = -upper[frame.pivots]
        if rising.size and self._left_saddle(frame, np.clip(rising @ signs / scale, lower, upper)):
            return True
        return bool(self._step(frame) @ at.gradient > max(tolerance, SAME_ON_LINE))

    def _step(self, frame: _Frame) -> np.ndarray:
        """The best step for B. A pivot either stops short of zero, or ends well beyond it."""
        lower, upper = self._box(frame)
        if len(frame.pivots):
            wider = lower.copy()
            wider[frame.pivots] = -upper[frame.pivots]
            step = _bounded_step(frame.factor, self.at.gradient, wider, upper)
            if (step >= lower).all():
                return step
            lower = np.where(step < -1 - LEAST_REMAINDER, wider, lower)
        return _bounded_step(frame.factor, self.at.gradient, lower, upper)

    def _frame(self) -> _Frame:
        scaled, scale = equilibrated(self.matrix)
        lower, failed = lapack.dpotrf(scaled, lower=True)
        variances = (1.0 if failed else lapack.dpotri(lower, lower=True)[0].diagonal()) / scale**2
        is_stiff = ~self.objective.scales(self.path[-1]) & (self.matrix.diagonal() > STIFF_CURVATURE)
        is_weak = self.is_limited & (variances > WEAK_VARIANCE) & ~is_stiff
        inwards = np.where(self.path[-1] < self.middles, 1.0, -1.0) * is_weak
        return _Frame(self.path[-1], inwards, self.columns, _Factor(lower, scale, bool(failed)))

    def _box(self, frame: _Frame, back: np.ndarray | float = LONGEST_STEP) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest step. A coordinate with nothing left to gain comes no nearer to its bound."""
        limits = np.where(self.is_limited, LONGEST_STEP, np.inf)
        arrived = np.abs(self.at.gradient) < least_noise(self.at.value)
        nearer = np.where(frame.inwards, np.where(arrived, 0.0, 1 - LEAST_REMAINDER), limits)
        further = np.where(frame.inwards, np.expm1(back), limits)
        return -np.where(frame.inwards > 0, nearer, further), np.where(frame.inwards > 0, further, nearer)

    def _advanced(self, frame: _Frame, step: np.ndarray) -> bool:
        """Take a share of the step that gains, or loses no more than rounding, and learn from it. False if none."""
        at = self.at
        for _ in range(MOST_CUTS):
            trial, gain = self._trial(frame, step)
            slope = step @ at.gradient
            if gain > ACCEPTED_RATIO * slope - NOISE_MARGIN * least_noise(at.value):
                self.matrix = _updated(self.matrix, step, at.gradient - trial.gradient / frame.ratios(step))
                self._move(frame, step, trial)
                return True
            step = step * np.clip(slope / (slope - gain) / 2, *CUTS)
        return False

    def _left_saddle(self, frame: _Frame, step: np.ndarray) -> bool:
        """Take a share of the step that clearly gains. False if none does."""
        for _ in range(MOST_CUTS):
            trial, gain = self._trial(frame, step)
            if gain > SAME_ON_LINE:
                self._move(frame, step, trial)
            if gain > -SAME_ON_LINE:
                return gain > SAME_ON_LINE
            step = step / 4
        return False

    def _trial(self, frame: _Frame, step: np.ndarray) -> tuple[Evaluation, float]:
        self.log.evaluations += 1
        trial = self.objective.evaluate(frame.point(step), 1)
        return trial, trial.value - self.at.value if trial.finite else -math.inf

    def _move(self, frame: _Frame, step: np.ndarray, reached: Evaluation) -> None:
        ratios = frame.ratios(step)
        self.matrix = self.matrix * ratios * ratios[:, None]
        self.at = reached
        self.path.append(frame.point(step))
        self.log.step(reached.value)


def _bounded_step(factor: _Factor, gradient: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The s between the bounds that maximises g's - s'Bs / 2. With B = C C', it minimises |C's - C^-1 g|."""
    triangle, scale, failed = factor
    target = lapack.dtrtrs(triangle, gradient / scale, lower=True)[0]
    length = float(np.linalg.norm(target))
    if failed or not 0 < length < math.inf:
        return np.zeros(len(gradient))
    step = lapack.dtrtrs(triangle, target, lower=True, trans=True)[0] / scale
    if ((lower <= step) & (step <= upper)).all():
        return step
    units = scale / length
    step = scipy.optimize.lsq_linear(triangle.T, target / length, (lower * units, upper * units), "bvls").x / units
    return np.clip(step, lower, upper)


def _spectrum(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scale (n,) that gives a matrix a diagonal of size 1, and then its eigenvalues and eigenvectors."""
    scaled, scale = equilibrated(matrix)
    return scale, *np.linalg.eigh(scaled)


def _positive_definite(matrix: np.ndarray) -> np.ndarray:
    scale, values, vectors = _spectrum(matrix)
    vectors *= scale[:, None]
    return vectors * np.maximum(np.abs(values), np.clip(-values.min(), *LEAST_CURVATURES)) @ vectors.T


def _updated(matrix: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """B + y y' / y's - B s s' B / s'Bs, for the step s and the fall y in the gradient.

    See Nocedal and Wright (2006), Numerical Optimization, sections 6.1 and 18.3.
    """
    expected = matrix @ step
    curvature = step @ expected
    if not curvature > 0:
        return matrix
    if step @ fall < LEAST_SHARE * curvature:
        weight = (1 - LEAST_SHARE) * curvature / (curvature - step @ fall)
        fall = weight * fall + (1 - weight) * expected
    return matrix + np.outer(fall, fall) / (step @ fall) - np.outer(expected, expected) / curvature
