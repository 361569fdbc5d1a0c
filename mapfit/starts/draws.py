"""The random points of a survey: each block of parameters drawn again over its range, and then all of them together."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from mapfit.starts.population import is_batched
from mapfit.starts.roles import LARGEST_BLOCK, VALUES_ONLY, Roles, unit_columns

# The roots of x ** (d + 1) = x + 1. Multiples of their inverse powers spread evenly in d dimensions, modulo 1.
EVEN_RATIOS = (1.618033988749895, 1.324717957244746, 1.220744084605760)
# A scan across the data's range has this many times the points of another, since its maxima are the narrowest.
PLACE_SHARES = 4
# In a scan of several parameters, each keeps its present value in this share of the points.
KEPT_SHARE = 0.1
# A place does so more often, since it can be right while the shape around it is wrong.
KEPT_PLACES = 0.25
# This share of a scan is drawn from the curvature at the present point, which knows how the parameters trade off.
CURVATURE_SHARE = 0.2
# Such a move is between these multiples of one that changes each row's density by a factor of about e.
CURVATURE_MOVES = (0.3, 30.0)
# This share has its places on the rows that fit worst, where a term of the model is likeliest to be missing.
MISFIT_SHARE = 0.3
# The parameters of a simplex or the like are drawn from this many points, since each costs a call of their transform.
COUPLED_DRAWS = 24
# Their coordinates are logarithms or the like, so that a move of this size makes one element dominate.
COUPLED_MOVE = 3.0
# The data do not feel a parameter whose curvature, over its own size, is below this.
LEAST_FELT = 1e-8


def draws(roles: Roles, theta: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each block with its random points (m, p), and then points in which everything nonlinear is new."""
    random = roles.random
    everything = list(dict.fromkeys(j for block in roles.blocks for j in block))
    tangled = roles.tangled & roles.free
    blocks = roles.blocks if len(roles.blocks) > 1 or tangled.any() else []
    most = roles.effort.climbed - 1
    if len(blocks) > most:
        blocks = [blocks[k] for k in random.choice(len(blocks), most, replace=False)]
    if not everything and not tangled.any():
        return
    shares = np.array([PLACE_SHARES if roles.ranges[block[0]].places else 1 for block in blocks] + [2])
    # A scan of places is as fine however many terms there are, where points come in batches.
    total = min(shares.sum(), 2 * PLACE_SHARES + 2) if is_batched(roles.density) else shares.sum()
    *counts, count = np.maximum(roles.effort.drawn * shares // total, 1).tolist()
    hessian = roles.density.evaluate(theta, 2).hessian if roles.effort is not VALUES_ONLY else None
    for block, mine in zip(blocks, counts, strict=True):
        thetas = _redrawn(roles, theta, block, mine, hessian)
        # The other terms have bent to make up for this one, if it is wrong. So some points have them as at first.
        others = roles.free & ~roles.scales
        others[block] = False
        thetas[2::3, others] = roles.origin[others]
        thetas[1::3, tangled] = roles.origin[tangled]  # a term with no weight is not felt, wherever it is put
        yield block, thetas
    # The present point's other values suit its own shape only, so half of these have the first start's.
    fresh = _redrawn(roles, theta, everything, count, hessian)
    fresh[::2, ~roles.nonlinear & ~roles.scales] = roles.origin[~roles.nonlinear & ~roles.scales]
    # One that would be solved for has no gradient to be solved by while its branch is not taken.
    unfelt = roles.solved & (hessian.diagonal() == 0) if hessian is not None else np.zeros(len(theta), bool)
    for j in np.flatnonzero(unfelt).tolist():
        fresh[:, j] = roles.ranges[j].drawn(fresh, random.random(count), random)
    if tangled.any():
        pool = _tangled_points(roles)[:, tangled]
        # Where other parameters are drawn too, the first start's values serve in half of the points.
        picks = np.arange(count) % COUPLED_DRAWS * (random.random(count) < (0.5 if everything else 1.0))
        fresh[:, tangled] = pool[picks]
    if hessian is not None:
        fresh = np.vstack([fresh, _beside_the_felt(roles, theta, hessian, count // 4)])
    yield everything or [int(tangled.argmax())], fresh


def _beside_the_felt(roles: Roles, theta: np.ndarray, hessian: np.ndarray, count: int) -> np.ndarray:
    """Copies of `theta`, if the data do not feel some parameters, with each of those near one that they do feel.

    The term that has taken all of the data shows where those are, even if no response does, as in a Potential.
    """
    plain = roles.free & ~roles.tangled
    is_felt = np.abs(hessian.diagonal()) * theta**2 > LEAST_FELT
    felt, unfelt = np.flatnonzero(plain & is_felt), np.flatnonzero(plain & ~is_felt)
    if not (len(felt) and len(unfelt)):
        return np.zeros((0, len(theta)))
    others = roles.random.choice(felt, (count, len(unfelt)))
    thetas = np.tile(theta, (count, 1))
    thetas[:, unfelt] = theta[others] + roles.random.normal(size=others.shape) / np.abs(hessian[others, others]) ** 0.5
    return roles.inside(thetas, roles.origin)


def _tangled_points(roles: Roles) -> np.ndarray:
    """The first start, and points (p,) around it: at random, and far along single coordinates, as to a vertex."""
    x = roles.finder.usable
    moves = np.linspace(0, COUPLED_MOVE, COUPLED_DRAWS)[:, None] * roles.random.normal(size=(COUPLED_DRAWS, len(x)))
    axes = roles.random.permutation(np.flatnonzero(roles.tangled[roles.transform.owners]))[: COUPLED_DRAWS // 4]
    along = COUPLED_MOVE / 2 * unit_columns(len(x), axes).T
    moves[1 : 2 * len(axes) + 2] = [*along, *-along, -along.sum(axis=0)]
    return np.array([roles.transform.backward(x + move) for move in moves])


def _redrawn(roles: Roles, theta: np.ndarray, block: list[int], count: int, hessian: np.ndarray | None) -> np.ndarray:
    """`count` copies of `theta` with the parameters of a block drawn again."""
    random = roles.random
    thetas = np.tile(theta, (count, 1))
    if not block:
        return thetas
    order = roles.ranges.in_order(block)
    shares = [KEPT_PLACES if roles.ranges[j].places else KEPT_SHARE for j in order]
    kept = random.random((count, len(block))) < (shares if len(block) > 1 else 0)
    given = roles.transform.owners[roles.finder.given]
    near_given = random.random(count) < 0.5
    quantiles = _even_points(count, len(block), random)
    ranged = [k for k, j in enumerate(order) if j not in roles.frequencies]
    drawn = roles.ranges.drawn_together([order[k] for k in ranged], thetas, quantiles[:, ranged], random)
    for k, j in enumerate(order):
        values = random.choice(roles.frequencies[j], count) if j in roles.frequencies else next(drawn)
        if j in given:  # a start from the user tells the size of a parameter better than the data can
            factors = np.exp(random.normal(size=count) * random.random(count))
            nearby = roles.multiplied(roles.origin, np.arange(len(theta)) == j, factors[:, None])
            values = np.where(near_given, nearby[:, j], values)
        thetas[:, j] = np.where(kept[:, k], theta[j], values)
    if hessian is not None and np.isfinite(hessian).all():
        few = int(CURVATURE_SHARE * count)
        thetas[:few, block] = theta[block] + _curvature_moves(roles, hessian[np.ix_(block, block)], few)
    if len(block) <= LARGEST_BLOCK:
        _move_to_misfits(roles, thetas[count - int(MISFIT_SHARE * count) :], theta, block)
    return roles.inside(thetas, theta)


def _move_to_misfits(roles: Roles, thetas: np.ndarray, theta: np.ndarray, block: list[int]) -> None:
    """Put a block's places on rows that fit badly at `theta`. Coordinates in several columns share a row."""
    sites = {j: roles.ranges[j].places[0] for j in roles.ranges.in_order(block) if roles.ranges[j].places}
    if not sites or not len(thetas):
        return
    lead = next(iter(sites.values()))
    if not lead.stage.is_last:
        return
    values = lead.stage.function.values(roles.ranges.with_latents(theta))[lead.stage.chosen[lead.rows]]
    misfits = np.cumsum(np.nan_to_num(np.median(values) - values).clip(0))
    if not 0 < misfits[-1] < np.inf:
        return
    rows = lead.rows[np.searchsorted(misfits, misfits[-1] * roles.random.random(len(thetas)))]
    for j, site in sites.items():
        same_rows = site.stage is lead.stage and np.array_equal(site.rows, lead.rows)
        same_column = np.array_equal(site.in_order[0], lead.in_order[0])
        if site is lead or (same_rows and not same_column and not site.meeting.partner.varies):
            thetas[:, j] = site.places(thetas, rows)


def _curvature_moves(roles: Roles, hessian: np.ndarray, count: int) -> np.ndarray:
    sizes = np.sqrt(np.abs(hessian.diagonal()))
    sizes = np.where(sizes > 0, sizes, np.inf)
    scaled = hessian / sizes / sizes[:, None]
    curvatures, axes = np.linalg.eigh(scaled if np.isfinite(scaled).all() else np.nan_to_num(scaled))
    normals = roles.random.normal(size=(count, len(sizes))) / np.sqrt(np.abs(curvatures) + 1e-12)
    rows = len(roles.finder.guesses.response.values)
    lengths = _curvature_lengths(count) * np.sqrt(rows / len(sizes))
    return lengths * (normals @ axes.T) / sizes


@lru_cache(maxsize=64)
def _curvature_lengths(count: int) -> np.ndarray:
    return np.geomspace(*CURVATURE_MOVES, count)[:, None]


def _even_points(count: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Points (count, width) in the unit cube. With few columns they fill it more evenly than chance would."""
    if width > LARGEST_BLOCK:
        return random.random((count, width))
    steps = EVEN_RATIOS[width - 1] ** -np.arange(1.0, width + 1)
    return (random.random(width) + np.arange(count)[:, None] * steps) % 1
