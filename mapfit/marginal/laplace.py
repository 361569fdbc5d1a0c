"""The marginal log-likelihood: an inner Newton solve for the effects, then the integral around their mode."""

import math
from copy import copy

import numpy as np

from mapfit.hessian.density import JointDensity
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.integrands import Integrand, Mode, moved
from mapfit.marginal.outer_hessian import OuterHessian
from mapfit.marginal.process import Process, ProcessMode
from mapfit.marginal.steps import AT_MODE, DOUBLING_RATIO, FULL_STEP, damped_factor, nearest, searched_step
from mapfit.numerics.sparse_cholesky import Factor
from mapfit.numerics.split_cholesky import SplitFactor
from mapfit.numerics.threads import blas_for
from mapfit.numerics.tolerances import RELATIVE_ROUNDING
from mapfit.optimize.objective import Evaluation

# Newton's method converges quadratically, so the step after a decrement of this has reached `AT_MODE`.
LAST_DECREMENT = 1e-9
# A decrement below this that has not even halved is rounding noise.
STALLED = 1e-5
# A predicted gain errs by eps times its size and the pivots' inflation. This many eps for each effect are harmless.
MOST_UNREFINED = 1e3
MOST_MODE_STEPS = 100
# A solve whose searches along its steps have taken this many values is creeping along a ridge, far from any estimate.
MOST_TRIALS_IN_ALL = 200
# Stands in for a scale of exactly zero, at which a centred effect has no density. It lies below where the probes of
# a boundary go, and its fourth power is still a number.
NEARLY_ZERO = 1e-60
# States that follow a curve have no mode while their noise is below their rounding. These stand in for that zero.
SMALL_SCALES = 10.0 ** np.arange(-22, 0, 2)
# They are in the scale's own units, down to these, which keep them above that zero.
LEAST_UNIT = 1e-36
# A scale that is exactly zero tells nothing of its units.
SCALES_IN_ANY_UNITS = 10.0 ** np.arange(-58, 40, 2)
# Logs of the integral at two of those that differ by less than this are both its limit. If none do, the nearest
# serve a scale of exactly zero, within the second.
SAME_LIMIT = 1e-5
ROUGH_LIMIT = 0.1
# They are tried when a scale falls below this, and then below this share of its value at the last try.
TINY_SCALE = 1e-8
# If none serves a scale of exactly zero, they are tried again when another scale has changed by this factor.
FAR_SCALES = 1e4
# One serves only if rounding spoiled the integral at most so many of them lower down.
ROUGH_RUNGS = 3
# A matrix that this share of its diagonal makes positive definite has only lost that to rounding.
LOST_IN_ROUNDING = 1e-10
# A density below this whose Hessian has no factor either is far up an exponential, and would take a hundred steps.
HOPELESS = -1e15
# A density that is this many times as far below zero as the highest mode's belongs to no plausible parameters. A solve
# gives up there after so many steps at which it is not concave.
FAR_BELOW = 100.0
MOST_BLIND_STEPS = 3
# Near the mode an earlier factor steers well enough. Steps with it are cheaper than Newton's if it has more entries
# than the longest term has rows. So many are taken for each such multiple, up to the second number,
STALE_STEPS = 3
MOST_STALE_STEPS = 20
# for as long as each leaves less than this share of the decrement.
STALE_PROGRESS = 0.1
# The share of a move in theta over which the mode's tangent is differenced. Half the digits are plenty for a start.
TANGENT_STEP = 1e-7
# A search leaves its best point for a few distant ones, and then comes back.
REMEMBERED_MODES = 12


def _keeps_digits(factor: Factor, decrement: float) -> bool:
    """Whether a long step to the mode of a quadratic, and the gain that it predicts, need no second step."""
    return bool(decrement * factor.inflation.max() < MOST_UNREFINED * factor.pattern.size)


