"""The same model on other data, which costs a solve and no more."""

from dataclasses import replace
from typing import Any

import numpy as np

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.inference.sandwich import cluster_codes, with_covariance
from mapfit.model.new_data import bind
from mapfit.model.problem import Problem


def refit(fitted: Estimate, data: Any, weights: Any, cluster: Any) -> Estimate:
    """The fit's own weights and clusters carry over only to values by name that keep the number of rows."""
    new_data = bind(fitted.target.problem, data, response=True)
    problem, frame = new_data.problem, new_data.from_frame
    if problem.specification is not None:
        named = problem.specification.row_columns
        given = {"weights": weights, "cluster": cluster}
        merged = {key: named.get(key) if x is None else x for key, x in given.items()}
        specification = problem.specification.remembering(**merged)
        problem = replace(problem, specification=specification)
        if frame:
            given = merged
        weights, cluster = (specification.data.by_row(*pair) for pair in given.items())
    old: dict[str, Any] = {"weights": problem.weights, "cluster": fitted.cluster}
    for keyword, new in (("weights", weights), ("cluster", cluster)):
        if new is None and old[keyword] is not None and (frame or _rows(problem) != len(old[keyword])):
            raise ModelError(f"This fit has {keyword}=, and the new data have other rows. Pass {keyword}= for them.")
    target = fitted.target.on(problem if weights is None else problem.with_weights(weights))
    if cluster is None and fitted.cluster is not None:
        cluster = np.where(fitted.cluster < 0, np.nan, fitted.cluster)
    covariance = cluster_codes(target, fitted.cov_type if cluster is None else "cluster", cluster)
    return with_covariance(reestimate(target, warm_start(fitted)), *covariance)


def _rows(problem: Problem) -> int:
    return problem.terms(problem.folder())[1].total
