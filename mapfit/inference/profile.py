"""The profile likelihood of parameters and derived quantities, and the limits that it gives."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, listing, warn
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import ElementwiseTransform
from mapfit.inference.profile_path import Better, Linked, NotReached, ProfilePath, retreat
from mapfit.inference.quantities import EstimatedQuantities, Parameters, quantities, refuse_effects
from mapfit.inference.venzon_moolgavkar import Peak, venzon_moolgavkar
from mapfit.inference.wald import critical_value
from mapfit.numerics.tolerances import PROFILE_INSIDE_BOUND
from mapfit.optimize.subproblem import Quadratic
from mapfit.starts.search import first_start

# The default grid reaches this signed root on each side, which is past the 99% limits.
GRID_ROOT, GRID_POINTS = 2.8, 41
# Each better maximum restarts the profile. A likelihood that offers more than this many has no top in sight.
MOST_RESTARTS = 5
# A walk from a maximum that is far out or on an edge begins this much lower, where there are slopes again.
RETREAT = 1e-3
# In standard errors. The mean of two values this far to either side misses the one between by 5e-9.
BESIDE = 1e-4


class Profiler:
    """What the profiles around one maximum share."""

    def __init__(self, best: Estimate) -> None:
        self.best = best
        transform, self.x = best.target.transform_at(best.unconstrained)
        self.objective = TransformedDensity(best.target.density, transform)

    @cached_property
    def peak(self) -> Peak | None:
        objective, x = self.objective, self.x
        if self.best.findings or not len(x) or not (at := objective.evaluate(x, 2)).finite:
            return None
        model = Quadratic(at, lambda basis: objective.evaluate(x, 2, basis).hessian)
        return Peak(objective, x, at.value, model.cov_factor) if model.concave else None

    @cached_property
    def _fresh(self) -> np.ndarray:
        target = self.best.target
        x = self.objective.transform.forward(
            target.transform.backward(first_start(target, target.fixed_values * np.nan))
        )
        return np.where(np.isfinite(x), x, self.x)

    @cached_property
    def _origin(self) -> np.ndarray:
        if not self.best.diagnosis.rays:
            return self.x
        return retreat(self.objective, self.x, self._fresh, self.best.value, RETREAT / len(self.x))

    def walk(self, function: Any, lower: float, upper: float, z: float = math.inf) -> ProfilePath:
        """A walk that begins inside the cut at `z`."""
        transform, x = self.objective.transform, self._origin if z**2 / 2 > 4 * RETREAT else self.x
        quantity, theta = (
            Linked(function, ElementwiseTransform(np.array([lower]), np.array([upper]))),
            transform.backward(x),
        )
        slopes = transform.vjp(x, quantity.jacobian(theta)[0])
        if self.peak is not None:
            spread, step = np.linalg.norm(self.peak.cov_factor, axis=1), np.linalg.norm(slopes @ self.peak.cov_factor)
        else:
            curvature = np.abs(self.objective.evaluate(x, 2).hessian.diagonal())
            spread = np.fmin(curvature**-0.5, np.maximum(np.abs(x), 1.0))
            step = np.linalg.norm(slopes * spread)
        step = min(float(step) if 0 < step < math.inf else 1.0, math.inf if -lower == upper == math.inf else 1.0)
        return ProfilePath(
            self.objective, quantity, self.best.value, x, spread, step, self._fresh, bool(self.best.findings)
        )

    def is_constant(self, function: Any) -> bool:
        free = self.best.target.free
        if isinstance(function, Parameters):
            return not free[function.positions].any()
        theta, transform = self.best.theta, self.objective.transform
        elsewhere = (transform.backward(self.x + shift * np.cos(np.arange(len(self.x)))) for shift in (0.0, 1.0, -40.0))
        same = all(function.values(other) == function.values(theta) for other in elsewhere)
        return same and not self.best.diagnosis.rays

    def limit(self, quantities: EstimatedQuantities, element: int, z: float) -> float:
        function = quantities.function.select(np.array([element]))
        if self.peak is not None and (found := venzon_moolgavkar(self.peak, function, z)) is not None:
            return found
        if self.is_constant(function):
            return math.nan if isinstance(function, Parameters) else float(function.values(self.best.theta)[0])
        lower, upper = (float(edge[element]) for edge in quantities.span)
        if isinstance(function, Parameters) and self._heads(int(function.positions[0]), z, upper if z > 0 else lower):
            return upper if z > 0 else lower
        return self.walk(function, lower, upper, z).limit(z)

    def _heads(self, position: int, z: float, edge: float) -> bool:
        """Whether the maximum itself is at this end of a parameter's range."""
        best = self.best
        return best.theta[position] == edge or best.diagnosis.diverges_towards(position, z)


