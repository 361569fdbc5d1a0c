"""When two maxima are one. The search, its list of other maxima and the posterior's modes all ask this."""

from typing import NamedTuple

import numpy as np

from mapfit.numerics.tolerances import SAME_ROUGH_SUPREMUM
from mapfit.optimize.objective import Objective

# Points closer than a tenth of a standard error are one maximum. This is the square of that.
SAME_POINT = 1e-2
# A valley between two points is looked for at these shares of the way, since either peak may be narrow.
VALLEY_SHARES = (0.5, 0.25, 0.75, 0.1, 0.9, 0.01, 0.99)
# Two maxima at which no row's log-likelihood differs by this much are one fit under two labellings.
SAME_ROW = 1e-2


class Peak(NamedTuple):
    """A local maximum `x` (n,) with its `value`, and a factor (n, k) of its covariance."""

    x: np.ndarray
    value: float
    cov_factor: np.ndarray


def is_apart(objective: Objective, x: np.ndarray, value: float, peak: Peak) -> bool:
    """Whether a point with this value lies off a peak: some coordinate differs, and the way between them dips.

    Neither is enough alone. The top may be level for a stretch, as at a median, and a straight way falls off a narrow
    ridge that bends. A joint distance would overstate a move along such a ridge too.
    """
    if not ((x - peak.x) ** 2 > SAME_POINT * (peak.cov_factor**2).sum(axis=1)).any():
        return False
    floor = min(value, peak.value) - SAME_ROUGH_SUPREMUM
    return any(objective.value(x + share * (peak.x - x)) < floor for share in VALLEY_SHARES)
