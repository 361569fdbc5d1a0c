"""The sandwich covariance, which is made of the scores of the rows or of their clusters."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import linalg

from mapfit.errors import Finding, listing, warn
from mapfit.estimate.covariance_kind import CovarianceKind
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.objective import TransformedDensity
from mapfit.inference.by_row import score_blocks, summed_scores
from mapfit.inference.wald import rests_on_unmeasured
from mapfit.marginal.clusters import cluster_integrals
from mapfit.marginal.density import MarginalDensity
from mapfit.optimize.newton import trust_region
from mapfit.optimize.second_order import VARIANCE_ERROR
from mapfit.target import Target

# Few clusters leave the meat singular. Eigenvalues below this share of the largest are the rounding of its zeros.
RANK_ROUNDING = 1e-14
# A sandwich error this small beside the model's own is what rounding leaves of zero.
NO_VARIATION = 1e-6
# A leverage within this of 1 is 1: that cluster alone has a score in some direction.
LEVERAGE_ROUNDING = 1e-8
# In standard errors, or as a share of the distance to a bound. A central difference over it has about eight digits.
SCORE_STEP = 1e-4
# The inverse information enters a sandwich twice, and the terms of a meat may cancel. So it needs two more digits.
BREAD_ERROR = VARIANCE_ERROR / 100

_REMEDIES = {
    "robust": "Use cov_type='observed' for those.",
    "cluster": "Use cov_type='observed' for those, in a model with a random effect for each cluster.",
    "survey": "Merge the levels that so few units have, or drop their terms.",
}


@np.errstate(all="ignore")
def meat(fitted: Estimate, kind: CovarianceKind) -> np.ndarray:
    """L'ML (k, k) for the estimate's covariance factor L (p, k), where M estimates the variance of its total score.

    With s_i the score of row i, w_i its weight, and t_g the sum of w_i s_i over the rows of cluster g,

        M = sum_i w_i s_i s_i'                                        by rows (HC0)
        M = G / (G - 1) sum_g t_g t_g'                                by G clusters
        M = M_a + M_b - M_ab                                          by clusters a and b, and by their pairs
        M = sum_h n_h / (n_h - 1) sum_g (t_g - m_h) (t_g - m_h)'      by strata h of n_h units g, whose mean is m_h
        M = sum_ij max(1 - |i - j| / (lags + 1), 0) s_i s_j'          Newey-West

    (Cameron, Gelbach and Miller 2011, Journal of Business and Economic Statistics 29; Binder 1983, International
    Statistical Review 51; Newey and West 1987, Econometrica 55).

    For REML the t_g are the full likelihood's, less their mean. The restricted likelihood's own part of the score is
    thus shared equally, and the coefficients of a linear model, which have no such part, get the sandwich of
    generalised least squares.
    """
    return np.sum(_meat_terms(fitted, kind), axis=0)


def _meat_terms(fitted: Estimate, kind: CovarianceKind) -> list[np.ndarray]:
    """The terms that `meat` adds up: one, or for two-way clusters M_a, M_b and -M_ab."""
    target, theta, basis = fitted.target, fitted.theta, fitted.cov_factor

    def totals(groups: np.ndarray) -> np.ndarray:
        if isinstance(target.full, MarginalDensity):
            scores = np.column_stack(fitted.slopes_of(cluster_integrals(target.full, groups), SCORE_STEP))
        else:
            scores = summed_scores(
                target.density.by_rows("A robust covariance"), theta, basis, groups, target.row_weights
            )
        return scores - scores.mean(axis=0) if target.integrated.any() else scores

    if kind.stratum_sizes is not None:
        return [_within_strata(totals(kind.clusters[0]), kind.stratum_sizes)]
    if kind.cov_type == "hac":
        return [_bartlett_sum(totals(_times(target, kind.lags)), kind.lags)]
    if not kind.clusters:
        return [_by_rows(target, theta, basis)]
    terms = [_between_clusters(totals(codes)) for codes in kind.clusters]
    if len(kind.clusters) == 2:
        first, second = kind.clusters
        pairs = np.full(len(first), -1)
        pairs[first >= 0] = pd.factorize((first * len(first) + second)[first >= 0])[0]
        terms.append(-_between_clusters(totals(pairs)))
    return terms


def _by_rows(target: Target, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """sum_i w_i s_i s_i' (k, k), for the rows' scores s_i along `basis` (p, k)."""
    likelihood = target.density.by_rows("A robust covariance")
    weights = target.row_weights
    if sum(term.function.size for term in likelihood.terms) > np.count_nonzero(weights):
        # Some row has several elements, whose scores must be added before they are squared.
        scores = summed_scores(likelihood, theta, basis, np.arange(len(weights)), np.sqrt(weights))
        return scores.T @ scores
    total = np.zeros((basis.shape[1],) * 2)
    for rows, block in score_blocks(likelihood, theta, basis):
        if target.problem.weights is not None:
            block *= np.sqrt(weights[rows, None])
        total += block.T @ block
    return total


def _between_clusters(totals: np.ndarray) -> np.ndarray:
    return totals.T @ totals * len(totals) / (len(totals) - 1)


def _within_strata(totals: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The meat from the units' scores, which are in order of strata. Any last units that `totals` lacks have none."""
    totals = np.pad(totals, ((0, sizes.sum() - len(totals)), (0, 0)))
    means = np.add.reduceat(totals, sizes.cumsum() - sizes) / sizes[:, None]
    totals -= means.repeat(sizes, axis=0)
    totals *= np.sqrt(sizes / (sizes - 1)).repeat(sizes)[:, None]
    return totals.T @ totals


