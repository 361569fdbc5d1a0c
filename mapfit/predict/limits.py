"""The limits for a new response that has a CDF, which allow for the error of the estimate and of any random effects."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from scipy import special

from mapfit.errors import ModelError
from mapfit.inference.wald import critical_value, delta_method
from mapfit.numerics.bisection import Elementwise, least_reaching
from mapfit.predict.population import Node, NormalPredictors, OwnEffects, has_effects
from mapfit.predict.predictive import Predictive
from mapfit.predict.quadrature import typical_values

# Beyond this many standard deviations a CDF is within rounding of 1, so its quantiles cannot be found.
DEEPEST_SCORE = 7.0
# The error of a limit's score is taken at the plain quantile, and then once more at the widened one.
WIDENINGS = 2
# The point at which the effects make a limit most extreme is sought in this many steps. Its error matters as a square.
DESIGN_STEPS = 3
# In the effects' standard deviations. A score is differenced over this.
SCORE_STEP = 1e-3
# A node with less than this share of the probability beyond a limit is left out of the search for it.
NEGLIGIBLE_WEIGHT = 1e-5
# If a group's CDF at a limit rises by this over three nodes, they are some three of the response's standard deviations
# apart. The average of the CDFs is then a staircase, whose slope is off by a fifth or more.
STEEPEST_RISE = 0.93
# Under long tails a score is far from linear in any other effects, which may therefore widen it only so many times.
MOST_WIDENING = 1.1

# log F at a stack of m values, flattened, and a factor (m, k) of its covariance.
type LogCdf = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def prediction_limits(predictive: Predictive, alpha: float, has_linear_scores: bool) -> np.ndarray | None:
    """The limits (2, *shape), or None if the estimate's error puts them deeper than a CDF can resolve.

    The normal score of a value, ndtri(F(y)), has a delta-method variance v. A new response's score under
    the estimate then has variance 1 + v, so the limits are the quantiles at Phi(-+z sqrt(1 + v)). For a normal
    regression that is the textbook interval. Unless the scores are linear in any random effects, see
    `_limit_over_effects`.
    """
    z = critical_value(alpha) * np.array([-1.0, 1.0]).reshape(2, *[1] * len(predictive.shape))
    if has_effects(predictive) and not has_linear_scores:
        with suppress(ModelError):  # the effects do not reach the rows through a few linear predictors
            effects = NormalPredictors(predictive)
            sides = [_limit_over_effects(effects, float(side)) for side in z.flat]
            return None if any(side is None for side in sides) else np.array(sides)
    return _widened(predictive, z, partial(_quantile, predictive), partial(_log_cdf, predictive))


def limits_over_nodes(effects: OwnEffects, alpha: float) -> np.ndarray | None:
    """`prediction_limits` from the CDF that is averaged over the effects' own distributions.

    It is None too if the response varies so little within a group that the nodes are too few, or if other effects are
    too uncertain.
    """
    typical = effects.typical
    nodes = [x for x in effects.nodes(effects.most_nodes) if x.weights.max() > NEGLIGIBLE_WEIGHT * alpha]
    weights = np.reshape([x.weights for x in nodes], (len(nodes), 1, *typical.shape))
    weights = weights / weights.sum(axis=0)

    def logcdf(values: np.ndarray) -> np.ndarray:
        return np.log(np.sum(weights * np.exp([x.group.logcdf(values) for x in nodes]), axis=0, where=weights > 0))

    z = critical_value(alpha) * np.array([-1.0, 1.0]).reshape(2, *[1] * len(typical.shape))
    is_limited = effects.reached.reshape(typical.shape) & effects.has_others
    deepest = np.where(is_limited, min(MOST_WIDENING * z.max(), DEEPEST_SCORE), DEEPEST_SCORE)
    limits = _widened(typical, z, partial(_searched_quantile, typical, logcdf), partial(_mixed_log_cdf, nodes), deepest)
    if limits is None:
        return None
    levels = np.sort(np.exp([x.group.logcdf(limits) for x in nodes]), axis=0)
    return None if (levels[2:] - levels[:-2] > STEEPEST_RISE).any() else limits


def _widened(
    predictive: Predictive,
    z: np.ndarray,
    quantile: Elementwise,
    log_cdf: LogCdf,
    deepest: float | np.ndarray = DEEPEST_SCORE,
) -> np.ndarray | None:
    limits = quantile(np.broadcast_to(z, (2, *predictive.shape)))
    for _ in range(WIDENINGS):
        inner = np.stack([_inner_side(predictive, limits[0], False), _inner_side(predictive, limits[1], True)])
        std_errors = _score_std_errors(*log_cdf(inner)).reshape(inner.shape)
        widened = z * np.hypot(1.0, np.nan_to_num(std_errors))
        if (np.abs(widened) > np.maximum(deepest, np.abs(z))).any():
            return None
        limits = quantile(widened)
    return np.where(np.isnan(std_errors), np.nan, limits)


def _limit_over_effects(effects: NormalPredictors, z: float) -> np.ndarray | None:
    """The limit at the normal score z, where the effects may be far too uncertain to expand about their modes.

    It is the most extreme value that the effects u, the estimate's error and the response's own score can reach
    together at the distance |z|, all in standard deviations. With g the gradient of the score in u, and v its variance
    from the estimate, that is where

        u = -z g / h,    score = z (1 + v) / h,    h^2 = 1 + v + |g|^2

    (Hasofer and Lind 1974, Journal of the Engineering Mechanics Division 100; Rackwitz and Fiessler 1978, Computers
    and Structures 9).
    """
    group = effects.typical
    shape, axes = (1, *group.shape), np.eye(len(effects.shifts))
    u = np.zeros(effects.cov_factor.shape[:2])
    limit = furthest = _quantile(group, np.full(shape, z))
    for _ in range(DESIGN_STEPS):
        inner = _inner_side(group, limit, z > 0)
        level = special.ndtri_exp(group.logcdf(inner))
        if group.discrete:  # at an end of the support, the other side of the step is the one that can move
            inner = np.where(np.isfinite(level), inner, inner + np.sign(z))
            level = special.ndtri_exp(group.logcdf(inner))
        moved = [special.ndtri_exp(effects.at(u + SCORE_STEP * axis).logcdf(inner)) for axis in axes]
        gradient = np.nan_to_num((moved - level).reshape(len(axes), -1).T / SCORE_STEP, posinf=0.0, neginf=0.0)
        std_errors = _score_std_errors(*_log_cdf(group, inner))
        own = 1 + np.nan_to_num(std_errors) ** 2
        length = np.sqrt(own + (gradient**2).sum(axis=1))
        scores = z * own / length
        if (np.abs(scores) > max(DEEPEST_SCORE, abs(z))).any():
            return None
        u = -z * gradient / length[:, None]
        group = effects.at(u)
        limit = _quantile(group, scores.reshape(shape))
        furthest = np.maximum(furthest, limit) if z > 0 else np.minimum(furthest, limit)
    return np.where(np.isnan(std_errors).reshape(shape), np.nan, furthest)[0]


def _inner_side(predictive: Predictive, limit: np.ndarray, is_upper: bool) -> np.ndarray:
    """The score of a count, or of a censoring limit, is taken at the side of its step that faces the middle."""
    if is_upper:
        limit = predictive.just_below(limit)
    return np.where(np.isfinite(limit), limit, 0.0)


def _log_cdf(predictive: Predictive, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distribution = predictive.distribution
    return delta_method(predictive.fitted, predictive.function(distribution.logcdf, distribution.stack(values)))


def _mixed_log_cdf(nodes: list[Node], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of F = sum w F_j, in which dF = sum w F_j (dlog F_j + dlog w) less F sum w dlog w, for the weights left out."""
    total = changes = weight = scores = np.zeros(())
    for node in nodes:
        log_cdf, cov_factor = _log_cdf(node.group, values)
        own, own_scores = np.tile(node.weights, len(values)), np.zeros_like(cov_factor)
        own_scores[:, : node.scores.shape[1]] = np.tile(node.scores, (len(values), 1))
        part = np.where(own > 0, own * np.exp(log_cdf), 0.0)
        total, weight = total + part, weight + own
        changes = changes + np.where(part[:, None] > 0, part[:, None] * (cov_factor + own_scores), 0.0)
        scores = scores + own[:, None] * own_scores
    return np.log(total / weight), changes / total[:, None] - scores / weight[:, None]


