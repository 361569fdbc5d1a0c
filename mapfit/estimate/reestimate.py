"""Maximising a target from the estimate of a similar one: with other data, or with more parameters fixed."""

import numpy as np

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.numerics.tolerances import SAME_MAXIMUM
from mapfit.target import Target


def warm_start(fitted: Estimate) -> np.ndarray | None:
    """The estimate (p,) if it is regular. Far out or on a bound there is no gradient to follow, so None."""
    return fitted.theta if fitted.diagnosis.is_regular else None


def reestimate(target: Target, near: np.ndarray | None, search: SearchSettings | None = None) -> Estimate:
    """Maximise from the parameter vector `near`, with these settings, or from scratch if it is None.

    If that ends in any doubt the start may be why, so a fit from scratch is returned unless it is lower.
    """
    if near is None:
        return estimate(target)
    bounds = target.density.bounds
    inside = (near > bounds.lower) & (near < bounds.upper)
    try:
        found = estimate(target, np.where(inside, near, np.nan), search)
    except ModelError:  # the start is outside the support that new data set
        return estimate(target)
    if not found.findings:
        return found
    fresh = estimate(target)
    return found if found.at_maximum and found.value > fresh.value + SAME_MAXIMUM else fresh
