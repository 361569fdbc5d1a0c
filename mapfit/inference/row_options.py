"""The keywords of a fit that are about its rows: weights, clusters, strata, and the covariance that they imply."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, check_method, checked_count, warn
from mapfit.estimate.covariance_kind import CovarianceKind
from mapfit.inference.unrestricted import refuse_restricted
from mapfit.marginal.clusters import cluster_parts
from mapfit.marginal.density import MarginalDensity
from mapfit.model.problem import Problem
from mapfit.numerics.tolerances import RELATIVE_ROUNDING
from mapfit.target import Target

COV_TYPES = ("observed", "robust", "cluster", "hac", "survey")
# A list that is this short, and shorter than the data, has ways of clustering and not the labels of rows.
LONGEST_LIST_OF_WAYS = 5

# Turns an argument for every row of a Bambi model's frame, or a column's name, into one for the rows that it keeps.
type KeptRows = Callable[[Any], Any]


def as_given(values: Any) -> Any:
    """The `KeptRows` of any model but Bambi's."""
    return values


def weighted(
    problem: Problem, weights: Any, sampling_weights: Any, cov_type: str | None, kept_rows: KeptRows = as_given
) -> Problem:
    """The problem with whichever kind of weights was given. Fractions are frequencies only if `cov_type` says so."""
    if weights is None and sampling_weights is None:
        return problem
    if weights is not None and sampling_weights is not None:
        raise ModelError("weights= and sampling_weights= cannot go together. Drop one, or repeat the rows.")
    keyword = "sampling_weights" if weights is None else "weights"
    values = kept_rows(sampling_weights if weights is None else weights)
    if problem.specification is None:
        _refuse_name(keyword, values)
    else:
        values = problem.specification.data.weights(keyword, values)
    problem = problem.with_weights(values, is_sampling=weights is None)
    if weights is not None and cov_type != "observed":
        _refuse_fractions(np.asarray(problem.weights))
    return problem


def _refuse_fractions(weights: np.ndarray) -> None:
    fractions = weights[np.abs(weights - weights.round()) > RELATIVE_ROUNDING * weights]
    if len(fractions):
        raise ModelError(
            f"weights= are frequencies, so a fraction such as {fractions[0]:.10g} is ambiguous. If these are survey "
            "weights or inverse probabilities, pass them as sampling_weights=. If they are precisions, put the known "
            "variance in the model, as in pm.Normal('y', mu, sigma / np.sqrt(w), observed=y). If each row really "
            "counts that many times, fit with cov_type='observed'."
        )


def _refuse_name(keyword: str, values: Any) -> None:
    if isinstance(values, str):
        raise ModelError(f"{keyword}={values!r} names a column, but this model has no DataFrame. Pass the values.")


def covariance_kind(
    target: Target,
    cov_type: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    lags: Any = None,
    kept_rows: KeptRows = as_given,
) -> CovarianceKind:
    """The covariance that these keywords of `fit` ask for. It needs no estimate, so it can precede the fit."""
    chosen, asked_by = _chosen_type(target.problem, cov_type, cluster, strata, lags)
    if chosen == "observed":
        return CovarianceKind(options={"cov_type": cov_type})
    if chosen != "cluster":
        refuse_restricted(target, asked_by)
    if chosen == "survey" and target.random and cluster is None:
        raise ModelError(
            f"Rows that share the random effect {target.random[0]!r} were not sampled one by one, so {asked_by} needs "
            "cluster= too. Pass the groups, or the primary sampling units that contain them."
        )
    if not (target.random and cluster is not None):
        target.density.by_rows(asked_by)
    if cluster is None:
        warn_if_rows_may_be_paired(target)
    ways = [_labels(target, "cluster", kept_rows(way)) for way in _ways(cluster, target.full.rows.total)]
    if strata is not None:
        strata = _labels(target, "strata", kept_rows(strata))
    options = {"cov_type": cov_type, "cluster": ways or None, "strata": strata, "lags": lags}
    if chosen == "hac":
        return CovarianceKind(chosen, lags=_checked_lags(target, lags), options=options)
    if chosen == "survey":
        units, sizes = _sampled_units(target, ways, strata)
        kind = CovarianceKind(chosen, (units,), sizes, options=options)
    else:
        kind = CovarianceKind(chosen, tuple(_cluster_codes(target, labels) for labels in ways), options=options)
    if isinstance(target.full, MarginalDensity):
        for codes in kind.clusters:
            cluster_parts(target.full, codes)
    return kind


def _chosen_type(problem: Problem, cov_type: str | None, cluster: Any, strata: Any, lags: Any) -> tuple[str, str]:
    """The one type that all the keywords agree on, and the keyword that messages should name for it."""
    if cov_type is not None:
        check_method(cov_type, COV_TYPES, "cov_type")
    implied = {}
    if problem.has_sampling_weights or strata is not None:
        implied["survey"] = "sampling_weights=" if problem.has_sampling_weights else "strata="
    elif cluster is not None:
        implied["survey" if cov_type == "survey" else "cluster"] = "cluster="
    if lags is not None:
        implied["hac"] = "lags="
    if cov_type == "cluster" and cluster is None:
        raise ModelError("cov_type='cluster' needs cluster=, with one group code a row.")
    if "survey" in implied and cov_type in ("robust", "cluster"):
        cov_type = None  # a survey's sandwich is both
    if cov_type is not None:
        implied.setdefault(cov_type, f"cov_type={cov_type!r}")
    if len(implied) > 1:
        first, *_, last = implied.values()
        raise ModelError(f"{last} cannot go with {first}. Drop one.")
    chosen, asked_by = next(iter(implied.items()), ("observed", ""))
    if chosen in ("survey", "hac") and problem.weights is not None and not problem.has_sampling_weights:
        remedy = "Pass them as sampling_weights= if they are, or else repeat" if chosen == "survey" else "Repeat"
        raise ModelError(f"{asked_by} cannot go with weights=, which are frequencies. {remedy} the rows.")
    return chosen, asked_by


