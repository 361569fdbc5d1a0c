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
    rows, weights = target.full.rows, target.row_weights
    n_rows = nobs(target)
    if rows.data_rows is not None:
        rows, weights = rows.data_rows, weights[rows.units]
    values, counts = [np.zeros(0)], [np.zeros(0)]
    if target.problem.structure.responses:
        for response in responses_of(target.problem, ""):
            y = np.ravel(response.values).astype(float)
            values.append(y[~np.isnan(y)])
            counts.append(np.ones(len(values[-1])))
            if target.problem.weights is not None:
                term = rows.terms.get(response.name) or rows.terms[response.name.removesuffix("_observed")]
                value_rows = term.rows
                if response.is_split and response.values.ndim > len(term.shape) > 0:  # its rows may have gaps
                    value_rows = (term.first or 0) + np.nonzero(~np.isnan(response.values))[0]
                counts[-1] = np.repeat(weights[value_rows], len(values[-1]) // len(value_rows))
    y, count = np.concatenate(values), np.concatenate(counts)
    used = (count > 0) & np.isfinite(y)
    if not used.any():
        return np.append(n_rows, np.full(5, np.nan))
    y, shares = y[used], count[used] / count[used].sum()
    mean = shares @ y
    gaps = y - mean
    spreads = shares @ np.abs(gaps), np.sqrt(shares @ gaps**2), np.sqrt(shares @ np.maximum(gaps, 0) ** 2)
    return np.array([n_rows, count[used].sum(), mean, *spreads])
