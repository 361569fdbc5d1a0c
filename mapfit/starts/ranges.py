"""The values over which a parameter is scanned: across the range of the data that it meets, at their resolution.

They are on the declared scale, and depend on the support only in that none lies outside it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby, product
from typing import Any

import numpy as np

from mapfit.graph.expression.meetings import Meeting
from mapfit.graph.expression.node import ONE
from mapfit.hessian.covariance_stages import is_a_covariance
from mapfit.hessian.stage_rows import MOST_COLUMNS, StageRows, stages_with_parameters
from mapfit.model.usage import Usage
from mapfit.starts.first import NUDGE, StartFinder
from mapfit.starts.from_data import SortedColumn
from mapfit.starts.sites import Site

# A distribution's own scale, as of a mixture's component, is between these shares of the data's spread.
SHARES_OF_SPREAD = (0.03, 1.5)
# A parameter that nothing gives a size is tried within this factor of 1, and of the value that it has.
UNKNOWN_FACTOR = 10.0
# The share of negative values, where a sign is free. Most such parameters were meant to be positive.
NEGATIVE_SHARE = 0.15
# The share of values that are spread evenly between two bounds, which are a statement of where to look.
EVEN_SHARE = 0.1
# The share of places that are beyond the ends of the data, as the start of a growth curve may be.
OUTSIDE_SHARE = 0.08
# A place that is impossible amid the data is put at these shares of the way from their first value to their last.
JUST_BEYOND = (-0.1, 1.1)
# The end of a gap between two rows is tried this share of its width inside it.
INSIDE_A_GAP = 1e-4
# A scan of rates has this many values in each cycle over the extent of the data.
PER_CYCLE = 6
# A curve that repeats itself also does so at any multiple of its period.
HARMONICS = np.array([1 / 5, 1 / 3, 1 / 2, 2, 3, 5])
# One that jumps has no gradient to find its period by, so these multiples close in on the present one.
NEAR_ONE = np.exp(np.outer([-1, 1], np.geomspace(1e-5, 0.1, 60))).ravel()
# A parameter that meets the data in more sites than this, as in many terms, is scanned by the first.
MOST_SITES = 3
# A typical value that makes the data impossible is tried at this share of itself.
SMALL_TERM = 1e-2
# Within a covariance, a constant this small is there for the arithmetic. PyMC adds 1e-12 to each squared distance.
LARGEST_JITTER = 1e-6
# The golden ratio's multiples spread evenly, so that no two components of a mixture are put in one place.
GOLDEN = (5**0.5 - 1) / 2

# From points (m, p) and a quantile (m,) for each, to a value (m,) for each.
type Source = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Range:
    """The parameter at `position`, with its `usage`, the `sites` at which it meets data, the `response` and its bounds.

    It is `logged` if the model takes its exponential.
    """

    position: int
    usage: Usage
    sites: tuple[Site, ...]
    response: SortedColumn
    lower: float
    upper: float
    logged: bool

    @cached_property
    def places(self) -> list[Site]:
        """The sites at which the parameter is a position among the data."""
        return [site for site, values in self._place_values.items() if len(values) or site.meeting.partner.varies]

    @cached_property
    def lengths(self) -> list[Site]:
        """Those at which it is a distance among the data or its reciprocal, as in ``x / (k + x)`` or ``exp(k * x)``."""
        if any((values > (-np.inf if self.logged else 0)).any() for values in self._place_values.values()):
            return []
        return list(self.sites)

    @cached_property
    def _place_values(self) -> dict[Site, np.ndarray]:
        return {site: self._inside(site.own_places) for site in self.sites if site.meeting.is_place}

    @property
    def is_amplitude(self) -> bool:
        """Whether the parameter only sets the height of curves."""
        if not self.sites:
            return self.usage.kind == "amplitude"
        return all(site.meeting.is_amplitude and not site.meeting.is_outer for site in self.sites)

    def covers(self, theta: np.ndarray) -> bool:
        """Whether the parameter is within its range at `theta`, or has none."""
        spans = [values for values in self._place_values.values() if len(values)]
        # Where other parameters move the data, as the b of b x - c does, the places move with them.
        spans += [site.places(theta[None], site.rows) for site in self.places if site.meeting.partner.varies]
        for site in self.lengths:
            spans += list(site.at_lengths(theta[None], np.array(site.lengths)))
        return not spans or any(span.min() <= theta[self.position] <= span.max() for span in spans)

    def typical(self, theta: np.ndarray) -> float:
        """A value amid the data, or NaN if there is none."""
        quantile = np.array([self.position * GOLDEN % 1])
        if self.lengths:
            middle = 0.45 if self.lengths[0].meeting.is_amplitude else 0.6
            values = self._at_lengths(self.lengths[0], None, theta[None], middle + quantile / 5)
        elif self.places:
            values = self._among(self.places[0], theta[None], 0.25 + quantile / 2)
        else:
            return np.nan
        return float(values[0]) if self._is_inside(values[0]) else np.nan

    def across(self, theta: np.ndarray, share: float) -> float:
        """The place at this share of the way from the first of the data to the last, or NaN if there is none."""
        if not self.places:
            return np.nan
        site = self.places[0]
        return float(site.solved(theta[None], site.distinct[:1] + share * np.ptp(site.distinct))[0])

    def drawn(self, thetas: np.ndarray, quantiles: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A value (m,) for each of the points (m, p). Each source takes a stretch of the `quantiles`, in [0, 1)."""
        shares, sources = zip(*self._sources(float(thetas[0, self.position]), random), strict=True)
        ends = np.array([0.0, *accumulate(shares)]) / sum(shares)
        stretches = ends[1:-1].searchsorted(quantiles, "right")
        within = (quantiles - ends[stretches]) / (ends[1:] - ends[:-1])[stretches]
        values = np.empty(len(thetas))
        for stretch in sorted(set(stretches.tolist())):
            mine = (stretches == stretch).nonzero()[0]
            values[mine] = sources[stretch](thetas.take(mine, 0), within[mine])
        inside = self._is_inside(values)
        if inside.all():
            return values
        if np.isfinite(self.upper - self.lower):
            return np.where(inside, values, random.uniform(self.lower, self.upper, len(values)))
        return np.where(inside, values, random.choice([*values[inside], thetas[0, self.position]], len(values)))

    def grid(self, theta: np.ndarray, count: int) -> np.ndarray:
        """At most `count` values in order: one in each gap of the data for a place, and lengths in equal ratios."""
        if not self.places:
            site = self.lengths[0]
            return self._inside(site.at_lengths(theta[None], np.geomspace(*site.lengths, count))[0])
        distinct = self._distinct_places(theta)
        gaps = (distinct[1:] + distinct[:-1]) / 2
        if len(gaps) > count:
            # Half of the values span the data, and half close in on the present one.
            spanning = np.linspace(0, len(gaps) - 1, count // 2).astype(int)
            distances = np.geomspace(1, len(gaps), count // 4).astype(int)
            near = np.searchsorted(gaps, theta[self.position]) + np.concatenate([-distances, distances - 1])
            gaps = gaps[np.union1d(spanning, near.clip(0, len(gaps) - 1))]
        return gaps

    def ends_of_gaps(self, theta: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each of these places (m,), the two (m, 2) that are just inside the ends of its gap in the data."""
        distinct = self._distinct_places(theta)
        if len(distinct) < 2:
            return np.column_stack([values, values])
        above = np.searchsorted(distinct, values).clip(1, len(distinct) - 1)
        widths = distinct[above] - distinct[above - 1]
        return distinct[above - 1, None] + np.outer(widths, [INSIDE_A_GAP, 1 - INSIDE_A_GAP])

    def _distinct_places(self, theta: np.ndarray) -> np.ndarray:
        return np.unique(self._inside(np.concatenate([site.places(theta[None], site.rows) for site in self.places])))

    def harmonics(self, theta: np.ndarray, count: int) -> np.ndarray:
        """About `count` lengths with evenly spaced reciprocals, like a period's maxima, and the present's harmonics."""
        site = self.lengths[0]
        cycles = np.arange(1, min(count, PER_CYCLE * len(site.distinct) // 2) + 1) / PER_CYCLE
        values = site.at_lengths(theta[None], (np.ptp(site.distinct) or 1.0) / cycles)[0]
        current = theta[self.position]
        factors = np.concatenate([HARMONICS, NEAR_ONE])
        return self._inside(np.concatenate([values, current + np.log(factors) if self.logged else current * factors]))

    def _sources(self, current: float, random: np.random.Generator) -> Iterator[tuple[float, Source]]:
        """The ways to draw a value, each with its share."""
        for site in self.places:
            yield (1 - OUTSIDE_SHARE) / len(self.places), partial(self._among, site)
            yield OUTSIDE_SHARE / len(self.places), partial(self._beyond, site)
        for site in self.lengths:
            yield 1 / len(self.lengths), partial(self._at_lengths, site, random)
        if np.isfinite(self.upper - self.lower):
            yield EVEN_SHARE, lambda _, quantiles: self.lower + quantiles * (self.upper - self.lower)

        def near(size: Any) -> Source:
            return partial(self._sized, size / UNKNOWN_FACTOR, size * UNKNOWN_FACTOR, random)

        def near_its_own(thetas: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
            return near(self._size_of(thetas[:, self.position]))(thetas, quantiles)

        spread = self.response.spread
        if not self.sites:
            yield (0.1 if self.is_amplitude else 0.45), near(1.0)
            yield (0.6 if self.is_amplitude else 0.15), near(spread)
            yield 0.15, near_its_own
            yield 0.2, self._among_responses
        elif self.usage.kind == "argument" and self.lengths:
            # A distribution's own parameter may be a mean or a scale, however its density is written.
            is_location = self.response.values[0] <= self._size_of(current) <= self.response.values[-1]
            narrowest, widest = SHARES_OF_SPREAD
            yield (0.7 if is_location else 0.15), self._among_responses
            yield (0.2 if is_location else 0.65), partial(self._sized, narrowest * spread, widest * spread, None)
            yield 0.1, near(1.0)
            yield 0.1, near_its_own

    def _size_of(self, values: Any) -> np.ndarray:
        sizes = np.abs(np.exp(values) if self.logged else values)
        return np.where(sizes == 0, 1.0, sizes)

    def _sized(
        self, low: Any, high: Any, random: np.random.Generator | None, _: np.ndarray, quantiles: np.ndarray
    ) -> np.ndarray:
        sizes = low * (high / low) ** quantiles
        return np.log(sizes) if self.logged else self._signed(np.array([sizes, -sizes]), random)

    def _among_responses(self, _: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        values = _quantiles(self.response.values, quantiles)
        return np.log(values) if self.logged else values

    def _among(self, site: Site, thetas: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        """Places at these quantiles of the data. Where the other parameters move those, each is exactly on a row."""
        rows, values = site.in_order
        rows = rows[(quantiles * len(rows)).astype(int)]
        if site.meeting.partner.varies:
            return site.places(thetas, rows)
        return site.solved(thetas, _quantiles(values, quantiles), rows)

    def _beyond(self, site: Site, thetas: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        shortest, longest = site.lengths
        distances = shortest * (longest / shortest) ** (2 * quantiles % 1)
        return site.solved(
            thetas, np.where(quantiles < 0.5, site.distinct[0] - distances, site.distinct[-1] + distances)
        )

    def _at_lengths(
        self, site: Site, random: np.random.Generator | None, thetas: np.ndarray, quantiles: np.ndarray
    ) -> np.ndarray:
        shortest, longest = site.lengths
        return self._signed(site.at_lengths(thetas, shortest * (longest / shortest) ** quantiles), random)

    def _signed(self, pairs: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
        """Of each pair (2, m) the first, or at `random` the second, unless only the other is in the support."""
        inside = self._is_inside(pairs)
        negative = random is not None and random.random(pairs.shape[1]) < NEGATIVE_SHARE
        return np.where(inside[1] & (negative | ~inside[0]), pairs[1], pairs[0])

    def _is_inside(self, values: np.ndarray) -> np.ndarray:
        return (self.lower < values) & (values < self.upper)

    def _inside(self, values: np.ndarray) -> np.ndarray:
        return values[self._is_inside(values)]


def _quantiles(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    places = quantiles * (len(values) - 1)
    below = places.astype(int)  # `np.interp` would pass through all the values
    return values[below] + (places - below) * (values.take(below + 1, mode="clip") - values[below])


def _without_jitter(meeting: Meeting) -> Meeting:
    """The meeting of a scaled distance, which matters at about 1 and not at the size of what keeps its root smooth."""
    yardstick = meeting.yardstick
    is_jitter = yardstick is not None and yardstick.op == "constant" and abs(yardstick.value) <= LARGEST_JITTER
    return replace(meeting, yardstick=ONE) if is_jitter else meeting


class Ranges:
    """The `Range` of each free parameter of a finder's objective, by position, and a point `theta` amid the data.

    A partner may hold parameters, as ``x - c`` does for a width. Meetings come inner ones first, so each parameter is
    put at a typical value before the next meeting is measured.
    """

    def __init__(self, finder: StartFinder) -> None:
        self._finder = finder
        self._density = finder.objective.density
        self._transform = finder.objective.transform
        self._groups = {j: x for x in finder.guesses.groups for j in self._transform.owners[x.coordinates].tolist()}
        self._sites: dict[int, list[Site]] = defaultdict(list)
        self._ranges: dict[int, Range] = {}
        start = self._transform.backward(finder.amid_the_data)
        self._joint, self._point = self._density.given_latents(np.full(len(start), np.nan))
        self._columns = np.flatnonzero(np.isnan(self._point))
        off_zero = 0.25 + np.arange(len(start)) * GOLDEN % 0.5  # a factor of zero hides the rest of its product
        typical = self._measured(np.where((start == 0) | (start == NUDGE), off_zero, start))
        if not all(site.meeting.is_exclusive for sites in self._sites.values() for site in sites):
            typical = self._measured(
                typical
            )  # a parameter may have been set before the one that it is measured against
        self.theta = self._possible(start, typical)

    def __getitem__(self, position: int) -> Range:
        if position not in self._ranges:
            bounds = self._density.bounds
            usage = self._groups[position].usage
            lower, upper = bounds.lower[position], bounds.upper[position]
            logged = bool(usage.logged and np.isinf(lower) and np.isinf(upper))
            sites = tuple(self._sites[position])
            self._ranges[position] = Range(position, usage, sites, self._finder.guesses.response, lower, upper, logged)
        return self._ranges[position]

    def in_order(self, block: list[int]) -> list[int]:
        """The parameters in the order to draw them: each after those on which its site depends, and so places last."""
        ranks = {j: rank for rank, j in enumerate(self._sites)}

        def turn(j: int) -> int:
            return 2 + ranks[j] if self[j].places else any(not site.meeting.is_exclusive for site in self[j].sites)

        return sorted(block, key=turn)

    def drawn_together(
        self, order: list[int], thetas: np.ndarray, quantiles: np.ndarray, random: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """`Range.drawn` for each position in turn, with its column of `quantiles`, at `thetas` as they are by then.

        The elements of a long variable share their sites, so each is drawn in the place of the first, all in one call.
        """

        def kind(k: int) -> tuple:
            mine = self[order[k]]
            return id(self._groups[order[k]]), mine.sites, mine.lower, mine.upper

        for _, run in groupby(range(len(order)), kind):
            turns = list(run)
            if len(turns) <= MOST_COLUMNS:
                yield from (self[order[k]].drawn(thetas, quantiles[:, k], random) for k in turns)
                continue
            positions = [order[k] for k in turns]
            copies = np.tile(thetas, (len(turns), 1))
            copies[:, positions[0]] = thetas[:, positions].T.ravel()
            yield from self[positions[0]].drawn(copies, quantiles[:, turns].T.ravel(), random).reshape(len(turns), -1)

    def elsewhere(self, random: np.random.Generator, fixed: np.ndarray) -> np.ndarray:
        """Another point amid the data, with the parameters of the mask `fixed` as they are at `theta`."""
        theta = self.theta.copy()
        for j in self.in_order([j for j in self._groups if not (fixed[j] or self._transform.coupled[j])]):
            theta[j] = self[j].drawn(theta[None], random.uniform(0.1, 0.8, 1), random)[0]
        return theta

    def with_latents(self, theta: np.ndarray) -> np.ndarray:
        """The point that the sites' functions read."""
        point = self._point.copy()
        point[self._columns] = theta
        return point

    def _measured(self, theta: np.ndarray) -> np.ndarray:
        """Find the sites, and return the typical values."""
        self._sites.clear()
        self._ranges.clear()
        positions = np.full(len(self._point), -1)
        positions[self._columns] = np.arange(len(theta))
        for term in self._joint.likelihood.terms:
            for stage in stages_with_parameters(term.function):
                table = StageRows(term.function, stage, self.with_latents(theta), positions)
                is_covariance = is_a_covariance(term.function, stage)
                for meeting in map(_without_jitter, table.meetings) if is_covariance else table.meetings:
                    for owners, rows in table.owners(meeting.slot):
                        free = [j for j in owners.tolist() if j in self._groups]
                        if is_covariance:  # its height is set by the responses, which its entries do not hold
                            free = [j for j in free if self._groups[j].usage.kind != "amplitude"]
                        self._meet(free, Site(meeting, table, rows, theta.copy()), theta)
        return theta

    def _meet(self, owners: list[int], site: Site, theta: np.ndarray) -> None:
        """Give these parameters a site. If it is their first, it sets them in `theta`."""
        if not owners or len(self._sites[owners[0]]) == MOST_SITES or not len(site.distinct):
            return
        for j in owners:
            self._sites[j].append(site)
            self._ranges.pop(j, None)
        if len(self._sites[owners[0]]) == 1 and not self._transform.coupled[owners[0]]:
            typical = self[owners[0]].typical(theta)
            theta[owners] = np.where(np.isnan(typical), theta[owners], typical)

    def _possible(self, start: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """`start` with as many of the typical values as leave the density finite."""
        moved = [j for j in self._groups if typical[j] != start[j] and not self._transform.coupled[j]]
        is_moved = np.zeros(len(start), bool)
        is_moved[moved] = True
        variables = [columns.ravel() for columns in self._density.problem.layout.columns.values()]
        parts = [columns[is_moved[columns]] for columns in variables]
        theta = start.copy()
        theta[moved] = typical[moved]
        # A term that is as large as what it is taken from, like the depth of a dip, may leave no rate or variance.
        for part in [np.zeros(0, int), *filter(len, parts)]:
            trial = theta.copy()
            trial[part] *= SMALL_TERM
            if not any(self[j].places for j in part.tolist()) and self._is_possible(trial):
                return trial
        # The c of log(x - c) is a place that no row may pass.
        for part, share in product(filter(len, parts), JUST_BEYOND):
            trial = theta.copy()
            trial[part] = [self[j].across(theta, share) for j in part.tolist()]
            if self._is_possible(trial):
                return trial
        theta = start
        for part in filter(len, parts):
            trial = theta.copy()
            trial[part] = typical[part]
            if self._is_possible(trial):
                theta = trial
        return theta

    def _is_possible(self, theta: np.ndarray) -> bool:
        inside = np.isfinite(self._transform.forward(theta)).all()
        return bool(inside and self._joint.likelihood.evaluate(self.with_latents(theta), 0).finite)
