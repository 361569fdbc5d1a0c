"""Predicted means with confidence limits, and prediction intervals."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, check_alpha, check_method, warn
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.transforms import ElementwiseTransform
from mapfit.inference.satterthwaite import degrees_of_freedom, has_t_tests
from mapfit.inference.wald import (
    COLUMNS,
    combined_cov_factor,
    critical_value,
    estimates_table,
    transformed_limits,
    zero_is_testable,
)
from mapfit.model.responses import responses_of
from mapfit.predict.conditional import Part, parts_of, recursion_for, steps_to_come, warn_of_unknown_start
from mapfit.predict.forecast import forecast_table
from mapfit.predict.limits import limits_over_nodes, prediction_limits
from mapfit.predict.moments import Mean, draws_for, expected_value, levels_of, mean_of, variance
from mapfit.predict.parameters import as_a_mean
from mapfit.predict.population import (
    Average,
    OwnEffects,
    all_effects,
    has_effects,
    has_gaussian_integral,
    in_new_groups,
    in_typical_group,
    new_effects,
)
from mapfit.predict.predictive import FIXED_SEED, Predictive, as_observed, on_data, parameters_near, with_rows_appended
from mapfit.predict.quadrature import NoMoment
from mapfit.predict.row_tables import by_response

# A vector is slow to draw and quick to draw in bulk, so this many share their parameters.
VECTOR_DRAWS = 10


@np.errstate(all="ignore")
def predict(
    fitted: Estimate,
    data: Any,
    kind: str,
    alpha: float,
    var_name: Any,
    parameter: str | None = None,
    effects: str = "conditional",
) -> pd.DataFrame:
    """The table of predictions, with a line for each element of each response. See `Fit.predict`."""
    check_method(kind, ("mean", "observation"), "kind")
    check_method(effects, ("conditional", "zero", "average"), "effects")
    check_alpha(alpha)
    if parameter is not None and kind != "mean":
        raise ModelError("parameter= predicts a parameter, which is not observed. Leave kind= out.")
    extended = with_rows_appended(fitted, data)
    whole, rows = (fitted, data) if extended is None else (extended, None)
    tables = {}
    in_new_rows = on_data(whole, rows, "predict", var_name, groups=effects == "conditional")
    for old, new in zip(as_observed(whole, "predict", var_name), in_new_rows, strict=True):
        new = replace(new, as_fitted=fitted.target.problem)
        if effects == "zero" and not has_effects(new):
            new.problem.refuse_summed(new.distribution.rv, "A typical group's prediction")
        if effects == "average" and new.is_mixture:
            new = replace(new, has_new_units=True)
        if effects != "conditional" and has_effects(new):
            unknown = in_new_groups(new.fitted)
            new = replace(new, fitted=unknown if effects == "average" else in_typical_group(unknown))
        if parameter is None:
            tables[new.response.name] = _table(old, new, kind, alpha, effects == "average")
        else:
            tables[new.response.name] = _parameter_table(new, parameter, alpha, effects == "average")
    return by_response(tables) if extended is None else _after_the_fitted_rows(fitted, by_response(tables), data)


def _after_the_fitted_rows(fitted: Estimate, table: pd.DataFrame, data: Any) -> pd.DataFrame:
    """The lines for the appended rows, under their own labels."""
    [response] = responses_of(fitted.target.problem, "predict")
    rows = table.index.get_level_values(0).unique()[len(response.values) :]
    labels = data.index if isinstance(data, pd.DataFrame) else range(len(rows))
    return table.loc[rows].rename(index=dict(zip(rows, labels, strict=True)), level=0)


def _parameter_table(new: Predictive, name: str, alpha: float, average: bool) -> pd.DataFrame:
    stand_in, levels = as_a_mean(new, name)
    return new.labelled(_part_table(Part(stand_in, stand_in.positions), "mean", alpha, average, False), levels)


def _table(old: Predictive, new: Predictive, kind: str, alpha: float, average: bool) -> pd.DataFrame:
    """The predictions of one response, put together from its parts. The NaN that end a series are forecast."""
    parts = parts_of(old, new, with_noise=kind == "observation")
    levels = levels_of(parts[0].predictive) if kind == "mean" else None
    width = 1 if levels is None else len(levels)
    columns = COLUMNS.append(pd.Index(["df"])) if has_t_tests(new.fitted) else COLUMNS.view()
    tables = []
    for part in list(parts):
        try:
            tables.append(_part_table(part, kind, alpha, average, has_gaussian_integral(old)))
        except NoMoment as reason:
            if not part.is_start:
                raise ModelError(f"{reason} kind='observation' gives limits that need no mean.") from None
            parts.remove(part)
    if recursion_for(new.distribution) is None and tables[0].shape[1] == len(columns):
        return new.labelled(tables[0], levels)  # its one part has every element, in order
    values = np.full((new.size, width, len(columns)), np.nan)

    def fill(positions: np.ndarray, table: pd.DataFrame) -> None:
        whole = table.reindex(columns=columns, fill_value=np.inf)  # limits that do not use t have infinite df
        values[positions.ravel()] = whole.to_numpy().reshape(positions.size, width, -1)

    for part, table in zip(parts, tables, strict=True):
        fill(part.positions, table)
    steps, future = steps_to_come(new)
    if steps:
        if kind == "mean":
            raise ModelError(
                f"The new {new.response.name!r} ends in NaN. Values to come are new observations, so use "
                "kind='observation', or fit.forecast."
            )
        fill(future, forecast_table(old, new, steps, alpha))
    warn_of_unknown_start(new, parts, "prediction")
    return new.labelled(pd.DataFrame(values.reshape(-1, len(columns)), columns=columns), levels)


def _part_table(part: Part, kind: str, alpha: float, average: bool, has_linear_scores: bool) -> pd.DataFrame:
    """The predictions of one part. With `average`, its moments are taken over the distribution of the effects."""
    predictive = part.predictive
    if average and has_effects(predictive):
        return _over_groups(part, Average(all_effects(predictive)), kind, alpha, has_linear_scores)
    new, lacking = new_effects(predictive)
    table = _given_the_data(part, new, kind, alpha, has_linear_scores)
    if lacking.any():
        warn(
            f"The prediction of {predictive.response.name!r} reads new effects that are not normal and are tied to one "
            "another, as those several steps along a series are. It is at their centres, with no errors or limits. "
            "For those, add the new rows with NaN for their responses, and fit with mcmc=True."
        )
        table.loc[np.repeat(lacking, len(table) // predictive.size), table.columns != "estimate"] = np.nan
    return table


def _given_the_data(
    part: Part, new: OwnEffects | None, kind: str, alpha: float, has_linear_scores: bool
) -> pd.DataFrame:
    """The predictions with the effects at their conditional modes, but for any that the rule `new` is over."""
    predictive = part.predictive
    if new is not None and kind != "mean" and new.reached.all():
        return _over_groups(part, Average(new), kind, alpha, has_linear_scores)
    if kind == "mean":
        table = _means(part, mean_of(predictive, jointly=has_t_tests(predictive.fitted)), alpha)
    else:
        table = _observations(predictive, alpha, has_linear_scores or has_gaussian_integral(predictive))
    if new is not None:
        # The curvature at the mode describes only a normal effect, if there are no data to outweigh its tails.
        if kind == "mean":
            own = _means_of_new_groups(part, Average(new), alpha)
        else:
            own = _over_groups(part, Average(new), kind, alpha, has_linear_scores)
        reached = np.repeat(new.reached, len(table) // predictive.size)
        table = table.mask(
            np.broadcast_to(reached[:, None], table.shape), own.reindex_like(table).fillna({"df": np.inf})
        )
    return table


def _over_groups(part: Part, average: Average, kind: str, alpha: float, has_linear_scores: bool) -> pd.DataFrame:
    """The mean over the effects, or a response in a group that is drawn from them."""
    effects = average.effects
    if kind == "mean":
        if (np.isnan(average.mean().values) & ~np.isnan(average.centre.values)).any():
            raise ModelError(
                f"The random effects have tails too heavy for a mean of {part.predictive.response.name!r} over the "
                "groups. Use effects='zero' for a typical group, or kind='observation' for limits that need no mean."
            )
        return _means(replace(part, predictive=effects.typical), average.mean(), alpha)
    table = _observations(
        part.predictive, alpha, has_linear_scores, effects if isinstance(effects, OwnEffects) else None
    )
    if table["std_error"].isna().all():  # no group has a variance, and the average may have no mean
        return table.assign(estimate=np.nan)
    if isinstance(effects, OwnEffects) and _is_simulated(part.predictive, effects):
        return table.assign(estimate=average.mean().values)
    centre, spread = average.observation()
    return table.assign(estimate=centre, std_error=spread)


def _means_of_new_groups(part: Part, average: Average, alpha: float) -> pd.DataFrame:
    """The mean at the centre of the effects, with the error and the limits of a new group's own.

    A limit's distance from the median is that of the groups' quantile and that of Wald's limit for the centre, added
    in squares on Wald's scale (Zou and Donner 2008, Statistics in Medicine 27).
    """
    typical = average.effects.typical
    table = _means(replace(part, predictive=typical), average.centre, alpha)
    quantiles, mean_square = average.spread(critical_value(alpha) * np.array([-1.0, 0.0, 1.0]))
    scale = ElementwiseTransform(*average.centre.span(typical))
    low, median, high = map(scale.forward, quantiles)
    margin = (scale.forward(table["upper"].to_numpy()) - scale.forward(table["lower"].to_numpy())) / 2
    limits = np.array([median - np.hypot(median - low, margin), median + np.hypot(high - median, margin)])
    limits = np.where(np.isfinite(limits) | np.isnan(margin), [*map(scale.backward, limits)], quantiles[::2])
    std_errors = np.sqrt(table["std_error"].to_numpy() ** 2 + mean_square)
    return estimates_table(None, average.centre.values, std_errors, alpha, table["z"].notna().to_numpy(), limits.T)


def _means(part: Part, mean: Mean, alpha: float) -> pd.DataFrame:
    """The table of a part's means, with Wald limits on the log or logit scale of their range."""
    predictive = part.predictive
    std_errors = np.sqrt(np.einsum("ij,ij->i", mean.cov_factor, mean.cov_factor))
    if part.signal_variance is not None:
        df = degrees_of_freedom(predictive.fitted, mean.cov_factor, partial(_signal_variances, part))
        std_errors = np.sqrt(std_errors**2 + _unknown_signal(part))
        return estimates_table(None, mean.values, std_errors, alpha, testable=False, df=df)
    lower, upper = mean.span(predictive)
    testable = zero_is_testable(predictive.fitted.target, lower, upper)
    at_modes = mean.function is not None and mean.function.depends_on_latents
    df = degrees_of_freedom(predictive.fitted, mean.cov_factor, partial(_variances, predictive) if at_modes else None)
    limits = transformed_limits(mean.values, std_errors, lower, upper, alpha, df)
    if at_modes and predictive.is_mixture and not predictive.has_new_units:
        # A rare class makes the error many times the mean, and the log scale absurd. This is Cantelli's inequality.
        reach = np.sqrt(2 / alpha - 1) * std_errors
        limits = np.clip(limits, (mean.values - reach)[:, None], (mean.values + reach)[:, None])
    return estimates_table(None, mean.values, std_errors, alpha, testable, limits, df)


