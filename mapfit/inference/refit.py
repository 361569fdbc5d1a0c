"""The same model on other data, which costs a solve and no more."""

from dataclasses import replace
from typing import Any

import numpy as np

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.integration import with_checked_integral
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.inference.sandwich import cluster_codes, with_covariance
from mapfit.model.new_data import bind
from mapfit.model.problem import Problem


def refit(fitted: Estimate, data: Any, weights: Any, cluster: Any) -> Estimate:
    """The estimate on new data, with the same kind of standard errors. The arguments are those of `Fit.refit`.

    The fit's own weights and clusters carry over to a frame if they named columns, and to values by name if those keep
    the number of rows.
    """
    new_data = bind(fitted.target.problem, data, response=True)
    problem = new_data.problem
    if problem.specification is not None:
        remembered = problem.specification.row_columns
        carried_weights = remembered.get("weights") if weights is None else weights
        carried_cluster = remembered.get("cluster") if cluster is None else cluster
        specification = problem.specification.remembering(weights=carried_weights, cluster=carried_cluster)
        problem = replace(problem, specification=specification)
        if new_data.from_frame:
            weights, cluster = carried_weights, carried_cluster
        weights = specification.data.by_row("weights", weights)
        cluster = specification.data.by_row("cluster", cluster)
    for keyword, old, new in (("weights", problem.weights, weights), ("cluster", fitted.cluster, cluster)):
        if new is None and old is not None and (new_data.from_frame or _rows(problem) != len(old)):
            raise ModelError(f"This fit has {keyword}=, and the new data have other rows. Pass {keyword}= for them.")
    target = fitted.target.on(problem if weights is None else problem.with_weights(weights))
    if cluster is None and fitted.cluster is not None:
        cluster = np.where(fitted.cluster < 0, np.nan, fitted.cluster)
    covariance = cluster_codes(target, fitted.cov_type if cluster is None else "cluster", cluster)
    return with_covariance(with_checked_integral(reestimate(target, warm_start(fitted))), *covariance)


def _rows(problem: Problem) -> int:
    return problem.terms(problem.folder())[1].total
