"""The numbers of `Fit.plot_fit`: the data with the fitted mean against one predictor, or with the fitted density."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.errors import ModelError, check_alpha, unknown_name
from mapfit.estimate.estimate import Estimate
from mapfit.formula.specification import Specification
from mapfit.model.new_points import effects_by_row
from mapfit.model.usage import predictor_sources
from mapfit.predict.moments import levels_of
from mapfit.predict.prediction import predict
from mapfit.predict.predictive import Predictive, as_observed, on_data, uncensored_on_data
from mapfit.predict.predictors import Predictors, constant_column, predictors_of, with_relations
from mapfit.predict.quadrature import atoms_at
from mapfit.predict.row_tables import MOST_GROUPS, only_response, rows_by_group
from mapfit.predict.survival import observed_intervals

# A fitted curve or density looks smooth with this many points.
GRID_POINTS = 200
# The groups of a random term need no names or colours, so a plot has room for this many of their lines.
MOST_LINES = 200
# The shares of a response's levels are shown in this many bins of equal count.
SHARE_BINS = 10
# A histogram has at most this many bars. Counts that span more are grouped.
MOST_BARS = 60

_EXPOSURE = "unit of exposure"


@dataclass(frozen=True)
class FittedCurve:
    """The `table` of predicted means at `x`, and the data beside it. The means are `joined` if they lie on a curve."""

    label: str
    x: np.ndarray
    table: pd.DataFrame
    data_x: np.ndarray
    data_y: np.ndarray
    censored: np.ndarray
    joined: bool


@dataclass(frozen=True)
class CurvePanel:
    """If the predictor has `levels`, each x is a position among them. `note` says how other predictors were set."""

    curves: list[FittedCurve]
    x_label: str
    y_label: str
    levels: list[Any] | None
    note: str


@dataclass(frozen=True)
class HistogramPanel:
    """The data's density in the bins between `edges`, and the fitted one at `x`. `note` has any point mass."""

    edges: np.ndarray
    heights: np.ndarray
    x: np.ndarray
    density: np.ndarray
    label: str
    discrete: bool
    levels: list[Any] | None
    note: str


@np.errstate(all="ignore")
def fit_panel(fitted: Estimate, x: Any, by: Any, alpha: float, var_name: Any) -> CurvePanel | HistogramPanel:
    """What to draw. The arguments are those of `Fit.plot_fit`."""
    check_alpha(alpha)
    response = only_response(fitted, var_name, "plot_fit")
    [base] = as_observed(fitted, "plot_fit", response.name)
    if len(base.shape) != 1:
        raise ModelError(f"plot_fit needs one value a row, and {response.name!r} has shape {base.shape}.")
    predictors, unnamed = predictors_of(base), _unnamed_columns(base)
    known = predictors.all_columns
    if isinstance(x, str) and x not in known:
        raise unknown_name(x, known, "x=, which names a predictor or gives a value for each row")
    if x is None:
        varying = [name for name, values in predictors.columns.items() if values.nunique() > 1]
        # Numbers come before levels, and the groups last.
        x = min(varying, key=lambda name: (isinstance(by, str) and name == by, name in predictors.levels), default=None)
    if x is None and by is None and len(predictors.groups) == 1:
        [x] = predictors.groups
    is_dependent = base.distribution.ndim_supp > 0
    if x is None and by is None and not (unnamed or is_dependent or base.problem.random):
        return _histogram(predictors)
    groups = _groups(predictors, by)
    if isinstance(x, str) and not (unnamed or is_dependent or _has_latents_of_its_rows(base)):
        return _over_a_grid(with_relations(predictors, {x: None}), x, groups, alpha)
    return _in_fitted_rows(predictors, x, unnamed, groups, alpha)


def _has_latents_of_its_rows(base: Predictive) -> bool:
    """Whether a grid would have no means: each row has an effect of its own, or a discrete variable beside effects."""
    return bool(effects_by_row(base.problem) or (base.problem.random and base.is_mixture))


