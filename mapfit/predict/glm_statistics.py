"""The statistics of a model that was built from a formula: its null model, and how far it is from the data."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate, estimate
from mapfit.formula.specification import Specification, suffixed
from mapfit.model.new_data import with_values
from mapfit.model.responses import responses_of
from mapfit.predict.moments import expected_value
from mapfit.predict.predictive import in_fitted_rows
from mapfit.predict.residuals import pearson_residuals
from mapfit.target import Target

# Columns span a constant if they reproduce one this closely, which leaves room for their conditioning.
SPANNING_ERROR = 1e-7

_WORDS = {
    "llnull": "null log-likelihood {:.3f}",
    "llr_pvalue": "likelihood ratio p-value {:.4g}",
    "prsquared": "pseudo R-squared {:.4f}",
    "rsquared": "R-squared {:.4f}",
    "deviance": "deviance {:.6g}",
}


@np.errstate(all="ignore")
def formula_statistics(fitted: Estimate) -> dict[str, float]:
    """Those of ``df_model, llnull, llr_pvalue, prsquared, rsquared, deviance, pearson_chi2`` that are defined.

    The likelihood ratio test is against the null model, `prsquared` is McFadden's 1 - llf / llnull, and `rsquared` is
    1 - deviance / null deviance. A model without a formula has none of them, and nor has one with random terms, for
    which neither the null model nor the deviance has one agreed meaning.
    """
    problem = fitted.target.problem
    specification = problem.specification
    if specification is None or specification.groupings:
        return {}
    [name] = problem.structure.responses
    target = _null_target(fitted, specification)
    try:
        null: Estimate | None = estimate(target)
    except ModelError:  # with no constant, a mean of zero may be impossible
        null = None
    df_model = int(fitted.target.free.sum() - target.free.sum())
    llnull = null.llf if null is not None and null.at_maximum else np.nan
    llf = fitted.llf if fitted.at_maximum else np.nan
    result: dict[str, float] = {"df_model": df_model}
    if fitted.restricted is None:  # a restricted likelihood cannot be compared with that of another design
        result["llnull"] = llnull
    if df_model and fitted.target.estimator == "MLE":
        # The ratio trusts the model, which robust errors do not.
        is_valid = not fitted.diagnosis.unidentified.any() and fitted.cov_type == "observed"
        result["llr_pvalue"] = chdtrc(df_model, max(2 * (llf - llnull), 0)) if is_valid else np.nan
    # A density's logarithm depends on the units, so a ratio of two means nothing.
    if fitted.restricted is None and not problem.structure.named[name].dtype.startswith("float"):
        result["prsquared"] = 1 - np.divide(llf, llnull)
    if specification.definition.deviance and len(specification.designs) == 1 and not specification.is_censored:
        deviance, pearson = _distances(fitted, specification)
        if specification.family == "normal" and null is not None:
            result["rsquared"] = 1 - deviance / _distances(null, specification)[0]
        result |= {"deviance": deviance, "pearson_chi2": pearson}
    return result


def formula_notes(fitted: Estimate, statistics: Mapping[str, float]) -> list[str]:
    """The sentences that a summary adds for a formula."""
    specification = fitted.target.problem.specification
    if specification is None:
        return []
    figures = [
        words.format(statistics[key]) for key, words in _WORDS.items() if np.isfinite(statistics.get(key, np.nan))
    ]
    notes = specification.notes()
    if statistics.get("df_model") and figures:
        notes.append(", ".join(figures))
    return notes


def _null_target(fitted: Estimate, specification: Specification) -> Target:
    """The likelihood with each formula cut down to its constant, if it has one. Offsets and fixed values stay."""
    target = fitted.target
    fixed_values = target.fixed_values.copy()
    constants = {}
    for parameter in specification.designs:
        columns = target.problem.layout.columns.get(suffixed("beta", parameter))
        if columns is None:
            continue
        matrix = target.problem.data_of(suffixed("X", parameter))
        dropped = columns[1:]
        if specification.definition.has_cutpoints:
            dropped = columns
        elif not (matrix[:, 0] == 1).all():
            if _spans_constant(matrix) and np.isnan(fixed_values[columns]).all():
                constants[suffixed("X", parameter)] = np.column_stack([np.ones(len(matrix)), matrix[:, 1:]])
            else:
                dropped = columns
        fixed_values[dropped] = np.nan_to_num(fixed_values[dropped])
    if constants:
        target = target.on(with_values(target.problem, constants))
    return replace(target, priors=False, fixed_values=fixed_values, reml=())


def _spans_constant(matrix: np.ndarray) -> bool:
    scaled = matrix / np.maximum(np.abs(matrix).max(axis=0), np.finfo(float).tiny)
    ones = np.ones(len(matrix))
    return bool(np.abs(scaled @ np.linalg.lstsq(scaled, ones)[0] - ones).max() < SPANNING_ERROR)


def _distances(fitted: Estimate, specification: Specification) -> tuple[float, float]:
    """The deviance sum_i w_i d(y_i, m_i) and Pearson's sum_i w_i (y_i - m_i)^2 / V(m_i), with no dispersion.

    d is the family's unit deviance and V its variance function (McCullagh and Nelder 1989, section 2.3).
    """
    problem, family = fitted.target.problem, specification.definition
    assert family.deviance is not None
    assert family.variance is not None
    [response] = responses_of(problem, "A deviance")
    y, mean = response.values, expected_value(in_fitted_rows(fitted, response))
    point = problem.layout.point(fitted.theta)
    others = {name: point[name] for name in family.others}
    if family.has_trials:
        others["trials"] = problem.data_of("trials")
    weights = np.ones(len(y)) if problem.weights is None else problem.weights
    deviance = np.sum(weights * family.deviance(y, mean, **others), where=weights != 0)
    chi2 = np.sum(weights * pearson_residuals(y, mean, family.variance(mean, **others)) ** 2, where=weights != 0)
    return deviance, chi2
