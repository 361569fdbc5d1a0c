"""Reaching and confirming a maximum on a ridge that bends too sharply for any straight step.

A period and a phase make one if time is counted from long ago: a standard error of the period turns the phase a million
times. So one coordinate of each ridge leads, and Newton's method runs on the profile of the leaders. The others follow,
and are maximised again at each point.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.polynomial import polyfit

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, NOTHING_TO_GAIN
from mapfit.optimize.curvature import AGREEMENT, predicts
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.objective import Evaluation, Objective, Restricted, rounding_noise

# A coordinate is loose if its standard error is this many times what it would be with all the others known.
LOOSE = 30.0
# A leader is known to within this share of its size. On a ridge that runs off to infinity, no coordinate is.
PRECISE = 0.3
# A ridge is bent if straight moves of these many standard errors along it lose this many times what they should.
STRAIGHT_MOVES = (1.0, 0.37)
BENT = 10.0
# The profile is maximised in at most so many steps, and so are the followers at each point, to this decrement.
RIDGE_ITERATIONS = 12
ON_RIDGE = 1e-8
# The profile's gradient is differenced over this many standard errors, or more if rounding requires.
DIFFERENCE_STEP = 2e-3
# Over a few moves of this many standard errors the profile is a parabola, so its third differences are rounding.
JITTER_STEP = 1e-4
# A bounded follower whose coordinate would move this far may have to come round from the other end of its range.
WRAPPING_MOVE = 0.5
# A ridge that is not found again after a jump is followed through these shares of the move. Each point is sought from
# the polynomial through so many of the last.
FOLLOWED_SHARES = 3.0 ** np.arange(-11, 1)
EXTRAPOLATED = 4


def along_ridges(objective: Objective, end: NewtonRun, log: Log, tolerance: float = NEWTON_TOLERANCE) -> NewtonRun:
    """The run continued along any bent ridges, to a decrement of `tolerance`. If there are none it is `end` itself."""
    profile = _bent_profile(objective, end, log)
    if profile is None:
        return end
    origin = np.zeros(len(profile.leaders))
    run = trust_region(profile, origin, RIDGE_ITERATIONS, max(tolerance, profile.noise**2))
    if not run.value > end.value - NOISE_MARGIN * profile.noise:
        return end
    top = profile.point(run.x)
    reached = trust_region(objective, top.x, 0).after([*end.path, top.x])
    cov_factor = profile.cov_factor(run, tolerance)
    if cov_factor is None:
        return reached if run.value > end.value else end
    return replace(reached, status="stationary", noise=profile.noise, ridge_factor=cov_factor)


def _bent_profile(objective: Objective, end: NewtonRun, log: Log) -> "_Profile | None":
    """The profile of the leaders, which the outer product of the rows' scores singles out with no second derivative."""
    x = end.x
    scores = objective.row_scores(x)
    if scores is None or len(scores) <= len(x):
        return None
    sizes = np.linalg.norm(scores, axis=0)
    if not (np.isfinite(sizes).all() and sizes.all()):
        return None
    _, lengths, axes = np.linalg.svd(scores / sizes, full_matrices=False)
    errors = axes.T / lengths  # a factor of the covariance, in units of each coordinate's error given the others
    looseness = np.linalg.norm(errors, axis=1)
    shares = looseness / sizes / np.where(objective.scales(x), 1.0, np.abs(x))
    leaders, moves = [], []
    for j in np.argsort(shares):
        if shares[j] < PRECISE and np.linalg.norm(errors[j]) > LOOSE:
            unit = errors[j] / np.linalg.norm(errors[j])
            leaders.append(j)
            moves.append(errors @ unit / sizes)
            errors = errors - np.outer(errors @ unit, unit)

    def is_bent(move: np.ndarray, t: float) -> bool:
        return 2 * end.value - objective.value(x + t * move) - objective.value(x - t * move) > BENT * t**2

    if not any(is_bent(move, t) for move in moves for t in STRAIGHT_MOVES):
        return None
    return _Profile(objective, x, np.array(leaders), np.transpose(moves)[leaders], looseness > LOOSE, log)


@dataclass(frozen=True)
class _Point:
    """A point `x` (n,) on the ridges: the profile `at` it, its `tangents` (n, k), and the followers' `run` there."""

    x: np.ndarray
    at: Evaluation
    tangents: np.ndarray
    run: NewtonRun


