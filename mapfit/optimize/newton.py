"""Newton's method in a trust region. It stops on the Newton decrement, which has no units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, NOTHING_TO_GAIN
from mapfit.optimize.objective import Evaluation, Objective, Restricted, least_noise, rounding_noise
from mapfit.optimize.subproblem import Quadratic, is_concave
from mapfit.optimize.varpro import Projected, SeparableParts, separable_parts

# Within a standard error of the maximum, which is near enough to hand over to another stage.
ROUGH = 0.5
# Sound fits take tens of steps. This leaves room for a long curved valley.
MOST_ITERATIONS = 500
# A climb that takes more steps than this is creeping, and is worth the cost of a better method.
PATIENCE = 30
# After half as many, a step that leaves a bending valley is brought back to its floor, in this many more.
CORRECTIONS = 4
# A turn that takes more steps than this is not the easy problem it was meant to be.
TURN = 6
# A scale whose logarithm has less curvature than this is not known to within a factor of five.
FADED = 0.4
# Each round of variable projection can shrink the noise a thousandfold.
ROUNDS, ROUND_TOLERANCE = 6, 1e-6
# At a slope above this, a coordinate that has run out of floating point was still gaining.
UNBOUNDED_SLOPE = 1e-2
# If rounding alone moves a log-likelihood this much, it has become a spike narrower than a float.
SPIKE = 0.5
# Shares of its promise that a step must deliver to be taken, to keep the radius, to widen it, and to be doubled.
ACCEPTED, FAIR, GOOD, SURPASSED = 1e-4, 0.25, 0.75, 1.15

type Status = Literal["stationary", "stopped", "stalled", "unbounded", "out_of_iterations", "invalid"]
type Until = Callable[[np.ndarray, Evaluation, Quadratic], bool]


@dataclass
class Log:
    """What a solve has cost so far. `report` is told the value after each step."""

    report: Callable[[float], None] | None = None
    iterations: int = 0
    evaluations: int = 0

    def step(self, value: float) -> None:
        self.iterations += 1
        if self.report:
            self.report(value)


@dataclass(frozen=True)
class NewtonRun:
    """Where a run of Newton's method ended. `at` and `model` belong to `x`.

    It is `bent` if the objective proved to be a curve with a shape, which can have several maxima.
    """

    x: np.ndarray
    at: Evaluation
    model: Quadratic
    status: Status
    noise: float
    path: list[np.ndarray] = field(repr=False)
    bent: bool = False

    @property
    def value(self) -> float:
        return self.at.value if self.status != "invalid" else -math.inf

    def after(self, path: list[np.ndarray], bent: bool = False) -> "NewtonRun":
        """This climb as the sequel to a path that ended at its start."""
        return replace(self, path=path[:-1] + self.path, bent=bent or self.bent)


def escaping(objective: Objective, x: np.ndarray, at: Evaluation) -> np.ndarray:
    """Which coordinates have run out of floating point while they were still gaining."""
    return objective.exhausted(x) & (np.abs(at.gradient) > UNBOUNDED_SLOPE)


def _is_unbounded(objective: Objective, x: np.ndarray, at: Evaluation, steps: int) -> bool:
    # Far below the maximum the value is huge, and so is its rounding. A spike is high.
    spiked = steps > PATIENCE / 2 and at.value > 0 and rounding_noise(objective, x, at.value) > SPIKE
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
    """Go uphill from `x` until the decrement is below `tolerance`, or as small as rounding allows.

    `at` is the evaluation at `x`, if it is known. The climb is ``"stopped"`` early when `until` says so.
    """
    region, path = _TrustRegion(objective, log or Log()), [x]
    at = at or region.evaluate(x, 2)
    if not at.finite:
        blank = Evaluation(at.value, np.zeros(len(x)), -np.eye(len(x)))
        return NewtonRun(x, at, _model(objective, x, blank), "invalid", 0.0, path)
    status: Status
    while True:
        model = _model(objective, x, at)
        if model.decrement < tolerance and not model.saddle:
            status = "stationary"
        elif until and until(x, at, model):
            status = "stopped"
        elif len(path) % 8 == 0 and _is_unbounded(objective, x, at, len(path)):  # asking has a cost
            status = "unbounded"
        elif len(path) > iterations:
            status = "out_of_iterations"
        elif (found := region.advance(x, at, model)) is None:
            status = "stationary" if model.decrement < max(NOTHING_TO_GAIN, region.noise_floor(at)) else "stalled"
        else:
            x, at = found
            path.append(x)
            region.log.step(at.value)
            continue
        return NewtonRun(x, at, model, status, max(region.noise, least_noise(at.value)), path)


def _model(objective: Objective, x: np.ndarray, at: Evaluation) -> Quadratic:
    return Quadratic(at, lambda basis: objective.evaluate(x, 2, basis).hessian)


def _limited(model: Quadratic, radius: float, limits: np.ndarray) -> tuple[np.ndarray, float, float]:
    """As `Quadratic.step`, with no coordinate moving farther than its limit."""
    step, length, predicted = model.step(radius)
    if not (excess := np.abs(step / limits).max()) > 1:
        return step, length, predicted
    step = max(step / excess, np.clip(step, -limits, limits), key=model.gain)
    return step, float(np.linalg.norm(step * model.scale)), abs(model.gain(step))


@dataclass
class _TrustRegion:
    """Finds the steps of one climb, and remembers how far the quadratic model could be trusted."""

    objective: Objective
    log: Log
    radius: float = math.inf
    steps: int = 0
    trusted: bool = True  # the last step went as predicted
    noise: float = 0.0  # measured only once a search has failed
    polished: float = math.inf  # the decrement before the last step that the value could not judge

    def evaluate(self, x: np.ndarray, order: int) -> Evaluation:
        self.log.evaluations += 1
        return self.objective.evaluate(x, order)

    def noise_floor(self, at: Evaluation) -> float:
        """The largest change of value that could be rounding."""
        return NOISE_MARGIN * max(self.noise, least_noise(at.value))

    def advance(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> tuple[np.ndarray, Evaluation] | None:
        self.steps += 1
        if model.decrement > 1:
            self.noise = 0.0
        if model.saddle or model.decrement > self.noise_floor(at):
            if (found := self._search(x, at, model)) or self.noise:
                return found
            self.noise = rounding_noise(self.objective, x, at.value)
        return self._polish(x, at, model) if not model.saddle and model.decrement <= self.noise_floor(at) else None

    def _polish(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> tuple[np.ndarray, Evaluation] | None:
        """The value can no longer tell a good step from a bad one, but the gradient still can."""
        if not model.decrement < self.polished / 2:
            return None
        self.polished, trial = model.decrement, self.evaluate(x + model.full_step, 2)
        return (x + model.full_step, trial) if trial.finite and trial.value > at.value - self.noise_floor(at) else None

    def _search(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> tuple[np.ndarray, Evaluation] | None:
        limits, radius = self.objective.longest_steps(x), self.radius
        step, length, predicted = _limited(model, radius, limits)
        for failures in count():
            if not (self.noise_floor(at) / NOISE_MARGIN < predicted < math.inf and (x + step != x).any()):
                break
            # A step that is likely to be taken is evaluated in full at once, which saves a pass.
            target = x + step
            trial = self.evaluate(target, 2 if self.trusted and model.concave and not failures else 0)
            if trial.value < at.value + GOOD * predicted and self.steps > PATIENCE / 2 and failures < 2:
                target, trial = self._corrected(target, trial, step * model.scale, predicted)
            ratio = (trial.value - at.value) / predicted if trial.finite else -math.inf
            if ratio > ACCEPTED:
                stretch = self._stretch(x, target - x, trial, limits) if ratio > SURPASSED and not failures else 1.0
                if stretch > 1 or trial.hessian is None:
                    trial = self.evaluate(target := x + stretch * (target - x), 2)
                if trial.finite:
                    self._resize(radius, stretch * length, ratio, failures)
                    return target, trial
            shrink = 3 if failures < 3 else 10 if failures < 10 else 1000
            radius = min(length, radius) / shrink
            if model.concave and not trial.finite and failures < 10:  # a wall says nothing against the direction
                step, length, predicted = step / shrink, length / shrink, abs(model.gain(step / shrink))
            else:
                step, length, predicted = _limited(model, radius, limits)
        return None

    def _corrected(
        self, x: np.ndarray, trial: Evaluation, scaled_step: np.ndarray, predicted: float
    ) -> tuple[np.ndarray, Evaluation]:
        """The best point nearby that keeps the progress of the coordinate that led the step."""
        if len(x) == 1 or not trial.finite:
            return x, trial
        rest = Restricted(self.objective, x, np.delete(np.arange(len(x)), np.abs(scaled_step).argmax()))
        end = trust_region(rest, x[rest.free], CORRECTIONS, predicted / 10, log := Log())
        self.log.evaluations += log.evaluations
        return rest.lift(end.x), Evaluation(end.value)

    def _resize(self, radius: float, length: float, ratio: float, failures: int) -> None:
        self.trusted = ratio > 0.5
        if abs(ratio - 1) < 0.1 and not failures:
            self.radius = math.inf
        else:
            self.radius = max(3 * length, radius) if ratio > GOOD else length if ratio > FAIR else length / 2

    def _stretch(self, x: np.ndarray, step: np.ndarray, reached: Evaluation, limits: np.ndarray) -> float:
        """How often over a step that did better than promised can be taken, as on the slope of an exponential."""
        stretch, gain = 1.0, max(NOTHING_TO_GAIN, self.noise_floor(reached))
        while (np.abs(2 * stretch * step) <= limits).all():
            further = self.evaluate(x + 2 * stretch * step, 0)
            if not (further.finite and further.value > reached.value + gain):
                break
            stretch, reached = 2 * stretch, further
        return stretch


def globalized_newton(
    objective: Objective,
    x: np.ndarray,
    iterations: int,
    tolerance: float,
    log: Log | None = None,
    until: Until | None = None,
    parts: SeparableParts | None = None,
) -> NewtonRun:
    """`trust_region` from a poor start. `parts` is the objective's `separable_parts`, if it is known."""
    log, at, scales = log or Log(), objective.evaluate(x, 2), objective.scales(x)
    log.evaluations += 1
    if not at.finite or not iterations:
        return trust_region(objective, x, iterations, tolerance, log, at)
    patient = parts is not None
    path, concave = [x], is_concave(at.hessian)
    if parts is None and not (concave or scales.all() or is_concave(at.hessian[~scales][:, ~scales])):
        parts = separable_parts(objective, x)
    bent = parts is not None and parts.useful
    if parts and bent:
        path += _projected_path(objective, x, parts, iterations, log)
    elif not concave:
        path += _path_by_turns(objective, x, at, iterations, log)

    def finish(path: list[np.ndarray], most: int, at: Evaluation | None) -> NewtonRun:
        steps = min(most, iterations - len(path) + 1)
        return trust_region(objective, path[-1], steps, tolerance, log, at, until).after(path, bent)

    end = finish(path, iterations if patient or bent else PATIENCE, at if len(path) == 1 else None)
    if end.status != "out_of_iterations" or len(end.path) > iterations:
        return end
    if (parts := separable_parts(objective, end.x)).useful:
        rest = _projected_path(objective, end.x, parts, iterations - len(end.path) + 1, log)
        return replace(finish(end.path + rest, iterations, None), bent=True)
    return finish(end.path, iterations, end.at)


