"""The tangent exponential model of a fit, which r* limits rest on, and the conditions for it to exist.

Its canonical parameter is the derivative of the log-likelihood in the data, along directions V in which the parameters
move them: phi(theta) = sum_i V_i d l_i(theta) / d y_i. For every kind of response that is a weighted sum of the log
density at a few values of each y_i, which is a `Stencil`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from mapfit.compat.pymc import is_series
from mapfit.errors import ModelError, listing, warn
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.leverage import leverages
from mapfit.hessian.protocols import TwiceDifferentiable, VectorFunction
from mapfit.inference.intervals import quantities_table
from mapfit.inference.profile import Profiler
from mapfit.inference.profile_path import HigherMaximum, NotReached
from mapfit.inference.quantities import EstimatedQuantities
from mapfit.inference.rstar import CanonicalParameter, ModifiedRoot
from mapfit.inference.wald import critical_value
from mapfit.model.responses import Response, responses_of
from mapfit.model.usage import sources
from mapfit.numerics.differences import first_derivative
from mapfit.numerics.threads import blas_for
from mapfit.predict.distribution import CannotDraw, distribution_of
from mapfit.predict.observed_rows import ObservedRows, observed_rows
from mapfit.predict.predictive import FIXED_SEED, MOST_COUNTS, TOTAL_PROBABILITY_ERROR
from mapfit.predict.quadrature import quadrature_rule
from mapfit.target import Target

# The step in a response, as a share of its nearer tail's probability over its density. That length is short near an end
# of the support. A central difference then has eight digits, and twelve that vary smoothly with the parameters.
RESPONSE_STEP = 1e-4
# With less probability than this above a response, its CDF has lost half its digits, and the upper tail is used.
FAR_TAIL = 1e-8
# In standard errors. A five-point difference over this has about twelve digits.
PARAMETER_STEP = 1e-3
# A score that is this near a multiple of y - mean, as a share of the largest score, is one but for rounding.
LINEAR_SCORE = 1e-7
# A count that is less likely than this adds nothing to an expectation.
NEGLIGIBLE_PROBABILITY = 1e-8
# Nor do the counts beyond some, if they have less probability than this in all.
UNCOUNTED = 1e-7
# To evaluate so many probabilities costs less than a trace for one data set's own choice of them.
FEW_PROBABILITIES = 6000
# A sum over every count or node of every row keeps a weight for each parameter. This many take 400 MB.
MOST_WEIGHTS = 5 * 10**7
# Each level has four times the counts of the last, or twice the nodes.
MOST_LEVELS = 6
# The first draws bring the sums of the leverages' cubes and squares, for each draw, below these. That is often enough.
CUBED_LEVERAGES, SQUARED_LEVERAGES = 2e-3, 0.03
# The standard deviation that draws may leave in r*. It changes the probability beyond a 95% limit by 0.0003.
DRAWS_ERROR = 5e-3
# Beyond so many draws it costs little more to sum or integrate over each response, or to difference its CDF.
DRAWS_FOR_A_SUM, DRAWS_FOR_DIFFERENCES = 16, 4
# In whitened coordinates d phi / d theta is near the identity. With this condition number it has lost a direction.
SINGULAR = 1e8

# The logs (n,) of the probabilities below and above each response, and its directions V (n, k).
type _Tails = tuple[np.ndarray, np.ndarray, np.ndarray]

# Tracing the stencils costs more than a limit does, and they serve every quantity of a fit.
_canonical_parameters: WeakKeyDictionary[Estimate, CanonicalParameter] = WeakKeyDictionary()


def _refusal(reason: str, remedy: str = "Use method='profile' or method='bootstrap'.") -> ModelError:
    return ModelError(f"There are no r* limits, because {reason}. {remedy}")


def check_model(target: Target) -> None:
    """Raise a ModelError with the reason, unless the target is a likelihood of independent, fully observed values."""
    problem = target.problem
    problem.refuse_sampling_weights("r*")
    if target.integrated.any():
        raise _refusal("REML is not the full likelihood", "Fit without reml=True, or use its Wald limits.")
    if problem.random:
        raise _refusal(f"the random effects {listing(problem.random)} make the rows dependent")
    if problem.summed:
        raise _refusal(f"the discrete {listing(problem.summed)} is summed out, so a row has no distribution of its own")
    if target.estimator == "MAP":
        raise _refusal(f"priors or penalties ({listing(target.prior_names)}) make this a MAP", "Fit with priors=False.")
    for term in problem.structure.terms:
        if term.kind == "potential" and term.name not in problem.penalties:
            raise _refusal(f"the Potential {term.name!r} does not say how its data are distributed")
    observed = sources(list(problem.structure.responses.values())) & problem.data.keys()
    for response in responses_of(problem, "r*"):
        name, distribution = response.name, distribution_of(response)
        layer = distribution
        while layer.wrapper is not None:
            if layer.is_censored:
                raise _refusal(f"{name!r} is censored, and a censored row cannot move with the parameters")
            layer = layer.inner
        if distribution.ndim_supp or is_series(distribution.declared):
            raise _refusal(f"{name!r} is multivariate or a series, so its values are dependent")
        if distribution.logp is None:
            raise _refusal(f"{name!r} has no density for one value at a time")
        if observed & distribution.once("sources", partial(sources, [distribution.logp])):
            raise _refusal(f"the distribution of {name!r} is dependent on observed responses")


def check_fit(fitted: Estimate) -> None:
    """As `check_model`, and the estimate must be a regular maximum that trusts its likelihood."""
    check_model(fitted.target)
    if fitted.cov_type != "observed":
        raise _refusal(
            f"r* trusts the likelihood, and this fit's {fitted.cov_type} standard errors do not",
            "Use Wald limits or the bootstrap, or fit with the default errors.",
        )
    for finding in fitted.findings:
        if finding.kind != "improper_posterior":
            raise _refusal(f"they need one regular maximum, and this fit has the finding {finding.kind!r}")


@dataclass(frozen=True, eq=False)
class Stencil:
    """One response's part of phi: ``weights.T @ (logp.values(theta) - origin)``, for m values and `weights` (m, k)."""

    logp: VectorFunction
    origin: np.ndarray  # the values at the estimate
    weights: np.ndarray

    @property
    def is_finite(self) -> bool:
        """Whether every value has a log density and a direction."""
        return bool(np.isfinite(self.weights).all() and np.isfinite(self.origin).all())


