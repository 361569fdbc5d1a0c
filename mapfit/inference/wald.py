"""The delta method, Wald's limits, and the table that every set of estimates is shown in."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
from scipy import sparse, special

from mapfit.errors import ModelError, check_alpha
from mapfit.estimate.diagnosis import moving_along
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.protocols import VectorFunction
from mapfit.hessian.rows import BLOCK_ROWS
from mapfit.hessian.transforms import ElementwiseTransform
from mapfit.model.layout import index_of
from mapfit.numerics.latent_error import LatentError, joint_factor
from mapfit.numerics.threads import map_blocks
from mapfit.numerics.tolerances import RELATIVE_ROUNDING
from mapfit.target import Target

COLUMNS = pd.Index(["estimate", "std_error", "z", "p_value", "lower", "upper"])
# The shares of the way back to zero at which a diverging parameter is probed: halfway, and nearly all of it.
SHARES_BACK = (0.5, 0.99)
# A value that moves by less than this share of its standard error, plus rounding, is constant.
NEGLIGIBLE_MOVE = 0.01
# A variance that lacks less than this share is as good as whole: its standard error is short by 0.05%.
NEGLIGIBLE_VARIANCE = 1e-3


def critical_values(alpha: float, df: np.ndarray | None) -> np.ndarray | float:
    """Student's quantiles for two-sided intervals with `df` (m,) degrees of freedom, or with None `critical_value`."""
    z = critical_value(alpha)
    return z if df is None else np.where(df == np.inf, z, -special.stdtrit(df, alpha / 2))


def critical_value(alpha: float) -> float:
    """The normal quantile z for a two-sided interval of level ``1 - alpha``: P(|Z| > z) = alpha."""
    check_alpha(alpha)
    return -float(special.ndtri(alpha / 2))


