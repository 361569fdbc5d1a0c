"""The statistics of a model that was built from a formula: its null model, and how far it is from the data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pymc.distributions.moments.means import mean
from scipy.special import chdtrc

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate, estimate
from mapfit.model.new_data import with_values
from mapfit.target import Target

# Columns span a constant if they reproduce one this closely, which leaves room for their conditioning.
SPANNED = 1e-7

_WORDS = {
    "llnull": "null log-likelihood {:.3f}",
    "llr_pvalue": "likelihood ratio p-value {:.4g}",
    "prsquared": "pseudo R-squared {:.4f}",
    "rsquared": "R-squared {:.4f}",
    "deviance": "deviance {:.6g}",
}


@np.errstate(all="ignore")
def formula_statistics(fitted: Estimate) -> dict[str, float]:
    """Those of ``df_model, llnull, llr_pvalue, prsquared, rsquared, deviance, pearson_chi2`` that are defined."""
    problem = fitted.target.problem
    if (specification := problem.specification) is None:
        return {}
    target, [name] = _null_target(fitted), problem.structure.responses
    try:
        null: Estimate | None = estimate(target)
    except ModelError:  # with no constant, a mean of zero may be impossible
        null = None
    df_model = int(fitted.target.free.sum() - target.free.sum())
    llnull = null.llf if null is not None and null.at_maximum else np.nan
    llf = fitted.llf if fitted.at_maximum else np.nan
    result = {"df_model": df_model, "llnull": llnull}
    if df_model and fitted.target.estimator == "MLE":
        identified = not fitted.diagnosis.unidentified.any()
        result["llr_pvalue"] = chdtrc(df_model, max(2 * (llf - llnull), 0)) if identified else np.nan
    # A density's logarithm depends on the units, so a ratio of two means nothing.
    if not problem.structure.named[name].dtype.startswith("float"):
        result["prsquared"] = 1 - np.divide(llf, llnull)
    if specification.entry.deviance and len(specification.designs) == 1 and not specification.is_censored:
        deviance, pearson = _distances(fitted)
        if specification.family == "normal" and null is not None:
            result["rsquared"] = 1 - deviance / _distances(null)[0]
        result |= {"deviance": deviance, "pearson_chi2": pearson}
    return result


def formula_notes(fitted: Estimate, statistics: Mapping[str, float]) -> list[str]:
    """The sentences that a summary adds for a formula."""
    if (specification := fitted.target.problem.specification) is None:
        return []
    figures = [
        words.format(statistics[key]) for key, words in _WORDS.items() if np.isfinite(statistics.get(key, np.nan))
    ]
    return [*specification.notes(), *([", ".join(figures)] if statistics["df_model"] and figures else [])]


def _data(fitted: Estimate, name: str) -> np.ndarray:
    problem = fitted.target.problem
    return problem.data[problem.structure.named[name]]


def _null_target(fitted: Estimate) -> Target:
    """The likelihood with each formula cut down to its constant, if it has one. Offsets and fixed values stay."""
    from mapfit.formula.specification import suffixed

    target, specification = fitted.target, fitted.target.problem.specification
    fixed_values, constants = target.fixed_values.copy(), {}
    for parameter in specification.designs:
        if (columns := target.problem.layout.columns.get(suffixed("beta", parameter))) is None:
            continue
        matrix = _data(fitted, suffixed("X", parameter))
        dropped = columns[1:]
        if specification.entry.has_cutpoints:
            dropped = columns
        elif not (matrix[:, 0] == 1).all():
            if _spans_constant(matrix) and np.isnan(fixed_values[columns]).all():
                constants[suffixed("X", parameter)] = np.column_stack([np.ones(len(matrix)), matrix[:, 1:]])
            else:
                dropped = columns
        fixed_values[dropped] = np.nan_to_num(fixed_values[dropped])
    return replace(
        target.on(with_values(target.problem, constants)) if constants else target,
        priors=False,
        fixed_values=fixed_values,
    )


def _spans_constant(matrix: np.ndarray) -> bool:
    scaled, ones = matrix / np.maximum(np.abs(matrix).max(axis=0), np.finfo(float).tiny), np.ones(len(matrix))
    return bool(np.abs(scaled @ np.linalg.lstsq(scaled, ones)[0] - ones).max() < SPANNED)


def _distances(fitted: Estimate) -> tuple[float, float]:
    """The deviance and Pearson's chi-squared, neither divided by a dispersion."""
    from mapfit.formula.specification import RESPONSE

    problem = fitted.target.problem
    family, structure, point = problem.specification.entry, problem.structure, problem.layout.point(fitted.theta)
    [name] = structure.responses
    expected = fitted.target.full.function(structure.lower([mean(structure.named[name])])[0]).values(fitted.theta)
    others: dict[str, Any] = {key: point[key] for key in family.others}
    others |= {"trials": _data(fitted, "trials")} if family.has_trials else {}
    y, weights = _data(fitted, RESPONSE), 1.0 if problem.weights is None else problem.weights
    pearson = np.where(y == expected, 0.0, (y - expected) ** 2 / family.variance(expected, **others))
    deviance, chi2 = (
        np.sum(weights * terms, where=np.not_equal(weights, 0))
        for terms in (family.deviance(y, expected, **others), pearson)
    )
    return deviance, chi2
