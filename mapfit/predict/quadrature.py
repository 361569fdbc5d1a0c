"""Sums and integrals over a response's own density, for what PyMC has no formula for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
from scipy import special

from mapfit.errors import ModelError
from mapfit.numerics.bisection import boundary
from mapfit.predict.distribution import CannotDraw
from mapfit.predict.predictive import FIXED_SEED, TOTAL_PROBABILITY_ERROR, TRIAL_DRAWS, Predictive

# The range ends where the log density has fallen this far, which leaves 1e-8 of a t(3)'s variance outside.
TAIL_DROP = 80.0
# Counts are summed one by one, and seldom have such tails, so theirs ends sooner.
COUNT_TAIL_DROP = 30.0
# Refining stops when the probabilities add up to 1 this closely.
REFINED_ERROR = 1e-9
# A sum that misses 1 by more than this has met a jump in the density, and the CDF does better if there is one.
SMOOTH_ERROR = 100 * REFINED_ERROR
# Each level halves the spacing of the nodes, or for counts takes four times as many.
FINEST_LEVEL = 4
COARSEST_SPACING = 0.125
FEWEST_COUNTS = 1000
# The tanh-sinh rule goes out to this abscissa, where its nodes are 1e-37 of a panel from the end.
LAST_ABSCISSA = 4.0
# Elements evaluated at once: 8 MB an array.
CHUNK_ELEMENTS = 2**20
# With no way to draw, this many quantiles of the data are tried, and kept if within this of the best log density.
TRIAL_QUANTILES = 33
PLAUSIBLE_DROP = 3.0
# A point has a mass of its own if the CDF steps there by more than rounding, and by what `logp` says.
SMALLEST_ATOM = 1e-13
ATOM_RTOL = 1e-6
ATOM_ATOL = 1e-15


class NoMoment(ModelError):
    """The moment does not exist, or cannot be computed."""


def typical_values(predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """A low, a middling and a high value of each element, of shape (3, *shape), and a scale for each."""
    try:
        trials = predictive.draws(TRIAL_DRAWS, np.random.default_rng(FIXED_SEED)).astype(float)
    except CannotDraw:
        observed = np.nanquantile(predictive.response.values, np.linspace(0, 1, TRIAL_QUANTILES), method="nearest")
        observed = observed.reshape(-1, *[1] * len(predictive.shape))
        trials = np.broadcast_to(observed, (TRIAL_QUANTILES, *predictive.shape)).astype(float)
        logp = np.nan_to_num(predictive.logp(trials), nan=-np.inf, neginf=-np.inf)
        best = np.take_along_axis(trials, logp.argmax(axis=0)[None], 0)
        trials = np.where(logp > logp.max(axis=0) - PLAUSIBLE_DROP, trials, best)
    typical = np.sort(trials, axis=0)[[0, len(trials) // 2, -1]]
    low, middle, high = typical
    spread = (high - low) / 3  # the range of so few draws is about three standard deviations
    without_spread = np.where(middle == 0, 1.0, np.abs(middle) / 10)
    return typical, np.where(spread > 0, spread, without_spread)


@dataclass(frozen=True, eq=False)
class QuadratureRule:
    """Nodes y_j and weights w_j for each element of a response, such that E[g(Y)] = sum_j w_j f(y_j) g(y_j).

    Counts are summed. A density is integrated over each panel by the tanh-sinh rule (Takahasi and Mori 1974).
    """

    predictive: Predictive
    breaks: np.ndarray  # (panels + 1, *shape): the ends of the panels
    scale: np.ndarray  # (*shape): about a standard deviation
    support_stops: np.ndarray  # (2, *shape): whether the support stops at the first and at the last break
    atoms: np.ndarray  # as `breaks`: 1 where a break has a probability of its own, as a censoring limit does
    level: int = 0
    by_cdf: bool = False  # the weights are then for the CDF, and not for the density

    @property
    def middle(self) -> np.ndarray:
        """A value near the median of each element."""
        return self.breaks[len(self.breaks) // 2]

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The nodes and their weights, in stacks of shape (count, *shape)."""
        for chunk in batched(self._counts() if self.predictive.discrete else self._reals(), self._chunk_length):
            nodes, weights = map(np.array, zip(*chunk, strict=True))
            yield np.where(weights > 0, nodes, self.middle), weights

    @property
    def _chunk_length(self) -> int:
        return max(CHUNK_ELEMENTS // max(self.scale.size, 1), 1)

    def _counts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every value, or in a very long range every value at first and then ever fewer."""
        low, high = self.breaks[0], self.breaks[-1]
        count = int(min(np.nanmax(high - low, initial=0) + 1, FEWEST_COUNTS * 4**self.level))
        skipped = np.maximum(high - low + 1 - count, 0)

        def node(k: int) -> np.ndarray:
            return low + k + np.floor(skipped * (max(k, 0) / max(count - 1, 1)) ** 4)

        before, here = node(-1), node(0)
        for k in range(count):
            after = node(k + 1)
            yield here, np.where(here <= high, (after - before) / 2, 0.0)
            before, here = here, after

    def _reals(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each atom with the weight 1, and then each panel's nodes, from the middle of the range outwards."""
        for point, atom in zip(self.breaks, self.atoms, strict=True):
            if atom.any():
                yield point, atom
        for panel in range(len(self.breaks) - 1):
            left, right = self.breaks[panel], self.breaks[panel + 1]
            if not (right - left).any():
                continue
            if panel < len(self.breaks) // 2:
                yield from self._panel(right, left)
            else:
                yield from self._panel(left, right)

    def _panel(self, near: np.ndarray, far: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rule in u = log(1 + |y - near| / scale), which suits a tail of any weight. `near` is the inner end."""
        spacing = COARSEST_SPACING * 0.5**self.level
        width, sign = np.abs(far - near), np.sign(far - near)
        length = np.log1p(width / self.scale)
        for abscissae in batched(np.arange(-LAST_ABSCISSA, LAST_ABSCISSA + spacing / 2, spacing), self._chunk_length):
            t = np.reshape(abscissae, (-1, *[1] * self.scale.ndim))
            done, remaining = special.expit(np.pi * np.sinh([t, -t]))
            distance = self.scale * np.expm1(length * done)
            # Each node is measured from the nearer end, so that it keeps its digits there.
            from_far = far + sign * (width + self.scale) * np.expm1(-length * remaining)
            nodes = np.where(t < 0, near + sign * distance, from_far)
            weights = (distance + self.scale) * length * done * remaining * np.pi * np.cosh(t) * spacing
            yield from zip(nodes, np.where((nodes == near) | (nodes == far), 0.0, weights), strict=True)

    def _sums(self, integrand: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The total probability, and the sum for `integrand`."""
        mass, total = np.zeros(self.scale.shape), np.zeros(self.scale.shape)
        for nodes, weights in self.chunks():
            probabilities = np.where(weights > 0, weights * np.exp(self.predictive.logp(nodes)), 0.0)
            mass += probabilities.sum(axis=0)
            total += (probabilities * integrand(nodes)).sum(axis=0)
        return mass, total

    def expectation(
        self, integrand: Callable[[np.ndarray], np.ndarray], within: float = TOTAL_PROBABILITY_ERROR
    ) -> tuple["QuadratureRule", np.ndarray]:
        """The first refinement whose probabilities add up to 1, and E[integrand(Y)] by it.

        Raises `NoMoment` if refining stops helping while they still miss 1 by more than `within`.
        """
        rule, last_error = self, np.inf
        while True:
            mass, total = rule._sums(integrand)
            errors = np.where(np.isnan(self.scale), 0.0, np.nan_to_num(np.abs(mass - 1), nan=np.inf))
            error = errors.max()
            if error < REFINED_ERROR or error > last_error / 2 or rule.level == FINEST_LEVEL:
                break
            rule = replace(rule, level=rule.level + 1)
            last_error = error
        if error > within:
            worst = int(errors.argmax())
            raise NoMoment(
                f"PyMC has no formula for the moments of {self.predictive.distribution.name!r}, and its density adds "
                f"up to {mass.ravel()[worst]:.6g} and not 1 in element {worst}, so they cannot be integrated. It may "
                "lack a constant, or never end for some rows."
            )
        return rule, total / mass

    def moment(self, centre: np.ndarray, power: int) -> tuple["QuadratureRule", np.ndarray]:
        """The rule that gave it, and E[(Y - centre)^power]. Raises `NoMoment` if that is not finite."""
        self._require_finite(power)
        predictive = self.predictive
        has_cdf = not predictive.discrete and predictive.distribution.logcdf is not None
        try:
            within = SMOOTH_ERROR if has_cdf else TOTAL_PROBABILITY_ERROR
            return self.expectation(lambda y: (y - centre) ** power, within)
        except NoMoment:
            if not has_cdf or (predictive.logcdf(self.breaks[-1:]) < -SMOOTH_ERROR).any():
                raise
        return self._moment_by_parts(centre, power)

    def _moment_by_parts(self, centre: np.ndarray, power: int) -> tuple["QuadratureRule", np.ndarray]:
        """For a density that jumps, as under a piecewise hazard: E[g(Y)] = g(m) + int g'(y) ([y > m] - F(y)) dy."""
        rule = replace(self, level=FINEST_LEVEL, atoms=np.zeros_like(self.atoms), by_cdf=True)
        total = (self.middle - centre) ** power
        for nodes, weights in rule.chunks():
            log_cdf = self.predictive.logcdf(nodes)
            tails = np.where(nodes > self.middle, -np.expm1(log_cdf), -np.exp(log_cdf))
            total = total + (weights * power * (nodes - centre) ** (power - 1) * tails).sum(axis=0)
        return rule, total

    def _require_finite(self, power: int) -> None:
        """Refuse a moment to which the far tail still adds."""
        ends = self.breaks[[0, -1]]
        beyond = np.abs(ends - self.middle) ** (power + 1) * np.exp(self.predictive.logp(ends))
        if (~self.support_stops & (beyond > TOTAL_PROBABILITY_ERROR * self.scale**power)).any():
            moment = "mean" if power == 1 else "variance"
            raise NoMoment(f"{self.predictive.distribution.name!r} has tails too heavy for a {moment}.")


def quadrature_rule(predictive: Predictive, through: np.ndarray | None = None) -> QuadratureRule:
    """A rule for a univariate response. No panel has a value of `through`, in the response's shape, inside it."""
    distribution = predictive.distribution
    if distribution.ndim_supp:
        raise NoMoment(f"PyMC has no formula for the moments of the multivariate {distribution.name!r}.")
    typical, scale = typical_values(predictive)
    if np.isinf(typical).any():
        raise NoMoment(
            f"{distribution.name!r} is infinite with some probability, as when a share is cured, so it has no mean."
        )
    floor = predictive.logp(typical).min(axis=0) - (COUNT_TAIL_DROP if predictive.discrete else TAIL_DROP)
    steps = np.stack([-scale, scale])
    ends, past = boundary(lambda y: predictive.logp(y) > floor, typical[[0, 2]], steps, predictive.discrete)
    if np.isinf(ends).any():
        raise NoMoment(f"{distribution.name!r} has tails too heavy for a mean.")
    # A density that ends well above the floor, with nothing past that end, was cut off.
    support_stops = (predictive.logp(ends) > floor + 1) & ~np.isfinite(predictive.logp(past))
    breaks = np.concatenate([ends[:1], typical, ends[1:]])
    if through is not None:
        breaks = np.sort(np.concatenate([breaks, np.clip(through, *ends)[None]]), axis=0)
    return QuadratureRule(predictive, breaks, scale, support_stops, atoms_at(predictive, breaks))


def atoms_at(predictive: Predictive, breaks: np.ndarray) -> np.ndarray:
    """1 at each distinct break where a continuous response has a probability of its own, and 0 elsewhere."""
    if predictive.discrete or predictive.distribution.logcdf is None:
        return np.zeros(breaks.shape)
    step = np.exp(predictive.logcdf(breaks)) - np.exp(predictive.logcdf(predictive.just_below(breaks)))
    mass = np.exp(predictive.logp(breaks))
    distinct = np.diff(breaks, axis=0, prepend=-np.inf) > 0
    agrees = np.abs(step - mass) < ATOM_RTOL * mass + ATOM_ATOL
    return (distinct & agrees & (step > SMALLEST_ATOM)).astype(float)