def warn_if_rows_may_be_paired(target: Target) -> None:
    """Warn of two responses of one length that are taken for different rows, with no dims to say that they are."""
    terms, dims = target.full.rows.terms, target.problem.dims
    for (name, term), (other_name, other) in itertools.combinations(terms.items(), 2):
        declared = all(any(dims.get(x, ())[:1]) for x in (name, other_name))
        if term.length == other.length > 1 and term.first != other.first and not declared:
            warn(
                f"{name!r} and {other_name!r} both have {term.length:,} rows, which are taken to be independent. If "
                "they were measured on the same units, the errors are wrong: give both the same first dim in dims=. "
                "If they are separate samples, give them different ones."
            )
            return


def _ways(cluster: Any, n_rows: int) -> list[Any]:
    """Each way of clustering in the argument: the labels of the rows, or a column's name."""
    if cluster is None:
        return []
    ways = [cluster]
    is_short_list = isinstance(cluster, list | tuple) and len(cluster) <= min(LONGEST_LIST_OF_WAYS, n_rows - 1)
    if isinstance(cluster, pd.DataFrame):
        ways = [column for _, column in cluster.items()]
    elif isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        ways = list(cluster.T)
    elif is_short_list and all(isinstance(way, str) or np.ndim(way) == 1 for way in cluster):
        ways = list(cluster)
    if len(ways) not in (1, 2):
        raise ModelError(f"cluster= takes one column of labels, or two for two-way clusters, but it has {len(ways)}.")
    return ways


def _fitted_rows(target: Target) -> np.ndarray | slice:
    """Where the model's rows are among the labels. A formula has labels for the rows that it left out as well."""
    specification = target.problem.specification
    return slice(None) if specification is None else specification.data.rows


def _labels(target: Target, keyword: str, values: Any) -> np.ndarray:
    """A copy of the labels in an argument, with one for every row that is used."""
    specification = target.problem.specification
    if specification is not None:
        labels = specification.data.labels(keyword, values)
        target.full.rows.per_row(labels[specification.data.rows], keyword)
        return labels
    _refuse_name(keyword, values)
    if isinstance(values, list | tuple):
        values = pd.Series(values, dtype=object)  # NumPy would turn 1 and '1' and NaN into text
    elif np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(object), np.nan)
    labels = target.full.rows.per_row(values, keyword)
    missing = np.flatnonzero(pd.isna(labels) & (target.row_weights > 0))
    if len(missing):
        raise ModelError(f"{keyword}= is missing in row {missing[0]}. Give that row a group, or leave it out.")
    return labels


def _cluster_codes(target: Target, labels: np.ndarray) -> np.ndarray:
    """Each row's group. The codes count from 0, and are -1 in a row that is left out."""
    used = target.row_weights > 0
    codes = np.full(len(used), -1)
    codes[used], groups = pd.factorize(labels[_fitted_rows(target)][used])
    if len(groups) < 2:
        raise ModelError(
            f"cluster= is {groups.tolist()[0]!r} in every row, and one cluster says nothing of how clusters vary. "
            "Give at least two, or use cov_type='robust'."
        )
    return codes


def _sampled_units(target: Target, ways: list[np.ndarray], strata: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's unit, numbered stratum by stratum, and the number of units in each stratum.

    A row that has no weight or is incomplete was sampled all the same, so its unit counts, with a score of zero. That
    makes the errors right for a subpopulation. A cluster's label is read within its stratum.
    """
    if len(ways) > 1:
        raise ModelError("A survey has one cluster=, its primary sampling units. Later stages need not be given.")
    specification = target.problem.specification
    n_rows = target.full.rows.total if specification is None else len(specification.data.frame)
    stratum, names = (np.zeros(n_rows, int), np.zeros(1)) if strata is None else pd.factorize(strata)
    cluster = pd.factorize(ways[0])[0] if ways else np.arange(n_rows)
    is_known = (stratum >= 0) & (cluster >= 0)
    units = np.full(n_rows, -1)
    pairs, units[is_known] = np.unique((stratum * n_rows + cluster)[is_known], return_inverse=True)
    present, sizes = np.unique(pairs // n_rows, return_counts=True)
    if sizes.min() < 2:
        unit = "cluster" if ways else "row"
        if strata is None:
            raise ModelError(f"The survey has one {unit}, which says nothing of how {unit}s vary. It needs two.")
        raise ModelError(
            f"The stratum {names.tolist()[present[sizes.argmin()]]!r} has one {unit}, which says nothing of how its "
            f"{unit}s vary. Merge it with a similar stratum."
        )
    return np.where(target.row_weights > 0, units[_fitted_rows(target)], -1), sizes


def _checked_lags(target: Target, lags: Any) -> int:
    """The lags that were given, or else floor(4 (n / 100)^(2 / 9)) (Newey and West 1994)."""
    n_rows = int(np.count_nonzero(target.row_weights))
    if lags is None:
        return min(int(4 * (n_rows / 100) ** (2 / 9)), n_rows - 1)
    return checked_count(lags, "lags=", least=0, most=n_rows - 1)