@np.errstate(all="ignore")
def delta_method(fitted: Estimate, function: VectorFunction, *, jointly: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The m values of a function g at the estimate, and a factor F of their covariance, of shape (m, k).

    With V = L L' the covariance of the parameters and G the Jacobian of g at the estimate,

        Var g = G V G' = F F',    F = G L,    std_error[i] = |F[i]|

    (van der Vaart 1998, Asymptotic Statistics, chapter 3). A value that changes along a doubtful direction, or
    along one that a sandwich has not measured, has no standard error, and its row of F is NaN. If g depends on random
    effects, F has one more column: each value's standard error given the parameters, which makes the variances right
    but not the covariances. For those, use `joint_cov_factor` or `combined_cov_factor`. Unless they are wanted
    `jointly`, one column of lengths stands for the k, which saves their memory.
    """
    function.distrust_wrong_rules(fitted.theta, fitted.cov_factor)
    if jointly:
        values = function.values(fitted.theta)
        cov_factor = function.jacobian(fitted.theta, fitted.cov_factor)
    else:
        values, norms = function.values_and_norms(fitted.theta, fitted.cov_factor)
        cov_factor = norms[:, None]
    if fitted.diagnosis.rays:
        doubtful = _moves_along_rays(fitted, function, values, np.linalg.norm(cov_factor, axis=1))
    else:
        doubtful = np.full(len(values), not fitted.converged)
    doubtful |= np.isnan(values)
    if fitted.unmeasured is not None:
        doubtful |= rests_on_unmeasured(cov_factor, function.jacobian(fitted.theta, fitted.unmeasured))
    if function.depends_on_latents:
        cov_factor = np.column_stack([cov_factor, function.conditional_std_errors(fitted.theta)])
    if not cov_factor.shape[1]:
        # With no well-determined direction the factor has no column, and needs one to hold its NaN.
        cov_factor = np.zeros((len(values), 1))
    if doubtful.any():
        cov_factor = np.where(doubtful[:, None], np.nan, cov_factor)
    return values, cov_factor


def joint_cov_factor(fitted: Estimate, parts: Sequence[tuple[VectorFunction, np.ndarray]]) -> np.ndarray:
    """A factor of the covariance of all the values of several functions, each given with its F by `delta_method`."""
    if sum(len(cov_factor) for _, cov_factor in parts) == 1:
        return np.vstack([cov_factor for _, cov_factor in parts])
    through_parameters = np.vstack([cov_factor[:, : fitted.cov_factor.shape[1]] for _, cov_factor in parts])
    errors = [function.latent_error(fitted.theta) for function, _ in parts]
    if any(function.depends_on_latents and error is None for (function, _), error in zip(parts, errors, strict=True)):
        raise ModelError(
            "Quantities that depend on summed discrete variables have no joint covariance. Take each alone."
        )
    has_error = np.repeat([error is not None for error in errors], [len(cov_factor) for _, cov_factor in parts])
    if not has_error.any():
        return through_parameters
    factor = joint_factor([error for error in errors if error is not None])
    through_latents = np.zeros((len(has_error), factor.shape[1]))
    through_latents[has_error] = factor
    return np.hstack([through_parameters, through_latents])


def combined_cov_factor(
    fitted: Estimate, parts: Sequence[tuple[sparse.sparray, VectorFunction, np.ndarray]]
) -> np.ndarray:
    """`delta_method`'s F for the r values sum_j A_j g_j. Each part has the weights A_j (r, m_j), g_j and its own F."""
    cov_factor = reduce(np.add, [weights @ own for weights, _, own in parts])
    errors = [(weights, function.latent_error(fitted.theta)) for weights, function, _ in parts]
    combined = [error.combined(weights) for weights, error in errors if error is not None]
    if combined:
        cov_factor[:, -1] = np.where(
            np.isnan(cov_factor[:, -1]), np.nan, reduce(LatentError.plus, combined).std_errors()
        )
    return cov_factor


def rests_on_unmeasured(cov_factor: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Which of m values lack part of their variance, given its factor (m, k) and G D (m, r). D is `unmeasured`."""
    return (changes**2).sum(axis=1) > NEGLIGIBLE_VARIANCE * (cov_factor**2).sum(axis=1)


def with_unmeasured_columns(fitted: Estimate) -> Estimate:
    """The estimate with the factor [L, D], for a caller that adds up rows of F before it asks for `std_errors_of_sums`.

    What rests on an unmeasured direction may cancel in such a sum, as a group's level does in a slope.
    """
    if fitted.unmeasured is None:
        return fitted
    return replace(fitted, cov_factor=np.hstack([fitted.cov_factor, fitted.unmeasured]), unmeasured=None)


def std_errors_of_sums(fitted: Estimate, cov_factor: np.ndarray) -> np.ndarray:
    """The standard errors (m,) for a factor that came from ``with_unmeasured_columns(fitted)``."""
    if fitted.unmeasured is None:
        return np.linalg.norm(cov_factor, axis=1)
    measured, changes = np.hsplit(cov_factor, [fitted.cov_factor.shape[1]])
    return np.where(rests_on_unmeasured(measured, changes), np.nan, np.linalg.norm(measured, axis=1))


def _moves_along_rays(
    fitted: Estimate, function: VectorFunction, values: np.ndarray, std_errors: np.ndarray
) -> np.ndarray:
    """Which of a function's values change along a doubtful direction."""
    moving = moving_along(fitted.diagnosis.rays, function.values, std_errors)
    if not fitted.converged:
        # Far out a probability has rounded to 0 or 1, and shows that it moves only on the way back.
        negligible = NEGLIGIBLE_MOVE * std_errors + RELATIVE_ROUNDING * np.abs(values)
        for point in _points_back(fitted):
            moving |= np.abs(function.values(point) - values) > negligible
    if (std_errors == 0).any():
        # Beside a bound the move along a ray is lost in rounding, but the derivative is not.
        doubtful = np.eye(len(fitted.theta))[:, ~fitted.has_se & fitted.target.free]
        moving |= (std_errors == 0) & function.jacobian(fitted.diagnosis.rays[0].origin, doubtful).any(axis=1)
    return moving


def _points_back(fitted: Estimate) -> list[np.ndarray]:
    """Points along each doubtful direction at which the parameters that it moves are nearer zero."""
    points = []
    for ray in fitted.diagnosis.rays:
        step = np.where(fitted.has_se, 0.0, ray.step)
        if step.any():
            lead = np.abs(step).argmax()
            points += [ray.origin - share * ray.origin[lead] / step[lead] * step for share in SHARES_BACK]
    return points


def zero_is_testable(target: Target, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Which quantities, with these ranges, have a Wald test of zero: those with zero inside it, unless for a MAP."""
    return (lower < 0) & (upper > 0) & (target.estimator != "MAP")


@np.errstate(all="ignore")
def transformed_limits(
    values: np.ndarray,
    std_errors: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    alpha: float,
    df: np.ndarray | None = None,
) -> np.ndarray:
    """Wald limits, of shape (m, 2), on the log or logit scale h of each value's range from `lower` to `upper`.

    They are ``h^-1(h(value) -+ z h'(value) std_error)``, and so stay inside the range. With `df`, z is Student's.
    """
    z = np.broadcast_to(critical_values(alpha, df), values.shape)
    limits = np.empty((2, len(values)))
    # A range that all the values share has been broadcast, and one transform then serves every whole block.
    is_shared = len(values) > BLOCK_ROWS and lower.strides == upper.strides == (0,)
    shared = ElementwiseTransform(lower[:BLOCK_ROWS], upper[:BLOCK_ROWS]) if is_shared else None

    def fill(rows: slice) -> None:
        transform = shared if shared and rows.stop <= len(values) else ElementwiseTransform(lower[rows], upper[rows])
        centre = transform.forward(values[rows])
        margin = z[rows] * std_errors[rows]
        step = margin / transform.derivative(centre)
        limits[:, rows] = transform.backward(centre - step), transform.backward(centre + step)
        # A value that has rounded to its bound has no logit, and its error is as small as that rounding.
        rounded = ~np.isfinite(centre)
        if rounded.any():
            plain = np.clip([values[rows] - margin, values[rows] + margin], lower[rows], upper[rows])
            np.copyto(limits[:, rows], plain, where=rounded)

    map_blocks(fill, [slice(start, start + BLOCK_ROWS) for start in range(0, max(len(values), 1), BLOCK_ROWS)])
    return limits.T


@np.errstate(all="ignore")
def estimates_table(
    index: Sequence[str] | pd.Index | None,
    values: np.ndarray,
    std_errors: np.ndarray,
    alpha: float,
    testable: np.ndarray | bool = True,
    limits: np.ndarray | None = None,
    df: np.ndarray | None = None,
) -> pd.DataFrame:
    """The table ``estimate, std_error, z, p_value, lower, upper``, with one row for each of m values.

    Where a value is `testable`, z = estimate / std_error and p_value = 2 Phi(-|z|). The `limits`, of shape (m, 2),
    are by default Wald's: estimate -+ critical_value(alpha) std_error. Given degrees of freedom, Student's
    distribution takes the normal's place, and they are a last column ``df``.
    """
    critical = critical_values(alpha, df)
    lower, upper = (values - critical * std_errors, values + critical * std_errors) if limits is None else limits.T
    z = p_values = np.broadcast_to(np.nan, len(values))
    if np.any(testable):
        z = np.where(testable & (std_errors > 0), values / std_errors, np.nan)
        p_values = 2 * (special.ndtr(-np.abs(z)) if df is None else special.stdtr(df, -np.abs(z)))
    columns = np.array([values, std_errors, z, p_values, lower, upper], float)
    labels = index if index is None or isinstance(index, pd.Index) else index_of(index)
    table = pd.DataFrame(columns.T, labels, COLUMNS.view(), copy=False)
    return table if df is None else table.assign(df=df)
