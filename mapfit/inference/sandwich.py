"""The likelihood row by row, and the sandwich covariance that is made of its scores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.errors import Finding, ModelError, check_method, listing
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.density import JointDensity
from mapfit.hessian.information import information
from mapfit.target import Target

# Few clusters leave the meat singular. Eigenvalues below this share of the largest are the rounding of its zeros.
RANK_ROUNDING = 1e-14
# A sandwich error this small beside the model's own is what rounding leaves of zero.
NO_VARIATION = 1e-6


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
        target.density.by_rows(f"cov_type={cov_type!r}")
    return cov_type, None if cluster is None else codes_of(target, cluster)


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
    Liang and Zeger 1986, Biometrika 73). With L'ML = Q D Q', the new factor is L Q sqrt(D). A parameter to which the
    sandwich gives no variance has no standard error, and gets a finding.
    """
    if cov_type == "observed":
        return fitted
    cov_factor = _sandwich_factor(fitted, cluster)
    lost = np.linalg.norm(cov_factor, axis=1) < NO_VARIATION * fitted.std_errors
    if not lost.any():
        return replace(fitted, cov_factor=cov_factor, cov_type=cov_type, cluster=cluster)
    labels = fitted.target.problem.layout.names(lost)
    unit = "row" if cluster is None else "cluster"
    message = (
        f"The sandwich has no variance for {listing(labels)}: each rests on a single {unit}, or on {unit}s that are "
        f"fitted exactly, so nothing shows how {unit}s vary. Use cov_type='observed' for those, or larger groups."
    )
    return replace(
        fitted,
        cov_type=cov_type,
        cluster=cluster,
        cov_factor=np.where(lost[:, None], np.nan, cov_factor),
        diagnosis=fitted.diagnosis.with_non_regular(lost),
        findings=(*fitted.findings, Finding("non_regular", labels, message)),
    )


def _sandwich_factor(fitted: Estimate, cluster: np.ndarray | None) -> np.ndarray:
    if not fitted.cov_factor.size:
        return fitted.cov_factor
    inner = meat(fitted.target, fitted.theta, fitted.cov_factor, cluster)
    if not np.isfinite(inner).all():
        return np.full_like(fitted.cov_factor, np.nan)
    values, vectors = np.linalg.eigh(inner)
    values[values < RANK_ROUNDING * values[-1]] = 0.0
    return fitted.cov_factor @ (vectors * np.sqrt(np.maximum(values, 0.0)))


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
