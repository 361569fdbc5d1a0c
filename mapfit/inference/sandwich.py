"""The likelihood row by row, and the sandwich covariance that is made of its scores."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.errors import Finding, ModelError, check_method, listing, warn
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.density import JointDensity
from mapfit.hessian.information import information
from mapfit.inference.unrestricted import refuse_restricted
from mapfit.inference.wald import rests_on_unmeasured
from mapfit.target import Target

# Few clusters leave the meat singular. Eigenvalues below this share of the largest are the rounding of its zeros.
RANK_ROUNDING = 1e-14
# A sandwich error this small beside the model's own is what rounding leaves of zero.
NO_VARIATION = 1e-6
# A leverage within this of 1 is 1: that cluster alone has a score in some direction.
LEVERAGE_ROUNDING = 1e-8


def row_weights(target: Target) -> np.ndarray:
    """How many times each row counts, of shape (rows,): never, if it has no response."""
    weights = target.problem.weights
    return target.full.rows.used * (1.0 if weights is None else weights)


def cluster_codes(target: Target, cov_type: str | None, cluster: Any) -> tuple[str, np.ndarray | None]:
    """The checked `cov_type`, and `codes_of` any `cluster`. It needs no estimate, so it can precede the fit."""
    if cov_type is None:
        cov_type = "observed" if cluster is None else "cluster"
    check_method(cov_type, ("observed", "robust", "cluster"), "cov_type")
    if cov_type == "cluster" and cluster is None:
        raise ModelError("cov_type='cluster' needs cluster=, with one group code a row.")
    if cov_type != "cluster" and cluster is not None:
        raise ModelError(f"cov_type={cov_type!r} cannot go with cluster=. Drop one.")
    if cov_type != "observed":
        refuse_restricted(target, f"cov_type={cov_type!r}")
        target.density.by_rows(f"cov_type={cov_type!r}")
    if cov_type == "robust":
        warn_if_rows_may_be_paired(target)
    return cov_type, None if cluster is None else codes_of(target, cluster)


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


def codes_of(target: Target, cluster: Any) -> np.ndarray:
    """Each row's group, from a label for each row. The codes count from 0, and are -1 in a row that is left out."""
    if isinstance(cluster, str):
        raise ModelError(f"cluster={cluster!r} names a column, but this model has no DataFrame. Pass the values.")
    if isinstance(cluster, list | tuple):
        cluster = pd.Series(cluster, dtype=object)  # NumPy would turn 1 and '1' and NaN into text
    elif np.ma.isMaskedArray(cluster):
        cluster = np.ma.filled(cluster.astype(object), np.nan)
    values = target.full.rows.per_row(cluster, "cluster")
    used = row_weights(target) > 0
    codes = np.full(len(values), -1)
    codes[used], groups = pd.factorize(values[used])
    missing = np.flatnonzero(used & (codes < 0))
    if len(missing):
        raise ModelError(f"cluster= is missing in row {missing[0]}. Give that row a group, or leave it out.")
    if len(groups) < 2:
        raise ModelError(
            f"cluster= is {groups.tolist()[0]!r} in every row, and one cluster says nothing of how clusters vary. "
            "Give at least two, or use cov_type='robust'."
        )
    return codes