def _unnamed_columns(base: Predictive) -> list[np.ndarray]:
    """The plain arrays with a value for each row that the distribution reads. They cannot be given new values."""
    distribution = base.distribution.uncensored
    graph, _ = predictor_sources(distribution.rv, distribution.others)
    unnamed = [values for x, values in base.problem.data.items() if x in graph and x.name is None]
    return [values for values in unnamed if np.shape(values)[:1] == base.shape]


def _groups(predictors: Predictors, by: Any) -> dict[str, np.ndarray]:
    """The rows of each group that count in the fit, by its label."""
    base = predictors.base
    used = base.fitted.target.response_weights(base.response) > 0
    if not isinstance(by, str) or base.problem.specification is not None:
        is_random = isinstance(by, str) and by in predictors.groups
        return rows_by_group(base.problem, by, used, MOST_LINES if is_random else MOST_GROUPS)
    if by not in predictors.columns:
        raise unknown_name(by, predictors.columns, "by=")
    found = rows_by_group(base.problem, predictors.columns[by], used)
    return {f"{by} = {level}": rows for level, rows in found.items()}


def _over_a_grid(predictors: Predictors, name: str, groups: dict[str, np.ndarray], alpha: float) -> CurvePanel:
    """Curves along the predictor `name`, with the others at values that are typical of each group."""
    base, known = predictors.base, predictors.all_columns
    column, levels = known[name], predictors.levels.get(name)
    if levels is None and (name in predictors.groups or column.dtype.kind not in "fiu"):
        levels = columns.levels_in(column)
    offsets = _offset_columns(base.problem.specification)
    averaged = {*predictors.columns, *offsets} - predictors.groups
    data_x = column.to_numpy(float) if levels is None else pd.Index(levels).get_indexer(column)
    size, size_name = _size(base, None)
    curves, notes = [], set()
    for label, rows in groups.items():
        x = np.unique(data_x[rows])
        if levels is None:
            x = np.linspace(x[0], x[-1], GRID_POINTS)
        grid = {key: _typical(values.iloc[rows], len(x), key in averaged) for key, values in known.items()}
        grid[name] = pd.Series(x) if levels is None else pd.Series([levels[k] for k in x], dtype=column.dtype)
        factor = predictors.factors.get(name)
        if factor is not None:  # a dummy is set against its factor's reference level
            grid |= {key: pd.Series(np.zeros(len(x))) for key in factor.levels if key != name}
        differing = {key for key, values in known.items() if key != name and values.iloc[rows].nunique() > 1}
        if differing & (predictors.columns.keys() - predictors.groups):
            notes.add("Other predictors are at their mean or commonest level, in the rows of each curve.")
        if size_name != _EXPOSURE and differing.intersection(offsets):
            notes.add("The offset's columns are at their mean.")
        effects = "zero" if base.problem.random and differing & predictors.groups else "conditional"
        if effects == "zero":
            notes.add("Random effects are at zero.")
        data = predictors.data(grid)
        table = predict(base.fitted, data, "mean", alpha, base.response.name, effects=effects)
        table = _per_unit(table, _size(base, data)[0])
        curves += _curves(base, label, x, table, data_x[rows], rows, size, joined=levels is None)
    return CurvePanel(_few(base, curves), name, _y_label(base, size_name), levels, " ".join(sorted(notes)))


def _offset_columns(specification: Specification | None) -> list[str]:
    if specification is None:
        return []
    return specification.reader.needs(
        x for parameter in specification.designs for x in specification.offsets(parameter)
    )


def _typical(values: pd.Series, length: int, may_average: bool) -> pd.Series:
    """The mean of numbers if one `may_average` them, and otherwise the commonest value, `length` times."""
    is_number = may_average and values.dtype.kind == "f" and not columns.is_dummy(values)
    value = values.mean() if is_number else values.mode(dropna=False).iloc[0]
    return constant_column(values.iloc[np.zeros(length, int)].reset_index(drop=True), value)