def profile_from_best[Result](start: Estimate, work: Callable[[Profiler], Result]) -> Result | None:
    """Do some profiling from the best maximum that it meets. None, with a warning, if there is no maximum."""
    best, result = start, None
    warn_if_robust(start, "A profile")
    if not best.at_maximum:
        best = estimate(best.target, best.theta, SearchSettings(restarts=False))
    for _ in range(MOST_RESTARTS):
        if not best.at_maximum:
            break
        try:
            result = work(Profiler(best))
            break
        except Better as better:
            best = estimate(best.target, better.theta, SearchSettings(restarts=False))
    if result is None:
        cause = best.findings[0].message if best.findings else "It kept meeting higher maxima."
        warn(f"The profile is NaN, because there is no maximum to measure it from. {cause}")
    elif best is not start:
        labels = best.target.problem.layout.labels
        where = listing(f"{label} = {value:.6g}" for label, value in zip(labels, best.theta, strict=True))
        warn(
            f"The profile met a better maximum than this fit's, higher by {best.value - start.value:.3g} on the log "
            f"scale, at {where}. It is measured from that one. Fit again with those values as initvals=."
        )
    return result


def around_singularity(fitted: Estimate, values: np.ndarray) -> np.ndarray | None:
    """A small move of the parameters that have `values`, if the likelihood is smooth there and its formula is not.

    A GEV written with 1 / xi is like that at xi = 0. The mean of the two sides is then the value between them.
    """
    given = ~np.isnan(values)
    theta, shift = np.where(given, values, fitted.theta), np.where(given, BESIDE * fitted.std_errors, 0.0)
    below, at, above = (fitted.target.density.evaluate(theta + side * shift, 0).value for side in (-1, 0, 1))
    smooth = math.isfinite(below + above) and not abs(at - (below + above) / 2) < 1e-4 + abs(above - below)
    return shift if smooth else None


def warn_if_robust(fitted: Estimate, subject: str) -> None:
    if (cov_type := fitted.cov_type) != "observed":
        warn(
            f"{subject} trusts the model's likelihood, and so ignores this fit's {cov_type} standard errors. "
            "For an answer that does not, use Wald limits, wald_test or the bootstrap."
        )


@np.errstate(all="ignore")
def profile_limits(
    blocks: Sequence[EstimatedQuantities], alpha: float, advance: Callable[[], None] | None = None
) -> np.ndarray:
    """The lower and upper limit of each quantity. One that was not reached is NaN, with a warning."""
    z = critical_value(alpha)
    elements = [(block, element) for block in blocks for element in range(len(block.labels))]

    def work(profiler: Profiler) -> tuple[np.ndarray, list[str]]:
        limits, reasons = np.full((len(elements), 2), np.nan), []
        for row, (block, element) in enumerate(elements):
            for side, name in enumerate(("lower", "upper")):
                try:
                    limits[row, side] = profiler.limit(block, element, z if side else -z)
                except NotReached as reason:
                    reasons.append(f"The {name} profile limit of {block.labels[element]} is NaN: {reason}.")
            if advance:
                advance()
        return limits, reasons

    limits, reasons = profile_from_best(blocks[0].estimate, work) or (np.full((len(elements), 2), np.nan), [])
    for reason in reasons:
        warn(f"{reason} Look at profile(), or use the bootstrap or the posterior.")
    return limits


def profile_of(fitted: Estimate, what: Any, grid: Any) -> pd.DataFrame:
    """`profile_curve` for the one quantity that `what` names."""
    blocks = quantities(fitted.target, what)
    refuse_effects(blocks, "profile")
    labels = [label for block in blocks for label in block.labels]
    if len(labels) != 1:
        raise ModelError(f"A profile is of one quantity, but this has {len(labels)}: {listing(labels)}. Name one.")
    return profile_curve(next(block for block in blocks if block.labels).at(fitted), grid)


