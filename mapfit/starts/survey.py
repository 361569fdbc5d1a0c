"""A survey of a density that is not concave, which proposes the starts for a search.

Each block of parameters is scanned over the range of the data, with the other terms left where they are, and all are
also drawn afresh together. The best point from every part of each scan then takes some of Newton's steps. So a narrow
maximum does not have to beat a broad one until both have been climbed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from mapfit.starts.draws import draws
from mapfit.starts.grids import grids
from mapfit.starts.population import Points, is_batched
from mapfit.starts.roles import LARGEST_BLOCK, VALUES_ONLY, Roles, unit_columns
from mapfit.starts.scatter import scattered

# Under a scale that is this share of its best value a normal row loses 48, and a Student's t with 4 degrees about 6.
NARROWER = 0.1
HEAVY_TAILS_LOSS = 10.0
# A survey from afar is repeated for each block, up to this many times.
MOST_PURSUITS = 4
# So many pairs of terms are tried in each other's places.
MOST_EXCHANGES = 3


@dataclass
class Survey:
    """Surveys the objective whose parameters have these `roles`."""

    roles: Roles

    def around(self, x: np.ndarray) -> Points:
        """The ends of short climbs from the best points of each scan through `x`, highest first."""
        roles = self.roles
        theta = roles.transform.backward(x)
        solver = roles.population(theta, unit_columns(len(theta), roles.solved_in_scans))
        scans = [(block, roles.solve(solver, thetas)) for block, thetas in draws(roles, theta)]
        scans += grids(roles, solver, theta)
        if not scans:
            return Points(np.zeros((0, len(theta))), np.zeros(0))
        effort = roles.effort
        parts = max(effort.climbed // len(scans), 1)
        ends = _joined([points.select(_best_of_each_part(points, block, parts)) for block, points in scans])
        highest = ends.select(np.argsort(-ends.values)[: effort.climbed])
        ends = _joined([highest, self._of_other_signs(_joined([points for _, points in scans]), theta)])
        if effort.steps:
            ends = _joined([ends, *(roles.solve(solver, swapped) for swapped in self._exchanges(theta))])
            heavy_tails = self._has_heavy_tails(theta)
            if heavy_tails:  # a wide scale blurs into one the maxima that each follow some of the rows
                ends.thetas[1::2] = roles.multiplied(ends.thetas[1::2], roles.scales, NARROWER)
            ends = roles.population(theta, self._directions(x, heavy_tails)).climbed(ends.thetas, effort.steps)
        return ends.highest_first()

    @property
    def origin(self) -> np.ndarray:
        """The first start with its curves amid the data, in the objective's coordinates."""
        roles = self.roles
        x = roles.transform.forward(roles.origin)
        return x if np.isfinite(x).all() and roles.objective.value(x) > -np.inf else roles.finder.usable

    def is_astray(self, x: np.ndarray) -> bool:
        """Whether a parameter that enters nonlinearly, and that the user did not start, is outside its range.

        Those in a loop have no range, and are astray if most have changed sign: two negative rates can mimic growth.
        """
        roles = self.roles
        theta = roles.transform.backward(x)
        scanned = roles.nonlinear & ~roles.tangled
        scanned[roles.transform.owners[roles.finder.given]] = False
        ranges = [roles.ranges[j] for j in np.flatnonzero(scanned).tolist()]
        flipped = [theta[x.position] * roles.origin[x.position] < 0 for x in ranges if not x.sites]
        return sum(flipped) > max(len(flipped) / 2, 1) or not all(x.is_amplitude or x.covers(theta) for x in ranges)

    def from_afar(self) -> Points:
        """As `around`, from the origin and then from each best point: a sum of curves gains a term each time."""
        roles = self.roles
        points = self.around(self.origin)
        pursuits = 1 if roles.effort is VALUES_ONLY else min(len(roles.blocks), MOST_PURSUITS)
        for _ in range(pursuits - 1):
            if not len(points.values):
                break
            x = roles.transform.forward(points.thetas[0])
            if not np.isfinite(x).all():
                break
            points = _joined([points, self.around(x)]).highest_first()
        return points

    def at_large(self, x: np.ndarray, is_regular: bool) -> Points:
        """The ends of long climbs from scattered points, which owe nothing but their scales to the maximum `x`."""
        return scattered(self.roles, self.roles.transform.backward(x), self._directions(x, False), is_regular)

    def _of_other_signs(self, points: Points, theta: np.ndarray) -> Points:
        """For each solved parameter, the best point that gives it the other sign. A product has maxima with both."""
        flipped = (points.thetas * theta < 0)[:, self.roles.solved]
        values = np.where(flipped, points.values[:, None], -np.inf)[:, flipped.any(axis=0)]
        return points.select(np.unique(values.argmax(axis=0))[: self.roles.effort.climbed // 2])

    def _exchanges(self, theta: np.ndarray) -> Iterator[np.ndarray]:
        """Points (3, p) with two terms in each other's places, which unlike ones cannot reach one at a time.

        The first two have their widths exchanged too. In the last two, their other values and any weights are the
        origin's, since the present ones may suit only the present places.
        """
        roles = self.roles
        placed = [block for block in roles.blocks if roles.ranges[block[0]].places]
        pairs = (pair for pair in combinations(placed, 2) if set(pair[0]).isdisjoint(pair[1]))
        for one, other in islice(pairs, MOST_EXCHANGES):
            swapped = np.tile(theta, (3, 1))
            renewed = [*one, *other, *np.flatnonzero(roles.tangled)]
            swapped[1:, renewed] = roles.origin[renewed]
            for j, k in zip(one, other, strict=False):
                swapped[: 3 if j == one[0] else 2, [j, k]] = theta[[k, j]]
            yield roles.inside(swapped, theta)

    def _has_heavy_tails(self, theta: np.ndarray) -> bool:
        """Whether the rows lose far less under a narrower scale than normal ones would."""
        roles = self.roles
        if roles.scales.sum() != 1 or not is_batched(roles.density):
            return False
        narrower = roles.multiplied(theta, roles.scales, NARROWER)
        loss = roles.density.evaluate(theta, 0).value - roles.density.evaluate(narrower, 0).value
        return bool(0 < loss < HEAVY_TAILS_LOSS * roles.density.longest_term)

    def _directions(self, x: np.ndarray, heavy_tails: bool) -> np.ndarray:
        """The directions (p, k) in which to climb. Under light tails a lone scale changes no order, and stays."""
        roles = self.roles
        owners = roles.transform.owners
        moving = ~roles.scales[owners] if roles.scales.sum() == 1 and not heavy_tails else np.ones(len(x), bool)
        coupled = roles.transform.coupled[owners]
        directions = unit_columns(len(roles.free), owners)
        if coupled.any():
            directions[:, coupled] = roles.transform.jvp(x, np.eye(len(x))[:, coupled])
        return directions[:, moving]


def _joined(sets: list[Points]) -> Points:
    return Points(np.concatenate([x.thetas for x in sets]), np.concatenate([x.values for x in sets]))


def _best_of_each_part(points: Points, block: list[int], parts: int) -> np.ndarray:
    """The positions of the highest points in about so many stretches: half of the first parameter, half of the next."""
    others = block[1:LARGEST_BLOCK] if parts >= 2 * LARGEST_BLOCK else []
    counts = [parts // 2, *(parts // 2 // len(others) for _ in others)] if others else [parts]
    is_chosen = np.zeros(len(points.values), bool)
    chosen = []
    for j, count in zip(block, counts, strict=False):
        order = np.argsort(points.thetas[:, j], kind="stable")
        if not is_chosen.all():
            order = order[~is_chosen[order]]
        # A table with a stretch in each row, which its last point fills up.
        ends = np.arange(min(count, len(order)) + 1) * len(order) // min(count, len(order))
        table = order[np.minimum(ends[:-1, None] + np.arange(np.diff(ends).max()), ends[1:, None] - 1)]
        chosen.append(table[np.arange(len(table)), points.values[table].argmax(axis=1)])
        is_chosen[chosen[-1]] = True
    return np.concatenate(chosen)