def _in_fitted_rows(
    predictors: Predictors, x: Any, unnamed: list[np.ndarray], groups: dict[str, np.ndarray], alpha: float
) -> CurvePanel:
    """Each row's own fitted mean against `x`; or else against the model's only array, the row, or that mean itself."""
    base = predictors.base
    table = predict(base.fitted, None, "mean", alpha, base.response.name)
    size, size_name = _size(base, None)
    table = _per_unit(table, size)
    joined = len(unnamed) + len(predictors.columns) <= 1 and all(values.ndim == 1 for values in unnamed)
    if isinstance(x, str):
        values, x_label = predictors.all_columns[x], x
    elif x is not None:
        if base.problem.specification is not None:
            x = base.problem.specification.data.series("x", x).rename(getattr(x, "name", None))
        if np.shape(x) != base.shape:
            raise ModelError(f"x= needs a value for each of the {base.shape[0]} rows, not shape {np.shape(x)}.")
        values, x_label = pd.Series(x), str(getattr(x, "name", None) or "x")
    elif joined and unnamed:
        values, x_label = pd.Series(unnamed[0]), "predictor"
    elif not (unnamed or predictors.groups) or levels_of(base) is not None:
        values, x_label = pd.Series(np.arange(base.shape[0])), "row"
    else:
        values, x_label, joined = table["estimate"], "fitted mean", True
    data_x = columns.as_numbers(values.reset_index(drop=True), "x=")
    width = len(table) // len(data_x)
    curves = []
    for label, rows in groups.items():
        rows = rows[np.argsort(data_x[rows])]
        own = table.iloc[(rows[:, None] * width + np.arange(width)).ravel()]
        curves += _curves(base, label, data_x[rows], own, data_x[rows], rows, size, joined)
    return CurvePanel(_few(base, curves), x_label, _y_label(base, size_name), None, "")


def _size(base: Predictive, data: Any) -> tuple[np.ndarray | None, str]:
    """A formula's trials or exposure in each row of `data`, or in the fitted rows, and the word for one of them.

    Under a log link an offset is the logarithm of an exposure, however it was written.
    """
    specification = base.problem.specification
    if specification is None:
        return None, ""
    arrays = specification.data.arrays
    if "trials" not in arrays and not ("offset" in arrays and specification.link == "log"):
        return None, ""
    if data is not None:
        arrays = specification.encode(data, response=False).arrays
    return (arrays["trials"], "trial") if "trials" in arrays else (np.exp(arrays["offset"]), _EXPOSURE)


def _per_unit(table: pd.DataFrame, size: np.ndarray | None) -> pd.DataFrame:
    table = table[["estimate", "lower", "upper"]]
    return table if size is None else table.div(size, axis=0)


def _y_label(base: Predictive, size_name: str) -> str:
    if levels_of(base) is not None:
        return f"share of each {base.response.name}"
    return f"{base.response.name} per {size_name}" if size_name else base.response.name


def _censored(base: Predictive) -> np.ndarray:
    """Which rows record only a limit of their value."""
    if not base.distribution.is_censored:
        return np.zeros(base.shape, bool)
    lower, upper, _ = observed_intervals(uncensored_on_data(base.fitted, base.response), base.response)
    return lower < upper


def _enters_late(base: Predictive) -> bool:
    _, _, entry = observed_intervals(uncensored_on_data(base.fitted, base.response), base.response)
    return bool((entry > 0).any())