def _times(target: Target, lags: int) -> np.ndarray:
    """Each row's place in time. Incomplete rows keep theirs, and separate series are more than `lags` apart."""
    rows, specification = target.full.rows, target.problem.specification
    if specification is not None and len(specification.data.rows) == rows.total:
        return specification.data.rows
    times = np.arange(rows.total)
    if rows.units is not None:
        return times
    starts = sorted({term.first or 0 for term in rows.terms.values()})
    return times + lags * (np.searchsorted(starts, times, side="right") - 1)


def _bartlett_sum(scores: np.ndarray, lags: int) -> np.ndarray:
    """Newey and West's meat from the scores (times, k), in a time that does not grow with the lags.

    Two times j apart share lags + 1 - j windows of length lags + 1, so it is the sum of the squares of the windows'
    sums, over lags + 1.
    """
    running = np.pad(scores, ((lags + 1, lags), (0, 0)))
    np.cumsum(running, axis=0, out=running)
    windows = running[lags + 1 :] - running[: -lags - 1]
    return windows.T @ windows / (lags + 1)


@np.errstate(all="ignore")
def with_covariance(fitted: Estimate, kind: CovarianceKind) -> Estimate:
    """The estimate with a covariance of this `kind`. Any but the observed is

        V = A^-1 M A^-1 = L (L'ML) L'

    where A is the observed information, L L' = A^-1, and M is the `meat` (White 1982, Econometrica 50; for clusters,
    Liang and Zeger 1986, Biometrika 73). With L'ML = Q D Q', the new factor is L Q sqrt(D). Whatever changes along
    one of the `_unmeasured_directions` has no standard error, and the estimate has a finding that says so.
    """
    if kind.cov_type == "observed" or not fitted.cov_factor.size:
        return fitted if kind is fitted.cov_kind else replace(fitted, cov_kind=kind)
    fitted = _with_exact_bread(fitted)
    robust = replace(fitted, cov_kind=kind)
    terms = _meat_terms(fitted, kind)
    if not np.isfinite(terms).all():
        cause = "the score of some row is not finite at the estimate"
        return _without_errors(replace(robust, cov_factor=fitted.cov_factor * np.nan), fitted.has_se, cause)
    inner = np.sum(terms, axis=0)
    if len(kind.clusters) < 2:
        directions = _unmeasured_directions(fitted, kind, inner)
    else:
        ways = [CovarianceKind("cluster", (codes,)) for codes in kind.clusters]
        each = [_unmeasured_directions(fitted, way, term) for way, term in zip(ways, terms, strict=False)]
        directions = linalg.orth(np.hstack(each), rcond=NO_VARIATION)
        # What one way has not measured is noise in the sum, and often negative.
        measured = np.eye(len(inner)) - directions @ directions.T
        inner = measured @ inner @ measured
    variances, axes = np.linalg.eigh(inner)
    variances[np.abs(variances) < RANK_ROUNDING * variances[-1]] = 0.0
    robust = replace(robust, cov_factor=fitted.cov_factor @ (axes * np.sqrt(np.maximum(variances, 0.0))))
    if directions.shape[1]:
        # The variance that is missing may be as far above the model's as any that was measured.
        unmeasured = fitted.cov_factor @ directions * np.sqrt(max(variances[-1], 1.0))
        lost = rests_on_unmeasured(robust.cov_factor, unmeasured) & fitted.has_se
        unit = "row" if kind.options.get("cluster") is None else "cluster"
        cause = (
            f"part of each estimate rests on a single {unit}, or on {unit}s that are fitted exactly, so nothing shows "
            f"how such {unit}s vary"
        )
        robust = _without_errors(replace(robust, unmeasured=unmeasured), lost, cause)
    if len(kind.clusters) == 2 and variances[0] < -(NO_VARIATION**2):
        return _not_positive(robust, fitted.cov_factor @ (axes * np.sqrt(np.maximum(-variances, 0.0))))
    return robust


@np.errstate(all="ignore")
def _with_exact_bread(fitted: Estimate) -> Estimate:
    """The estimate with the information at its own point, where the scores are taken, unless it is as good as that."""
    target = fitted.target
    if fitted.variance_error < BREAD_ERROR or target.density.differenced_hessian or fitted.restricted is not None:
        return fitted
    transform, x = target.transform_at(fitted.unconstrained)
    end = trust_region(TransformedDensity(target.density, transform), x, 0)
    if end.status == "invalid" or not end.model.concave:
        return fitted
    return replace(fitted, cov_factor=transform.jvp(x, end.model.cov_factor), variance_error=0.0)


