"""Whether two fits have the same data, so that their likelihoods can be compared."""

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.inference.fit_statistics import nobs
from mapfit.model.responses import responses_of
from mapfit.target import Target

# Responses, or sums of weights, that differ by less than this share were the same before rounding.
SAME_DATA = 1e-9


def same_data(one: Estimate, other: Estimate) -> bool:
    """Whether two fits have the same responses, in any order and however weighted."""
    return same_moments(response_moments(one.target), response_moments(other.target))


def same_moments(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two results of `response_moments` agree. NaN, which is unknown, differs from nothing."""
    scale = np.abs(one)
    scale[2:] = scale[2:].max()
    return not (np.abs(one - other) > SAME_DATA * scale).any()


@np.errstate(all="ignore")
def response_moments(target: Target) -> np.ndarray:
    """Six numbers that identify the data, whatever their order and however they are weighted.

    They are the number of rows, the number of responses, their mean m, and for d = y - m the mean of |d|, the root
    mean square of d, and that of its positive part. Those that a likelihood of Potentials lacks are NaN.
    """
    n_rows = nobs(target)
    values, counts = [np.zeros(0)], [np.zeros(0)]
    if target.problem.structure.responses:
        for response in responses_of(target.problem, ""):
            weights = np.ones(1) if target.problem.weights is None else target.response_weights(response)
            values.append(np.ravel(response.values).astype(float))
            counts.append(weights.repeat(response.values.size // len(weights)))
    y, count = np.concatenate(values), np.concatenate(counts)
    used = (count > 0) & np.isfinite(y)
    if not used.any():
        return np.append(n_rows, np.full(5, np.nan))
    y, shares = y[used], count[used] / count[used].sum()
    mean = shares @ y
    gaps = y - mean
    spreads = shares @ np.abs(gaps), np.sqrt(shares @ gaps**2), np.sqrt(shares @ np.maximum(gaps, 0) ** 2)
    return np.array([n_rows, count[used].sum(), mean, *spreads])
