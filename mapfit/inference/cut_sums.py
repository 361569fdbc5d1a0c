"""A check on results that lie far from the estimate, where a sum over an unbounded count may stop too soon."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.marginal.discrete import is_cut_short
from mapfit.model.summation import TooLarge

# The sum is doubled at most this many times, each of which costs as much as all before it.
MOST_DOUBLINGS = 2
# A number that changes by less than this share of its size when the sum is doubled does not depend on the cut.
SAME_RESULT = 1e-4


def with_longer_sums(
    fitted: Estimate, values: np.ndarray, compute: Callable[[Estimate], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """`values`, which ``compute(fitted)`` gave, from sums that are long enough; and a mask of those that still move."""
    target = fitted.target
    moving = np.full(values.shape, is_cut_short(target.problem))
    with suppress(TooLarge):
        for _ in range(MOST_DOUBLINGS):
            if not moving.any():
                break
            target = target.on(replace(target.problem, reach=2 * target.problem.reach))
            longer = compute(replace(fitted, target=target))
            moving = ~np.isclose(values, longer, SAME_RESULT, 0.0, equal_nan=True)
            values = longer
    return values, moving
