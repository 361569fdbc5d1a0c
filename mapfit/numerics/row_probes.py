"""How a function of rows, whose inside cannot be seen, treats each row: by itself, in sequence, or against the rest.

A function such as x - min(x) learns something from the rows that it is given, and means something else on other rows.
Both probes take it as `at(positions)`: its values, with rows along the first axis, for some rows of a fixed table.
"""

import warnings
from collections.abc import Callable

import numpy as np

type OnRows = Callable[[np.ndarray], np.ndarray]

# A probe reads at most this many of the fitted rows.
PROBED_ROWS = 1000
# The same arithmetic on an array of another length differs by rounding, which stays below this share of the values.
ROUNDING = 1e-11
# An adaptive solver takes other steps for other rows. Its error stays below this share of the values' range.
SOLVER_ERROR = 1e-3
# New rows may be a small step from the fitted ones, as in a derivative. An error must be below this share of the step.
SHARE_OF_STEP = 1e-2
# An axis with this share of the rows still runs over them, as a lag or a difference of neighbours does.
MOST_ROWS = 2 / 3


def has_most_rows(length: int, n_rows: int) -> bool:
    """Whether an axis of this length is long enough to run over `n_rows` rows, and not over their groups."""
    return length >= MOST_ROWS * n_rows


def probed_rows(n_rows: int) -> np.ndarray:
    """The positions of the fitted rows that the probes read: a run from the first, then some spread over the rest."""
    if n_rows <= PROBED_ROWS:
        return np.arange(n_rows)
    run = PROBED_ROWS // 2 + 1
    return np.concatenate([np.arange(run), np.linspace(run, n_rows - 1, PROBED_ROWS - run).astype(int)])


def runs_along_rows(at: OnRows, fitted: np.ndarray) -> bool:
    """Whether each row's value follows from the earlier rows and their order, as a lag's or a filter's does.

    `fitted` holds the values of the table's first rows, when those are given together.
    """
    first = np.arange(min(len(fitted), PROBED_ROWS) // 2 + 1)
    order = np.random.default_rng(0).permutation(first)
    in_order = _attempt(at, first)
    if in_order is None:  # it is written for this number of rows, and so for their positions
        return True
    if not _agree(in_order, fitted[first], _solver_error(fitted)):
        return False
    shuffled = _attempt(at, order)
    if shuffled is None:
        return True
    ignores_order = _agree(shuffled, in_order[order], _solver_error(fitted))
    ignores_values = _agree(shuffled, in_order, 0.0)  # a count of the rows, which would start again in new ones
    return not ignores_order and not ignores_values


def keeps_rows_apart(at: OnRows, fitted: np.ndarray, new: np.ndarray) -> bool:
    """Whether fitted rows and new ones, given together, keep the values `fitted` and `new` that they have apart.

    The table holds the fitted rows and then the new ones.
    """
    some = probed_rows(len(fitted))
    together = _attempt(at, np.concatenate([some, len(fitted) + np.arange(len(new))]))
    if together is None:
        return False
    tolerance = _solver_error(fitted)
    if new.shape == fitted.shape and _are_numbers(new, fitted):
        tolerance = np.minimum(tolerance, SHARE_OF_STEP * _largest(new - fitted))
    return _agree(together[: len(some)], fitted[some], tolerance) and _agree(together[len(some) :], new, tolerance)


def _attempt(at: OnRows, positions: np.ndarray) -> np.ndarray | None:
    try:
        # These are not the user's rows, so a complaint about them would only mislead.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return at(positions)
    except Exception:  # the function is the user's, and may raise anything
        return None


def _are_numbers(*arrays: np.ndarray) -> bool:
    return all(array.dtype.kind in "fiu" for array in arrays)


def _largest(values: np.ndarray) -> np.ndarray:
    """The largest finite magnitude in each column."""
    return np.abs(values).max(axis=0, initial=0, where=np.isfinite(values))


def _solver_error(values: np.ndarray) -> np.ndarray | float:
    if values.dtype.kind != "f":
        return 0.0
    return SOLVER_ERROR * _largest(values - np.nan_to_num(values[0], posinf=0, neginf=0))


def _agree(values: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | float) -> bool:
    if values.shape != expected.shape:
        return False
    if not _are_numbers(values, expected):
        return bool((values == expected).all())
    allowed = tolerance + ROUNDING * _largest(expected)
    return bool(np.isclose(values, expected, rtol=0, atol=allowed, equal_nan=True).all())
