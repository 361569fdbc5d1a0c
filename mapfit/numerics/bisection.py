"""Bisection over whole arrays of counts or floats."""

from collections.abc import Callable

import numpy as np

_SIGN = np.int64(-(2**63))


def _ordinal(x: np.ndarray) -> np.ndarray:
    """Floats as integers in the same order, and back again."""
    bits = x.view(np.int64)
    return np.where(bits < 0, _SIGN - bits, bits)


def boundary(holds: Callable, inside: np.ndarray, step: np.ndarray, discrete: bool) -> tuple[np.ndarray, np.ndarray]:
    """The last value at which a condition holds, going from `inside` in the direction of `step`, and the next."""
    inside, step = inside.astype(float), np.sign(step) * np.ceil(np.abs(step)) if discrete else step
    outside, searching = inside + step, np.ones(inside.shape, bool)
    for turn in range(16 if discrete else 40):
        if not (searching := searching & holds(outside)).any():
            break
        step = np.where(searching, step * (4 if discrete or turn < 10 else 1e4), step)
        inside, outside = np.where(searching, outside, inside), np.where(searching, outside + step, outside)
    for _ in range(64):
        if discrete:
            middle = np.floor((inside + outside) / 2)
        else:  # halving the count of floats between the two finds an atom exactly, at any scale
            a, b = _ordinal(inside), _ordinal(outside)
            middle = _ordinal(((a >> 1) + (b >> 1) + (a & b & 1)).view(float)).view(float)
        if not (between := (middle != inside) & (middle != outside) & ~searching & ~np.isnan(middle)).any():
            break
        good = holds(middle)
        inside, outside = np.where(between & good, middle, inside), np.where(between & ~good, middle, outside)
    return np.where(searching, step * np.inf, inside), np.where(searching, step * np.inf, outside)


def least_reaching(
    log_cdf: Callable, wanted: np.ndarray, start: np.ndarray, scale: np.ndarray, discrete: bool
) -> np.ndarray:
    """The quantile: the least value whose log CDF reaches `wanted`."""
    below = log_cdf(start) < wanted

    def same_side(y: np.ndarray) -> np.ndarray:
        heights = log_cdf(y)
        return np.where(below, heights < wanted, heights >= wanted)

    last, first = boundary(same_side, start, np.where(below, scale, -scale), discrete)
    return np.where(below, first, last)