def _curves(
    base: Predictive,
    label: str,
    x: np.ndarray,
    table: pd.DataFrame,
    data_x: np.ndarray,
    rows: np.ndarray,
    size: np.ndarray | None,
    joined: bool,
) -> list[FittedCurve]:
    """One group's curve with its data. A response with levels has one for each, beside the level's share in bins."""
    y, levels = base.response.values[rows], levels_of(base)
    if levels is None:
        y = y if size is None else y / size[rows]
        return [FittedCurve(label, x, table, data_x, y, _censored(base)[rows], joined)]
    distinct, bins = np.unique(data_x, return_inverse=True)
    if len(distinct) > SHARE_BINS:
        edges = np.quantile(data_x, np.arange(1, SHARE_BINS) / SHARE_BINS)
        _, bins = np.unique(np.digitize(data_x, edges), return_inverse=True)
    weights = base.fitted.target.response_weights(base.response)[rows]
    totals = np.bincount(bins, weights)
    centres = np.bincount(bins, weights * data_x) / totals
    curves = []
    for code, level in enumerate(levels):
        shares = np.bincount(bins, weights * (y == code)) / totals
        name = f"{level}, {label}" if label else str(level)
        own = table.iloc[code :: len(levels)]
        curves.append(FittedCurve(name, x, own, centres, shares, np.zeros(len(shares), bool), joined))
    return curves


def _few(base: Predictive, curves: list[FittedCurve]) -> list[FittedCurve]:
    """The curves, unless they are too many for a colour each and would mean nothing without one."""
    if len(curves) > MOST_GROUPS and (levels_of(base) is not None or not curves[0].joined):
        raise ModelError(
            f"This plot would have {len(curves)} curves, and has room for {MOST_GROUPS}. Use fewer groups."
        )
    return curves


def _histogram(predictors: Predictors) -> HistogramPanel:
    """For a response whose rows are alike. Counts have bars of whole widths."""
    base = predictors.base
    name, known = base.response.name, predictors.all_columns
    if _censored(base).any():
        raise ModelError(f"{name!r} is censored, so its histogram is not its density. Use mapfit.plot_survival.")
    if _enters_late(base):
        raise ModelError(f"{name!r} has late entry, so its histogram is not its density. Use mapfit.plot_survival.")
    if any(values.nunique() > 1 for values in known.values()):
        raise ModelError(f"The rows of {name!r} differ in {', '.join(known)}, so they share no density. Choose x=.")
    one_row = replace(base, shape=(1,))
    if known or base.problem.specification is not None:
        first = predictors.data({key: values.iloc[:1] for key, values in known.items()})
        if isinstance(first, pd.DataFrame):
            first = first.reindex(range(1))
        [one_row] = on_data(base.fitted, first, "plot_fit", name)
    weights = base.fitted.target.response_weights(base.response)
    y, weights = base.response.values[weights > 0], weights[weights > 0]
    # A hurdle's zero has a probability and no density, so it is given in words, and the bars have the rest.
    least, total, note = np.full((1, 1), y.min()), weights.sum(), ""
    if atoms_at(one_row, least).any() and y.max() > y.min():
        share = weights[y == y.min()].sum() / total
        mass = np.exp(one_row.logp(least)).flat[0]
        note = f"Not drawn: {share:.1%} of the data are exactly {y.min():g}, and the fit gives {mass:.1%}."
        y, weights = y[y > y.min()], weights[y > y.min()]
    if base.discrete:
        width = int(np.ptp(y) // MOST_BARS) + 1
        edges = np.arange(y.min(), y.max() + width + 1, width) - 0.5
        x = edges[:-1] + (width + 1) // 2 - 0.5
    else:
        edges = np.histogram_bin_edges(y, min(int(np.ceil(2 * len(y) ** (1 / 3))), MOST_BARS))  # Rice's rule
        x = np.linspace(edges[0], edges[-1], GRID_POINTS)
    heights = np.histogram(y, edges, weights=weights)[0] / total / np.diff(edges)
    density = np.exp(one_row.logp(x[:, None])).reshape(len(x), -1)[:, 0]
    levels = levels_of(base)
    return HistogramPanel(
        edges, heights, x, density, name, base.discrete, None if levels is None else list(levels), note
    )
