"""Likelihood-ratio, Wald and score tests. Each returns a Series of ``statistic``, ``df`` and ``p_value``."""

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
from mapfit.estimate.integration import on_one_integral
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.hessian.information import information
from mapfit.hessian.parameters import Parameters
from mapfit.inference.quantities import EstimatedQuantities, Quantities, estimated, quantities
from mapfit.inference.same_data import same_data
from mapfit.inference.sandwich import meat, warn_if_robust
from mapfit.inference.satterthwaite import Variances, denominator_df, has_t_tests
from mapfit.inference.singularity import around_singularity
from mapfit.inference.unrestricted import for_testing, unrestricted, warn_of_refit
from mapfit.inference.wald import joint_cov_factor
from mapfit.inference.zero_scales import with_lost_correlations
from mapfit.model.layout import Layout, by_name
from mapfit.numerics.tolerances import SAME_MAXIMUM, SAME_ROUGH_SUPREMUM, SAME_SUPREMUM
from mapfit.target import Target

# Multiples of an estimate that stand in for an infinite bound, as where a negative binomial becomes a Poisson. At the
# first, the log-likelihood is within about n / 1e9 of its limit. The others serve where that is too near, and where
# the estimate is already so far out that the first would leave no digits.
NEARLY_INFINITE = (1e9, 1e14, 1.0)
# Restrictions whose estimates are this nearly collinear say the same thing twice.
REDUNDANT = 1e-10
# Such restrictions agree if they leave less than this unexplained, in standard errors and as a share of the whole.
CONSISTENT = 1e-6


@np.errstate(all="ignore")
def lr_test(full: Estimate, null: Estimate | Mapping[Any, Any], same_design: bool = False) -> pd.Series:
    """The likelihood-ratio test of a nested model's estimate, or of values for some of the parameters.

        statistic = 2 (llf of the full model - llf under the null)

    is asymptotically chi-squared, and df is the number of identified dimensions that the null removes (Wilks 1938).
    If it puts one parameter on a bound, the p-value is that of `half_chi_squared`.

    Restricted likelihoods are compared only if they have the `same_design`. Otherwise both models are fitted by ML.
    """
    require_mle(full, "lr_test")
    full.target.problem.refuse_sampling_weights("lr_test")
    if isinstance(null, Estimate):
        full, restricted = _comparable(full, null, same_design)
        on_bound = _bounds_reached(full, restricted)
    else:
        values = with_lost_correlations(full, null_values(full.target, null))
        full = for_testing(full, ~np.isnan(values), "lr_test")
        restricted = _limit_under(full, values)
        require_mle(restricted, "Under the null, lr_test")
        full = _no_lower_than(full, restricted)
        on_bound = _on_bound(full.target, values)
    warn_if_robust(full, "lr_test")
    statistic = max(2 * (full.llf - restricted.llf), 0.0)
    df = full.n_params - restricted.n_params
    lost = _unidentified(restricted) - _unidentified(full)
    if not lost:
        df -= full.diagnosis.n_null_directions - restricted.diagnosis.n_null_directions
    if lost or df < 1:
        cause = f"Under the null the data say nothing of {listing(sorted(lost))}" if lost else "The null costs nothing"
        warn(
            f"{cause}, so the statistic is not chi-squared and there is no p-value. Compare it with those of data "
            "simulated from the null's fit."
        )
        return _result(statistic, df, math.nan)
    if on_bound.sum() == 1:
        return _result(statistic, df, half_chi_squared(statistic, df))
    if on_bound.any():
        names = listing(full.target.problem.layout.names(on_bound))
        warn(f"The null puts {names} on their edges, so the chi-squared p-value is only an upper bound.")
    return _result(statistic, df)


def half_chi_squared(statistic: float, df: int) -> float:
    """The p-value of a likelihood-ratio statistic t when one of the `df` restrictions puts a parameter on its bound.

    Half the time that parameter's estimate is on the bound too, and then it adds nothing to the statistic, so

        p = (P(chi2(df - 1) >= t) + P(chi2(df) >= t)) / 2

    where chi2(0) is always zero (Self and Liang 1987, Journal of the American Statistical Association 82).
    """
    if statistic <= SAME_MAXIMUM:
        return 1.0
    without_it = special.chdtrc(df - 1, statistic) if df > 1 else 0.0
    return (without_it + special.chdtrc(df, statistic)) / 2


