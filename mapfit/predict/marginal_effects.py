"""Marginal effects: how the mean response changes with each predictor."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.errors import ModelError, check_alpha, listing, names_of, unknown_name, warn
from mapfit.estimate.estimate import Estimate
from mapfit.inference.satterthwaite import degrees_of_freedom
from mapfit.inference.wald import combined_cov_factor, estimates_table, std_errors_of_sums, with_unmeasured_columns
from mapfit.predict.conditional import require_own_mean
from mapfit.predict.moments import Mean, mean_of
from mapfit.predict.predictive import as_observed, on_data
from mapfit.predict.predictors import DummyFactor, Predictors, constant_column, predictors_of, values_at, with_relations

# A derivative is a central difference over this share of the predictor's spread, which is good to about 1e-9.
RELATIVE_STEP = 1e-4
# At an end of the data the difference is one-sided, and so needs a step that is this many times shorter.
ONE_SIDED_SHORTENING = 100
# Over this share of the step a true derivative changes by less than `SMOOTH_CHANGE`, and a jump's grows tenfold.
SHORTER_STEP = 0.1
SMOOTH_CHANGE = 0.01
# Two means differ by up to this share from rounding alone, which is all there is where the derivative is zero.
MEAN_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class _Contrast:
    """Two versions of some columns. The effect is (mean at `high` - mean at `low`) / `distance`, in each row."""

    label: str
    high: dict[str, pd.Series]
    low: dict[str, pd.Series]
    distance: np.ndarray | float = 1.0


def _level_contrasts(name: str, column: pd.Series, levels: list[Any]) -> Iterator[_Contrast]:
    """Each level against the first."""
    for level in levels[1:]:
        label = name if levels == [0, 1] else f"{name}[{level} - {levels[0]}]"
        yield _Contrast(label, {name: constant_column(column, level)}, {name: constant_column(column, levels[0])})


def _dummy_contrasts(name: str, home: str, column: pd.Series, factor: DummyFactor) -> Iterator[_Contrast]:
    """One level of a factor against the reference, unless it is the reference."""
    if factor.at(name) == factor.at(None):
        return
    high, low = ({key: constant_column(column, x) for key, x in factor.at(level).items()} for level in (name, None))
    first = next(iter(factor.levels.values()))
    yield _Contrast(f"{home}[{factor.levels[name]} - {first}]" if factor.is_complete else name, high, low)


def _derivative_contrast(name: str, column: pd.Series, fitted: pd.Series, share: float = 1.0) -> _Contrast:
    """A difference over `share` of the usual step, which stays within the range of the column as it was `fitted`."""
    fitted, values = fitted.astype(float), column.to_numpy(float)
    step = np.full(len(values), RELATIVE_STEP * (fitted.std(ddof=0) or abs(fitted.iloc[0]) or 1.0))
    if (fitted > 0).all():  # it may be inside a logarithm, which bends on the scale of the value itself
        step = np.where(values > 0, np.minimum(step, RELATIVE_STEP * values), step)
    high, low = values + step * share, values - step * share
    if fitted.min() < fitted.max():
        # A spline is not defined beyond the data, so at their ends the difference is one-sided.
        high = np.where(values <= fitted.max(), np.minimum(high, fitted.max()), high)
        low = np.where(values >= fitted.min(), np.maximum(low, fitted.min()), low)
    one_sided = (high == values) | (low == values)
    high, low = (np.where(one_sided, values + (side - values) / ONE_SIDED_SHORTENING, side) for side in (high, low))
    return _Contrast(name, {name: pd.Series(high)}, {name: pd.Series(low)}, high - low)


def _settings(predictors: Predictors, at: Any, weights: np.ndarray) -> list[dict[str, Any]]:
    """The values to hold columns at, one dict for each combination."""
    columns = predictors.columns
    if isinstance(at, str) and at == "mean":
        used = weights > 0  # a row that was left out may lack a value
        numeric = (name for name in columns if name not in predictors.levels)
        return [{name: np.average(columns[name][used], weights=weights[used]) for name in numeric}]
    if at is None:
        return [{}]
    if not isinstance(at, Mapping):
        raise ModelError(f"at= is 'mean', or a dict of values such as {{'age': [30, 50]}}, but it is {at!r}.")
    choices = {}
    for name, given in at.items():
        if name not in predictors.all_columns:
            raise unknown_name(name, predictors.all_columns, "at=")
        levels = predictors.levels.get(name)
        choices[name] = values_at(name, given, None if levels == [0, 1] else levels)  # a dummy may be held at a share
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _held(predictors: Predictors, setting: Mapping[str, Any]) -> dict[str, pd.Series]:
    """The columns with some held at a value. Holding a dummy at 1 holds the rest of its factor at 0."""
    values = dict(setting)
    for name, value in setting.items():
        if name in predictors.factors and value == 1:
            values = predictors.factors[name].at(name) | values
    for name in setting:
        factor = predictors.factors.get(name)
        if factor is not None and factor.is_complete and not factor.levels.keys() <= values.keys():
            raise ModelError(f"Every row has one of {listing(map(repr, factor.levels))}. In at=, set one of them to 1.")
    known = predictors.all_columns
    return predictors.columns | {name: constant_column(known[name], value) for name, value in values.items()}


def _chosen(predictors: Predictors, variables: Any) -> list[str]:
    columns, homes = predictors.columns, predictors.homes or {}
    varying = [name for name, x in columns.items() if x.nunique() > 1 and name not in predictors.relations]
    if variables is None:
        if not varying:
            raise ModelError(
                "The mean depends on no predictor that has a name. Declare the predictors with pm.Data, or build the "
                "model with mapfit.regression."
            )
        return varying
    chosen: list[str] = []
    for name in names_of(variables):
        inside = [label for label, (home, _) in homes.items() if home == name and label in varying]
        if name not in columns and not inside:
            raise unknown_name(name, columns, "variables=")
        chosen += [name] if name in columns else inside
    return chosen


@dataclass(frozen=True, eq=False)
class _Effect:
    """One contrast, for each element of a row's mean."""

    label: str
    values: np.ndarray  # (elements, 1 + k): the effects, then a factor of their covariance
    axes: list[pd.Index]  # the labels of the elements
    rounding: float  # how much of `values` may be rounding