def _projected_path(
    objective: Objective, x: np.ndarray, parts: SeparableParts, iterations: int, log: Log
) -> list[np.ndarray]:
    """Fit the noise and the shape by turns. With the noise held, the shape's is a least-squares problem."""
    projected, path = Projected(objective, parts, x), list[np.ndarray]()
    if not objective.value(x := projected.lift(x[parts.shape])) > -math.inf:
        return path
    for _ in range(ROUNDS):
        if parts.noise.any():
            noise = Restricted(objective, x, np.flatnonzero(parts.noise))
            x = noise.lift(trust_region(noise, x[parts.noise], PATIENCE, ROUGH, Log()).x)
        path.append(x)
        projected = Projected(objective, parts, x)
        turn = trust_region(projected, x[parts.shape], iterations - len(path), ROUND_TOLERANCE, log)
        path += map(projected.lift, turn.path[1:])
        if len(turn.path) == 1 or len(path) >= iterations or not parts.noise.any():
            break
        x = path[-1]
    return path


def _path_by_turns(objective: Objective, x: np.ndarray, at: Evaluation, iterations: int, log: Log) -> list[np.ndarray]:
    """Far from the data, a scale and a location mislead one another's steps, while each is easy given the other."""
    scales, path = objective.scales(x), list[np.ndarray]()
    for block in (scales, ~scales, scales) if scales.any() and not scales.all() else ():
        part = Restricted(objective, x, np.flatnonzero(block))
        turn = trust_region(
            part, x[block], min(iterations - len(path), TURN), ROUGH, log, None if path else part.part(at)
        )
        path += map(part.lift, turn.path[1:])
        x = part.lift(turn.x)
        # A variance that the far location has pushed onto its plateau at zero would be slow to come back.
        if block is scales and (faded := np.abs(turn.at.hessian.diagonal()) < FADED).any() and len(turn.path) > 1:
            back = part.lift(np.where(faded, turn.path[0], turn.x))
            x = path[-1] = back if objective.evaluate(back, 1).finite else x
    return path