class Marginal:
    """log of the integral of exp(l(theta, u)) du, as a function of theta. The formulas are in `integrands`.

    `joint` has the terms of l, `others` are the places of theta in its vector, and `nodes` is 1 for Laplace's
    approximation. It remembers the last few modes, to start the next inner solve from.
    """

    def __init__(self, joint: JointDensity, integrand: Integrand, others: np.ndarray, nodes: int) -> None:
        self.joint = joint
        self.others = others
        self.nodes = nodes
        self.found_nonconcave = False  # whether an inner solve has met a point where l is not concave in u
        self.bounds = joint.bounds.of(others)
        bounds = np.array([self.bounds.lower, self.bounds.upper])
        margins = np.where(np.isfinite(bounds), NEARLY_ZERO + RELATIVE_ROUNDING * np.abs(bounds), 0.0)
        self._lower = bounds[0] + margins[0]
        self._upper = bounds[1] - margins[1]
        self._has_no_floor = self.bounds.lower == 0
        self._units = np.ones(len(others))
        self._tried = np.full(len(others), np.nan)  # the scales at which no floor was found for those that are zero
        self.restart(integrand)

    def restart(self, integrand: Integrand) -> None:
        """Use this form of the integrand from here on, and forget the solves of any other."""
        self.integrand = integrand
        self._process = None
        if isinstance(integrand, CovarianceIntegrand) and integrand.is_one_vector:
            self._process = Process(integrand, self.others)
        self._latest: Mode | None = None
        self._before: Mode | None = None  # a search often goes to and fro between two points
        self._highest = -math.inf  # of l at any mode
        self._highest_integral = -math.inf  # Laplace's, at any mode that rounding has not hidden
        self._is_spike = False  # whether a mode that it has hidden was higher still
        self._earlier: tuple[np.ndarray, ...] = ()  # the joint vectors of the last few modes
        self._factorised: tuple[np.ndarray, np.ndarray, Factor | None] = np.zeros(0), np.zeros(0), None

    def on(self, nodes: int) -> "Marginal":
        """The same integral on so many nodes, with no memory of earlier modes."""
        return Marginal(self.joint, self.integrand, self.others, nodes)

    def rough(self) -> "Marginal":
        """The same integral, which need only be right to a few hundredths. That saves time for a `Process`."""
        if self._process is None or not self._process.is_concave:
            return self
        rough = copy(self)
        rough._process = self._process.rough()
        return rough

    def joined(self, theta: np.ndarray, effects: np.ndarray | None = None) -> np.ndarray:
        """The joint vector, with `theta` moved just inside any bound. The effects default to their start values."""
        point = self.joint.problem.start.copy()
        point[self.others] = np.clip(theta, self._lower, self._upper)
        if effects is not None:
            point[self.integrand.effects] = effects
        return point

    def mode(self, theta: np.ndarray) -> Mode | None:
        """The effects' conditional mode, sought from the nearest found lately, then afresh. None if there is none."""
        self._raise_floors(theta)
        latest = self._latest
        found = None
        wanted = np.clip(theta, self._lower, self._upper)
        if latest is not None:
            if np.array_equal(wanted, latest.point[self.others]):
                return latest
            if self._before is not None and np.array_equal(wanted, self._before.point[self.others]):
                self._latest, self._before = self._before, latest
                return self._latest
        of_process = self._of_process(theta)
        if self._process is not None and of_process is not None:
            found = self._newton(self._process.whitened(of_process))
        if found is None and latest is not None:
            known = latest.point, *self._earlier
            near = known[nearest(np.array([point[self.others] for point in known]), wanted)]
            point = self.joined(theta, near[self.integrand.effects])
            found = self._newton(self._polished(point, latest.factor) if near is latest.point else point, latest)
        if found is None:
            found = self._newton(self.joined(theta)) or self._from_their_centres(theta)
        if found is not None:
            self._latest, self._before = found, latest
            self._highest = max(self._highest, found.value)
            self._earlier = (found.point, *self._earlier)[:REMEMBERED_MODES]
        return found

    def _of_process(self, theta: np.ndarray) -> ProcessMode | None:
        """The mode, if the effects are a `Process` that has an answer at `theta`."""
        return None if self._process is None else self._process.mode(self.joined(theta))

    def _raise_floors(self, theta: np.ndarray) -> None:
        """Find how near zero the scales that are tiny in `theta` can be taken, and keep them so far from it.

        States that follow a curve, as a seasonal pattern does, have no true mode once their noise is below their
        rounding. The floor is the first scale at which the integral has the value that it has at the one below.
        """
        zero = (theta < TINY_SCALE * self._units) & self._has_no_floor
        if not zero.any():
            return
        scales = np.where(self.bounds.lower == 0, theta, 0.0)
        positive = zero & (theta > 0)
        if not positive.any() and (np.abs(scales - self._tried) <= FAR_SCALES * np.minimum(scales, self._tried)).all():
            return
        if self._reaches_a_limit(theta, zero):
            self._has_no_floor = self._has_no_floor & ~zero
        elif positive.any():  # some may be small only in their units, and are tried once they have fallen as far again
            self._units = np.where(positive, theta, self._units)
            self._raise_floors(theta)
        else:
            self._tried = scales

    def _reaches_a_limit(self, theta: np.ndarray, zero: np.ndarray) -> bool:
        """Whether the integral levels off as these scales vanish. If rounding hides that, they get a floor."""
        trial = Marginal(self.joint, self.integrand.without_history(), self.others, 1)
        trial._has_no_floor = np.zeros_like(zero)
        least, rungs = ROUGH_LIMIT, SCALES_IN_ANY_UNITS
        if theta[zero].any():
            least, rungs = SAME_LIMIT, SMALL_SCALES * max(self._units[zero].max(), LEAST_UNIT)
        below, since_rough = math.nan, math.inf
        for floor in (NEARLY_ZERO, *rungs):
            mode = trial.mode(np.where(zero, floor, theta))
            value = math.nan if mode is None else mode.laplace
            is_rough = mode is None or mode.rounding(self.integrand.effects) > SAME_LIMIT
            since_rough = 0 if is_rough else since_rough + 1
            change, below = abs(value - below) + np.spacing(abs(value)), value
            # Far from any rounding the integral may be level for its own reasons, as it is in a large precision.
            if change < least and floor > rungs[0] and since_rough <= ROUGH_RUNGS:
                least = change
                self._lower = np.where(zero, floor, self._lower)
            if change < SAME_LIMIT:
                return floor == rungs[0] or since_rough <= ROUGH_RUNGS
        return least < ROUGH_LIMIT and not theta[zero].any()

    def _from_their_centres(self, theta: np.ndarray) -> Mode | None:
        """The mode from where the effects' distributions are centred at `theta`, if that is not where they start."""
        problem, start = self.joint.problem, self.joined(theta)
        point = start.copy()
        for p in problem.parameters:
            if p.name in problem.effects_as_parameters and p.parents:
                point[problem.layout.columns[p.name]] = problem.evaluate_at([p.start], point, lowered=True)[0]
        return None if np.array_equal(point, start) else self._newton(point)

    def _nearby_mode(self, theta: np.ndarray, effects: np.ndarray, factor: Factor) -> Mode | None:
        """The mode after a small move to `theta`, from a guess at it and the factor from before the move."""
        return self._newton(self._polished(self.joined(theta, effects), factor)) or self._newton(self.joined(theta))

    def _polished(self, point: np.ndarray, factor: Factor) -> np.ndarray:
        """A point nearer to the mode, by steps that all use an earlier factor, where that pays."""
        integrand = self.integrand
        pays = integrand.has_cheap_score and not integrand.is_gaussian
        multiple = integrand.pattern.n_entries // self.joint.longest_term if pays else 0
        previous = math.inf
        best = point
        for _ in range(min(STALE_STEPS * multiple, MOST_STALE_STEPS)):
            gradient = integrand.score(point)
            step = factor.solve(gradient)
            decrement = float(step @ gradient)
            if not decrement < min(1.0, STALE_PROGRESS * previous):
                return point if decrement < min(1.0, previous) else best
            best = point
            point = self._moved(point, step)
            if decrement**2 < AT_MODE * previous < math.inf:
                break
            previous = decrement
        return point

    def _factor(self, point: np.ndarray, entries: np.ndarray) -> Factor | None:
        """The factor of H. The last one serves again if H has not changed, as it does not where l is quadratic."""
        known, theta, factor = self._factorised
        # Entries that have lost a pivot can stay the same while H changes.
        shows_changes = factor is not None and not isinstance(factor, SplitFactor)
        if not (np.array_equal(entries, known) and (shows_changes or np.array_equal(point[self.others], theta))):
            factor = self.integrand.factor(point, entries)
            self._factorised = entries, point[self.others], factor
        return factor

    def _newton(self, point: np.ndarray, known: Mode | None = None) -> Mode | None:
        """Maximise l over the effects by damped Newton steps with line searches, from a joint vector.

        The first step that fails gives way to one along the tangent from a `known` mode at another theta.
        """
        integrand = self.integrand
        value, gradient, entries = integrand.expand(point)
        previous = math.inf
        all_trials = blind_steps = 0
        has_lost = False
        for _ in range(MOST_MODE_STEPS):
            if not math.isfinite(value) or all_trials > MOST_TRIALS_IN_ALL:
                return None
            exact = self._factor(point, entries)
            blind_steps += exact is None and value < -FAR_BELOW * (abs(self._highest) + len(gradient))
            if (exact is None and value < HOPELESS) or blind_steps > MOST_BLIND_STEPS:
                return None
            factor = exact or self._damped_factor(integrand.entries(point, entries), gradient)
            if factor is None:
                return None
            step = factor.solve(gradient)
            decrement = float(step @ gradient)
            # Beside a saddle a decrement is small too, and the step from there ends far from any mode.
            is_last = previous < LAST_DECREMENT or previous / 2 < decrement
            if decrement < AT_MODE or (is_last and decrement < STALLED):
                return None if exact is None else self._solved(Mode(point, value + decrement / 2, exact))
            if integrand.is_gaussian and exact is not None and (decrement < 1 or _keeps_digits(exact, decrement)):
                return self._solved(Mode(self._moved(point, step), value + decrement / 2, exact))
            if integrand.is_gaussian and decrement > previous / 2:
                return None if exact is None else self._within_rounding(Mode(point, value, exact), step)
            previous = decrement
            lowest = value - RELATIVE_ROUNDING * abs(value)
            gains = False
            # Once a step has lost, a gain in the sum may hide a block that loses.
            if exact is not None and (not has_lost or decrement < 1):
                trial = self._moved(point, step)
                if LAST_DECREMENT < decrement < 1:
                    trial = self._polished(trial, exact)
                reached = integrand.expand(trial)
                gains = reached[0] >= lowest or (decrement < FULL_STEP and math.isfinite(reached[0]))
                if gains and not (decrement > 1 and reached[0] - value > DOUBLING_RATIO * decrement / 2):
                    point, (value, gradient, entries) = trial, reached
                    continue
            if known is not None and not gains and not all_trials:
                trial, known = self._along_tangent(known, point), None
                reached = integrand.expand(trial)
                if reached[0] > value:
                    point, (value, gradient, entries) = trial, reached
                    continue
            searched, trials = searched_step(integrand, point, gradient, step, 0.0 if exact is None else 1.0)
            if searched is None:
                return None
            all_trials += trials
            has_lost |= not gains
            point = self._moved(point, searched)
            value, gradient, entries = integrand.expand(point)
        return None

    def _solved(self, mode: Mode) -> Mode:
        self._highest_integral = max(self._highest_integral, mode.laplace)
        return mode

    def _within_rounding(self, nearest: Mode, step: np.ndarray) -> Mode | None:
        """What is left of a quadratic l after a Newton step has not solved it, and `step` is the next.

        Rounding then lowers the value. A likelihood that has risen even so is a spike, which its noise shows. Any
        other would seem to fall where it is level, as it is where a residual scale goes to zero, and so has no value.
        """
        is_rounding = np.abs(step).max() <= RELATIVE_ROUNDING * np.abs(nearest.point[self.integrand.effects]).max()
        self._is_spike |= bool(is_rounding and nearest.laplace > self._highest_integral)
        return nearest if is_rounding and self._is_spike else None

    def _along_tangent(self, known: Mode, point: np.ndarray) -> np.ndarray:
        """`point`, with the effects at the mode that `known` predicts to first order.

        It carries effects along with a mean that has moved far, where the rows are too flat for Newton's method.
        """
        integrand = self.integrand
        move = point - known.point
        move[integrand.effects] = 0.0
        pull = integrand.score(known.point + TANGENT_STEP * move) - integrand.score(known.point)
        change = known.factor.solve(pull) / TANGENT_STEP
        return self._moved(point, (known.point - point)[integrand.effects] + change)

    def _moved(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        return moved(point, self.integrand.effects, step)

    def _damped_factor(self, entries: np.ndarray, gradient: np.ndarray) -> Factor | None:
        """The factor of H with its diagonal raised until it is positive definite. It only steers the search."""
        pattern = self.integrand.pattern
        if not np.isfinite(entries).all():
            return None
        damped = entries.copy()
        damped[pattern.diagonal] *= 1 + LOST_IN_ROUNDING
        factor = pattern.factor(damped)
        if factor is not None:
            return factor
        self.found_nonconcave = True
        return damped_factor(pattern, entries, gradient)

    def first_order(self, theta: np.ndarray, order: int, nodes: int) -> Evaluation:
        """The value with this many nodes, and at order 1 the gradient (p,). They are NaN where there is no mode."""
        if self._process is not None:
            self._raise_floors(theta)
            integral = self._process.integral(self.joined(theta), order)
            if integral is not None:
                return self._in_theta(integral, np.clip(theta, self._lower, self._upper) == theta, order)
        return self._around(self.mode(theta), theta, order, nodes)

    def _around(self, mode: Mode | None, theta: np.ndarray, order: int, nodes: int) -> Evaluation:
        if mode is None:
            return Evaluation(math.nan, np.full(len(theta), np.nan) if order else None)
        return self._in_theta(self.integrand.integral(mode, nodes, order), mode.point[self.others] == theta, order)

    def _in_theta(self, integral: Evaluation, unclipped: np.ndarray, order: int) -> Evaluation:
        return Evaluation(integral.value, np.where(unclipped, integral.gradient[self.others], 0.0) if order else None)

    def evaluate(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None = None, of_priors: np.ndarray | None = None
    ) -> Evaluation:
        """The value, with the gradient (p,) from order 1, and at order 2 B'HB (k, k).

        The gradient `of_priors` is not added. It tells how near the maximum is, where the Hessian needs all its digits.
        """
        with blas_for(len(theta)):  # LAPACK wakes its threads to invert even the smallest factor
            return self._evaluate(theta, order, basis, of_priors)

    def _evaluate(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None, of_priors: np.ndarray | None
    ) -> Evaluation:
        here = self.first_order(theta, min(order, 1), self.nodes)
        if order < 2:
            return here
        basis = np.eye(len(theta)) if basis is None else basis
        mode = self._of_process(theta) or self.mode(theta) if math.isfinite(here.value) else None
        if mode is None or not basis.size:
            return here._replace(hessian=np.full((basis.shape[1],) * 2, np.nan))

        integrand = self._process if self._process and isinstance(mode, ProcessMode) else self.integrand

        def displaced(move: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if isinstance(integrand, Process):
                gradient = self.first_order(theta + move, 1, 1).gradient
                return gradient, integrand.nearest_effects(self.joined(theta + move))
            assert isinstance(mode, Mode)
            found = self._nearby_mode(theta + move, effects, mode.factor)
            gradient = self._around(found, theta + move, 1, self.nodes).gradient
            return gradient, (found or mode).point[self.integrand.effects]

        slope = here.gradient if of_priors is None else here.gradient + of_priors
        is_smooth = self.integrand.is_gaussian or not self.found_nonconcave
        outer = OuterHessian(integrand, mode, here.gradient, slope, self.others, self.bounds, is_smooth, displaced)
        return here._replace(hessian=outer.along(basis))
