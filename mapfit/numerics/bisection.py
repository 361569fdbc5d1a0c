"""Bisection over whole arrays of counts or floats, each element with its own bracket."""

from collections.abc import Callable

import numpy as np

# A step grows by these factors in turn while a bracket is sought. Counts stop at 4^16 first steps, or 4e9. Floats go
# on much faster after ten turns, since bisection on their bits costs the same at any width, and stop at 1e126.
DISCRETE_GROWTH = (4.0,) * 16
CONTINUOUS_GROWTH = (4.0,) * 10 + (1e4,) * 30
# Each halving settles one bit of a float.
MOST_HALVINGS = 64

_SIGN_BIT = np.int64(-(2**63))

type Elementwise = Callable[[np.ndarray], np.ndarray]


def _ordinal(x: np.ndarray) -> np.ndarray:
    """Floats as integers in the same order. On the bits of its result it is its own inverse."""
    bits = x.view(np.int64)
    return np.where(bits < 0, _SIGN_BIT - bits, bits)


def _middle_float(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The float with as many floats between it and `a` as `b`. Halving their count finds an atom at any scale."""
    first, second = _ordinal(a), _ordinal(b)
    mean = (first >> 1) + (second >> 1) + (first & second & 1)  # without overflow
    return _ordinal(mean.view(float)).view(float)


def boundary(holds: Elementwise, inside: np.ndarray, step: np.ndarray, discrete: bool) -> tuple[np.ndarray, np.ndarray]:
    """The last value at which a condition `holds`, going from `inside` in the direction of `step`, and the next value.

    All the arrays have one shape. The values are whole numbers if `discrete`, and infinite where it never fails.
    """
    if discrete:
        step = np.sign(step) * np.ceil(np.abs(step))
    inside = inside.astype(float)
    outside = inside + step
    searching = np.ones(inside.shape, bool)
    growths = DISCRETE_GROWTH if discrete else CONTINUOUS_GROWTH
    for growth in growths:
        searching = searching & holds(outside)
        if not searching.any():
            break
        step = np.where(searching, step * growth, step)
        inside = np.where(searching, outside, inside)
        outside = np.where(searching, outside + step, outside)
    for _ in range(MOST_HALVINGS):
        middle = np.floor((inside + outside) / 2) if discrete else _middle_float(inside, outside)
        between = (middle != inside) & (middle != outside) & ~searching & ~np.isnan(middle)
        if not between.any():
            break
        good = holds(middle)
        inside = np.where(between & good, middle, inside)
        outside = np.where(between & ~good, middle, outside)
    return np.where(searching, step * np.inf, inside), np.where(searching, step * np.inf, outside)


def least_reaching(
    log_cdf: Elementwise, wanted: np.ndarray, start: np.ndarray, scale: np.ndarray, discrete: bool
) -> np.ndarray:
    """The quantile: the least value whose log CDF reaches `wanted`. The search takes a step of `scale` from `start`."""
    below = log_cdf(start) < wanted

    def same_side(y: np.ndarray) -> np.ndarray:
        heights = log_cdf(y)
        return np.where(below, heights < wanted, heights >= wanted)

    last, first = boundary(same_side, start, np.where(below, scale, -scale), discrete)
    return np.where(below, first, last)
