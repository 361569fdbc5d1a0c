"""Marginal effects: how the mean response changes with each predictor."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from mapfit.errors import ModelError, check_alpha, listing, unknown_name, warn
from mapfit.estimate.estimate import Estimate
from mapfit.inference.sandwich import row_weights
from mapfit.inference.wald import estimates_table
from mapfit.model.layout import axis_values
from mapfit.model.pymc_compat import is_distribution, sources
from mapfit.predict.moments import mean_of
from mapfit.predict.predictive import Predictive, as_observed, on_data

# The slope is a central difference over this share of the predictor's spread, which is good to about 1e-9.
STEP = 1e-4
# Over a tenth of that step a true slope changes by less than this share, and a jump's grows tenfold.
SMOOTH = 0.01
# Two means differ by up to this share from rounding alone, which is all there is where the slope is zero.
ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Predictors:
    """The `columns` that the mean depends on, by label. `homes` says where each lies in a `pm.Data`."""

    base: Predictive
    columns: dict[str, pd.Series]
    levels: dict[str, list[Any]]  # of the columns that are categories or dummies
    homes: dict[str, tuple[str, int | None]] | None  # None for a formula, which reads the columns themselves
    others: dict[str, pd.Series]  # columns that the mean needs and that have no effect to report, such as offsets

    def data(self, columns: Mapping[str, pd.Series]) -> Any:
        if self.homes is None:
            return pd.DataFrame({**self.others, **columns})
        problem, data = self.base.problem, dict[str, np.ndarray]()
        for label, (name, position) in self.homes.items():
            values = columns[label].to_numpy()
            if position is None:
                data[name] = values
            else:
                if name not in data:
                    data[name] = problem.data[problem.structure.named[name]].astype(float)
                data[name][:, position] = values
        return data


def _levels(values: pd.Series, is_category: bool) -> list[Any] | None:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return list(values.cat.remove_unused_categories().cat.categories)
    distinct = np.sort(values.unique()).tolist() if is_category or values.isin([0, 1]).all() else None
    return distinct if is_category or distinct == [0, 1] else None


def _of_formula(base: Predictive) -> Predictors:
    specification = base.problem.specification
    reader, frame, rows = specification.reader, specification.data.frame, specification.data.rows
    fixed_values = {name: base.problem.data[base.problem.structure.named[name]] for name in specification.data.arrays}
    if not all(np.array_equal(fixed_values[name], x) for name, x in specification.data.arrays.items() if x.ndim == 2):
        raise ModelError("This fit was refitted to arrays, so its formula has no frame. Refit it to a DataFrame.")
    designs = list(specification.designs.values())
    terms = [x for design in designs for x in design.expressions() if x not in design.offsets]
    needed = [*(x for design in designs for x in design.expressions()), *specification.arguments.values()]
    read = {name: values.iloc[rows].reset_index(drop=True) for name, values in reader.read(frame, needed).items()}
    columns = {name: read.pop(name) for name in reader.needs(terms)}
    found = {name: _levels(x, reader.kinds[name] != "number" or x.dtype.kind == "b") for name, x in columns.items()}
    return Predictors(base, columns, {name: x for name, x in found.items() if x is not None}, None, read)


def _is_count(x: Any) -> bool:
    """Whether a distribution's input is a number of trials or the like, which is no predictor."""
    return getattr(x, "dtype", "").startswith("int") and not is_distribution(x)