@np.errstate(all="ignore")
def wald_test(fitted: Estimate, null: Any) -> pd.Series:
    """Wald's test of values for some parameters, or of expressions that are zero under the null.

    With r the restrictions at the estimate, and C = F F' their covariance by `joint_cov_factor`,

        statistic = r' C^+ r,    df = rank C

    is asymptotically chi-squared (Wald 1943). Each restriction is first divided by its standard error, so that the
    rank does not depend on units. The pseudo-inverse comes from the singular values of F.

    For REML with a Normal response the statistic is divided by df, and is F with a ``df_denominator``.
    """
    require_mle(fitted, "wald_test")
    blocks, gaps = _restrictions(fitted, null)
    labels = np.array([label for block in blocks for label in block.labels])
    std_errors = np.concatenate([block.std_errors for block in blocks])
    if np.isnan(std_errors).any():
        raise ModelError(f"wald_test needs a standard error for {listing(labels[np.isnan(std_errors)])}. Use lr_test.")
    varies = std_errors > 0
    if not varies.any() or gaps[~varies].any():
        raise ModelError(f"{listing(labels[~varies])} does not vary with the parameters, so it cannot be tested.")
    cov_factor = joint_cov_factor(fitted, [(block.function, block.cov_factor) for block in blocks])
    return wald_statistic(fitted, gaps[varies], cov_factor[varies], blocks[0].variances)


def wald_statistic(
    fitted: Estimate, gaps: np.ndarray, cov_factor: np.ndarray, variances: Variances | None = None
) -> pd.Series:
    """The result of `wald_test` for m restrictions at the estimate, and a factor (m, k) of their covariance."""
    std_errors = np.linalg.norm(cov_factor, axis=1)
    gaps = gaps / std_errors
    directions, sizes, _ = np.linalg.svd(cov_factor / std_errors[:, None], full_matrices=False)
    directions, sizes = directions[:, sizes > REDUNDANT], sizes[sizes > REDUNDANT]
    components = gaps @ directions
    if np.linalg.norm(gaps - directions @ components) > CONSISTENT * (1 + np.linalg.norm(gaps)):
        raise ModelError(
            f"The {len(gaps)} restrictions vary in only {len(sizes)} directions. They contradict one another, or there "
            "are too few clusters to test so many at once. Test fewer."
        )
    statistic, df = float(np.sum((components / sizes) ** 2)), len(sizes)
    if not has_t_tests(fitted):
        return _result(statistic, df)
    denominator = denominator_df(fitted, cov_factor, df, variances)
    if denominator < math.inf:
        p_value = special.fdtrc(df, denominator, statistic / df)
    else:
        p_value = special.chdtrc(df, statistic)
    return pd.Series({**_result(statistic / df, df, p_value), "df_denominator": denominator})


@np.errstate(all="ignore")
def score_test(fitted: Estimate, null: Any) -> pd.Series:
    """The score test of values for some parameters.

    With the score s and the observed information I of the full model, both at the maximum under the null,

        statistic = s' I^-1 s

    is asymptotically chi-squared (Rao 1948). If the fit has sandwich errors, with M the `meat` there and R the rows of
    the identity for the tested parameters, it is the generalised form (Boos 1992, The American Statistician 46):

        statistic = t' (R I^-1 M I^-1 R')^+ t,    t = R I^-1 s
    """
    require_mle(fitted, "score_test")
    values = _interior_values(fitted.target, null, "score_test")
    # A restricted likelihood has no clusters' scores away from its own maximum.
    fitted = for_testing(fitted, ~np.isnan(values) | (fitted.cov_type != "observed"), "score_test")
    if fitted.restricted is not None:
        fitted = fitted.restricted.variances
    target = fitted.target
    if around_singularity(fitted, values) is not None:
        raise ModelError("The likelihood's formula breaks down exactly at the null, so it has no score. Use lr_test.")
    restricted = _under(fitted, values)
    if not restricted.diagnosis.is_regular:
        raise ModelError(f"score_test needs an ordinary maximum under the null. {restricted.findings[0].message}")
    df = fitted.n_params - restricted.n_params
    if fitted.cov_kind.most_directions < df:
        raise ModelError(
            f"The errors are {fitted.cov_kind.description}, which are too few to test {df} restrictions at once. "
            "Test fewer."
        )
    unmeasured = target.problem.layout.names(~np.isnan(values) & ~fitted.has_se)
    if fitted.unmeasured is not None and unmeasured:
        raise ModelError(f"The sandwich has no variance for {listing(unmeasured)}, so score_test cannot test it.")
    basis = _whitening_basis(target, restricted.theta)
    score = target.density.evaluate(restricted.theta, 1).gradient @ basis
    if fitted.cov_type == "observed":
        return _result(float(score @ score), df)
    # An orthonormal basis of the whitened directions that move the tested parameters.
    tested = np.linalg.svd(basis[target.free & ~restricted.target.free]).Vh[:df].T
    unconstrained = target.transform.forward(restricted.theta)
    at_null = replace(fitted, theta=restricted.theta, unconstrained=unconstrained, cov_factor=basis @ tested)
    variance = meat(at_null, fitted.cov_kind)
    if len(fitted.cov_kind.clusters) > 1 and np.linalg.eigvalsh(variance)[0] <= 0:
        raise ModelError("Under the null the two-way covariance of the score is not positive. Cluster one way.")
    return _result(float(score @ tested @ np.linalg.pinv(variance, hermitian=True) @ (score @ tested)), df)