class _Profile(Objective):
    """The maximum over the followers, as a function of z (k,), with the leaders at ``origin[leaders] + units @ z``.

    The `units` (k, k) are rough standard errors. `loose` masks the coordinates that move far along the ridges.
    """

    def __init__(
        self,
        objective: Objective,
        origin: np.ndarray,
        leaders: np.ndarray,
        units: np.ndarray,
        loose: np.ndarray,
        log: Log,
    ) -> None:
        self.objective = objective
        self.leaders = leaders
        self.noise = rounding_noise(objective, origin, objective.value(origin))
        self._origin = origin
        self._log = log
        self._moves = np.zeros((len(origin), len(leaders)))
        self._moves[leaders] = units
        self._followers = ~np.isin(np.arange(len(origin)), leaders)
        self._loose = loose & self._followers
        self._points = {(0.0,) * len(leaders): self._at(self._solved(origin, self._followers))}
        # A move of a few units in the last place may leave most roundings as they were. One along the ridge does not.
        values = [self.value(np.full(len(leaders), k * JITTER_STEP)) for k in range(-2, 3)]
        if np.isfinite(values).all():
            self.noise = max(self.noise, np.abs(np.diff(values, 3)).max() / 4)
        self._step = max(DIFFERENCE_STEP, math.sqrt(2 * NOISE_MARGIN * self.noise))

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        at = self.point(x).at
        if order < 2 or not at.finite:
            return at
        steps = self._step * np.eye(len(x))
        changes = np.array([self.point(x + step).at.gradient - self.point(x - step).at.gradient for step in steps])
        hessian = (changes + changes.T) / (4 * self._step)
        return at._replace(hessian=hessian if basis is None else basis.T @ hessian @ basis)

    def resolution(self, x: np.ndarray) -> np.ndarray:
        leaders = self.leaders
        return self.objective.resolution(self._origin)[leaders] / np.abs(self._moves[leaders].diagonal())

    def point(self, z: np.ndarray) -> _Point:
        """The point on the ridges, sought from the nearest that is known."""
        key = tuple(z.tolist())
        if key not in self._points:
            nearest = min(self._points, key=lambda known: (not self._points[known].at.finite, math.dist(known, key)))
            start, move = self._points[nearest], self._points[nearest].tangents @ (z - nearest)
            # On the ridge the value is about this at the least, and off it far lower.
            least = start.at.value + start.at.gradient @ (z - nearest) - BENT * math.dist(nearest, key) ** 2
            x = self._jumped(start.x, move)
            if not self.objective.value(x) > least - NOISE_MARGIN * self.noise:
                x = max(x, self._followed(start.x, move), key=self.objective.value)
            self._points[key] = self._at(x)
        return self._points[key]

    def cov_factor(self, run: NewtonRun, tolerance: float) -> np.ndarray | None:
        """A factor (n, n) of the covariance at the end of a run on the profile, or None if that is no regular top."""
        least = max(tolerance, NOTHING_TO_GAIN, self.noise)
        if not (run.model.concave and run.model.decrement < least):
            return None
        for step in self._step * np.eye(len(run.x)):
            loss = 2 * run.value - self.value(run.x + step) - self.value(run.x - step)
            if not abs(loss + step @ run.at.hessian @ step) < AGREEMENT * loss + NOISE_MARGIN / 10 * self.noise:
                return None
        top = self.point(run.x)
        rest = Restricted(self.objective, top.x, np.flatnonzero(self._followers))
        across = top.run.model
        if not (across.concave and predicts(rest, replace(top.run, noise=self.noise), across.cov_factor)):
            return None
        return np.hstack([np.eye(len(top.x))[:, rest.free] @ across.cov_factor, top.tangents @ run.model.cov_factor])

    def _at(self, x: np.ndarray) -> _Point:
        """With H the Hessian, f the followers and l the leaders, the followers' tangents are -H_ff^-1 H_fl."""
        free = np.flatnonzero(self._followers)
        run = trust_region(Restricted(self.objective, x, free), x[free], 0)
        if run.status == "invalid" or not run.model.concave:
            return _Point(x, Evaluation(-math.inf, np.full(len(self.leaders), np.nan)), self._moves, run)
        across = np.eye(len(x))[:, free] @ run.model.cov_factor
        _, gradient, hessian = self.objective.balanced(x, across).evaluate(x, 2, np.hstack([across, self._moves]))
        count = len(free)
        tangents = self._moves - across @ np.linalg.solve(hessian[:count, :count], hessian[:count, count:])
        return _Point(x, Evaluation(run.value, gradient @ tangents), tangents, run)

    def _jumped(self, x: np.ndarray, move: np.ndarray) -> np.ndarray:
        """A phase or an amplitude is found from any start. One that may leave its range begins in the middle."""
        wraps = self._loose & np.isfinite(self.objective.longest_steps(x)) & (np.abs(move) > WRAPPING_MOVE)
        return self._solved(self._solved(np.where(wraps, 0.0, x + move), self._loose), self._followers)

    def _followed(self, x: np.ndarray, move: np.ndarray) -> np.ndarray:
        """The terms of an exponent are found only from near by, so each point shows the bend for the next."""
        shares, bends = [0.0], [np.zeros(len(move))]
        for share in FOLLOWED_SHARES:
            known = np.array(shares[-EXTRAPOLATED:]) / share - 1
            bend = polyfit(known, bends[-EXTRAPOLATED:], len(known) - 1)[0]
            found = self._solved(x + share * move + bend, self._followers)
            if self.objective.value(found) == -math.inf:
                break
            shares.append(share)
            bends.append(found - x - share * move)
        return found

    def _solved(self, x: np.ndarray, free: np.ndarray) -> np.ndarray:
        """`x` with the coordinates of a mask at their maximum."""
        if not free.any():
            return x
        part = Restricted(self.objective, x, np.flatnonzero(free))
        end = trust_region(part, x[free], RIDGE_ITERATIONS, ON_RIDGE, self._log)
        return part.lift(end.x + end.model.full_step if end.status == "stationary" and end.model.concave else end.x)
