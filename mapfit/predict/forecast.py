"""The next values of a series, given its past."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy import linalg, special

from mapfit.errors import ModelError, check_alpha, checked_count, name_of
from mapfit.estimate.estimate import Estimate
from mapfit.graph.expression.scalar_ops import wide
from mapfit.inference.satterthwaite import with_normal_df
from mapfit.inference.wald import critical_value, estimates_table
from mapfit.model.private_copy import numeric_view
from mapfit.model.series import Recursion, batched
from mapfit.predict.conditional import known_values, parts_of, recursion_for, step_distribution
from mapfit.predict.distribution import Inputs
from mapfit.predict.moments import expected_value, variance
from mapfit.predict.moved import LocationScale
from mapfit.predict.predictive import FIXED_SEED, Predictive, as_observed, on_data, parameters_near, product_index
from mapfit.predict.quadrature import NoMoment
from mapfit.predict.row_tables import by_response

# Base-2 logarithms of the number of paths. The most put a limit within about 1% of a standard deviation.
MOST_PATHS = 15
FEWEST_PATHS = 12
# Between those, there are as many paths as make this many values, which take 16 MB.
PATH_VALUES = 2**21
# The most values in one forecast: the paths then take 160 MB.
MOST_VALUES = 5000
# Each parameter is moved this many standard errors: few enough to be linear, and enough for a count to notice.
STEP = 0.25
# A random effect is moved by this share of the largest, to difference a path that has no noise.
EFFECT_STEP = 1e-6
# A value is linear in the scores if they explain all but this share of its variance.
LINEAR = 1e-9


def _scores(count: int, size: int) -> np.ndarray:
    """Evenly spread normal scores (paths, size), in opposite pairs and with exactly the identity for covariance."""
    uniform = scipy.stats.qmc.Sobol(size, seed=FIXED_SEED).random(count // 2)
    scores = special.ndtri(np.clip(uniform, 1 / (4 * count), 1 - 1 / (4 * count)))
    if 2 * size < len(scores):
        factor = np.linalg.cholesky(scores.T @ scores / len(scores))
        scores = linalg.solve_triangular(factor, scores.T, lower=True).T
    return np.concatenate([scores, -scores])


@dataclass(frozen=True, eq=False)
class _Stepper:
    """The graphs that take many paths of a series one step on. `past` holds the stand-ins' values in each path."""

    past: dict[Variable, Variable]
    step: LocationScale
    updates: list[Variable]

    @classmethod
    def of(cls, name: str, recursion: Recursion) -> "_Stepper":
        lags = [x for memory in recursion.memories for x in memory.lags.values()]
        stand_ins = [*recursion.sequences, *lags, recursion.value]
        past = {x: pt.tensor(shape=(None,) * (x.ndim + 1), dtype=x.dtype) for x in stand_ins}
        updates = batched([memory.update for memory in recursion.memories], past)
        return cls(past, step_distribution(name, recursion, past), updates)