def _unknown_signal(part: Part) -> np.ndarray:
    """The variance that the data leave in a dependent response's mean, given the parameters."""
    assert part.signal_variance is not None
    return part.predictive.distribution.evaluate(part.signal_variance, part.predictive.inputs)


def _signal_variances(part: Part, fitted: Estimate) -> np.ndarray:
    """The whole variance of such a mean, for this estimate."""
    moved = replace(part, predictive=replace(part.predictive, fitted=fitted))
    return _variances(part.predictive, fitted) + _unknown_signal(moved)


def _variances(predictive: Predictive, fitted: Estimate, with_noise: bool = False) -> np.ndarray:
    """The variance of each predicted mean for this estimate, or `with_noise` of a new response about it."""
    predictive = replace(predictive, fitted=fitted)
    mean = mean_of(predictive)
    variances = (mean.cov_factor**2).sum(axis=1)
    if with_noise:
        variances += variance(predictive, mean.values.reshape(predictive.shape)).ravel()
    return variances


def _student_observations(predictive: Predictive, alpha: float) -> pd.DataFrame:
    """`_observations` for a Normal response under REML, which for least squares are the textbook's exact limits."""
    fitted, mean = predictive.fitted, mean_of(predictive)
    variances = partial(_variances, predictive, with_noise=True)
    df = degrees_of_freedom(fitted, mean.cov_factor, variances)
    return estimates_table(None, mean.values, np.sqrt(variances(fitted)), alpha, testable=False, df=df)