@np.errstate(all="ignore")
def profile_curve(quantity: EstimatedQuantities, grid: Any = None) -> pd.DataFrame:
    """The profile of one quantity: its `value`, the `loglike` there, and twice the drop as `statistic`."""
    labels = quantity.labels
    if Profiler(quantity.estimate).is_constant(quantity.function):
        raise ModelError(f"{labels[0]!r} is fixed or depends on no free parameter, so it has no profile.")
    given = None if grid is None or isinstance(grid, int | np.integer) else _checked_grid(grid)
    count = GRID_POINTS if grid is None else grid
    if given is None and count < 2:
        raise ModelError(f"grid= is the values to profile at, or how many of them, which cannot be {grid}.")

    def work(profiler: Profiler) -> pd.DataFrame:
        walk = profiler.walk(quantity.function, *(float(edge[0]) for edge in quantity.span))
        values = _default_grid(profiler, quantity, walk, count) if given is None else given
        positions = np.array([_position(walk, value) for value in values])
        heights = np.full(len(values), -np.inf)
        for i in np.argsort(np.abs(positions - walk.met[0].u)):
            if not np.isnan(positions[i]):
                points = [walk.at(u) for u in _sides(profiler.best, quantity.function, walk, values[i])]
                heights[i] = np.mean([point.value if point.settled else np.nan for point in points])
        return pd.DataFrame({"value": values, "loglike": heights, "statistic": np.maximum(2 * (walk.top - heights), 0)})

    table = profile_from_best(quantity.estimate, work)
    if table is None:
        values = quantity.values if given is None else given
        return pd.DataFrame({"value": values, "loglike": np.nan, "statistic": np.nan})
    if len(failed := table["value"][table["loglike"].isna()]):
        where = listing(f"{value:.6g}" for value in failed)
        warn(f"The profile of {labels[0]} is NaN at {where}, where the other parameters could not be maximised.")
    return table


def _checked_grid(grid: Any) -> np.ndarray:
    try:
        values = np.array(grid, float, ndmin=1)
    except (TypeError, ValueError):
        values = np.array([np.nan])
    if values.ndim != 1 or not np.isfinite(values).all():
        raise ModelError(f"grid= must be a list of finite numbers, or how many to choose, but it is {grid!r}.")
    return values


def _position(walk: ProfilePath, value: float) -> float:
    """NaN outside the range. An edge is taken as a point within rounding of it."""
    box = walk.quantity.box
    u = float(box.forward(np.array([value]))[0])
    if math.isinf(u):
        nearly = value + (walk.backward(walk.met[0].u) - value) * PROFILE_INSIDE_BOUND
        nearly = nearly if nearly != value else np.nextafter(value, walk.backward(walk.met[0].u))
        return float(box.forward(np.array([nearly]))[0])
    return u


def _sides(best: Estimate, function: Any, walk: ProfilePath, value: float) -> list[float]:
    """The position of a value, or two around it if a formula divides by it."""
    if value == 0 and isinstance(function, Parameters):
        at = np.where(np.arange(len(best.theta)) == function.positions[0], 0.0, np.nan)
        if (shift := around_singularity(best, at)) is not None:
            return [_position(walk, side * shift.max()) for side in (-1, 1)]
    return [_position(walk, value)]


def _default_grid(profiler: Profiler, quantity: EstimatedQuantities, walk: ProfilePath, count: int) -> np.ndarray:
    """Evenly spaced on each side of the estimate. A side with no limit is three times as long as the other."""
    if profiler.best.diagnosis.rays:
        centre = walk.backward(walk.met[0].u)
    else:
        centre = quantity.function.values(profiler.best.theta)[0]
    ends = np.full(2, np.nan)
    for side, z in enumerate((-GRID_ROOT, GRID_ROOT)):
        try:
            ends[side] = profiler.limit(quantity, 0, z)
        except NotReached:
            continue
    reach = np.abs(ends - centre)
    usual = 3 * (reach[np.isfinite(reach)].max(initial=0.0) or max(abs(centre), walk.step))
    ends = np.clip(np.where(np.isfinite(ends), ends, centre + usual * np.array([-1, 1])), *quantity.span)
    if profiler.best.diagnosis.rays or count < 3:
        return np.linspace(ends[0], ends[1], count)
    below = np.linspace(ends[0], centre, count // 2, endpoint=False)
    return np.concatenate([below, np.linspace(centre, ends[1], count - count // 2)])
