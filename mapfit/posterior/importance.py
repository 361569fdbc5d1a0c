"""The integral of a density q in a few dimensions, by importance sampling: the mean of q / g over draws from g.

g is a mixture of Student t densities, at first one for each mode. After each round it gains components where q / g was
largest, and is fitted to the weighted draws by EM, as in population Monte Carlo. So it grows along ridges and into
tails. A round's draws are new, so its mean is unbiased.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

# With so few, a t has heavier tails than most posteriors, and is still nine tenths as efficient for a normal one.
DEGREES_OF_FREEDOM = 5.0
# This share of a component is instead a Cauchy so many times as wide, which looks for mass that g does not yet cover.
SCOUTS, SCOUTING_SCALE = 0.15, 2.0
# A standard error is believed if this many draws bear it: (sum d^2)^2 / sum d^4, for the deviations d of the weights.
FEWEST_BEHIND_AN_ERROR = 20
# Their relative variance must also be below this. A g that fits worse may have missed some of the mass altogether.
MOST_VARIANCE = 2.5
# After a round that is not believed, the next is this many times as long. After one that is, it aims at this share of
# the variance that was asked for, but grows at most so many times, as a better g may do part of that.
GROWTH, AIM, MOST_GROWTH = 1.3, 0.7, 3
# A round shorter than this says too little of what g lacks, and is doubled. Chains would cost far more.
SHORT_ROUND = 2500
MOST_ROUNDS, LONGEST_ROUND = 8, 200_000
# A draw with over this many times the mean weight gets a component, up to so many in a round.
HEAVY, MOST_NEW = 5.0, 4
# A new component's share of g, and the least that any keeps, as shares of an even split.
NEW_SHARE, LEAST_SHARE = 0.5, 0.2
EM_STEPS = 2
# In each step a component's old shape counts as this many effective draws for each dimension.
INERTIA = 3

# From points (m, n) to values (m,).
type AtPoints = Callable[[np.ndarray], np.ndarray]


class LogIntegral(NamedTuple):
    """The logarithm of an integral, and its Monte Carlo standard error."""

    value: float
    mc_error: float


@dataclass(frozen=True, eq=False)
class Proposal:
    """A mixture of K t densities in n dimensions: `shares` (K,), `centres` (K, n) and `cov_factors` (K, n, n)."""

    shares: np.ndarray
    centres: np.ndarray
    cov_factors: np.ndarray

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Independent points (count, n), in the order of their components."""
        is_scout = random.random(count) < SCOUTS
        df = np.where(is_scout, 1.0, DEGREES_OF_FREEDOM)
        scales = np.where(is_scout, SCOUTING_SCALE, 1.0) / np.sqrt(random.chisquare(df) / df)
        standard = random.normal(size=(count, self.centres.shape[1])) * scales[:, None]
        parts = np.split(standard, np.cumsum(random.multinomial(count, self.shares))[:-1])
        return np.vstack([c + part @ f.T for part, c, f in zip(parts, self.centres, self.cov_factors, strict=True)])

    def terms(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At `points` (m, n), each component's part of the density, and its squared distance: both (K, m)."""
        size, columns = points.shape[1], np.ascontiguousarray(points.T)
        pairs = zip(self.centres, np.linalg.inv(self.cov_factors), strict=True)
        squares = np.array([np.square(inverse @ (columns - centre[:, None])).sum(axis=0) for centre, inverse in pairs])
        density = (1 - SCOUTS) * _t_density(squares, size, DEGREES_OF_FREEDOM, 1.0)
        density += SCOUTS * _t_density(squares, size, 1.0, SCOUTING_SCALE)
        return density * (self.shares / np.abs(np.linalg.det(self.cov_factors)))[:, None], squares

    def density(self, points: np.ndarray) -> np.ndarray:
        """g (m,) at `points` (m, n)."""
        return self.terms(points)[0].sum(axis=0)


def _t_density(squares: np.ndarray, size: int, df: float, scale: float) -> np.ndarray:
    """That of a spherical t in `size` dimensions, at these squared distances from its centre."""
    top = special.poch(df / 2, size / 2) / (df * math.pi * scale**2) ** (size / 2)
    return top * (1 + squares / (df * scale**2)) ** (-(df + size) / 2)


def importance(
    log_density: AtPoints,
    proposal: Proposal,
    count: int,
    mc_error: float,
    random: np.random.Generator,
) -> LogIntegral | None:
    """The log of the integral to within `mc_error`, or None if no round gets there with an error that can be believed.

    The first round has `count` draws from `proposal`.
    """
    was_believed, rounds = False, 0
    while rounds < MOST_ROUNDS or was_believed:
        rounds += 1
        points = proposal.draws(count, random)
        log_q = log_density(points)
        log_weights = np.where(np.isfinite(log_q), log_q - np.log(proposal.density(points)), -np.inf)
        log_mean = float(special.logsumexp(log_weights)) - math.log(count)
        if not math.isfinite(log_mean):
            return None
        weights = np.exp(log_weights - log_mean)
        squares = (weights - 1) ** 2
        variance = squares.mean()
        is_believed = variance < MOST_VARIANCE and squares.sum() ** 2 >= FEWEST_BEHIND_AN_ERROR * (squares @ squares)
        needed = variance / mc_error**2
        # To stop at the first round that met no heavy weight would favour those that are too low.
        if was_believed and is_believed and needed <= count:
            return LogIntegral(log_mean, math.sqrt(variance / count))
        growth = 2 if count < SHORT_ROUND else GROWTH
        count = round(np.clip(needed / AIM, count, MOST_GROWTH * count) if is_believed else growth * count)
        was_believed = is_believed
        if count > LONGEST_ROUND:
            return None
        try:
            proposal = _refitted(
                _extended(proposal, points[weights > HEAVY], weights[weights > HEAVY]), points, weights
            )
        except np.linalg.LinAlgError:  # a weight lay so far out that no covariance spans it
            return None
    return None


def _extended(proposal: Proposal, points: np.ndarray, weights: np.ndarray) -> Proposal:
    """With components at those of its draws `points` (m, n) whose `weights` (m,) stay heavy as others are added."""
    q = weights * proposal.density(points)
    for _ in range(min(MOST_NEW, len(points))):
        parts, _ = proposal.terms(points)
        weights = q / parts.sum(axis=0)
        top = weights.argmax()
        if weights[top] < HEAVY:
            break
        # It has the shape of the component that came nearest, stretched so as to reach back to that.
        nearest = parts[:, top].argmax()
        reach, factor = (points[top] - proposal.centres[nearest]) / 2, proposal.cov_factors[nearest]
        stretched = np.linalg.cholesky(factor @ factor.T + np.outer(reach, reach))
        shares = np.append(proposal.shares, NEW_SHARE / len(proposal.shares))
        centres = np.vstack([proposal.centres, points[top]])
        proposal = Proposal(shares / shares.sum(), centres, np.vstack([proposal.cov_factors, [stretched]]))
    return proposal


def _refitted(proposal: Proposal, points: np.ndarray, weights: np.ndarray) -> Proposal:
    """After some steps of EM on `points` (m, n), with `weights` (m,) whose mean is 1."""
    count, size = points.shape
    weights = np.minimum(weights, math.sqrt(count))  # or else one draw would take a component for itself
    for _ in range(EM_STEPS):
        parts, squares = proposal.terms(points)
        owned = parts * (weights / parts.sum(axis=0))
        totals = owned.sum(axis=1)
        effective = totals**2 / np.square(owned).sum(axis=1)
        trusts = effective / (effective + INERTIA * size)
        pulls = owned / totals[:, None] * (DEGREES_OF_FREEDOM + size) / (DEGREES_OF_FREEDOM + squares)
        centres, factors = proposal.centres.copy(), proposal.cov_factors.copy()
        for k in np.flatnonzero(trusts > 0):
            centres[k] += trusts[k] * (pulls[k] @ points / pulls[k].sum() - centres[k])
            deviations = points - centres[k]
            scatter = (deviations.T * pulls[k]) @ deviations
            factors[k] = np.linalg.cholesky(trusts[k] * scatter + (1 - trusts[k]) * factors[k] @ factors[k].T)
        shares = np.maximum(totals / totals.sum(), LEAST_SHARE / len(totals))
        proposal = Proposal(shares / shares.sum(), centres, factors)
    return proposal
