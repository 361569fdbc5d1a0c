"""How much of a search normal vectors need, from how nearly they fit as well as the saturated model.

Let S be the covariance of the residuals when every response is regressed on all the predictors. The log likelihood is
concave in the means and the covariance K together wherever 2 S - K is positive definite (Zwiernik, Uhler and Richards
2017, JRSS B 79, 1269-1292, for given means). Elsewhere inv(K) S has an eigenvalue below 1/2, so that it is lower than
the saturated model's by n (log 2 - 1/2) / 2 or more. So if the means and K range over linear spaces, as in a growth
curve or a system of regressions, then a stationary point that is higher than that is the only one that is.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import linalg

from mapfit.graph.expression.node import Node, walk
from mapfit.hessian.concavity import ConcavityTest
from mapfit.hessian.density import Term
from mapfit.hessian.normal_vectors import Vectors, has_linear_means
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import ModelTransform
from mapfit.numerics.dense_cholesky import cholesky
from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.globalize import globalized_newton
from mapfit.optimize.multistart import COMPETITOR_GAP
from mapfit.optimize.newton import PATIENCE, NewtonRun, trust_region
from mapfit.optimize.objective import Restricted
from mapfit.starts.policy import SUBSAMPLE_ROWS
from mapfit.starts.shape import free_parameters
from mapfit.starts.strategy import Start, StartContext

# What each row loses, at the least, outside the region of concavity.
LEAST_LOSS = (math.log(2) - 0.5) / 2
# The test moves by this many of a single row's standard errors, over which a curved space bends by some hundredths.
MOVE = 0.05
# It is flat, and the rows are normal, if the misses are below this share of the move.
FLAT = 1e-7
# A higher power, like an exponential, can vanish around a maximum and matter elsewhere.
HIGHEST_POWER = 4
# A climb of the priors, or from their peak, ends when about this much is left to gain.
PRIOR_TOLERANCE = 0.01
# The covariance must move within this factor of what the curvature says. It does not at a fold.
STRETCH = 2.0
# A poor fit is climbed again from this many points, since another maximum may explain what it leaves.
RESTARTS = 8
# A fit is poor if its deviance is this many standard deviations above what chance would give.
BEYOND_CHANCE = 3.0
# The saturated regression is not formed if its design would have more elements than this.
LARGEST_DESIGN = 10_000_000


def from_normal_vectors(context: StartContext, start: Start) -> Start:
    """The strategy of solving for their means and climbing. It ends the search if the maximum is proved to be alone.

    A poor fit adds starts to the search. So do priors at odds with the data, which can have their way at another
    maximum, where the residuals are wide.
    """
    objective, search = context.subsample, start.further
    vectors, density, owners = objective.normal_vectors, objective.density.as_terms, objective.transform.owners
    if search is None or density is None or not vectors or any(_is_unfit(*pair) for pair in _with_terms(objective)):
        return start
    locations = np.isin(np.arange(len(density.bounds.lower)), np.concatenate([some.locations for some in vectors]))
    if locations[owners].all():
        return start
    path = start.path
    if (locations[owners] & ~context.given).any():
        means = Restricted(objective, start.x, np.flatnonzero(locations[owners] & ~context.given))
        at = means.part(objective.evaluate(start.x, 2))
        path = [*path, means.lift(trust_region(means, start.x[means.free], 1, at=at).x)]
    end = globalized_newton(objective, path[-1], PATIENCE, NEWTON_TOLERANCE, context.log).after(path)
    if end.status != "stationary" or not end.model.concave:
        return start
    # A subsample may misjudge a gap by two standard errors, if rows differ by about one.
    gap = COMPETITOR_GAP + (0 if objective is context.objective else 2 * density.longest_term / SUBSAMPLE_ROWS**0.5)
    loss, freedom = _lack_of_fit(objective, end, locations)
    priors = [term for term in density.priors.terms if not term.constant]
    gain, top = _peak_of_priors(objective, priors, end.x, locations[owners])
    if loss + gain + gap < LEAST_LOSS * min(term.counts.sum() for _, term in _with_terms(objective)):
        is_alone = _are_harmless(objective, priors, end, locations) and _is_linear_and_normal(objective, end, locations)
        return Start(end.path, None if is_alone else search)
    is_poor = 2 * loss > freedom + BEYOND_CHANCE * math.sqrt(2 * max(freedom, 1))
    starts = _scattered(objective, end, locations, context) if is_poor else []
    if gain > COMPETITOR_GAP:
        starts.append(_widened(objective, end, top, locations))
    return Start(end.path, replace(search, peaks=[*search.peaks, *starts]))


def _are_harmless(objective: TransformedDensity, priors: list[Term], end: NewtonRun, locations: np.ndarray) -> bool:
    """Whether the priors are concave, and of the means alone.

    Several points may give one covariance, as loadings of either sign do, and a prior can prefer any of them.
    """
    others = free_parameters(objective) & ~locations
    if any(others[term.function.columns()].any() for term in priors):
        return False
    theta = objective.transform.backward(end.x)
    return not priors or ConcavityTest(priors, theta, objective.density.bounds.lower >= 0).is_concave(locations)


def _widened(objective: TransformedDensity, end: NewtonRun, x: np.ndarray, locations: np.ndarray) -> np.ndarray:
    """`x` with the best covariance for its locations. Newton's method would only creep from the narrow one at `end`."""
    count = sum(term.counts.sum() for _, term in _with_terms(objective))
    distance = math.sqrt(1 + 2 * abs(end.value - objective.value(x)) / count)  # in the residuals' deviations
    rest = Restricted(objective, x, np.flatnonzero(~locations[objective.transform.owners]))
    wide = x + math.log(distance) * objective.scales(x)
    return rest.lift(trust_region(rest, wide[rest.free], tolerance=PRIOR_TOLERANCE).x)


