"""Derivatives by finite differences, and the rules that choose their steps.

A function with no known scale has its step found by trial (`best_step`). An exact gradient is differenced at a fixed
share of a standard error (`GRADIENT_STEP`, `uncorrelated_steps`), since each of its values is dear.
"""

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np

# Steps to try, as multiples of the one that changes the input by its own size. Each is half the last.
_LADDER = 2.0 ** np.arange(6, -27, -1)
# The rungs at which a search begins. The first leaves the input its sign. A higher one is tried only if a long step was
# the best, or none was fair: far from its input's range, a black box such as an ODE solver may never return.
_FIRST_RUNGS = (8, 6, 4, 2, 0)
# The multiple that is used if none of those gives finite differences: the fourth root of the machine's precision.
DEFAULT_STEP = 1e-4
# Once neighbouring steps agree this well, smaller ones only add rounding error.
GOOD_AGREEMENT = 1e-9
# With this agreement, standard errors have the digits that the manual states for a differenced term.
USABLE_AGREEMENT = 1e-7
# A noisy function gets no further than this agreement. Past it, errors that are so many times larger only grow.
FAIR_AGREEMENT = 1e-2
INTO_THE_NOISE = 1e3
# Where a function is nearly level between jumps, a step is this share of the shortest that met one.
SHARE_OF_A_JUMP = 1 / 16
# A second derivative counts as at least this share of the first over the longest step, as a straight line has none.
LEAST_BEND = 1e-3

# Differences are good to about 1e-7, and a wrong derivative rule is wrong in its first digits.
RULE_AGREEMENT = 1e-4
# The check of a rule is along a line scaled to standard errors. It starts its search for a step from this length,
# and takes derivatives that are smaller than the floor for zero.
CHECK_STEP = 0.1
CHECK_FLOOR = 1e-2
# Differences at these multiples of the best step show their own noise, and a gap counts if it is this many times that.
RETRIALS = np.array([1.0, 0.8, 0.6])
CHECK_MARGIN = 3

# For differences of an exact derivative, in standard errors. The error of a central one is the square of this.
GRADIENT_STEP = 2e-4
# Beside a bound the curvature may be that of a vanishing scale, and says little. It then counts for only this share.
CURVATURE_NEAR_BOUND = 1e-2
# A standard error is taken to be at least the parameter's size over this. A centred effect with a tiny scale pins its
# mean, which the integral over the effect leaves free.
MOST_PRECISION = 1e4
# A direction whose size relative to the parameters is above this moves one that is zero, and has no such limit.
_MOVES_A_ZERO = 1e200
# Eigenvalues of a correlation matrix are raised to this, which lengthens a step at most 1e5 times.
LEAST_EIGENVALUE = 1e-10

# A vector function of the distance along a line.
type Line = Callable[[float], np.ndarray]


def best_step(line: Line, *naturals: float) -> float:
    """The step at which Richardson-extrapolated differences of both orders change least when it is halved.

    `naturals` are guesses at the distance over which the function changes. Each is tried only if those before it
    gave no step with `USABLE_AGREEMENT`.
    """
    best, least = naturals[-1] * DEFAULT_STEP, np.inf
    line = cache(line)
    for natural in naturals:
        for rung in _FIRST_RUNGS:
            step, error = _best_on_ladder(line, natural, _LADDER[rung:])
            among_the_longest = step >= natural * _LADDER[rung + 4]
            if error < FAIR_AGREEMENT and not among_the_longest:
                break
        if error < least:
            best, least = step, error
        if least < USABLE_AGREEMENT:
            break
    return best


def _best_on_ladder(line: Line, natural: float, ladder: np.ndarray) -> tuple[float, float]:
    """The best of the steps `natural * ladder`, and the relative error of its differences."""
    centre = line(0.0)
    longest = natural * _LADDER[0]
    best = natural * DEFAULT_STEP
    least = np.inf
    raw: list[np.ndarray] = []
    for step in natural * ladder:
        up, down = line(step), line(-step)
        raw.append(np.stack([(up - down) / (2 * step), (up + down - 2 * centre) / step**2]))
        if len(raw) < 3 or not np.isfinite(raw[-3:]).all():
            continue
        coarse = (4 * raw[-2] - raw[-3]) / 3
        fine = (4 * raw[-1] - raw[-2]) / 3
        first, second = np.abs(fine).max(axis=1)
        first_gap, second_gap = np.abs(fine - coarse).max(axis=1)
        rounding = np.finfo(float).eps * np.abs(centre).max() / step**2
        size = max(second, LEAST_BEND * first / longest)
        error = (second_gap + rounding + first_gap / longest) / size if size else np.inf
        if error < least:
            best, least = step, error
        if least < GOOD_AGREEMENT or (least < FAIR_AGREEMENT and error > INTO_THE_NOISE * least):
            break
    if least < FAIR_AGREEMENT:
        return best, least
    # The slope over a jump doubles as the step is halved, until the step falls short of it.
    slopes = np.array([np.abs(pair * [[1.0], [step]]).max() for pair, step in zip(raw, natural * ladder, strict=False)])
    (jumps,) = np.nonzero(slopes[1:] < FAIR_AGREEMENT * slopes[:-1])
    if len(jumps):
        best = natural * ladder[jumps[-1]] * SHARE_OF_A_JUMP
    return best, least


