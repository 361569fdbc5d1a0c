"""The same model on other data, which costs a solve and no more."""

from dataclasses import replace
from typing import Any

import numpy as np

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.inference.sandwich import cluster_codes, with_covariance
from mapfit.model.new_data import bind
from mapfit.model.problem import Problem
from mapfit.target import Target


def estimate_near(target: Target, theta: np.ndarray | None, search: SearchSettings | None = None) -> Estimate:
    """Maximise from `theta`. If that ends in doubt, the start may be why, so a fresh fit has the last word."""
    if theta is not None:
        bounds = target.density.bounds
        try:
            found = estimate(target, np.where((theta > bounds.lower) & (theta < bounds.upper), theta, np.nan), search)
        except ModelError:  # the start is outside the support that the new data set
            return estimate(target)
        if not found.findings:
            return found
        fresh = estimate(target)
        return found if found.at_maximum and found.value > fresh.value + 1e-6 else fresh
    return estimate(target)


def warm_start(fitted: Estimate) -> np.ndarray | None:
    """The estimate, unless it lies far out or on an edge, where the likelihood has no slope to follow."""
    return fitted.theta if fitted.converged and not fitted.rays else None


def refit(fitted: Estimate, data: Any, weights: Any, cluster: Any) -> Estimate:
    """The fit's own weights and clusters carry over only to values by name that keep the number of rows."""
    new_data = bind(fitted.target.problem, data, response=True)
    problem, frame = new_data.problem, new_data.from_frame
    if problem.specification is not None:
        named = problem.specification.row_columns
        given = {"weights": weights, "cluster": cluster}
        merged = {key: named.get(key) if x is None else x for key, x in given.items()}
        problem, given = (
            replace(problem, specification=problem.specification.remembering(**merged)),
            merged if frame else given,
        )
        weights, cluster = (problem.specification.data.by_row(*pair) for pair in given.items())
    old: dict[str, Any] = {"weights": problem.weights, "cluster": fitted.cluster}
    for keyword, new in (("weights", weights), ("cluster", cluster)):
        if new is None and old[keyword] is not None and (frame or _rows(problem) != len(old[keyword])):
            raise ModelError(f"This fit has {keyword}=, and the new data have other rows. Pass {keyword}= for them.")
    target = fitted.target.on(problem if weights is None else problem.with_weights(weights))
    if cluster is None and fitted.cluster is not None:
        cluster = np.where(fitted.cluster < 0, np.nan, fitted.cluster)
    covariance = cluster_codes(target, fitted.cov_type if cluster is None else "cluster", cluster)
    return with_covariance(estimate_near(target, warm_start(fitted)), *covariance)


def _rows(problem: Problem) -> int:
    return problem.terms(problem.folder())[1].total