def _result(statistic: float, df: int, p_value: float | None = None) -> pd.Series:
    if p_value is None:
        p_value = special.chdtrc(df, statistic)
    return pd.Series({"statistic": statistic, "df": df, "p_value": p_value}, dtype=float)


def require_mle(fitted: Estimate, test: str) -> None:
    """Refuse a `test` of a posterior mode, or of a point that is no maximum."""
    if fitted.target.prior_names:
        raise ModelError(
            f"{test} needs a maximum likelihood fit, and this is a MAP, moved by the prior on "
            f"{listing(fitted.target.prior_names)}. Fit again with priors=False."
        )
    if not fitted.at_maximum:
        raise ModelError(f"{test} needs the maximum of the likelihood. {fitted.findings[0].message}")


def _comparable(full: Estimate, null: Estimate, same_design: bool) -> tuple[Estimate, Estimate]:
    """Two nested fits with one kind of likelihood and one integral. The null also fixes the correlations it loses."""
    if not same_design and (full.restricted or null.restricted) and same_data(full, null):
        warn_of_refit("lr_test")
        full, null = unrestricted(full), unrestricted(null)
    full, null = on_one_integral(full, null)
    _require_nested(full, null)
    if null.target.problem.layout.labels == full.target.problem.layout.labels:
        values = with_lost_correlations(full, null.target.fixed_values)
        if not np.isnan(values[null.target.free]).all():
            null = _under(null, values)
    return full, null


def _require_nested(full: Estimate, null: Estimate) -> None:
    require_mle(null, "lr_test")
    null.target.problem.refuse_sampling_weights("lr_test")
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


def _no_lower_than(full: Estimate, restricted: Estimate) -> Estimate:
    """The full fit; or, with a warning, a better one from the restricted estimate if that is higher."""
    if not restricted.llf > full.llf + SAME_SUPREMUM:
        return full
    better = reestimate(full.target, restricted.theta)
    warn(
        f"The likelihood under the null is higher than this fit's by {restricted.llf - full.llf:.3g}, so this fit is "
        "at a local maximum. The test uses the better one. Fit again with initvals= near the null."
    )
    return better if better.value > full.value else full


def null_values(target: Target, null: Any) -> np.ndarray:
    """The value that the null gives each parameter that is free in the fit, and NaN elsewhere."""
    if not isinstance(null, Mapping) or not null:
        raise ModelError(f"null must give parameters their values, as in {{'beta[x]': 0}}, but it is {null!r}.")
    values = target.checked(null, "the null")
    conflicts = target.problem.layout.names(np.abs(values - target.fixed_values) > 0)
    if conflicts:
        raise ModelError(f"The null is not nested in the fit, which has {conflicts[0]!r} fixed at another value.")
    values = np.where(target.free, values, np.nan)
    if np.isnan(values).all():
        raise ModelError("The null names only parameters that the fit has fixed already, so there is nothing to test.")
    return values


def _interior_values(target: Target, null: Any, test: str) -> np.ndarray:
    """`null_values`, for a test that is not valid on a bound."""
    values = null_values(target, null)
    on_bound = _on_bound(target, values)
    if on_bound.any():
        raise ModelError(
            f"The null puts {listing(target.problem.layout.names(on_bound))} on the edge of the parameter space, where "
            f"{test} is not chi-squared. Use lr_test, which allows for that."
        )
    return values


def _on_bound(target: Target, values: np.ndarray) -> np.ndarray:
    return (values == target.density.bounds.lower) | (values == target.density.bounds.upper)


def _under(fitted: Estimate, values: np.ndarray) -> Estimate:
    """The maximum with the parameters fixed whose `values` are not NaN."""
    return reestimate(fitted.target.restricted(values), warm_start(fitted))


def _limit_under(fitted: Estimate, values: np.ndarray) -> Estimate:
    """`_under`, also where the formula breaks down at the null and the likelihood does not."""
    shift = around_singularity(fitted, values)
    if shift is None:
        return _under(fitted, values)
    below, above = _under(fitted, values - shift), _under(fitted, values + shift)
    return replace(below, value=(below.value + above.value) / 2)