@dataclass(frozen=True, eq=False)
class _Paths:
    """Continuations of the `known` values of a series for some `steps`, from the same random numbers each time."""

    predictive: Predictive
    recursion: Recursion
    known: np.ndarray
    steps: int

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """(steps, ...): the shape of one path, with time first."""
        return self.steps, *self.known.transpose(self.recursion.axes).shape[1:]

    @cached_property
    def scores(self) -> np.ndarray:
        """The normal score of each value of each path, of shape (paths, values)."""
        size = int(np.prod(self.shape))
        if size > MOST_VALUES:
            raise ModelError(f"A forecast can have {MOST_VALUES:,} values, and this has {size:,}. Take fewer steps.")
        return _scores(2 ** int(np.clip(np.log2(PATH_VALUES / size), FEWEST_PATHS, MOST_PATHS)), size)

    def at(self, theta: np.ndarray) -> np.ndarray:
        """The paths at a parameter vector, of shape (paths, values)."""
        return self._run(self.predictive.inputs_at(theta), self.scores)

    def variance_from_effects(self) -> np.ndarray:
        """The variance that each value has from the random effects given the parameters, by the delta method."""
        predictive = self.predictive
        effects = [p.value for p in predictive.problem.structure.parameters_named(predictive.problem.random)]
        effects = [x for x in effects if x.dtype.startswith("float")]
        if not effects:
            return np.zeros(np.prod(self.shape))
        central, linear = self._run(predictive.inputs, None)[0], []
        for effect in effects:
            mode = predictive.inputs[effect]
            step = EFFECT_STEP * (np.abs(mode).max() or 1.0)
            slopes = np.empty((len(central), mode.size))
            for k in range(mode.size):
                moved = mode + step * (np.arange(mode.size) == k).reshape(mode.shape)
                slopes[:, k] = (self._run({**predictive.inputs, effect: moved}, None)[0] - central) / step
            linear.append(slopes @ effect.ravel())
        function = predictive.function(pt.add(*linear))
        if not function.depends_on_latents:
            return np.zeros(len(central))
        return function.conditional_std_errors(predictive.fitted.theta) ** 2

    def _run(self, inputs: Inputs, scores: np.ndarray | None) -> np.ndarray:
        """The paths of these `scores`. With None, one central path: each step's mean, or else its median."""
        recursion, name = self.recursion, self.predictive.response.name
        stepper = self.predictive.distribution.once("stepper", lambda: _Stepper.of(name, recursion))
        step, past = stepper.step, stepper.past
        by_means = scores is None and step.mean is not None
        scores = np.zeros((1, *self.shape)) if scores is None else scores.reshape(-1, *self.shape)
        size = (len(scores), *self.shape[1:])
        inputs = {**inputs, recursion.series: self.known, **step.size_for(size)}

        def in_every_path(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values, (len(scores), *values.shape))

        recent = {
            memory: [in_every_path(x) for x in step.evaluate(history, inputs)[-memory.depth :]]
            for memory, history in recursion.histories.items()
        }
        sequences = {x: self._future(step.evaluate(graph, inputs)) for x, graph in recursion.sequences.items()}
        random = np.random.default_rng(FIXED_SEED)
        paths = np.empty(scores.shape)
        for time in range(self.steps):
            inputs |= {past[x]: in_every_path(values[time]) for x, values in sequences.items()}
            inputs |= {past[x]: recent[memory][-lag] for memory in recent for lag, x in memory.lags.items()}
            if by_means:
                paths[:, time] = step.evaluate(step.mean, inputs)
            else:
                paths[:, time] = step.at_scores(inputs, scores[:, time], random)
            inputs[past[recursion.value]] = paths[:, time].astype(float if by_means else wide(recursion.value.dtype))
            for memory, update in zip(recursion.memories, stepper.updates, strict=True):
                new = np.broadcast_to(step.evaluate(update, inputs), recent[memory][0].shape)
                recent[memory] = [*recent[memory][1:], new]
        return paths.reshape(len(paths), -1)

    def _future(self, sequence: np.ndarray) -> np.ndarray:
        """The elements of one of the Scan's sequences for the steps to come."""
        future = sequence[self.known.shape[self.recursion.axes[0]] - self.recursion.first_step :]
        if len(future) < self.steps:
            raise ModelError(
                f"Each step of {self.predictive.response.name!r} reads a predictor. Declare that with pm.Data, and "
                f"give its next {self.steps} values in data=."
            )
        return future


def _quantiles(paths: np.ndarray, z: np.ndarray, is_normal: np.ndarray, discrete: bool) -> np.ndarray:
    """Each value's quantiles at the normal scores z, of shape (2, values)."""
    ranks = np.clip(np.nan_to_num(special.ndtr(z)) * len(paths), 0, len(paths) - 1).astype(int)
    found = np.take_along_axis(np.sort(paths, axis=0), ranks, axis=0)
    return found if discrete else np.where(is_normal, paths.mean(axis=0) + z * paths.std(axis=0), found)


def _has_moments(predictive: Predictive) -> tuple[bool, bool]:
    """Whether a step of the series has a mean, and whether it has a variance."""
    step = parts_of(predictive, predictive)[0].predictive
    try:
        centre = expected_value(step)
    except NoMoment:
        return False, False
    try:
        variance(step, centre)
    except NoMoment:
        return True, False
    return True, True


