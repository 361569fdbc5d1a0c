"""Derivatives by differences, for an operation that has no usable rule. Steps are found, not assumed."""

import itertools
from collections.abc import Callable

import numpy as np

# Steps to try, as multiples of the one that changes the input by its own size. Each is half the last.
_LADDER = 2.0 ** np.arange(6, -27, -1)
# Once neighbouring steps agree this well, smaller ones only add rounding error.
GOOD_AGREEMENT = 1e-9
# A noisy function gets no further than fair agreement. Past it, errors this much larger are noise that only grows.
FAIR_AGREEMENT, INTO_THE_NOISE = 1e-2, 1e3

type Line = Callable[[float], np.ndarray]


def best_step(line: Line, natural: float) -> float:
    """The step along a line at which extrapolated differences of both orders are steadiest."""
    centre, best, least = line(0.0), natural * 1e-4, np.inf
    raw: list[np.ndarray] = []
    for step in natural * _LADDER:
        up, down = line(step), line(-step)
        raw.append(np.stack([(up - down) / (2 * step), (up + down - 2 * centre) / step**2]))
        if len(raw) < 3 or not np.isfinite(raw[-3:]).all():
            continue
        coarse, fine = (4 * raw[-2] - raw[-3]) / 3, (4 * raw[-1] - raw[-2]) / 3
        slope, curve = np.abs(fine).max(axis=1)
        gaps = np.abs(fine - coarse).max(axis=1)
        rounding = np.finfo(float).eps * np.abs(centre).max() / step**2
        # A straight line has no curvature to compare with, so its slope sets the scale.
        size = max(curve, 1e-3 * slope / (natural * _LADDER[0]))
        error = (gaps[1] + rounding + gaps[0] / (natural * _LADDER[0])) / size if size else np.inf
        if error < least:
            best, least = step, error
        if least < GOOD_AGREEMENT or (least < FAIR_AGREEMENT and error > INTO_THE_NOISE * least):
            break
    return best


def slope(line: Line, step: float) -> np.ndarray:
    return (8 * (line(step) - line(-step)) - (line(2 * step) - line(-2 * step))) / (12 * step)


def curvature(line: Line, step: float) -> np.ndarray:
    near, far = line(step) + line(-step), line(2 * step) + line(-2 * step)
    return (16 * near - far - 30 * line(0.0)) / (12 * step**2)


def hessian(function: Callable[[np.ndarray], np.ndarray], moves: np.ndarray) -> np.ndarray:
    """Second derivatives of a scalar function of a displacement, per unit of each column of `moves`."""

    def along(move: np.ndarray, step: float) -> np.ndarray:
        return curvature(lambda t: function(t * move), step)

    result = np.diag(np.array([along(move, 1.0) for move in moves.T]))
    for i, j in itertools.combinations(range(moves.shape[1]), 2):
        both = along(moves[:, i] + moves[:, j], 0.5)
        result[i, j] = result[j, i] = (both - result[i, i] - result[j, j]) / 2
    return result