def _of_model(base: Predictive) -> Predictors:
    problem, columns, levels, homes = base.problem, {}, {}, dict[str, tuple[str, int | None]]()
    distribution = base.distribution.uncensored or base.distribution
    graph = sources([distribution.rv], distribution.others)
    graph |= {x for rv in graph & set(distribution.others) for x in ancestors([distribution.others[rv]])}
    counts = [
        x for rv in graph - set(distribution.others) if is_distribution(rv) for x in rv.owner.inputs if _is_count(x)
    ]
    picks = [i for x in graph if x.owner and isinstance(x.owner.op, AdvancedSubtensor) for i in x.owner.inputs[1:]]
    graph, indices = graph - sources(counts), sources(picks)
    for name, x in problem.structure.named.items():
        values = problem.data.get(x)
        if x not in graph or x is base.response.holder or not isinstance(values, np.ndarray):
            continue
        if values.shape[:1] != base.shape[:1] or values.ndim not in (1, 2):
            continue
        mine: dict[str, tuple[int | None, np.ndarray]]
        if values.ndim == 1:
            mine = {name: (None, values)}
        else:
            axis = axis_values(values.shape, problem.dims.get(name, ()), problem.coords)[1]
            mine = {f"{name}[{at}]": (k, values[:, k]) for k, at in enumerate(axis)}
        for label, (position, column) in mine.items():
            columns[label], homes[label] = pd.Series(column), (name, position)
            if (found := _levels(columns[label], x in indices)) is not None:
                levels[label] = found
    return Predictors(base, columns, levels, homes, {})


def _constant(column: pd.Series, value: Any) -> pd.Series:
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return pd.Series(value, column.index, dtype=column.dtype if categorical else None)


def _contrasts(
    predictors: Predictors, name: str, column: pd.Series, share: float = 1.0
) -> Iterator[tuple[str, Any, Any, Any]]:
    """For each effect of a column: its label, the column's two versions, and the distance between them."""
    if (levels := predictors.levels.get(name)) is not None:
        for level in levels[1:]:
            label = name if levels == [0, 1] else f"{name}[{level} - {levels[0]}]"
            yield label, _constant(column, level), _constant(column, levels[0]), 1.0
        return
    fitted, values = predictors.columns[name].astype(float), column.to_numpy(float)
    step: Any = STEP * (fitted.std(ddof=0) or abs(fitted.iloc[0]) or 1.0)
    if (fitted > 0).all():  # it may be inside a logarithm, which bends on the scale of the value itself
        step = np.where(values > 0, np.minimum(step, STEP * values), step)
    step = step * share
    # A spline is not defined beyond the data, so at their ends the difference is one-sided.
    high = np.where(values <= fitted.max(), np.minimum(values + step, fitted.max()), values + step)
    low = np.where(values >= fitted.min(), np.maximum(values - step, fitted.min()), values - step)
    if fitted.min() == fitted.max():
        high, low = values + step, values - step
    ends = (high == values) | (low == values)
    high, low = (np.where(ends, values + (side - values) / 100, side) for side in (high, low))
    yield name, pd.Series(high), pd.Series(low), high - low