def forecast_table(old: Predictive, new: Predictive, steps: int, alpha: float) -> pd.DataFrame:
    """The next `steps` values of the series `new`, which was fitted as `old`, flattened in the response's layout.

    The estimate is the mean of simulated paths. Their scores have exactly the normal's first two moments, so a linear
    series with normal innovations has no error of simulation. As for any new response the variance includes the
    mean's own, and a limit's score z becomes z sqrt(1 + v), where v is the variance that the estimate gives that score.
    """
    recursion = recursion_for(new.distribution)
    assert recursion is not None
    simulation = _Paths(new, recursion, known_values(new, recursion), steps)
    discrete = parts_of(old, old)[0].predictive.discrete
    paths = simulation.at(new.fitted.theta)
    centre, own_variance = paths.mean(axis=0), paths.var(axis=0)
    explained = ((simulation.scores.T @ paths / len(paths)) ** 2).sum(axis=0)
    is_normal = np.abs(explained - own_variance) <= LINEAR * own_variance
    z = critical_value(alpha) * np.array([[-1.0], [1.0]]) * np.ones(len(centre))
    plain = _quantiles(paths, z, is_normal, discrete)

    mean_variance = simulation.variance_from_effects()
    limit_variance = np.stack([mean_variance, mean_variance])
    for move in STEP * np.eye(new.fitted.cov_factor.shape[1]):
        above, below = map(simulation.at, parameters_near(new.fitted, np.stack([move, -move])))
        mean_slope = (above - below).mean(axis=0) / (2 * STEP)
        moved = _quantiles(above, z, is_normal, discrete) - _quantiles(below, z, is_normal, discrete)
        mean_variance += mean_slope**2
        limit_variance += (mean_slope if discrete else moved / (2 * STEP)) ** 2  # a count's quantiles only jump
    # How fast each limit grows with its score. A count's may not grow at all over so short a way.
    ends = [_quantiles(paths, z + move, is_normal, discrete) for move in (STEP, -STEP)]
    slopes = np.sqrt(own_variance) if discrete else (ends[0] - ends[1]) / (2 * STEP)
    widened = z * np.sqrt(1 + np.where(slopes > 0, limit_variance / slopes**2, 0.0))
    limits = np.where(np.isnan(plain + limit_variance), np.nan, _quantiles(paths, widened, is_normal, discrete))

    has_mean, has_variance = _has_moments(old)
    centre = np.where(has_mean, centre, np.nan)
    spread = np.where(has_variance, np.sqrt(own_variance + mean_variance), np.nan)
    order = np.arange(len(centre)).reshape(simulation.shape).transpose(np.argsort(recursion.axes)).ravel()
    return estimates_table(None, centre[order], spread[order], alpha, testable=False, limits=limits.T[order])


def _later_times(axis: pd.Index, known: int, steps: int) -> pd.Index:
    """Labels for the steps after the first `known`: the axis continued if it is evenly spaced, or else positions."""
    times = axis[:known]
    if isinstance(times, pd.PeriodIndex) and (np.diff(times.asi8) == 1).all():
        return pd.period_range(times[-1] + 1, periods=steps, name=axis.name)
    frequency = pd.DatetimeIndex(times, freq="infer").freq if isinstance(times, pd.DatetimeIndex) else None
    if frequency is not None:
        return pd.date_range(times[-1], periods=steps + 1, freq=frequency, name=axis.name)[1:]
    if times.dtype.kind in "iuf" and known > 1 and np.allclose(np.diff(times), times[1] - times[0], atol=0):
        return pd.Index(times[-1] + (times[1] - times[0]) * np.arange(1, steps + 1), name=axis.name)
    return pd.RangeIndex(known, known + steps, name=axis.name)


def _with_past(old: Predictive, recursion: Recursion, data: Any, steps: int) -> Any:
    """`data` with the fitted values in front of each predictor that has one value for each step to come."""
    if not isinstance(data, Mapping | pd.DataFrame):
        return data
    problem = old.problem
    by_time = problem.data.keys() & set(ancestors(recursion.sequences.values()))
    extended = {}
    for key, values in data.items():
        name = str(name_of(key))
        holder = problem.structure.named.get(name)
        extended[name] = values
        if holder in by_time and np.shape(values) == (steps, *problem.data[holder].shape[1:]):
            extended[name] = np.concatenate([problem.data[holder], numeric_view(name, values)])
    return extended


@np.errstate(all="ignore")
def forecast(fitted: Estimate, steps: int, data: Any, alpha: float) -> pd.DataFrame:
    """The table of the next values of each response that is a series. See `Fit.forecast`."""
    check_alpha(alpha)
    steps = checked_count(steps, "steps")
    tables = {}
    for old in as_observed(fitted, "A forecast"):
        recursion, name = recursion_for(old.distribution), old.response.name
        if recursion is None:
            continue
        [new] = on_data(fitted, _with_past(old, recursion, data, steps), "A forecast", name)
        # A predictor that runs on into the future makes the series no longer.
        new = replace(new, shape=replace(new.response, problem=new.problem).values.shape)
        table = forecast_table(old, new, steps, alpha)
        time_axis = recursion.axes[0]
        axes = list(new.axes)
        axes[time_axis] = _later_times(axes[time_axis], known_values(new, recursion).shape[time_axis], steps)
        tables[name] = table.set_axis(product_index(axes))
    if not tables:
        raise ModelError(
            "A forecast needs a response that is a series: pm.AR, pm.GARCH11, pm.EulerMaruyama, a random walk, or a "
            "pm.CustomDist whose dist= is a Scan. For a regression or a Gaussian process, give the future times and "
            "predictors to fit.predict(data, kind='observation')."
        )
    return with_normal_df(fitted, by_response(tables))