def _score_std_errors(log_cdf: np.ndarray, cov_factor: np.ndarray) -> np.ndarray:
    """The standard error of the score s = ndtri(F), from the result of a `LogCdf`: se(log F) F / phi(s)."""
    scores = special.ndtri_exp(log_cdf)
    std_errors = np.linalg.norm(cov_factor, axis=1) * np.exp(log_cdf + scores**2 / 2) * np.sqrt(2 * np.pi)
    return np.where(np.isfinite(scores), std_errors, 0.0)


def _quantile(predictive: Predictive, scores: np.ndarray) -> np.ndarray:
    """The least value whose CDF reaches the normal's at each score."""
    distribution = predictive.distribution
    if not predictive.discrete and not distribution.is_censored and distribution.icdf is not None:
        quantiles = distribution.evaluate(distribution.icdf, predictive.inputs, special.ndtr(scores))
        return np.broadcast_to(quantiles, scores.shape)
    return _searched_quantile(predictive, predictive.logcdf, scores)


def _searched_quantile(predictive: Predictive, logcdf: Elementwise, scores: np.ndarray) -> np.ndarray:
    """`_quantile` for any CDF, by a search that starts among the response's typical values."""
    (low, middle, _), scale = typical_values(predictive)
    start = np.broadcast_to(np.where(np.isfinite(middle), middle, np.nan_to_num(low, posinf=1.0)), scores.shape)
    scale = np.where(np.isfinite(scale), scale, np.abs(start))
    found = least_reaching(logcdf, special.log_ndtr(scores), start, scale, predictive.discrete)
    return np.where(np.isnan(middle), np.nan, found)