def first_derivative(line: Line, step: float) -> np.ndarray:
    """The five-point central difference at zero, whose error is of order step^4."""
    return (8 * (line(step) - line(-step)) - (line(2 * step) - line(-2 * step))) / (12 * step)


def second_derivative(line: Line, step: float) -> np.ndarray:
    """The five-point central second difference at zero, whose error is of order step^4."""
    near = line(step) + line(-step)
    far = line(2 * step) + line(-2 * step)
    return (16 * near - far - 30 * line(0.0)) / (12 * step**2)


def differenced_hessian(function: Callable[[np.ndarray], np.ndarray], moves: np.ndarray) -> np.ndarray:
    """M'HM, (k, k), for a scalar function of a displacement, where each of the k columns of `moves` M is a step."""

    def along(move: np.ndarray, step: float) -> np.ndarray:
        return second_derivative(lambda t: function(t * move), step)

    result = np.diag(np.array([along(move, 1.0) for move in moves.T]))
    for i, j in itertools.combinations(range(moves.shape[1]), 2):
        both = along(moves[:, i] + moves[:, j], 0.5)
        result[i, j] = result[j, i] = (both - result[i, i] - result[j, j]) / 2
    return result


def disagree_with_differences(line: Line, first: float, second: float) -> bool:
    """Whether a scalar function's claimed derivatives at zero are further from differences than noise explains."""
    steps = best_step(line, CHECK_STEP) * RETRIALS
    trials = np.array([[first_derivative(line, step), second_derivative(line, step)] for step in steps])
    measured = trials[0].ravel()
    gap = np.abs(measured - [first, second]).max()
    noise = np.ptp(trials, axis=0).max()
    return bool(gap > RULE_AGREEMENT * np.abs(measured).max(initial=CHECK_FLOOR) + CHECK_MARGIN * noise)


def uncorrelated_steps(
    point: np.ndarray, basis: np.ndarray, curvature: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A (k, k) matrix M such that the columns of ``basis @ M`` are steps for differencing a gradient; and its inverse.

    `basis` is (p, k), `curvature` is a guess at the Hessian along it, and `room` (p,) is the distance from `point` to
    the nearer bound. A step is `GRADIENT_STEP` standard errors, or that share of the room. The directions that meet
    no bound are also decorrelated, so that collinear parameters lose no digits.
    """
    curvature = np.nan_to_num(curvature, posinf=0.0, neginf=0.0)
    precision = np.sqrt(np.abs(curvature.diagonal()))
    nearness = (np.abs(basis) / room[:, None]).max(axis=0)
    unbounded = (nearness == 0) & (precision != 0)
    relative_size = (np.abs(basis) / np.maximum(np.abs(point), 1e-300)[:, None]).max(axis=0)

    scale = np.where(nearness > 0, np.maximum(nearness, precision * CURVATURE_NEAR_BOUND), 1.0)
    scale[unbounded] = precision[unbounded]
    limited = unbounded & (relative_size < _MOVES_A_ZERO)
    scale[limited] = np.minimum(scale, MOST_PRECISION * relative_size)[limited]

    block = np.ix_(unbounded, unbounded)
    values, vectors = np.linalg.eigh((curvature / scale / scale[:, None])[block])
    lengths = np.sqrt(np.clip(np.abs(values), LEAST_EIGENVALUE, 1.0))
    mixing = np.eye(len(scale))
    unmixing = np.eye(len(scale))
    mixing[block] = vectors / lengths
    unmixing[block] = (vectors * lengths).T
    return GRADIENT_STEP * mixing / scale[:, None], unmixing * scale / GRADIENT_STEP
