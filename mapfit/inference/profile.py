"""The profile likelihood of parameters and derived quantities, and the limits that it gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, checked_count, listing, warn
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.protocols import TwiceDifferentiable, VectorFunction
from mapfit.hessian.transforms import ElementwiseTransform
from mapfit.inference.cut_sums import with_longer_sums
from mapfit.inference.profile_path import HigherMaximum, LinkedQuantity, NotReached, ProfilePath, retreat
from mapfit.inference.quantities import EstimatedQuantities, quantities, refuse_effects
from mapfit.inference.sandwich import warn_if_robust
from mapfit.inference.singularity import around_singularity
from mapfit.inference.unrestricted import maximum_for, reads_coefficients
from mapfit.inference.venzon_moolgavkar import RegularMaximum, venzon_moolgavkar
from mapfit.inference.wald import critical_value
from mapfit.numerics.tolerances import PROFILE_INSIDE_BOUND
from mapfit.optimize.subproblem import Quadratic
from mapfit.starts.first import first_start

# The default grid reaches this signed root on each side, which is past the 99% limits.
GRID_ROOT = 2.8
GRID_POINTS = 41
# A side of that grid with no limit is this many times as long as the other.
OPEN_SIDE = 3
# Each better maximum restarts the profile. A likelihood that offers more than this many has no top in sight.
MOST_RESTARTS = 5
# A path from a maximum that is far out or on a bound begins this much lower, where the gradient is not zero.
RETREAT = 1e-3
# It does so only if the cut is lower than this, so that the path still begins inside the cut.
LEAST_CUT_FOR_RETREAT = 4 * RETREAT
# A function is constant if it is the same after these unconstrained moves: none, a near one, and a far one.
CONSTANCY_MOVES = (0.0, 1.0, -40.0)


class Profiler:
    """What the profiles around one maximum `best` share: its objective, and its point `x` in that objective."""

    def __init__(self, best: Estimate) -> None:
        if best.restricted is not None:
            raise ModelError("This needs the maximum of the full likelihood. Fit without reml=True.")
        self.best = best
        transform, self.x = best.target.transform_at(best.unconstrained)
        self.objective = TransformedDensity(best.target.density, transform)

    @cached_property
    def regular(self) -> RegularMaximum | None:
        """The maximum with its observed covariance, or None if there is any doubt about it."""
        objective, x = self.objective, self.x
        if self.best.findings or not len(x):
            return None
        at = objective.evaluate(x, 2)
        if not at.finite:
            return None
        model = Quadratic(at, lambda basis: objective.evaluate(x, 2, basis).hessian)
        return RegularMaximum(objective, x, at.value, model.cov_factor) if model.concave else None

    def limit(self, block: EstimatedQuantities, element: int, z: float) -> float:
        """The profile limit of one element g of a block: the lower if `z` is negative, and else the upper.

        With the profile P(v) = max {l(theta) : g(theta) = v}, it is the v nearest the estimate, on that side, at which

            2 (l_max - P(v)) = z^2

        The left side is the likelihood-ratio statistic, which is asymptotically chi-squared(1) at the true value
        (Wilks 1938). `venzon_moolgavkar` is tried first, and `ProfilePath.limit` serves wherever that is in doubt.
        The limit of a fixed parameter is NaN. Raises `NotReached` or `HigherMaximum`.
        """
        function = _twice_differentiable(block.function).select(np.array([element]))
        if self.regular is not None:
            found = venzon_moolgavkar(self.regular, function, z)
            if found is not None:
                return float(function.values(self.objective.transform.backward(found))[0])
        if self.is_constant(function):
            return math.nan if isinstance(function, Parameters) else float(function.values(self.best.theta)[0])
        lower, upper = (float(bound[element]) for bound in block.span)
        bound = upper if z > 0 else lower
        if isinstance(function, Parameters):
            position = int(function.positions[0])
            if self.best.theta[position] == bound or self.best.diagnosis.diverges_towards(position, z):
                return bound  # the maximum itself is at this end of the range
        return self.path(function, lower, upper, z).limit(z)

    def path(self, function: TwiceDifferentiable, lower: float, upper: float, z: float = math.inf) -> ProfilePath:
        """The path of a scalar function with this range. It begins inside the cut at the signed root `z`."""
        transform = self.objective.transform
        x = self._retreated if z**2 / 2 > LEAST_CUT_FOR_RETREAT else self.x
        quantity = LinkedQuantity(function, ElementwiseTransform(np.array([lower]), np.array([upper])))
        gradient = transform.vjp(x, quantity.jacobian(transform.backward(x))[0])
        # The first step is a standard error, or a guess at one from the Hessian's diagonal.
        if self.regular is not None:
            spread = np.linalg.norm(self.regular.cov_factor, axis=1)
            step = float(np.linalg.norm(gradient @ self.regular.cov_factor))
        else:
            curvature = np.abs(self.objective.evaluate(x, 2).hessian.diagonal())
            spread = np.fmin(curvature**-0.5, np.maximum(np.abs(x), 1.0))
            step = float(np.linalg.norm(gradient * spread))
        if not 0 < step < math.inf:
            step = 1.0
        if quantity.is_bounded:
            step = min(step, 1.0)
        doubtful = bool(self.best.findings)
        return ProfilePath(self.objective, quantity, self.best.value, x, spread, step, self._fresh, doubtful)

    def is_constant(self, function: VectorFunction) -> bool:
        """Whether a scalar function depends on no free parameter."""
        if isinstance(function, Parameters):
            return not self.best.target.free[function.positions].any()
        if self.best.diagnosis.rays:
            return False
        value = function.values(self.best.theta)
        direction = np.cos(np.arange(len(self.x)))  # no two alike, so that a difference of parameters moves too
        elsewhere = (self.objective.transform.backward(self.x + move * direction) for move in CONSTANCY_MOVES)
        return all(function.values(theta) == value for theta in elsewhere)

    @cached_property
    def _fresh(self) -> np.ndarray:
        """The default start, which owes nothing to the maximum."""
        target = self.best.target
        start = first_start(target, np.full(len(target.fixed_values), np.nan))
        x = self.objective.transform.forward(target.transform.backward(start))
        return np.where(np.isfinite(x), x, self.x)

    @cached_property
    def _retreated(self) -> np.ndarray:
        if not self.best.diagnosis.rays:
            return self.x
        return retreat(self.objective, self.x, self._fresh, RETREAT / len(self.x))


def _twice_differentiable(function: VectorFunction) -> TwiceDifferentiable:
    assert isinstance(function, TwiceDifferentiable), "callers refuse what depends on random effects"
    return function


def _from_best_maximum[Result](fitted: Estimate, work: Callable[[Profiler], Result]) -> Result | None:
    """Do some profiling from the best maximum that it meets. None, with a warning, if there is no maximum."""
    warn_if_robust(fitted, "A profile")
    best, result = fitted, None
    if not best.at_maximum:
        best = estimate(best.target, best.theta, SearchSettings(restarts=False))
    for _ in range(MOST_RESTARTS):
        if not best.at_maximum:
            break
        try:
            result = work(Profiler(best))
            break
        except HigherMaximum as higher:
            best = estimate(best.target, higher.theta, SearchSettings(restarts=False))
    if result is None:
        cause = best.findings[0].message if best.findings else "It kept meeting higher maxima."
        warn(f"The profile is NaN, because there is no maximum to measure it from. {cause}")
    elif best is not fitted:
        where = best.target.problem.layout.describe(best.theta)
        warn(
            f"The profile met a better maximum than this fit's, higher by {best.value - fitted.value:.3g} on the log "
            f"scale, at {where}. It is measured from that one. Fit again with those values as initvals=."
        )
    return result


def _again[Result](fitted: Estimate, work: Callable[[Profiler], Result], before: Result) -> Result:
    """The same work on a target with longer sums, or what it gave `before` if the maximum is lost."""
    try:
        return work(Profiler(fitted)) if fitted.at_maximum else before
    except HigherMaximum:
        return before


@np.errstate(all="ignore")
def profile_limits(
    blocks: Sequence[EstimatedQuantities], alpha: float, advance: Callable[[], None] | None = None
) -> np.ndarray:
    """The limits (m, 2) of level ``1 - alpha`` for the m quantities in `blocks`, by `Profiler.limit`.

    One that was not reached is NaN, with a warning. `advance` is called after each quantity.
    """
    if blocks[0].estimate.restricted is not None:
        return np.vstack([_restricted_limits(block, alpha, advance) for block in blocks])
    z = critical_value(alpha)
    elements = [(block, element) for block in blocks for element in range(len(block.labels))]

    def work(profiler: Profiler) -> tuple[np.ndarray, list[str]]:
        limits = np.full((len(elements), 2), np.nan)
        reasons = []
        for row, (block, element) in enumerate(elements):
            for column, (side, root) in enumerate([("lower", -z), ("upper", z)]):
                try:
                    limits[row, column] = profiler.limit(block, element, root)
                except NotReached as reason:
                    reasons.append(f"The {side} profile limit of {block.labels[element]} is NaN: {reason}.")
            if advance:
                advance()
        return limits, reasons

    found = _from_best_maximum(blocks[0].estimate, work)
    if found is None:
        return np.full((len(elements), 2), np.nan)
    limits, reasons = found
    limits, moving = with_longer_sums(blocks[0].estimate, limits, lambda longer: _again(longer, work, found)[0])
    for row, column in np.argwhere(moving):
        block, element = elements[row]
        warn(
            f"The {('lower', 'upper')[column]} profile limit of {block.labels[element]} is beyond "
            f"{limits[row, column]:.3g}, and keeps moving as the unbounded count is summed further. It is given as "
            "open. An informative prior on the count's mean, or on its detection, would close it."
        )
        limits[row, column] = block.span[column][element]
    for reason in reasons:
        warn(f"{reason} Look at profile(), or use the bootstrap or the posterior.")
    return limits


def _restricted_limits(block: EstimatedQuantities, alpha: float, advance: Callable[[], None] | None) -> np.ndarray:
    """`profile_limits` for a REML fit, each in the likelihood that `maximum_for` gives it."""
    limits = np.empty((len(block.labels), 2))
    reads = reads_coefficients(block.estimate, block.function)
    for rows in (np.flatnonzero(reads), np.flatnonzero(~reads)):
        if len(rows):
            function = block.function.select(rows)
            labels = [block.labels[row] for row in rows.tolist()]
            part = EstimatedQuantities(maximum_for(block.estimate, function), labels, function)
            limits[rows] = profile_limits([part], alpha, advance)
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
    """The profile of one quantity: its `value`, the `loglike` there, and twice the drop as `statistic`.

    `grid` is the values, or how many to choose.
    """
    label = quantity.labels[0]
    function = _twice_differentiable(quantity.function)
    quantity = replace(quantity, estimate=maximum_for(quantity.estimate, function))
    if Profiler(quantity.estimate).is_constant(function):
        raise ModelError(f"{label!r} is fixed or depends on no free parameter, so it has no profile.")
    wanted = _checked_grid(grid)

    def work(profiler: Profiler, wanted: int | np.ndarray) -> pd.DataFrame:
        lower, upper = (float(bound[0]) for bound in quantity.span)
        path = profiler.path(function, lower, upper)
        values = _default_grid(profiler, quantity, path, wanted) if isinstance(wanted, int) else wanted
        positions = np.array([_position(path, value) for value in values])
        heights = np.full(len(values), -np.inf)
        for i in np.argsort(np.abs(positions - path.start)):  # outwards, so that each continues from the last
            if not np.isnan(positions[i]):
                points = [path.at(u) for u in _positions_around(profiler.best, function, path, values[i])]
                heights[i] = np.mean([point.value if point.converged else np.nan for point in points])
        return pd.DataFrame({"value": values, "loglike": heights, "statistic": np.maximum(2 * (path.top - heights), 0)})

    table = _from_best_maximum(quantity.estimate, partial(work, wanted=wanted))
    if table is None:
        values = quantity.values if isinstance(wanted, int) else wanted
        return pd.DataFrame({"value": values, "loglike": np.nan, "statistic": np.nan})
    failed = table["value"][table["loglike"].isna()]
    values = table["value"].to_numpy()
    on_same_grid = partial(work, wanted=values)
    columns = ["loglike", "statistic"]

    def with_longer_sum(longer: Estimate) -> np.ndarray:
        return _again(longer, on_same_grid, table)[columns].to_numpy()

    curve, moving = with_longer_sums(quantity.estimate, table[columns].to_numpy(), with_longer_sum)
    table[columns] = np.where(moving[:, :1], np.nan, curve)
    if moving[:, 0].any():
        where = listing(f"{value:.6g}" for value in values[moving[:, 0]])
        warn(f"The profile of {label} is NaN at {where}, where the unbounded count is too large to be summed out.")
    if len(failed):
        where = listing(f"{value:.6g}" for value in failed)
        warn(f"The profile of {label} is NaN at {where}, where the other parameters could not be maximised.")
    return table


def _checked_grid(grid: Any) -> int | np.ndarray:
    if grid is None:
        return GRID_POINTS
    if isinstance(grid, int | np.integer):
        return checked_count(grid, "grid=, if it is how many values to profile at,", least=2)
    try:
        values = np.array(grid, float, ndmin=1)
    except (TypeError, ValueError):
        values = np.array([np.nan])
    if values.ndim != 1 or not np.isfinite(values).all():
        raise ModelError(f"grid= must be a list of finite numbers, or how many to choose, but it is {grid!r}.")
    return values


def _position(path: ProfilePath, value: float) -> float:
    """The position of a value, or NaN outside the range. A bound is taken as a point within rounding of it."""
    u = path.forward(value)
    if not math.isinf(u):
        return u
    inner = path.backward(path.start)
    nearly = value + (inner - value) * PROFILE_INSIDE_BOUND
    return path.forward(nearly if nearly != value else math.nextafter(value, inner))


def _positions_around(best: Estimate, function: VectorFunction, path: ProfilePath, value: float) -> list[float]:
    """The position of a value, or two around it if a formula divides by it."""
    if value == 0 and isinstance(function, Parameters):
        shift = around_singularity(best, np.where(np.arange(len(best.theta)) == function.positions[0], 0.0, np.nan))
        if shift is not None:
            return [_position(path, side * shift.max()) for side in (-1, 1)]
    return [_position(path, value)]


def _default_grid(profiler: Profiler, quantity: EstimatedQuantities, path: ProfilePath, count: int) -> np.ndarray:
    """`count` values, evenly spaced on each side of the estimate."""
    best = profiler.best
    centre = path.backward(path.start) if best.diagnosis.rays else quantity.function.values(best.theta)[0]
    ends = np.full(2, np.nan)
    for side, z in enumerate((-GRID_ROOT, GRID_ROOT)):
        try:
            ends[side] = profiler.limit(quantity, 0, z)
        except NotReached:
            continue
    reach = np.abs(ends - centre)
    longest = reach[np.isfinite(reach)].max(initial=0.0) or max(abs(centre), path.step)
    open_ends = centre + OPEN_SIDE * longest * np.array([-1, 1])
    low, high = np.clip(np.where(np.isfinite(ends), ends, open_ends), *quantity.span)
    if best.diagnosis.rays or count < 3:
        return np.linspace(low, high, count)
    below = np.linspace(low, centre, count // 2, endpoint=False)
    return np.concatenate([below, np.linspace(centre, high, count - count // 2)])