def _observations(
    predictive: Predictive, alpha: float, has_linear_scores: bool, effects: OwnEffects | None = None
) -> pd.DataFrame:
    """The mean of a new response, its standard deviation sqrt(Var Y + Var mean), and its prediction limits.

    The limits are over the own distributions of any `effects`.
    """
    distribution = predictive.distribution
    if effects is None and has_t_tests(predictive.fitted) and family_name(distribution.declared) == "normal":
        return _student_observations(predictive, alpha)
    limits = None
    if predictive.problem.random and not predictive.has_new_units:  # neither can be drawn before the other
        predictive.problem.refuse_summed(distribution.rv, f"The prediction of {distribution.name!r}")
    if not (distribution.ndim_supp or predictive.is_mixture) and distribution.logcdf is not None:
        limits = (
            limits_over_nodes(effects, alpha) if effects else prediction_limits(predictive, alpha, has_linear_scores)
        )
    centre = spread = np.full(predictive.size, np.nan)
    if limits is None:
        draws = _draws_with_error(effects.drawn if effects else predictive).reshape(-1, len(centre))
        limits = np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0, method="inverted_cdf")
        if _is_simulated(predictive, effects):
            centre, spread = draws.mean(axis=0), draws.std(axis=0)
    try:
        mean = mean_of(predictive)
        if mean.levels is None:
            centre, cov_factor = mean.values, mean.cov_factor
        else:
            centre = expected_value(predictive).ravel()
            codes = sparse.kron(sparse.eye_array(len(centre)), np.arange(len(mean.levels))[None], format="csr")
            cov_factor = combined_cov_factor(predictive.fitted, [(codes, mean.source, mean.cov_factor)])
        if not _is_simulated(predictive, effects):
            own_variance = variance(predictive, centre.reshape(predictive.shape)).ravel()
            spread = np.sqrt(own_variance + (cov_factor**2).sum(axis=1))
    except NoMoment:
        pass  # a moment that does not exist stays NaN, and the limits need none
    return estimates_table(None, centre, spread, alpha, testable=False, limits=limits.reshape(2, -1).T)


def _is_simulated(predictive: Predictive, effects: OwnEffects | None) -> bool:
    """Whether the draws for a new response's limits give its spread too. Each node would otherwise take its own."""
    return bool(predictive.distribution.ndim_supp) or (effects is not None and predictive.is_mixture)


def _draws_with_error(predictive: Predictive) -> np.ndarray:
    """New responses, each at parameters drawn from the estimate's normal approximation on the unconstrained scale."""
    fitted, distribution = predictive.fitted, predictive.distribution
    each = VECTOR_DRAWS if distribution.ndim_supp else 1
    random = np.random.default_rng(FIXED_SEED)
    moves = random.normal(size=(draws_for(predictive) // (2 * each), fitted.cov_factor.shape[1]))
    points = parameters_near(fitted, np.concatenate([moves, -moves]))
    return np.concatenate([distribution.draws(predictive.inputs_at(theta, random), each, random) for theta in points])
