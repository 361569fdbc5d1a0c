"""The same model on other data, which costs a solve and no more."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.integration import with_checked_integral
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.inference.row_options import covariance_kind, weighted
from mapfit.inference.sandwich import with_covariance
from mapfit.model.new_data import bind
from mapfit.model.problem import Problem


def refit(fitted: Estimate, data: Any, by_row: Mapping[str, Any]) -> Estimate:
    """The estimate on new data, with the same kind of standard errors. The arguments are those of `Fit.refit`.

    `by_row` has its weights, clusters and strata by keyword. The fit's own carry over to a frame if they named
    columns, and to values by name if those keep the number of rows.
    """
    old = fitted.target.problem
    new_data = bind(old, data, response=True)
    problem = new_data.problem
    given = {keyword: values for keyword, values in by_row.items() if values is not None}
    if problem.specification is not None:
        named = {**problem.specification.row_columns, **given}
        problem = replace(problem, specification=problem.specification.remembering(**named))
        if new_data.from_frame:
            given = named
    options = dict(fitted.cov_kind.options)
    own = {keyword: options.get(keyword) for keyword in ("cluster", "strata")}
    weights_keyword = "sampling_weights" if old.has_sampling_weights else "weights"
    for keyword, values in {weights_keyword: old.weights, **own}.items():
        if values is None or keyword in given:
            continue
        if new_data.from_frame or _rows(problem) != fitted.target.full.rows.total:
            raise ModelError(f"This fit has {keyword}=, and the new data have other rows. Pass {keyword}= for them.")
    for keyword in {"weights", "sampling_weights"} & given.keys():
        if old.weights is not None and keyword != weights_keyword:
            raise ModelError(f"This fit has {weights_keyword}=, so a refit takes those and not {keyword}=.")
    problem = weighted(problem, given.get("weights"), given.get("sampling_weights"), options.get("cov_type"))
    target = fitted.target.on(problem)
    options |= {keyword: given[keyword] for keyword in own if keyword in given}
    if given.keys() - {"weights"} and fitted.cov_type in ("observed", "robust"):
        options["cov_type"] = None  # the new keywords imply another
    covariance = covariance_kind(target, **options)
    return with_covariance(with_checked_integral(reestimate(target, warm_start(fitted))), covariance)


def _rows(problem: Problem) -> int:
    return problem.terms(problem.folder())[1].total
