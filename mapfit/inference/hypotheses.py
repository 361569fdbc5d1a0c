"""Likelihood-ratio, Wald and score tests."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from scipy import linalg, special

from mapfit.errors import ModelError, listing, warn
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.hessian.information import information
from mapfit.inference.profile import around_singularity, warn_if_robust
from mapfit.inference.quantities import Parameters, Quantities, estimated, quantities
from mapfit.inference.sandwich import meat, row_weights
from mapfit.model.responses import responses_of
from mapfit.numerics.tolerances import SAME_MAXIMUM, SAME_ROUGH_SUPREMUM, SAME_SUPREMUM
from mapfit.target import Target

# Restrictions whose estimates are this nearly collinear say the same thing twice.
REDUNDANT = 1e-10


def _result(statistic: float, df: int, p_value: float | None = None) -> pd.Series:
    p_value = special.chdtrc(df, statistic) if p_value is None else p_value
    return pd.Series({"statistic": statistic, "df": df, "p_value": p_value}, dtype=float)


def _require_mle(fitted: Estimate, test: str) -> None:
    if names := fitted.target.prior_names:
        raise ModelError(
            f"{test} needs a maximum likelihood fit, and this is a MAP, moved by the prior on {listing(names)}. "
            "Fit again with priors=False."
        )
    if not fitted.at_maximum:
        raise ModelError(f"{test} needs the maximum of the likelihood. {fitted.findings[0].message}")


def _null_values(target: Target, null: Any) -> np.ndarray:
    """The value that the null gives each parameter that is free in the fit, and NaN elsewhere."""
    if not isinstance(null, Mapping) or not null:
        raise ModelError(f"null must give parameters their values, as in {{'beta[x]': 0}}, but it is {null!r}.")
    values = target.checked(null, "the null")
    for position in np.flatnonzero(np.abs(values - target.fixed_values) > 0):
        label = target.problem.layout.labels[position]
        raise ModelError(f"The null is not nested in the fit, which has {label!r} fixed at another value.")
    if np.isnan(values := np.where(target.free, values, np.nan)).all():
        raise ModelError("The null names only parameters that the fit has fixed already, so there is nothing to test.")
    return values


def _on_edge(target: Target, values: np.ndarray) -> np.ndarray:
    return (values == target.density.bounds.lower) | (values == target.density.bounds.upper)


def _under(fitted: Estimate, values: np.ndarray) -> Estimate:
    target = replace(fitted.target, fixed_values=np.where(np.isnan(values), fitted.target.fixed_values, values))
    return reestimate(target, warm_start(fitted))


def _limit_under(fitted: Estimate, values: np.ndarray) -> Estimate:
    """`_under`, also where the formula breaks down at the null and the likelihood does not."""
    if (shift := around_singularity(fitted, values)) is None:
        return _under(fitted, values)
    below, above = _under(fitted, values - shift), _under(fitted, values + shift)
    return replace(below, value=(below.value + above.value) / 2)


def _flat(fitted: Estimate) -> set[str]:
    """The labels of the unidentified parameters. Two models may have one parameter at different positions."""
    return set(fitted.target.problem.layout.names(fitted.diagnosis.unidentified))


def _dimensions(fitted: Estimate) -> int:
    """The number of free directions that the likelihood depends on."""
    return fitted.n_params - fitted.diagnosis.n_null_directions


def same_data(one: Estimate, other: Estimate) -> bool:
    """Whether two fits have the same responses, in any order and however weighted."""

    def contents(fitted: Estimate) -> list[np.ndarray]:
        problem, rows = fitted.target.problem, fitted.target.full.rows
        weights, values, counts = row_weights(fitted.target), [np.zeros(0)], [np.zeros(0)]
        for response in responses_of(problem, "") if problem.structure.responses else ():
            term, y = rows.terms[response.name], np.ravel(response.values)
            values.append(y)
            counts.append(np.repeat(weights[term.first :][: term.length], len(y) // term.length))
        y, count = np.concatenate(values), np.concatenate(counts)
        distinct, which = np.unique(y[used := (count > 0) & ~np.isnan(y)], return_inverse=True)
        return [np.array([np.nan if rows.summed else weights.sum()]), distinct, np.bincount(which, count[used])]

    first, second = contents(one), contents(other)
    compared = 3 if len(first[1]) and len(second[1]) else 1
    pairs = zip(first[:compared], second[:compared], strict=True)
    return all(a.shape == b.shape and not (np.abs(a - b) > 1e-9 * np.abs(a)).any() for a, b in pairs)


def _edges_reached(full: Estimate, null: Estimate) -> np.ndarray:
    """Which parameters a separately declared null holds on an edge, as a Poisson does a dispersion."""
    target, labels = full.target, np.array(full.target.problem.layout.labels)
    bounds, free = target.density.bounds, target.free
    if tuple(labels) == null.target.problem.layout.labels:
        return free & _on_edge(target, null.target.fixed_values)
    extra, found = free & ~np.isin(labels, null.target.problem.layout.labels), np.zeros(len(free), bool)
    # The null's other restrictions are taken to be the usual one, that a coefficient is zero.
    zeros = np.where(extra & (bounds.lower < 0) & (bounds.upper > 0), 0.0, np.nan)
    for position in np.flatnonzero(extra & ~((bounds.lower < 0) & (bounds.upper > 0))):
        for edge in (bounds.lower[position], bounds.upper[position]):
            values = zeros * np.nan if full.n_params - null.n_params == 1 else zeros.copy()
            values[position] = edge if math.isfinite(edge) else math.copysign(1e9, edge)
            try:
                restricted = replace(target, fixed_values=np.where(np.isnan(values), target.fixed_values, values))
                llf = estimate(restricted, None, SearchSettings(restarts=False)).llf
                found[position] |= abs(llf - null.llf) < SAME_ROUGH_SUPREMUM
            except ModelError:  # the data are impossible on that edge
                continue
    return found


@np.errstate(all="ignore")
def lr_test(full: Estimate, null: Any) -> pd.Series:
    _require_mle(full, "lr_test")
    if isinstance(null, Estimate):
        _require_mle(null, "lr_test")
        if not same_data(full, null):
            raise ModelError("The two fits have different responses or rows. Fit both to the same complete rows.")
        if null.n_params >= full.n_params:
            raise ModelError(
                f"The null has {null.n_params} free parameters and this fit has {full.n_params}, so it is not nested "
                "in this one. Call lr_test on the larger model, or compare them by aic."
            )
        if null.llf > full.llf + SAME_SUPREMUM:
            raise ModelError(
                f"The null's log-likelihood is higher by {null.llf - full.llf:.3g}, so it is not nested in this model, "
                "or this fit is at a local maximum. Try initvals= near the null's estimates, or compare them by aic."
            )
        edges = _edges_reached(full, null)
    else:
        values = _null_values(full.target, null)
        null, edges = _limit_under(full, values), _on_edge(full.target, values)
        _require_mle(null, "Under the null, lr_test")
        if null.llf > full.llf + SAME_SUPREMUM:
            full, gain = max(full, reestimate(full.target, null.theta), key=lambda e: e.value), null.llf - full.llf
            warn(
                f"The likelihood under the null is higher than this fit's by {gain:.3g}, so this fit is at a local "
                "maximum. The test uses the better one. Fit again with initvals= near the null."
            )
    warn_if_robust(full, "lr_test")
    statistic, lost = max(2 * (full.llf - null.llf), 0.0), _flat(null) - _flat(full)
    df = full.n_params - null.n_params if lost else _dimensions(full) - _dimensions(null)
    if lost or df < 1:
        cause = f"Under the null the data say nothing of {listing(sorted(lost))}" if lost else "The null costs nothing"
        warn(
            f"{cause}, so the statistic is not chi-squared and there is no p-value. Compare it with those of data "
            "simulated from the null's fit."
        )
        return _result(statistic, df, math.nan)
    if edges.sum() == 1:
        # Half the time the estimate is on the edge too, and then that parameter adds nothing to the statistic.
        fewer = special.chdtrc(df - 1, statistic) if df > 1 else 0.0
        return _result(statistic, df, (fewer + special.chdtrc(df, statistic)) / 2 if statistic > SAME_MAXIMUM else 1.0)
    if edges.any():
        names = listing(full.target.problem.layout.names(edges))
        warn(f"The null puts {names} on their edges, so the chi-squared p-value is only an upper bound.")
    return _result(statistic, df)


def _interior(target: Target, null: Any, test: str) -> np.ndarray:
    values = _null_values(target, null)
    if (edges := _on_edge(target, values)).any():
        raise ModelError(
            f"The null puts {listing(target.problem.layout.names(edges))} on the edge of the parameter space, where "
            f"{test} is not chi-squared. Use lr_test, which allows for that."
        )
    return values


@np.errstate(all="ignore")
def wald_test(fitted: Estimate, null: Any) -> pd.Series:
    _require_mle(fitted, "wald_test")
    if isinstance(null, Mapping) and not any(isinstance(value, Variable) for value in null.values()):
        values = _interior(fitted.target, null, "wald_test")
        tested = np.flatnonzero(~np.isnan(values))
        blocks = [Quantities(fitted.target.problem.layout.names(tested), Parameters(tested)).at(fitted)]
        gaps = blocks[0].values - values[tested]
    else:
        blocks = estimated(quantities(fitted.target, null), fitted)
        gaps = np.concatenate([block.values for block in blocks])
    labels = np.array([label for block in blocks for label in block.labels])
    if any(block.function.depends_on_latents for block in blocks) and len(gaps) > 1:
        raise ModelError("wald_test can test one quantity that depends on the random effects, but not several at once.")
    if np.isnan(std_errors := np.concatenate([block.std_errors for block in blocks])).any():
        raise ModelError(f"wald_test needs a standard error for {listing(labels[np.isnan(std_errors)])}. Use lr_test.")
    if not std_errors.any() or gaps[std_errors == 0].any():
        raise ModelError(
            f"{listing(labels[std_errors == 0])} does not vary with the parameters, so it cannot be tested."
        )
    cov_factor = np.vstack([block.cov_factor for block in blocks])
    gaps, cov_factor = (gaps / std_errors)[std_errors > 0], (cov_factor / std_errors[:, None])[std_errors > 0]
    directions, sizes, _ = np.linalg.svd(cov_factor, full_matrices=False)
    directions, sizes = directions[:, sizes > REDUNDANT], sizes[sizes > REDUNDANT]
    if np.linalg.norm(gaps - directions @ (gaps @ directions)) > 1e-6 * (1 + np.linalg.norm(gaps)):
        raise ModelError(
            f"The {len(gaps)} restrictions vary in only {len(sizes)} directions. They contradict one another, or there "
            "are too few clusters to test so many at once. Test fewer."
        )
    return _result(float(np.sum((gaps @ directions / sizes) ** 2)), len(sizes))


@np.errstate(all="ignore")
def score_test(fitted: Estimate, null: Any) -> pd.Series:
    """Uses the observed information under the null, and the fit's own kind of sandwich if it has one."""
    target = fitted.target
    _require_mle(fitted, "score_test")
    if around_singularity(fitted, values := _interior(target, null, "score_test")) is not None:
        raise ModelError("The likelihood's formula breaks down exactly at the null, so it has no score. Use lr_test.")
    restricted = _under(fitted, values)
    if not restricted.diagnosis.is_regular:
        raise ModelError(f"score_test needs an ordinary maximum under the null. {restricted.findings[0].message}")
    theta, df = restricted.theta, fitted.n_params - restricted.n_params
    if fitted.cluster is not None and (clusters := fitted.cluster.max() + 1) <= df:
        raise ModelError(f"With {clusters} clusters there are too few to test {df} restrictions at once. Test fewer.")
    transform, x = target.transform_at(target.transform.forward(theta))
    free, matrix = information(target.density, transform, theta, x)
    jacobian = transform.jvp(x, np.eye(transform.size))
    try:
        factor = linalg.cholesky(matrix, lower=True)
    except ValueError:
        raise ModelError(
            "The likelihood is not concave at the null, which is usually far from the estimate, so the score statistic "
            "does not exist. Use lr_test."
        ) from None
    # Along this basis the information is the identity.
    basis = jacobian @ np.linalg.solve(factor.T @ jacobian[free], np.eye(len(free)))
    score = target.density.evaluate(theta, 1).gradient @ basis
    if fitted.cov_type == "observed":
        return _result(float(score @ score), df)
    tested = np.linalg.svd(basis[target.free & ~restricted.target.free])[2][:df].T
    variance = meat(target, theta, basis @ tested, fitted.cluster)
    return _result(float(score @ tested @ np.linalg.pinv(variance, hermitian=True) @ (score @ tested)), df)


@np.errstate(all="ignore")
def loglike(fitted: Estimate, point: Any) -> float:
    """The log-likelihood at a point. Parameters that it leaves out are at their estimates."""
    target, layout = fitted.target, fitted.target.problem.layout
    if isinstance(point, np.ndarray | list | tuple):
        if np.shape(point) != (layout.size,):
            raise ModelError(f"The point needs {layout.size} values, as in params, but it has shape {np.shape(point)}.")
        point = dict(zip(layout.labels, point, strict=True))
    if not hasattr(point, "items"):
        raise ModelError(f"A point is a dict by variable or by label, or a vector like params, not {point!r}.")
    given = layout.assign(target.problem.free_values(point), "the point")
    theta, bounds = np.where(np.isnan(given), fitted.theta, given), target.density.bounds
    inside = ((theta >= bounds.lower) & (theta <= bounds.upper)).all()
    value = target.density.likelihood.evaluate(theta, 0).value if inside else -math.inf
    return -math.inf if math.isnan(value) else value
