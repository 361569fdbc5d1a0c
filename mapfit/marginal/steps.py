"""Steps towards the effects' mode from far away, where Newton's own overshoot, fall short or do not exist."""

import numpy as np

from mapfit.marginal.integrands import Integrand, moved
from mapfit.numerics.sparse_cholesky import Factor, Pattern
from mapfit.numerics.tolerances import RELATIVE_ROUNDING

# The log determinant is only first-order accurate in the mode, so the inner decrement is wanted to rounding.
AT_MODE = 1e-20
# Below this decrement a full step is safe, and its gain may be lost in the rounding of the value.
FULL_STEP = 1e-4
# A search along a step takes at most this many values. Half of them can find a bend to six digits.
MOST_TRIALS = 40
# A step that loses is quartered. Once it is shorter than this share, it shrinks by that share's square root instead.
LEAST_QUARTERED = 1 / 16
# A shortened step that gains over this share of its prediction has stopped short of the bend that it overshot.
AS_PREDICTED = 0.9
# A step that gains this many times its prediction is on an exponential slope, and is doubled while that gains more.
DOUBLING_RATIO = 1.2
# The shares of a dominant diagonal that are tried in turn. All of it is enough, unless the pattern has sums.
DAMPINGS = np.array([0.0, *4.0 ** np.arange(-5, 1), 1e2, 1e4, 1e8])


def nearest(points: np.ndarray, wanted: np.ndarray) -> int:
    """The row of `points` whose relative differences from `wanted` add up to the least."""
    gaps = np.abs(points - wanted) / np.maximum(np.abs(points) + np.abs(wanted), np.finfo(float).tiny)
    return int(gaps.sum(axis=1).argmin())


def damped_factor(pattern: Pattern, entries: np.ndarray, gradient: np.ndarray) -> Factor | None:
    """The factor of a positive definite matrix near H, which has these `entries` and is not so itself.

    Its diagonal is d_i (1 + m sum_j |H_ij| / sqrt(d_i d_j)), with d_i = |H_ii| and twice the least m that will do. That
    has no units, and an effect is damped only as much as its own links call for.
    """
    sizes = np.abs(entries[pattern.starts[pattern.place]])
    own = sizes[: pattern.size]
    own[own == 0] = gradient[own == 0] ** 2
    rows, columns = pattern.positions
    links = np.where((rows != columns) & (entries != 0), np.abs(entries) / np.sqrt(sizes[rows] * sizes[columns]), 0.0)
    links[np.isinf(links)] = 1.0
    dominant = (np.bincount(rows, links, len(sizes)) + np.bincount(columns, links, len(sizes)))[: pattern.size]
    dominant += bool(pattern.n_sums)
    damped = entries.copy()

    def factor(damping: float) -> Factor | None:
        damped[pattern.diagonal] = own * (1 + damping * dominant)
        return pattern.factor(damped)

    for damping in DAMPINGS:
        found = factor(damping)
        if found is not None:
            return factor(2 * damping) if damping else found
    return None


def searched_step(
    integrand: Integrand, point: np.ndarray, gradient: np.ndarray, step: np.ndarray, least_doubled: float
) -> tuple[np.ndarray | None, int]:
    """`step` (q,) with a length of its own in each independent block, or None if one cannot gain; and the trials made.

    One length for all would suit only the worst. A part that loses is shortened until it gains, and bisected while it
    has not reached the bend beyond which it lost (Goldstein's rule). One whose decrement is above `least_doubled` is
    doubled while that gains more.
    """
    blocks = integrand.blocks
    slopes = np.bincount(blocks, step * gradient)
    before = integrand.by_block(point)
    rounding = RELATIVE_ROUNDING * np.abs(before)

    def gains_at(multiples: np.ndarray) -> np.ndarray:
        return integrand.by_block(moved(point, integrand.effects, step * multiples[blocks])) - before

    best = gains_at(np.ones(len(slopes)))
    shrinking = ~((best >= -rounding) | ((slopes < FULL_STEP) & np.isfinite(best)))
    growing = (best > DOUBLING_RATIO * slopes / 2) & (slopes > least_doubled)
    good, too_long = np.where(shrinking, 0.0, 1.0), np.ones(len(slopes))
    trials = 0
    while (shrinking.any() or growing.any()) and trials < MOST_TRIALS:
        trials += 1
        shorter = too_long * np.sqrt(np.minimum(too_long, LEAST_QUARTERED))
        shorter = np.where(good > 0, np.sqrt(good) * np.sqrt(too_long), shorter)
        multiples = np.where(shrinking, shorter, good * (1 + growing))
        gains = gains_at(multiples)
        growing &= gains > best
        best = gains
        gaining = shrinking & (gains >= -rounding)
        good = np.where(growing | gaining, multiples, good)
        too_long = np.where(gaining, too_long, multiples)
        shrinking &= ~gaining | (gains > AS_PREDICTED * multiples * (1 - multiples / 2) * slopes + rounding)
    return (step * good[blocks] if good.all() else None), trials
