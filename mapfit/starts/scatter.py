"""Long climbs from points that are scattered over magnitudes, for where a survey's ranges have misled it.

A survey moves a few parameters at a time, within ranges that are read from the formula. Here all are drawn at once,
and mostly without those ranges: near 1, near the size of some data, or within decades of the first start. Most are
positive, as most parameters were meant to be. They climb in logarithms, which keeps their signs, crosses decades in a
few steps, and straightens a valley such as that of ``c * x**n``. The lower half is dropped after each stage
(successive halving).
"""

import numpy as np

from mapfit.hessian.density import traced_terms
from mapfit.starts.population import Points
from mapfit.starts.roles import Roles

# A point has its own shares of the four sources of values, from a Dirichlet distribution with these parameters. So some
# points trust the ranges throughout, and some not at all.
SOURCES = (0.9, 0.3, 0.6, 0.2)
# The standard deviations, in decades, of a value around the first start's, and around 1 or a size from the data.
AROUND_THE_START = 1.0
AROUND_A_SIZE = 0.4
# This share of the values are made positive, unless they are places or logarithms.
POSITIVE_SHARE = 0.7
# The points that climb are spread over this share of the possible ones. The very highest have often lost a term.
HIGHEST_SHARE = 0.2
# A point climbs in the logarithms of this share of its parameters. The others can cross zero.
LOGGED_SHARE = 0.8
# The steps in each stage, as multiples of a survey's.
STAGES = (1, 2, 3)
# The climbs end early when so many of the highest points are this near in value to a regular maximum.
WITNESSES = 3
NEAR = 0.5


def scattered(roles: Roles, theta: np.ndarray, directions: np.ndarray, is_regular: bool) -> Points:
    """The ends of climbs along `directions` (p, k), highest first. What is not drawn is as at the maximum `theta`."""
    effort = roles.effort
    population = roles.population(theta, directions)
    level = population.valued(theta[None]).values[0]
    points = population.valued(_drawn(roles, theta, effort.drawn)).highest_first()
    count = min(effort.climbed, len(points.values))
    if not count:
        return points
    points = points.select(np.linspace(0, max(HIGHEST_SHARE * len(points.values), count) - 1, count).astype(int))
    eligible = ~roles.logged & ~roles.tangled
    for stage in STAGES:
        in_logs = eligible & (roles.random.random(points.thetas.shape) < LOGGED_SHARE)
        points = population.climbed(points.thetas, stage * effort.steps, in_logs).highest_first()
        if not len(points.values) or (
            is_regular and np.sum(abs(points.values[:WITNESSES] - level) < NEAR) == WITNESSES
        ):
            break
        count = max(count // 2, 1)
        points = points.select(slice(count))
    return points


def _drawn(roles: Roles, theta: np.ndarray, count: int) -> np.ndarray:
    """Points (count, p) in which all is new but the scales, and a simplex or the like is as at the first start."""
    random = roles.random
    thetas = np.tile(np.where(roles.scales, theta, roles.origin), (count, 1))
    shares = random.dirichlet(SOURCES, count).cumsum(axis=1)[:, :-1]
    sizes = _sizes_of_the_data(roles, count)
    for j in roles.ranges.in_order(np.flatnonzero(roles.free & ~roles.scales & ~roles.tangled).tolist()):
        extent = roles.ranges[j]
        if j in roles.frequencies:
            thetas[:, j] = random.choice(roles.frequencies[j], count)
            continue
        in_range = extent.drawn(thetas, random.random(count), random)
        factors = 10 ** random.normal(0, [[AROUND_THE_START], [AROUND_A_SIZE], [AROUND_A_SIZE]], (3, count))
        factors[2] *= random.choice(sizes, count)
        if extent.logged:
            others = np.log(factors) + np.array([[roles.origin[j]], [0], [0]])
        else:
            others = factors * [[abs(roles.origin[j])], [1], [1]]
        values = np.choose((random.random((count, 1)) > shares).sum(axis=1), [in_range, *others])
        if not (extent.logged or extent.places):
            values = np.where(random.random(count) < POSITIVE_SHARE, np.abs(values), values)
        thetas[:, j] = np.where((extent.lower < values) & (values < extent.upper), values, in_range)
    return roles.in_order(thetas)


def _sizes_of_the_data(roles: Roles, count: int) -> np.ndarray:
    """The sizes of random values from each column that the rows read, twice, and their reciprocals."""
    terms = traced_terms(roles.density)
    columns = [column for term in terms for column in term.function.data if len(column)]
    sizes = np.abs(np.concatenate([[1.0], *(roles.random.choice(column, count) for column in columns)]))
    sizes = sizes[np.isfinite(np.log(sizes))]
    return np.concatenate([sizes, sizes, 1 / sizes])
