"""The scans of a survey along one parameter, for maxima that are too narrow for random points to meet."""

from collections.abc import Iterator

import numpy as np

from mapfit.hessian.density import traced_terms
from mapfit.starts.population import Points, Population, is_batched
from mapfit.starts.roles import LARGEST_BLOCK, VALUES_ONLY, Roles

# Beside the best point of each part of a scan over the gaps, so many of the best of all are climbed.
BEST_GAPS = 6
# Their ends differ little, so the solved parameters take this many steps there.
SOLVING_STEPS = 3
# A scan of lengths that has this many local maxima is of a period, and is repeated in steps of frequency.
ROUGH_SCAN = 5
LENGTHS_SCANNED = 48
# A place within a wave has a maximum in each cycle. These moves, in standard errors, meet the next within 0.5 radian.
FRINGE_MOVES = np.concatenate([-np.geomspace(3e3, 3, 48), [0], np.geomspace(3, 3e3, 48)])
# A parameter that has left its range, where it has no gradient to return by, is tried at this many values in it.
RETURNS = 10
# An event is tried in up to this many gaps. Where there are more, its maxima in them are seldom apart.
MOST_TIMES = 128


def grids(roles: Roles, solver: Population, theta: np.ndarray) -> Iterator[tuple[list[int], Points]]:
    """Each place in every gap of its data, and each length that proves to be a period at every frequency."""
    scanned = np.flatnonzero(roles.nonlinear & ~roles.tangled).tolist()

    def along(j: int, values: np.ndarray) -> Points:
        thetas = np.tile(theta, (len(values) + 1, 1))
        thetas[:-1, j] = values
        return roles.solve(solver, thetas)

    for j, values in _times_of_events(roles):
        if j in scanned and len(values):
            yield [j], along(j, values)
    if len(scanned) > 2 * LARGEST_BLOCK or not (roles.finder.guesses.has_curves or roles.density.is_nonsmooth):
        return
    for j in sorted(set(scanned) - roles.frequencies.keys()):
        extent = roles.ranges[j]
        if extent.places and is_batched(roles.density) and not roles.density.is_nonsmooth:
            error = np.abs(roles.density.evaluate(theta, 2).hessian[j, j]) ** -0.5
            fringes = _fringes(along(j, theta[j] + error * FRINGE_MOVES))
            if len(fringes.values):
                yield [j], fringes
        # A smooth density leads from a point near its maximum to the maximum, so the draws are fine enough for it.
        if extent.places and (roles.density.is_nonsmooth or not is_batched(roles.density)):
            points = along(j, extent.grid(theta, roles.effort.grid))
            yield [j], points
            if roles.density.is_nonsmooth:  # each gap may have a maximum, and the best gaps are neighbours
                best = points.select(np.argsort(-points.values)[:BEST_GAPS])
                yield [j], best
                # Where the density jumps at a row and slopes between rows, the maxima are at the ends of gaps.
                thetas = np.repeat(best.thetas, 2, axis=0)
                thetas[:, j] = extent.ends_of_gaps(theta, best.thetas[:, j]).ravel()
                yield [j], solver.climbed(thetas, SOLVING_STEPS)
        elif extent.lengths and not extent.places and len(scanned) <= LARGEST_BLOCK and roles.effort is not VALUES_ONLY:
            points = along(j, extent.grid(theta, LENGTHS_SCANNED))
            rises = np.diff(points.values[:-1])
            if np.sum((rises[:-1] > 1) & (rises[1:] < -1)) >= ROUGH_SCAN:
                yield [j], along(j, extent.harmonics(theta, 8 * roles.effort.grid))
            elif not extent.covers(theta):
                yield [j], points
        elif not extent.covers(theta):
            yield [j], along(j, extent.grid(theta, RETURNS))


def _fringes(points: Points) -> Points:
    """The local maxima in the upper half of a scan by `FRINGE_MOVES`, other than the point that it moves from."""
    values = points.values[: len(FRINGE_MOVES)]
    middle = (points.values[-1] + values[[0, -1]].max()) / 2
    peaks = 1 + np.flatnonzero(values[1:-1] > np.maximum(np.maximum(values[:-2], values[2:]), middle))
    return points.select(peaks[FRINGE_MOVES[peaks] != 0])


def _times_of_events(roles: Roles) -> Iterator[tuple[int, np.ndarray]]:
    """Each parameter that times an event in a differential equation, with a value for each gap among its times."""
    bounds = roles.density.bounds
    places: dict[int, np.ndarray] = {}
    for term in traced_terms(roles.density):
        places |= term.function.times_of_events()
    for j, values in places.items():
        inside = values[(bounds.lower[j] < values) & (values < bounds.upper[j])]
        yield j, inside[:: 1 + len(inside) // MOST_TIMES]