def _between(observed: ObservedRows, ends: np.ndarray, directions: np.ndarray) -> Stencil:
    """The slope of the log density between two `ends` (2, n), along `directions` (n, k)."""
    logp = observed.function(observed.predictive.distribution.logp, ends)
    weights = directions * (observed.copies / (ends[1] - ends[0]))[:, None]
    return Stencil(logp, logp.values(observed.predictive.fitted.theta), np.vstack([-weights, weights]))


def _tail_slopes(tail: VectorFunction, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The Jacobian (n, k) of a log CDF. One that scales an infinite truncation limit has only differences."""
    slopes = tail.jacobian(theta, basis)
    if np.isfinite(slopes).all():
        return slopes

    def differenced(direction: np.ndarray) -> np.ndarray:
        return first_derivative(lambda step: tail.values(theta + step * direction), PARAMETER_STEP)

    return np.where(np.isfinite(slopes), slopes, np.column_stack([differenced(direction) for direction in basis.T]))


def _continuous(observed: ObservedRows, theta: np.ndarray, basis: np.ndarray) -> Stencil:
    """`_by_quantile`, unless a few draws do as well and the CDF must be integrated or differenced."""
    graph = observed.predictive.distribution.logcdf
    if graph is None:
        drawn = _by_draws(observed, theta, basis, DRAWS_FOR_A_SUM)
        return drawn or _by_quantile(observed, _integrated_tails(observed, theta, basis))
    logcdf = observed.function(graph, observed.y[None])
    drawn = _by_draws(observed, theta, basis, DRAWS_FOR_DIFFERENCES) if logcdf.is_differenced(theta) else None
    return drawn or _by_quantile(observed, _declared_tails(observed, logcdf, theta, basis))


def _by_quantile(observed: ObservedRows, tails: _Tails) -> Stencil:
    """For a continuous response V = -(dF / d theta) / f: how y moves if its CDF F stays (Fraser, Reid and Wu 1999)."""
    y, logp = observed.y, observed.logp
    below, above, directions = tails
    step = np.maximum(RESPONSE_STEP * np.exp(np.minimum(below, above) - logp), np.spacing(np.abs(y)))
    # A value at the very start of the support, as a waiting time of 0 is, stays there.
    moves = ~np.isneginf(below)
    return _between(observed.only(moves), np.stack([y - step, y + step])[:, moves], directions[moves])


def _declared_tails(observed: ObservedRows, logcdf: VectorFunction, theta: np.ndarray, basis: np.ndarray) -> _Tails:
    """From the distribution's own CDF."""
    distribution, y, logp = observed.predictive.distribution, observed.y, observed.logp
    below = logcdf.values(theta)
    above = np.log(-np.expm1(below))
    directions = -np.exp(below - logp)[:, None] * _tail_slopes(logcdf, theta, basis)
    far = ~(above > math.log(FAR_TAIL))
    if far.any() and distribution.logccdf is not None:
        logccdf = observed.only(far).function(distribution.logccdf, y[None, far])
        above[far] = logccdf.values(theta)
        directions[far] = np.exp(above - logp)[far, None] * _tail_slopes(logccdf, theta, basis)
    return below, above, directions


def _integrated_tails(observed: ObservedRows, theta: np.ndarray, basis: np.ndarray) -> _Tails:
    """From the density alone: dF / d theta is the integral of f times the score below y, or minus that above it."""
    values, probabilities = _outcomes(observed, basis, observed.filled.reshape(observed.predictive.shape))
    is_below = values < observed.y
    below, above = (probabilities * is_below).sum(axis=0), (probabilities * ~is_below).sum(axis=0)
    signed = np.where(below < above, -probabilities * is_below, probabilities * ~is_below)[..., None]
    scores = observed.function(observed.predictive.distribution.logp, values).jacobian(theta, basis)
    directions = np.where(signed == 0, 0.0, signed * scores.reshape(*values.shape, -1)).sum(axis=0)
    below[np.minimum(below, above) == 0] = np.nan  # the rule does not reach past y
    return np.log(below), np.log(above), directions / np.exp(observed.logp)[:, None]


def _outcomes(
    observed: ObservedRows, basis: np.ndarray, through: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Values (count, n) of the response and their probabilities, which add up to 1. See `quadrature_rule`."""
    name, rule = observed.predictive.distribution.name, quadrature_rule(observed.predictive, through)
    for level in range(MOST_LEVELS):
        values, shares, size = [], [], 0
        for nodes, widths in replace(rule, level=level).chunks():
            size += nodes.size * basis.shape[1]
            if size > MOST_WEIGHTS:
                raise _refusal(f"{name!r} has too many rows and possible values to sum over")
            values.append(nodes.reshape(len(nodes), -1)[:, observed.elements])
            shares.append(widths.reshape(len(nodes), -1)[:, observed.elements] * np.exp(observed.logp_at(values[-1])))
        probabilities = np.vstack(shares)
        if np.abs(probabilities.sum(axis=0) - 1).max() < TOTAL_PROBABILITY_ERROR:
            return np.vstack(values), probabilities
    raise _refusal(f"the probabilities of {name!r} do not add up to 1, as when a density lacks its constant")


def _first_counts(observed: ObservedRows, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The counts (count,) from 0 that hold all the probabilities (count, n), or None if that takes too many."""
    chunks: list[np.ndarray] = []
    start, stop = 0, 2 ** int(observed.y.max()).bit_length()  # so that like data sets share a trace
    while stop <= MOST_COUNTS and stop * len(observed.filled) * basis.shape[1] <= MOST_WEIGHTS:
        chunks.append(np.exp(observed.logp_at(np.arange(start, stop))))
        if np.abs(sum(chunk.sum(axis=0) for chunk in chunks) - 1).max() < UNCOUNTED:
            return np.arange(stop), np.vstack(chunks)
        start, stop = stop, 2 * stop
    return None


def _by_mean(observed: ObservedRows, theta: np.ndarray, basis: np.ndarray) -> Stencil | None:
    """For a count V = d E[y] / d theta (Davison, Fraser and Reid 2006, JRSS B 68). None unless y is sufficient.

    It is if its score is a multiple of y - E[y], as in an exponential family. The slope in y is then a difference.
    """
    distribution, y = observed.predictive.distribution, observed.y
    if distribution.mean is None:
        return None
    ends = np.stack([y, np.where(y > y.min(), y - 1, y + 1)])
    mean = observed.function(distribution.mean)
    stencil = _between(observed, ends, mean.jacobian(theta, basis))
    if not np.isfinite(stencil.origin).all():
        return None
    scores = stencil.logp.jacobian(theta, basis @ _mixed_direction(basis)[:, None]).reshape(ends.shape)
    gap = scores[0] - (scores[1] - scores[0]) / (ends[1] - ends[0]) * (y - mean.values(theta))
    return stencil if np.abs(gap).max() <= LINEAR_SCORE * np.abs(scores).max() else None


def _by_probabilities(observed: ObservedRows, theta: np.ndarray, basis: np.ndarray) -> Stencil:
    """For any other discrete response, the same for the indicators of its values c, whose means are P(y = c):

        phi(theta) = sum_i sum_c (d P(y_i = c) / d theta at the estimate) log P(y_i = c; theta)

    So a dispersion or a cut point has a direction too, though it may not move the mean of y.
    """
    distribution = observed.predictive.distribution
    counts, probabilities = _first_counts(observed, basis) or _outcomes(observed, basis)
    likely = probabilities > NEGLIGIBLE_PROBABILITY
    if likely.size <= FEW_PROBABILITIES:
        # The log of a negligible probability may underflow elsewhere, so the observed value stands in, with no weight.
        logp = observed.function(distribution.logp, np.where(likely, counts.reshape(len(counts), -1), observed.y))
        shares = (probabilities * likely * observed.copies).ravel()
    else:
        shape = (distribution.value.shape[0], *distribution.size)
        graph = distribution.once("logp of each", lambda: pt.broadcast_to(distribution.logp, shape))
        logp = observed.function(graph, counts, likely)
        shares = (probabilities * observed.copies)[likely]
    return Stencil(logp, logp.values(theta), shares[:, None] * logp.jacobian(theta, basis))


def _by_draws(observed: ObservedRows, theta: np.ndarray, basis: np.ndarray, most: int) -> Stencil | None:
    """phi(theta) = sum_i Cov(score_i at the estimate, l_i(theta)), over a few draws of each response.

    For a count that is what `_by_probabilities` sums. For a continuous response it agrees with `_by_quantile` to the
    order of the leverages h (Skovgaard 1996, Bernoulli 2). With m draws the variance of r* is of the order of
    sum h^3 / (m - 1), and that of phi's Jacobian sum h^2 / (m - 1). That gives the first m, and the draws then show
    their own error. None if either calls for more than `most` draws.
    """
    leverage, copies = leverages(observed.own_term, theta, basis), observed.copies
    # A rare value that was seen in a row with few copies may be drawn in one with many.
    squared_copies = copies * np.maximum(copies, copies**2 @ leverage / (copies @ leverage))
    needed = max(squared_copies @ leverage**3 / CUBED_LEVERAGES, squared_copies @ leverage**2 / SQUARED_LEVERAGES)
    while needed + 1 <= most:
        count = 2 ** math.ceil(math.log2(needed + 1))  # so that like data sets share a trace
        try:
            draws = observed.predictive.draws(count, np.random.default_rng(FIXED_SEED))
        except CannotDraw:
            return None
        values = draws.reshape(count, -1)[:, observed.elements]
        logp = observed.function(observed.predictive.distribution.logp, values)
        scores = logp.jacobian(theta, basis).reshape(*values.shape, -1)
        weights = (scores - scores.mean(axis=0)) * (observed.copies / (count - 1))[:, None]
        stencil = Stencil(logp, logp.values(theta), weights.reshape(values.size, -1))
        if not stencil.is_finite:  # a draw may round to an end of the support
            return None
        variance = _variance_of_draws(stencil, scores, theta, basis)
        if variance <= DRAWS_ERROR**2:
            return stencil
        needed = (count - 1) * variance / DRAWS_ERROR**2
    return None


def _variance_of_draws(stencil: Stencil, scores: np.ndarray, theta: np.ndarray, basis: np.ndarray) -> float:
    """About the variance that draws with these `scores` (count, n, k) leave in r*, for any one quantity.

    phi's Jacobian is the regression of the scores at theta on those at the estimate, and r* has its log determinant
    over r. This is the sandwich variance of that. It is zero in an exponential family, where no residuals are left.
    """
    weights, flat = stencil.weights, scores.reshape(stencil.weights.shape)
    moved = stencil.logp.jacobian(theta + PARAMETER_STEP * basis @ _mixed_direction(basis), basis)
    slopes = (moved - flat) / PARAMETER_STEP
    residuals = slopes - flat @ (np.linalg.pinv(weights.T @ flat) @ (weights.T @ slopes))
    by_row = np.einsum("mk,mk->m", weights, residuals).reshape(len(scores), -1).sum(axis=0)
    return float(by_row @ by_row)


def _mixed_direction(basis: np.ndarray) -> np.ndarray:
    """Whitened coordinates (k,) that move every parameter, of which no two are alike."""
    return np.cos(np.arange(basis.shape[1]))


def _stencil(fitted: Estimate, response: Response, basis: np.ndarray) -> Stencil:
    observed, theta = observed_rows(fitted, response, basis), fitted.theta
    if observed.predictive.discrete:
        stencil = _by_mean(observed, theta, basis) or _by_draws(observed, theta, basis, DRAWS_FOR_A_SUM)
        stencil = stencil or _by_probabilities(observed, theta, basis)
    else:
        stencil = _continuous(observed, theta, basis)
    if not stencil.is_finite:
        raise _refusal(
            f"the density of {response.name!r} is not smooth at every observed value: one has a probability of its "
            "own, or lies on an edge of the support or too far out in a tail"
        )
    return stencil


def canonical_parameter(fitted: Estimate, basis: np.ndarray) -> CanonicalParameter:
    """phi, made zero at the estimate and with the Jacobian I there along `basis` (p, k), which changes no limit."""
    stencils = [_stencil(fitted, response, basis) for response in responses_of(fitted.target.problem, "r*")]

    def unscaled(theta: np.ndarray, along: np.ndarray) -> np.ndarray:
        """The change in phi, and then the columns of its Jacobian: (k, 1 + k)."""
        total = np.zeros((along.shape[1], 1 + along.shape[1]))
        for stencil in stencils:
            total[:, 0] += (stencil.logp.values(theta) - stencil.origin) @ stencil.weights
            for rows, block in stencil.logp.jacobian_blocks(theta, along):
                total[:, 1:] += stencil.weights[rows].T @ block
        return total

    jacobian = unscaled(fitted.theta, basis)[:, 1:]
    if not np.isfinite(jacobian).all() or np.linalg.cond(jacobian) > SINGULAR:
        raise _refusal("some parameter does not move the responses smoothly")
    inverse = np.linalg.inv(jacobian)

    def canonical(theta: np.ndarray, along: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = inverse @ unscaled(theta, along)
        return scaled[:, 0], scaled[:, 1:]

    return canonical


@np.errstate(all="ignore")
def rstar_table(
    blocks: Sequence[EstimatedQuantities], alpha: float, advance: Callable[[], None] | None = None
) -> pd.DataFrame:
    """The table of estimates with r* limits of level ``1 - alpha``. `advance` is called after each quantity.

    A limit that was not reached is NaN, with a warning. A fit that the theory does not cover is refused.
    """
    fitted, z = blocks[0].estimate, critical_value(alpha)
    if fitted not in _canonical_parameters:
        check_fit(fitted)
    # The only finding left is an improper posterior, which is no matter here.
    profiler = Profiler(replace(fitted, findings=()) if fitted.findings else fitted)
    maximum = profiler.regular
    if maximum is None:
        raise _refusal("they need a regular maximum in at least one free parameter")
    limits = []
    with blas_for(len(maximum.x)):
        if fitted not in _canonical_parameters:
            basis = maximum.objective.transform.jvp(maximum.x, maximum.cov_factor)
            _canonical_parameters[fitted] = canonical_parameter(fitted, basis)
        for block in blocks:
            for element in range(len(block.labels)):
                limits.append(_limits(profiler, _canonical_parameters[fitted], block, element, z))
                if advance:
                    advance()
    std_errors = np.concatenate([block.std_errors for block in blocks])
    return quantities_table(blocks, std_errors, alpha, np.reshape(limits, (-1, 2)))


def _limits(
    profiler: Profiler, canonical: CanonicalParameter, block: EstimatedQuantities, element: int, z: float
) -> list[float]:
    """The lower and the upper limit of one element of a block."""
    assert isinstance(block.function, TwiceDifferentiable), "a model with latent variables has been refused"
    assert profiler.regular is not None, "so has an irregular maximum"
    function = block.function.select(np.array([element]))
    if profiler.is_constant(function):
        return [profiler.limit(block, element, root) for root in (-z, z)]
    lower, upper = (float(bound[element]) for bound in block.span)
    new_path = partial(profiler.path, function, lower, upper)
    modified = ModifiedRoot(profiler.regular, canonical, function, (lower, upper), new_path)
    try:
        return [_limit_or_nan(modified, root, block.labels[element]) for root in (-z, z)]
    except HigherMaximum as higher:
        where = block.estimate.target.problem.layout.describe(higher.theta)
        raise _refusal(
            f"the likelihood is higher than this fit's at {where}",
            "Fit again with those values as initvals=, or use method='profile'.",
        ) from None


def _limit_or_nan(modified: ModifiedRoot, z: float, label: str) -> float:
    try:
        return modified.limit(z)
    except NotReached as reason:
        side = "upper" if z > 0 else "lower"
        warn(f"The {side} r* limit of {label} is NaN: {reason}. Use method='profile'.")
        return math.nan
