"""Newton's method in a trust region. It stops on the Newton decrement, which has no units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, NOTHING_TO_GAIN, RELATIVE_ROUNDING
from mapfit.optimize.objective import Evaluation, Objective, Restricted, least_noise, rounding_noise
from mapfit.optimize.subproblem import Quadratic, Step, quadratic_at

# Regular fits take tens of steps. This leaves room for a long curved valley.
MOST_ITERATIONS = 500
# A run that takes more steps than this is creeping, and is worth the cost of a better method.
PATIENCE = 30
# After half as many, a step that leaves a curved valley is brought back to its floor, in at most this many more.
CORRECTIONS = 4
# A decrement that puts a point within a standard error of the maximum: near enough to hand over to another stage.
ROUGH_TOLERANCE = 0.5
# With a gradient above this, a coordinate that has run out of floating point was still gaining.
UNBOUNDED_GRADIENT = 1e-2
# If rounding alone moves a log-likelihood this much, it has become a spike narrower than a float.
SPIKE_NOISE = 0.5
# Unless it is below this share of what the last step gained. Far below a maximum the value is huge, and so are both.
SPIKE_SHARE_OF_GAIN = 1e-6
# A spike is looked for once the derivatives predict that the last bit of the point changes the value by this much.
SUSPECT_CHANGE = 1e-6
# Asking whether the objective is unbounded costs evaluations, so it is done once in this many steps. Where a
# Hessian costs many gradients, it is done at each step.
UNBOUNDED_CHECK_EVERY = 8
# A logarithm or a logit whose step is over this share of its limit, with nothing left to gain, is heading for a bound.
RECEDING_SHARE = 0.02

# Ratios of a step's actual increase to its predicted one. Above these, in turn, the step is taken, the radius is kept,
# the next trial is evaluated with its Hessian at once, the radius is tripled, and twice the step is tried.
ACCEPTED_RATIO = 1e-4
FAIR_RATIO = 0.25
TRUSTED_RATIO = 0.5
GOOD_RATIO = 0.75
DOUBLING_RATIO = 1.15
# Doubling wastes the Hessian at the step's end. It pays only if Newton's next step along that line is this share of the
# last or more, as it is on an exponential, far from the maximum.
SUSTAINED_STEP = 0.75
# With a ratio this near 1 the quadratic model is as good as exact, and the radius is dropped.
EXACT_RATIO_ERROR = 0.1
# Newton's step is corrected for third derivatives if it is at most this share of the step that showed them, and if
# neither the correction nor the fourth derivatives' part of that step is more than this share of what it amends.
THIRD_ORDER_SHARE = 0.5
# The radius shrinks threefold after a failed trial, tenfold after a few, and a thousandfold after many.
FEW_FAILURES = 3
MANY_FAILURES = 10

type Status = Literal["stationary", "stopped", "stalled", "unbounded", "out_of_iterations", "invalid"]
type Until = Callable[[np.ndarray, Evaluation, Quadratic], bool]
type _Iterate = tuple[np.ndarray, Evaluation]


@dataclass
class Log:
    """What a maximisation has cost so far. `report` is told the value after each step."""

    report: Callable[[float], None] | None = None
    iterations: int = 0
    evaluations: int = 0

    def step(self, value: float) -> None:
        """Count a step that reached this value."""
        self.iterations += 1
        if self.report:
            self.report(value)


@dataclass(frozen=True)
class NewtonRun:
    """Where a run of Newton's method ended. `at` and `model` belong to `x`, and `noise` is the value's rounding error.

    The status is ``"stationary"`` if the decrement is small, ``"stopped"`` if the caller ended the run, ``"stalled"``
    if no step gains although the model predicts that one would, and ``"invalid"`` if the start was not finite.
    At a maximum that `ridges` has confirmed, `ridge_factor` is the factor of the covariance, and the model's is false.
    """

    x: np.ndarray
    at: Evaluation
    model: Quadratic
    status: Status
    noise: float
    path: list[np.ndarray] = field(repr=False)
    ridge_factor: np.ndarray | None = None

    @property
    def value(self) -> float:
        """The objective at `x`, or minus infinity if the run is invalid."""
        return self.at.value if self.status != "invalid" else -math.inf

    def after(self, path: list[np.ndarray]) -> "NewtonRun":
        """This run as the sequel to a path that ended at its start."""
        return replace(self, path=path[:-1] + self.path) if len(path) > 1 else self


def escaping(objective: Objective, x: np.ndarray, at: Evaluation) -> np.ndarray:
    """A mask of the coordinates that have run out of floating point while still gaining, or are bound to."""
    return (objective.exhausted(x) & (np.abs(at.gradient) > UNBOUNDED_GRADIENT)) | objective.on_a_pole(x)


def is_spike(objective: Objective, path: list[np.ndarray], value: float, noise: float) -> bool:
    """Whether the rounding `noise` of the `value` at the end of a path is that of a peak narrower than a float."""
    if not noise > max(SPIKE_NOISE, RELATIVE_ROUNDING * abs(value)):
        return False
    return len(path) < 2 or noise > SPIKE_SHARE_OF_GAIN * (value - objective.value(path[-2]))


def _is_unbounded(objective: Objective, path: list[np.ndarray], at: Evaluation) -> bool:
    x = path[-1]
    # Measuring the noise costs evaluations, and the derivatives say when it cannot be large.
    resolution = objective.resolution(x)
    change = np.abs(at.gradient) @ resolution + np.abs(at.hessian.diagonal()) @ resolution**2
    suspect = len(path) > PATIENCE / 2 and change > SUSPECT_CHANGE
    spiked = suspect and is_spike(objective, path, at.value, rounding_noise(objective, x, at.value))
    return spiked or bool(escaping(objective, x, at).any())


def trust_region(
    objective: Objective,
    x: np.ndarray,
    iterations: int = MOST_ITERATIONS,
    tolerance: float = NEWTON_TOLERANCE,
    log: Log | None = None,
    at: Evaluation | None = None,
    until: Until | None = None,
) -> NewtonRun:
    """Maximise from `x` (n,) until the Newton decrement is below `tolerance`, or as small as rounding allows.

    Each iteration takes the step s of `Quadratic.step`, and accepts it and resizes the region by the ratio

        rho = (f(x + s) - f(x)) / (g's + s'Hs / 2)

    (Nocedal and Wright 2006, Numerical Optimization, algorithm 4.1). `at` is the evaluation of order 2 at `x`, if it is
    known. The run is ``"stopped"`` as soon as `until` returns True.
    """
    region = _TrustRegion(objective, log or Log())
    path = [x]
    at = at or region.evaluate(x, 2)
    if not at.finite:
        blank = Evaluation(at.value, np.zeros(len(x)), -np.eye(len(x)))
        return NewtonRun(x, at, quadratic_at(objective, x, blank), "invalid", 0.0, path)
    check_every = 1 if objective.has_differenced_hessian() else UNBOUNDED_CHECK_EVERY
    status: Status
    while True:
        model = quadratic_at(objective, x, at)
        if model.decrement < tolerance and not model.saddle:
            status = "stationary"
            break
        if until and until(x, at, model):
            status = "stopped"
            break
        if len(path) > 1 and len(path) % check_every == 0 and _is_unbounded(objective, path, at):
            status = "unbounded"
            break
        if len(path) > iterations:
            status = "out_of_iterations"
            break
        found = region.advance(x, at, model)
        if found is None:
            status = "stationary" if model.decrement < max(NOTHING_TO_GAIN, region.noise_floor(at)) else "stalled"
            break
        x, at = found
        path.append(x)
        region.log.step(at.value)
    return NewtonRun(x, at, model, status, max(region.noise, least_noise(at.value)), path)


def _limited_step(model: Quadratic, radius: float, limits: np.ndarray) -> Step:
    """`Quadratic.step`, with no coordinate moving farther than its limit."""
    step = model.step(radius)
    excess = np.maximum.reduce(np.abs(step.move / limits))
    if not excess > 1:
        return step
    move = max(step.move / excess, np.clip(step.move, -limits, limits), key=model.gain)
    return Step(move, float(np.linalg.norm(move * model.scale)), abs(model.gain(move)))


def _third_order_move(model: Quadratic, before: _Iterate, now: _Iterate) -> np.ndarray:
    """Chebyshev's step, d + (-H)^-1 T[d, d] / 2, for Newton's step d and the third derivatives T. Or else d itself.

    The last step s changed the Hessian by about T[s], and converging steps are nearly parallel: d = a s + r. So

        T[d, d] = a T[s] (2 d - a s) + O(r^2).

    The trapezoid rule's error e in the change of the gradient adds 6 e to T[s, s] at the end of s, as in Hermite's
    cubic. A large e means that T says little, or that the Hessians are a secant method's.
    """
    (start, old), (end, new) = before, now
    last = end - start
    change = new.hessian - old.hessian
    slope, bend = new.hessian.dot(last), change.dot(last)
    error = slope - bend / 2 - (new.gradient - old.gradient)
    squared_length = -float(slope.dot(last))
    if not model.decrement < THIRD_ORDER_SHARE**2 * squared_length:
        return model.full_step
    if not abs(error.dot(last)) < THIRD_ORDER_SHARE * abs(bend.dot(last)) / 2:
        return model.full_step
    share = float(new.gradient.dot(last)) / squared_length
    missed = share * change.dot(model.full_step) + share**2 * (3 * error - bend / 2)
    correction = model.solve(missed)
    is_small = correction.dot(missed) < THIRD_ORDER_SHARE**2 * model.decrement
    return model.full_step + correction if is_small else model.full_step


def _may_go_far(move: np.ndarray, reached: Evaluation) -> bool:
    """Whether the maximum along a move may be several times as far. It may, if its end has no Hessian to tell by."""
    if reached.hessian is None:
        return True
    return bool(reached.gradient @ move > -SUSTAINED_STEP * (move @ reached.hessian @ move))


def _shrinkage(failures: int) -> int:
    if failures < FEW_FAILURES:
        return 3
    return 10 if failures < MANY_FAILURES else 1000


@dataclass
class _TrustRegion:
    """Finds the steps of one run, and remembers how far the quadratic model could be trusted."""

    objective: Objective
    log: Log
    radius: float = math.inf
    steps: int = 0
    trusted: bool = True  # the last step went as predicted
    noise: float = 0.0  # measured only once a search has failed
    before: _Iterate | None = None  # where the last search began
    polished: float = math.inf  # the decrement before the last step that the value could not judge

    def evaluate(self, x: np.ndarray, order: int) -> Evaluation:
        self.log.evaluations += 1
        return self.objective.evaluate(x, order)

    def noise_floor(self, at: Evaluation) -> float:
        """The largest change of value that could be rounding."""
        return NOISE_MARGIN * max(self.noise, least_noise(at.value))

    def advance(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> _Iterate | None:
        """The next point with its evaluation of order 2, or None if no step is an improvement."""
        self.steps += 1
        if model.decrement > 1:
            self.noise = 0.0
        if model.saddle or model.decrement > self.noise_floor(at):
            found = self._search(x, at, model)
            if found is not None or self.noise:
                return found
            self.noise = rounding_noise(self.objective, x, at.value)
        if not model.saddle and model.decrement <= self.noise_floor(at):
            return self._polish(x, at, model)
        return None

    def _polish(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> _Iterate | None:
        """Newton's step, while the decrement keeps halving. The value cannot judge it, but the gradient still can."""
        # Towards a bound it falls by a factor of e at each step, which is not worth Hessians that are dear.
        is_dear = self.objective.has_differenced_hessian()
        if is_dear and (np.abs(model.full_step) > RECEDING_SHARE * self.objective.longest_steps(x)).any():
            return None
        if not model.decrement < self.polished / (4 if is_dear else 2):
            return None
        self.polished = model.decrement
        point = x + model.full_step
        trial = self.evaluate(point, 2)
        if trial.finite and trial.value > at.value - self.noise_floor(at):
            return point, trial
        return None

    def _search(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> _Iterate | None:
        """Shrink the region until a step is accepted, or until what it predicts is lost in rounding."""
        limits = self.objective.longest_steps(x)
        radius = self.radius
        step = _limited_step(model, radius, limits)
        if step.move is model.full_step and model.well_posed and self.trusted and self.before is not None:
            step = Step(_third_order_move(model, self.before, (x, at)), step.length, step.predicted)
        self.before = x, at
        noise = self.noise_floor(at) / NOISE_MARGIN
        for failures in count():
            point = x + step.move
            if not (noise < step.predicted < math.inf and point.tobytes() != x.tobytes()):
                break
            # A step that is likely to be taken is evaluated in full at once, which saves a pass.
            trial = self.evaluate(point, 2 if self.trusted and model.concave and not failures else 0)
            if trial.value < at.value + GOOD_RATIO * step.predicted and self.steps > PATIENCE / 2 and failures < 2:
                point, trial = self._corrected(point, trial, step.move * model.scale, step.predicted)
            finite = trial.finite
            ratio = (trial.value - at.value) / step.predicted if finite else -math.inf
            if ratio > ACCEPTED_RATIO:
                multiple = 1.0
                if ratio > DOUBLING_RATIO and not failures and _may_go_far(point - x, trial):
                    multiple = self._doubled(x, point - x, trial, limits)
                if multiple > 1 or trial.hessian is None:
                    point = x + multiple * (point - x)
                    trial = self.evaluate(point, 2)
                    finite = trial.finite
                if finite:
                    self._resize(radius, multiple * step.length, ratio, failures)
                    return point, trial
            shrinkage = _shrinkage(failures)
            radius = min(step.length, radius) / shrinkage
            if model.concave and not finite and failures < MANY_FAILURES:
                # A violated constraint says nothing against the direction, so only the length changes.
                move = step.move / shrinkage
                step = Step(move, step.length / shrinkage, abs(model.gain(move)))
            else:
                step = _limited_step(model, radius, limits)
        return None

    def _corrected(self, x: np.ndarray, trial: Evaluation, scaled_move: np.ndarray, predicted: float) -> _Iterate:
        """The best point nearby that keeps the progress of the coordinate that led the step."""
        if len(x) == 1 or not trial.finite:
            return x, trial
        rest = Restricted(self.objective, x, np.delete(np.arange(len(x)), np.abs(scaled_move).argmax()))
        log = Log()
        end = trust_region(rest, x[rest.free], CORRECTIONS, predicted / 10, log)
        self.log.evaluations += log.evaluations
        return rest.lift(end.x), Evaluation(end.value)

    def _resize(self, radius: float, length: float, ratio: float, failures: int) -> None:
        self.trusted = ratio > TRUSTED_RATIO
        if abs(ratio - 1) < EXACT_RATIO_ERROR and not failures:
            self.radius = math.inf
        elif ratio > GOOD_RATIO:
            self.radius = max(3 * length, radius)
        elif ratio > FAIR_RATIO:
            self.radius = length
        else:
            self.radius = length / 2

    def _doubled(self, x: np.ndarray, move: np.ndarray, reached: Evaluation, limits: np.ndarray) -> float:
        """The power of two by which a step that beat its prediction can be multiplied, as on an exponential."""
        multiple = 1.0
        least_gain = max(NOTHING_TO_GAIN, self.noise_floor(reached))
        while (np.abs(2 * multiple * move) <= limits).all():
            further = self.evaluate(x + 2 * multiple * move, 0)
            if not (further.finite and further.value > reached.value + least_gain):
                break
            multiple *= 2
            reached = further
        return multiple