def _unidentified(fitted: Estimate) -> set[str]:
    """The labels of the unidentified parameters. Two models may have one parameter at different positions."""
    return set(fitted.target.problem.layout.names(fitted.diagnosis.unidentified))


def _bounds_reached(full: Estimate, null: Estimate) -> np.ndarray:
    """Which parameters a separately declared null holds on a bound, as a Poisson does a dispersion.

    A parameter that the null lacks is on a bound if the full model, fixed there, has the null's log-likelihood.
    """
    target = full.target
    labels, null_labels = target.problem.layout.labels, null.target.problem.layout.labels
    if labels == null_labels:
        return target.free & _on_bound(target, null.target.fixed_values)
    bounds = target.density.bounds
    extra = target.free & ~np.isin(labels, null_labels)
    zero_inside = (bounds.lower < 0) & (bounds.upper > 0)
    others = np.full(len(labels), np.nan)
    # Unbounded parameters that the null has just as many of, under other names, are the same ones in another coding.
    unbounded_in_null = null.target.free & null.target.density.bounds.unbounded
    recoded = bounds.unbounded & ((target.free & bounds.unbounded).sum() == unbounded_in_null.sum())
    if full.n_params - null.n_params > 1:
        others[extra & zero_inside & ~recoded] = 0.0  # the other restrictions are taken to be the usual one
    found = np.zeros(len(labels), bool)
    candidates = [
        (rank, position, edge)
        for position in np.flatnonzero(extra & ~zero_inside)
        for rank, edge in enumerate(_edges(bounds.lower[position], bounds.upper[position], full.theta[position]))
    ]
    # Each parameter's likeliest edge comes first, since a fit at an infinite one can be long.
    for _, position, edge in sorted(candidates):
        if found[position] or found.sum() == full.n_params - null.n_params:
            continue
        values = others.copy()
        values[position] = edge
        try:
            llf = estimate(target.restricted(values), None, SearchSettings(restarts=False)).llf
        except ModelError:  # the data are impossible on that bound
            continue
        found[position] = abs(llf - null.llf) < SAME_ROUGH_SUPREMUM
    return found


def _edges(lower: float, upper: float, value: float) -> list[float]:
    """The ends of a range that has a finite one. Points far beyond the estimate `value` stand in for infinity."""
    finite = [bound for bound in (lower, upper) if math.isfinite(bound)]
    if len(finite) == 2 or value == finite[0]:
        return finite
    return [*finite, *(finite[0] + multiple * (value - finite[0]) for multiple in NEARLY_INFINITE)]


def _restrictions(fitted: Estimate, null: Any) -> tuple[list[EstimatedQuantities], np.ndarray]:
    """The quantities that a null restricts, and how far each estimate is from its value under the null."""
    target = fitted.target
    layout = target.problem.layout
    if not isinstance(null, Mapping):
        blocks = estimated(quantities(target, null), fitted)
        return blocks, np.concatenate([block.values for block in blocks])
    null = by_name(null, "The null")
    named = {key: value for key, value in null.items() if key in layout.columns or key in layout.labels}
    if any(isinstance(value, str) for value in named.values()):
        raise ModelError("The null gives a parameter text for its value. To test a = b, pass the expression 'a - b'.")
    if any(isinstance(value, Variable | str) for value in null.values()):  # the keys are only titles
        return _restrictions(fitted, list(null.values()))
    blocks, gaps = [], []
    if named or not null:
        values = _interior_values(target, named, "wald_test")
        tested = np.flatnonzero(~np.isnan(values))
        blocks.append(Quantities(layout.names(tested), Parameters(tested)).at(fitted))
        gaps.append(blocks[-1].values - values[tested])
    for text in (key for key in null if key not in named):
        [block] = estimated(quantities(target, text), fitted)
        value = Layout({text: block.values.shape}, {}, {}).assign({text: null[text]}, "the null")
        if ((value <= block.span[0]) | (value >= block.span[1])).any():
            raise ModelError(f"The null puts {text!r} on or past the edge of its range, where wald_test is not valid.")
        blocks.append(block)
        gaps.append(block.values - value)
    return blocks, np.concatenate(gaps)


def _whitening_basis(target: Target, theta: np.ndarray) -> np.ndarray:
    """A matrix B (p, n_params) of free directions along which the information at `theta` is the identity."""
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
    return jacobian @ np.linalg.solve(factor.T @ jacobian[free], np.eye(len(free)))