def _peak_of_priors(
    objective: TransformedDensity, priors: list[Term], x: np.ndarray, moving: np.ndarray
) -> tuple[float, np.ndarray]:
    """What the priors alone gain when the coordinates in the mask `moving` climb from `x`, and where those end."""
    density = objective.density.as_terms
    if density is None or not priors or not moving.any():
        return 0.0, x
    alone = replace(density, terms=tuple(replace(term, role="likelihood") for term in priors))
    part = Restricted(TransformedDensity(alone, objective.transform), x, np.flatnonzero(moving))
    top = trust_region(part, x[moving], PATIENCE, PRIOR_TOLERANCE)
    return top.value - part.value(x[moving]), part.lift(top.x)


def _with_terms(objective: TransformedDensity) -> list[tuple[Vectors, Term]]:
    terms = objective.density.as_terms
    return [] if terms is None else list(zip(objective.normal_vectors, terms.likelihood.terms, strict=True))


def _lack_of_fit(objective: TransformedDensity, end: NewtonRun, locations: np.ndarray) -> tuple[float, int]:
    """By how much the saturated model's log likelihood is higher, or NaN if it has none, and with what more freedom."""
    theta = objective.transform.backward(end.x)
    free = np.eye(len(theta))[:, locations & free_parameters(objective)]
    try:
        losses, sizes = zip(*(_saturated(*pair, theta, free) for pair in _with_terms(objective)), strict=True)
    except linalg.LinAlgError:
        return math.nan, 0
    return sum(losses), sum(sizes) - len(end.x)