def _means(predictors: Predictors, columns: Mapping[str, pd.Series]) -> tuple[Mean, list[pd.Index]]:
    """The rows' means, and the labels of the elements of each."""
    base = predictors.base
    [predictive] = on_data(base.fitted, predictors.data(columns), "marginal_effects", base.response.name)
    require_own_mean(base, predictive, "A marginal effect")
    mean = mean_of(replace(predictive, has_new_units=True))
    return mean, predictive.axes[1:] if mean.levels is None else [*predictive.axes[1:], mean.levels]


def _effect(predictors: Predictors, columns: dict[str, pd.Series], contrast: _Contrast, weights: np.ndarray) -> _Effect:
    above, axes = _means(predictors, columns | contrast.high)
    below, _ = _means(predictors, columns | contrast.low)
    factors = sparse.csr_array(np.where(weights > 0, weights / weights.sum() / contrast.distance, 0.0)[None])
    average = sparse.kron(factors, sparse.eye_array(len(above.values) // len(weights)), format="csr")
    parts = [(average, above.source, above.cov_factor), (-average, below.source, below.cov_factor)]
    values = np.column_stack(
        [average @ (above.values - below.values), combined_cov_factor(predictors.base.fitted, parts)]
    )
    rounding = MEAN_ROUNDING * (average @ np.abs(np.column_stack([above.values, above.cov_factor]))).max()
    return _Effect(contrast.label, values, axes, rounding)


def _effects_of(predictors: Predictors, columns: dict[str, pd.Series], name: str, weights: np.ndarray) -> list[_Effect]:
    """The effect of each level of a category, or the derivative in a number."""
    column = columns[name]
    if name in predictors.relations:
        sources = listing(map(repr, predictors.relations[name].sources))
        warn(f"{name!r} is an exact function of {sources}, so no row can change in it alone, as this effect has it.")
        predictors = replace(predictors, relations={key: x for key, x in predictors.relations.items() if key != name})
    if name in predictors.levels:
        if predictors.homes is not None and name in predictors.factors:
            contrasts = _dummy_contrasts(name, predictors.homes[name][0], column, predictors.factors[name])
        else:
            contrasts = _level_contrasts(name, column, predictors.levels[name])
        return [_effect(predictors, columns, contrast, weights) for contrast in contrasts]
    fitted = predictors.columns[name]
    effect = _effect(predictors, columns, _derivative_contrast(name, column, fitted), weights)
    nearer = _effect(predictors, columns, _derivative_contrast(name, column, fitted, SHORTER_STEP), weights)
    if np.abs(nearer.values - effect.values).max() > SMOOTH_CHANGE * np.abs(effect.values).max() + nearer.rounding:
        warn(
            f"The mean has no finite slope in {name!r} in some rows: it jumps there, as with "
            f"`{name} > 40`, or is vertical. Its effect is NaN. Give the term a column of its own."
        )
        effect = replace(effect, values=np.full_like(effect.values, np.nan))
    return [effect]


@np.errstate(all="ignore")
def average_effects(fitted: Estimate, variables: Any, at: Any, alpha: float, var_name: Any) -> pd.DataFrame:
    """The table of average marginal effects, with delta-method errors. See `mapfit.marginal_effects`.

    With m_i the mean of row i and w_i its weight, the effect of a number x is sum_i w_i (dm_i / dx) / sum_i w_i.
    That of a level has the difference of m_i from the first level in place of the derivative.
    """
    check_alpha(alpha)
    base, *more = as_observed(with_unmeasured_columns(fitted), "marginal_effects", var_name)
    if more or not base.shape:
        raise ModelError("marginal_effects is for one observed variable that has rows. Choose it with var_name=.")
    if any(not base.problem.shape_of(name) for name in base.problem.summed):  # a change point has no population
        base.problem.refuse_summed(base.distribution.rv, f"A marginal effect on {base.response.name!r}")
    predictors = predictors_of(base)
    predictors = with_relations(predictors, at)
    weights = fitted.target.response_weights(base.response)
    settings = _settings(predictors, at, weights)
    setting_names = list(settings[0]) if len(settings) > 1 else []
    effects, labels = [], []
    wanted = list(itertools.product(settings, _chosen(predictors, variables)))
    for setting, name in wanted:
        columns = _held(predictors, setting)
        for effect in _effects_of(predictors, columns, name, weights):
            effects.append(effect)
            place = (effect.label, *(setting[key] for key in setting_names))
            labels += [(*place, *element) for element in itertools.product(*effect.axes)]
    if not effects:
        raise ModelError("variables= names no predictor that varies.")
    names = ["variable", *setting_names, *(axis.name for axis in effects[0].axes)]
    index = pd.MultiIndex.from_tuples(labels, names=names)
    if len(names) == 1:
        index = index.get_level_values(0)
    values = np.concatenate([effect.values for effect in effects])
    std_errors = std_errors_of_sums(fitted, values[:, 1:])

    def variances(other: Estimate) -> np.ndarray:
        moved = replace(predictors, base=replace(base, fitted=other))
        found = [_effects_of(moved, _held(predictors, setting), name, weights) for setting, name in wanted]
        return np.concatenate([(effect.values[:, 1:] ** 2).sum(axis=1) for effect in itertools.chain(*found)])

    has_latent_error = values[:, 1 + base.fitted.cov_factor.shape[1] :].any()
    df = degrees_of_freedom(fitted, values[:, 1:], variances if has_latent_error else None)
    return estimates_table(index, values[:, 0], std_errors, alpha, testable=fitted.target.estimator != "MAP", df=df)