def _settings(predictors: Predictors, at: Any, weights: np.ndarray) -> list[dict[str, Any]]:
    """The values to hold columns at, one dict for each combination."""
    columns = predictors.columns
    if isinstance(at, str) and at == "mean":
        numeric = (name for name in columns if name not in predictors.levels)
        return [{name: np.average(columns[name], weights=weights) for name in numeric}]
    if at is None:
        return [{}]
    if not isinstance(at, Mapping):
        raise ModelError(f"at= is 'mean', or a dict of values such as {{'age': [30, 50]}}, but it is {at!r}.")
    choices = {name: list(values) if np.ndim(values) else [values] for name, values in at.items()}
    for name, values in choices.items():
        if name not in columns:
            raise unknown_name(name, columns, "at=")
        levels = predictors.levels.get(name)
        for value in values or [None]:
            number = isinstance(value, int | float | np.number) and np.isfinite(value)
            if not (number if levels is None or levels == [0, 1] else value in levels):
                allowed = "a finite number" if levels is None else f"one of {listing(map(repr, levels))}"
                raise ModelError(f"In at=, {name!r} must be {allowed}, but it is {value!r}.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _chosen(predictors: Predictors, variables: Any) -> list[str]:
    columns, homes = predictors.columns, predictors.homes or {}
    if variables is None:
        if not (varying := [name for name, values in columns.items() if values.nunique() > 1]):
            raise ModelError(
                "The mean depends on no predictor that has a name. Declare the predictors with pm.Data, or build the "
                "model with mapfit.regression."
            )
        return varying
    chosen: list[str] = []
    for name in [variables] if isinstance(variables, str) else variables:
        inside = [label for label, (home, _) in homes.items() if home == name and columns[label].nunique() > 1]
        if name not in columns and not inside:
            raise unknown_name(name, columns, "variables=")
        chosen += [name] if name in columns else inside
    return chosen


@np.errstate(all="ignore")
def marginal_effects(fitted: Estimate, variables: Any, at: Any, alpha: float, var_name: Any) -> pd.DataFrame:
    check_alpha(alpha)
    base, *more = as_observed(fitted, "marginal_effects", var_name)
    if more or not base.shape:
        raise ModelError("marginal_effects is for one observed variable that has rows. Choose it with var_name=.")
    predictors = _of_model(base) if base.problem.specification is None else _of_formula(base)
    term = fitted.target.full.rows.terms[base.response.name]
    weights = row_weights(fitted.target)[term.first :][: term.length]
    weights = weights * ~np.isnan(base.response.values.reshape(len(weights), -1)).all(axis=1)

    def means(columns: Mapping[str, pd.Series], factors: np.ndarray) -> tuple[np.ndarray, list[pd.Index]]:
        (predictive,) = on_data(fitted, predictors.data(columns), "marginal_effects", base.response.name)
        mean = mean_of(predictive)
        both = np.column_stack([mean.values, mean.cov_factor[:, : max(fitted.cov_factor.shape[1], 1)]])
        axes = [*predictive.axes[1:], *([] if mean.levels is None else [mean.levels])]
        return both.reshape(len(factors), -1, both.shape[1]), axes

    def change(
        columns: dict[str, pd.Series], name: str, high: Any, low: Any, distance: Any
    ) -> tuple[np.ndarray, list[pd.Index], float]:
        factors = weights / weights.sum() / distance
        (above, axes), (below, _) = (means(columns | {name: side}, factors) for side in (high, low))
        used = weights > 0
        noise = ROUNDING * np.tensordot(factors[used], np.abs(above[used]), 1).max()
        return np.tensordot(factors[used], (above - below)[used], 1), axes, noise

    settings, labels, parts = _settings(predictors, at, weights), [], []
    for setting, name in itertools.product(settings, _chosen(predictors, variables)):
        columns = predictors.columns | {key: _constant(predictors.columns[key], x) for key, x in setting.items()}
        for label, high, low, distance in _contrasts(predictors, name, columns[name]):
            part, axes, _ = change(columns, name, high, low, distance)
            if name not in predictors.levels:
                ((_, *nearer),) = _contrasts(predictors, name, columns[name], 0.1)
                again, _, noise = change(columns, name, *nearer)
                if np.abs(again - part).max() > SMOOTH * np.abs(part).max() + noise:
                    part = part * np.nan
                    warn(
                        f"The mean has no finite slope in {name!r} in some rows: it jumps there, as with "
                        f"`{name} > 40`, or is vertical. Its effect is NaN. Give the term a column of its own."
                    )
            parts.append(part)
            fixed_values = tuple(setting.values()) if len(settings) > 1 else ()
            labels += [(label, *fixed_values, *rest) for rest in itertools.product(*axes)]
    if not parts:
        raise ModelError("variables= names no predictor that varies.")
    names = ["variable", *(settings[0] if len(settings) > 1 else ()), *(axis.name for axis in axes)]
    index = pd.MultiIndex.from_tuples(labels, names=names)
    effects = np.concatenate(parts)
    return estimates_table(
        index if len(names) > 1 else index.get_level_values(0),
        effects[:, 0],
        np.linalg.norm(effects[:, 1:], axis=1),
        alpha,
        not fitted.target.prior_names,
    )