def _scores(likelihood: JointDensity, theta: np.ndarray, basis: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of the elements' scores along `basis`, each with the rows that they belong to."""
    for term in likelihood.terms:
        rows = likelihood.rows_of(term)
        for part, block in term.function.jacobian_blocks(theta, basis):
            yield rows[part], block


def _summed(
    likelihood: JointDensity, theta: np.ndarray, basis: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The weighted scores, added up by the group of each row."""
    total = np.zeros((groups.max() + 1, basis.shape[1]))
    for rows, block in _scores(likelihood, theta, basis):
        if len(rows):
            present, local = np.unique(groups[rows], return_inverse=True)
            adder = sparse.csc_array((weights[rows], local, np.arange(len(rows) + 1)), (len(present), len(rows)))
            total[present] += adder @ block
    return total


@np.errstate(all="ignore")
def meat(target: Target, theta: np.ndarray, basis: np.ndarray, cluster: np.ndarray | None) -> np.ndarray:
    """B'MB (k, k) for a `basis` B (p, k), where M estimates the variance of the total score at `theta`.

    With s_i the score of row i and w_i its weight, and G clusters whose codes are `cluster`,

        M = sum_i w_i s_i s_i'                                           by rows (HC0)
        M = G / (G - 1) sum_g t_g t_g',    t_g = sum_{i in g} w_i s_i    by clusters
    """
    likelihood, weights = target.density.by_rows("A robust covariance"), row_weights(target)
    if cluster is not None:
        scores = _summed(likelihood, theta, basis, cluster, weights)
        return scores.T @ scores * len(scores) / (len(scores) - 1)
    if sum(term.function.size for term in likelihood.terms) > np.count_nonzero(weights):
        # Some row has several elements, whose scores must be added before they are squared.
        scores = _summed(likelihood, theta, basis, np.arange(len(weights)), np.sqrt(weights))
        return scores.T @ scores
    total = np.zeros((basis.shape[1],) * 2)
    for rows, block in _scores(likelihood, theta, basis):
        if target.problem.weights is not None:
            block *= np.sqrt(weights[rows, None])
        total += block.T @ block
    return total


@np.errstate(all="ignore")
def with_covariance(fitted: Estimate, cov_type: str, cluster: np.ndarray | None) -> Estimate:
    """The estimate with the covariance that `cluster_codes` describes. For robust and clustered errors that is

        V = A^-1 M A^-1 = L (L'ML) L'

    where A is the observed information, L L' = A^-1, and M is the `meat` (White 1982, Econometrica 50; for clusters,
    Liang and Zeger 1986, Biometrika 73). With L'ML = Q D Q', the new factor is L Q sqrt(D). Whatever changes along
    one of the `_unmeasured_directions` has no standard error, and the estimate has a finding that says so.
    """
    if cov_type == "observed":
        return fitted
    robust = replace(fitted, cov_type=cov_type, cluster=cluster)
    if not fitted.cov_factor.size:
        return robust
    inner = meat(fitted.target, fitted.theta, fitted.cov_factor, cluster)
    if not np.isfinite(inner).all():
        cause = "the score of some row is not finite at the estimate"
        return _without_errors(replace(robust, cov_factor=fitted.cov_factor * np.nan), fitted.has_se, cause)
    variances, axes = np.linalg.eigh(inner)
    variances[variances < RANK_ROUNDING * variances[-1]] = 0.0
    robust = replace(robust, cov_factor=fitted.cov_factor @ (axes * np.sqrt(np.maximum(variances, 0.0))))
    directions = _unmeasured_directions(fitted, cluster, variances, axes)
    if not directions.shape[1]:
        return robust
    # The variance that is missing may be as far above the model's as any that was measured.
    unmeasured = fitted.cov_factor @ directions * np.sqrt(max(variances[-1], 1.0))
    lost = rests_on_unmeasured(robust.cov_factor, unmeasured) & fitted.has_se
    unit = "row" if cluster is None else "cluster"
    cause = (
        f"part of each estimate rests on a single {unit}, or on {unit}s that are fitted exactly, so nothing shows how "
        f"such {unit}s vary"
    )
    return _without_errors(replace(robust, unmeasured=unmeasured), lost, cause)


def _without_errors(fitted: Estimate, lost: np.ndarray, cause: str) -> Estimate:
    """The estimate with no standard error for the parameters in the mask `lost`, and the finding that says why."""
    labels = fitted.target.problem.layout.names(lost)
    message = (
        f"The sandwich has no variance for {listing(labels) or 'a combination of the parameters'}: {cause}. Whatever "
        "depends on that part has no standard error. Use cov_type='observed' for those"
    )
    message += "." if fitted.cluster is None else ", in a model with a random effect for each cluster."
    findings = (*fitted.findings, Finding("non_regular", labels, message))
    return replace(fitted, diagnosis=fitted.diagnosis.with_non_regular(lost), findings=findings)


def _unmeasured_directions(
    fitted: Estimate, cluster: np.ndarray | None, variances: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Orthonormal directions (k, r), in the columns of L, along which at most one cluster has any score.

    `variances` (k,) and `axes` (k, k) are the eigenvalues and eigenvectors of L'ML. The scores add up to zero, so
    such a cluster's is zero whatever its data, and the meat is singular. That proves nothing by itself where it is as
    singular as G clusters must leave it, with rank G - 1, or where a prior keeps the sum from zero.
    """
    target = fitted.target
    if target.density.priors.terms:
        return _informed_by_one_cluster(fitted, cluster, axes)
    null = axes[:, variances < NO_VARIATION**2 * max(variances[-1], 1.0)]
    n_clusters = np.count_nonzero(row_weights(target)) if cluster is None else cluster.max() + 1
    if not null.size or len(variances) - null.shape[1] < n_clusters - 1:
        return null
    return _informed_by_one_cluster(fitted, cluster, null)


def _informed_by_one_cluster(fitted: Estimate, cluster: np.ndarray | None, within: np.ndarray) -> np.ndarray:
    """The directions (k, r) in the span of the orthonormal `within` in which no row has a score, or one cluster's do.

    With Z the rows' scores in a basis in which Z'Z = I, the second kind are the right singular vectors of a
    cluster's rows Z_g whose singular value is 1. That needs the leverages |z_i|^2 to add up to 1 or more there.
    """
    target, theta = fitted.target, fitted.theta
    sizes, axes = np.linalg.eigh(meat(target, theta, fitted.cov_factor @ within, None))
    varies = sizes > NO_VARIATION**2 * max(sizes[-1], 1.0)
    found = [within @ axes[:, ~varies]]
    if varies.any():
        whitening = within @ (axes[:, varies] / np.sqrt(sizes[varies]))
        weights = row_weights(target)
        rows = np.arange(len(weights))
        likelihood = target.density.by_rows("A robust covariance")
        scores = _summed(likelihood, theta, fitted.cov_factor @ whitening, rows, np.sqrt(weights))
        groups = rows if cluster is None else np.maximum(cluster, 0)  # a row that is left out has no score
        leverages = np.bincount(groups, np.einsum("ij,ij->i", scores, scores))
        for group in np.flatnonzero(leverages > 1 - LEVERAGE_ROUNDING):
            _, singular_values, vectors = np.linalg.svd(scores[groups == group], full_matrices=False)
            found.append(whitening @ vectors[singular_values**2 > 1 - LEVERAGE_ROUNDING].T)
    return np.linalg.qr(np.hstack(found)).Q


@np.errstate(all="ignore")
def row_values(fitted: Estimate) -> np.ndarray:
    """Each row's part of the log-likelihood, with its weight, of shape (rows,)."""
    likelihood, weights = fitted.target.density.by_rows("llf_obs"), row_weights(fitted.target)
    parts = (
        np.bincount(likelihood.rows_of(x), x.function.values(fitted.theta), len(weights)) for x in likelihood.terms
    )
    return sum(parts) * weights


@np.errstate(all="ignore")
def row_scores(fitted: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """The positions (k,) of the parameters of the information, and each row's weighted score in them (rows, k)."""
    target = fitted.target
    likelihood, weights = target.density.by_rows("score_obs"), row_weights(target)
    transform, x = target.transform_at(fitted.unconstrained)
    free = np.flatnonzero(target.free)
    basis = np.eye(len(fitted.theta))[:, free]
    if transform.size < len(free):
        # A simplex leaves out its last element, which moves against the others.
        free, _ = information(target.density, transform, fitted.theta, x)
        jacobian = transform.jvp(x, np.eye(transform.size))
        basis = jacobian @ np.linalg.pinv(jacobian[free], rtol=0.0)
    return free, _summed(likelihood, fitted.theta, basis, np.arange(len(weights)), weights)