def _not_positive(fitted: Estimate, negative: np.ndarray) -> Estimate:
    """The estimate with the finding that its two-way covariance is F F' - N N', of which it has kept only F F'.

    N is `negative`, (p, k). A parameter whose own variance is not positive has no standard error.
    """
    names = fitted.target.problem.layout.names
    lost = fitted.has_se & (np.linalg.norm(negative, axis=1) >= fitted.std_errors)
    raised = fitted.has_se & rests_on_unmeasured(fitted.cov_factor, negative)
    message = (
        "The two-way covariance is not positive semidefinite, as happens when one way has few clusters. Its negative "
        f"part is left out, which raises the standard error of {listing(names(raised & ~lost)) or 'some combinations'}"
    )
    if lost.any():
        message += f". The variance of {listing(names(lost))} is itself negative, and gives no standard error"
    message += ". Cluster one way, and put a dummy for each cluster of the other in the model."
    findings = (*fitted.findings, Finding("non_regular", names(raised), message))
    return replace(fitted, diagnosis=fitted.diagnosis.with_non_regular(lost), findings=findings)


def _without_errors(fitted: Estimate, lost: np.ndarray, cause: str) -> Estimate:
    """The estimate with no standard error for the parameters in the mask `lost`, and the finding that says why."""
    labels = fitted.target.problem.layout.names(lost)
    message = (
        f"The sandwich has no variance for {listing(labels) or 'a combination of the parameters'}: {cause}. Whatever "
        f"depends on that part has no standard error. {_REMEDIES.get(fitted.cov_type, _REMEDIES['robust'])}"
    )
    findings = (*fitted.findings, Finding("non_regular", labels, message))
    return replace(fitted, diagnosis=fitted.diagnosis.with_non_regular(lost), findings=findings)


def _unmeasured_directions(fitted: Estimate, kind: CovarianceKind, inner: np.ndarray) -> np.ndarray:
    """Orthonormal directions (k, r), in the columns of L, along which at most one cluster has any score.

    `inner` (k, k) is L'ML, for a `kind` that has at most one way of clustering. The scores add up to zero, so
    such a cluster's is zero whatever its data, and the meat is singular. That proves nothing by itself where it is as
    singular as G clusters must leave it, with rank G - 1, or where a prior keeps the sum from zero.
    """
    target = fitted.target
    variances, axes = np.linalg.eigh(inner)
    cluster = kind.clusters[0] if kind.clusters else None
    if target.density.priors.terms and not target.random:
        return _informed_by_one_cluster(fitted, cluster, axes)
    null = axes[:, variances < NO_VARIATION**2 * max(variances[-1], 1.0)]
    if not null.size:
        return null
    if len(variances) - null.shape[1] < min(kind.most_directions, np.count_nonzero(target.row_weights) - 1):
        return null
    if target.random:  # no row has a score of its own to tell by
        return null[:, :0]
    return _informed_by_one_cluster(fitted, cluster, null)


def _informed_by_one_cluster(fitted: Estimate, cluster: np.ndarray | None, within: np.ndarray) -> np.ndarray:
    """The directions (k, r) in the span of the orthonormal `within` in which no row has a score, or one cluster's do.

    With Z the rows' scores in a basis in which Z'Z = I, the second kind are the right singular vectors of a
    cluster's rows Z_g whose singular value is 1. That needs the leverages |z_i|^2 to add up to 1 or more there.
    """
    target, theta = fitted.target, fitted.theta
    sizes, axes = np.linalg.eigh(_by_rows(target, theta, fitted.cov_factor @ within))
    varies = sizes > NO_VARIATION**2 * max(sizes[-1], 1.0)
    found = [within @ axes[:, ~varies]]
    if varies.any():
        whitening = within @ (axes[:, varies] / np.sqrt(sizes[varies]))
        weights = target.row_weights
        rows = np.arange(len(weights))
        likelihood = target.density.by_rows("A robust covariance")
        scores = summed_scores(likelihood, theta, fitted.cov_factor @ whitening, rows, np.sqrt(weights))
        groups = rows if cluster is None else np.maximum(cluster, 0)  # a row that is left out has no score
        leverages = np.bincount(groups, np.einsum("ij,ij->i", scores, scores))
        for group in np.flatnonzero(leverages > 1 - LEVERAGE_ROUNDING):
            _, singular_values, vectors = np.linalg.svd(scores[groups == group], full_matrices=False)
            found.append(whitening @ vectors[singular_values**2 > 1 - LEVERAGE_ROUNDING].T)
    return np.linalg.qr(np.hstack(found)).Q


def warn_if_robust(fitted: Estimate, subject: str) -> None:
    """Warn that `subject`, which rests on the likelihood ratio, ignores a sandwich. Sampling weights refuse it."""
    fitted.target.problem.refuse_sampling_weights(subject)
    if fitted.cov_type != "observed":
        warn(
            f"{subject} trusts the model's likelihood, and so ignores this fit's {fitted.cov_type} standard errors. "
            "For an answer that does not, use Wald limits, wald_test or the bootstrap."
        )