def _scattered(
    objective: TransformedDensity, end: NewtonRun, locations: np.ndarray, context: StartContext
) -> list[np.ndarray]:
    """Starts with the covariance's parameters moved by a single row's standard errors, in opposite pairs."""
    count = sum(term.counts.sum() for _, term in _with_terms(objective))
    moves = math.sqrt(count) * context.random.normal(size=(RESTARTS // 2, len(end.x))) @ end.model.cov_factor.T
    limits = objective.longest_steps(end.x)
    moves = np.where(locations[objective.transform.owners], 0.0, moves.clip(-limits, limits))
    return [x for x in end.x + np.vstack([moves, -moves]) if objective.value(x) > -np.inf]


def _is_linear_and_normal(objective: TransformedDensity, end: NewtonRun, locations: np.ndarray) -> bool:
    """Whether the rows are normal, and their means and covariances range over linear spaces around this maximum."""
    transform, pairs = objective.transform, _with_terms(objective)
    if not isinstance(transform, ModelTransform) or transform.coupled[locations].any():
        return False
    if not all(_is_algebraic(term) for _, term in pairs):
        return False
    counts = [term.counts.sum() for _, term in pairs]
    direction = np.random.default_rng(0).normal(size=len(end.x))
    move = MOVE * math.sqrt(sum(counts) / len(end.x)) * end.model.cov_factor @ direction
    theta, other = transform.backward(end.x), transform.backward(end.x + move)
    try:
        is_flat = _is_flat(objective, end, ~locations[transform.owners], counts, other)
    except linalg.LinAlgError:
        return False
    is_linear = is_flat and has_linear_means(objective.normal_vectors, theta, other)
    return is_linear and all(_is_normal(*pair, theta, other) for pair in pairs)


def _is_algebraic(term: Term) -> bool:
    """Whether it has only low powers and logarithms, so that what holds around a point holds everywhere.

    Other functions level off to rounding: exp(-distance / range) does between far pairs, until the range is long.
    """
    function = term.function
    return not function.has_a_log_sum and not any(map(_may_level_off, walk(function.expressions)))


def _may_level_off(x: Node) -> bool:
    if x.op == "mul":
        return any(arg.varies and abs(power) > HIGHEST_POWER for arg, power in zip(x.args, x.exponents, strict=True))
    return x.varies and not x.boolean and x.op not in ("input", "add", "log", "switch")


def _is_unfit(vectors: Vectors, term: Term) -> bool:
    """Whether the vectors are too few or too many, or may have another formula far away, which no local test sees."""
    function = term.function
    is_unknown = function.is_opaque or function.has_a_loop or function.has_unchecked_rules
    is_large = function.size * vectors.length * len(vectors.locations) > LARGEST_DESIGN
    return function.size <= vectors.length or is_large or is_unknown or function.has_nonsmooth_rows


def _whitener(covariance: np.ndarray) -> np.ndarray:
    """inv(L), where LL' is the covariance."""
    return np.linalg.inv(np.linalg.cholesky(covariance))


def _is_flat(
    objective: TransformedDensity, end: NewtonRun, moving: np.ndarray, counts: list[float], other: np.ndarray
) -> bool:
    """Whether the covariances at `other` are in the space that the mask `moving` spans for them, without a fold."""
    vectors, transform = objective.normal_vectors, objective.transform
    whiteners = [_whitener(some.covariance(transform.backward(end.x))) for some in vectors]

    def change(theta: np.ndarray) -> np.ndarray:
        """That of the covariances from the maximum, in standard errors."""
        changes = []
        for some, whitener, count in zip(vectors, whiteners, counts, strict=True):
            relative = whitener @ some.covariance(theta) @ whitener.T - np.eye(len(whitener))
            changes.append(math.sqrt(count / 2) * relative.ravel())
        return np.concatenate(changes)

    length = MOVE * math.sqrt(sum(counts))
    moves = np.zeros((moving.sum(), len(moving)))
    moves[:, moving] = length * _whitener(-end.at.hessian[np.ix_(moving, moving)])
    changes = np.transpose([change(transform.backward(end.x + move)) for move in moves] + [change(other)]) / length
    triangle = np.linalg.qr(changes, "r")
    if not np.isfinite(triangle).all() or np.abs(triangle[len(moves) :, -1]).sum() > FLAT:
        return False
    stretches = np.linalg.svd(triangle[:, :-1], compute_uv=False)
    return len(stretches) == len(moves) and bool((np.abs(np.log(stretches)) < math.log(STRETCH)).all())


def _saturated(vectors: Vectors, term: Term, theta: np.ndarray, basis: np.ndarray) -> tuple[float, int]:
    """That model's log likelihood less the one at `theta`, and its parameters. The means move along `basis` (p, w)."""
    roots, whitener = np.sqrt(term.counts), _whitener(vectors.covariance(theta))
    residuals = roots * (whitener @ vectors.residuals(theta))
    design = vectors.design(theta, basis).swapaxes(0, 1)
    design = np.ones((1, 1)) if len(design) == 1 else design[:, design.any(axis=0)]
    design = roots[:, None] * design / np.abs(design).max(axis=0, initial=0.0)
    coefficients, _, rank, _ = np.linalg.lstsq(design, residuals.T)
    left = residuals.T - design @ coefficients
    count = roots @ roots
    log_determinant = 2 * np.log(np.linalg.cholesky(left.T @ left / count).diagonal()).sum()
    k = len(residuals)
    return float((residuals**2).sum() - count * (k + log_determinant)) / 2, k * int(rank) + k * (k + 1) // 2


def _is_normal(vectors: Vectors, term: Term, theta: np.ndarray, other: np.ndarray) -> bool:
    """Whether each row changes between the points as the normal log density does."""
    gaps = []
    for point in (theta, other):
        lower = cholesky(vectors.covariance(point))
        if lower is None:
            return False
        whitened = linalg.solve_triangular(lower, vectors.residuals(point), lower=True, check_finite=False)
        if whitened.shape[1] != term.function.size:
            return False
        gaps.append(term.function.values(point) + (whitened**2).sum(axis=0) / 2 + np.log(lower.diagonal()).sum())
    return bool(np.abs(gaps[1] - gaps[0]).max() < FLAT * MOVE)
