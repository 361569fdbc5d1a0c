"""The table that every set of estimates is shown in."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapfit.errors import ModelError

COLUMNS = pd.Index(["estimate", "std_error", "z", "p_value", "lower", "upper"])


def critical_value(alpha: float) -> float:
    """The normal quantile for a two-sided interval of level ``1 - alpha``."""
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise ModelError(f"alpha must be between 0 and 1, such as 0.05 for 95% limits, but it is {alpha!r}.")
    return -float(special.ndtri(alpha / 2))


@np.errstate(all="ignore")
def wald_table(
    index: Any, values: np.ndarray, std_errors: np.ndarray, alpha: float, testable: Any = True, limits: Any = None
) -> pd.DataFrame:
    """Estimates with a test of zero for those that are `testable`, and Wald's limits unless others are given."""
    z, margin = np.where(testable & (std_errors > 0), values / std_errors, np.nan), critical_value(alpha) * std_errors
    lower, upper = (values - margin, values + margin) if limits is None else limits.T
    columns = np.stack([values, std_errors, z, 2 * special.ndtr(-np.abs(z)), lower, upper])
    return pd.DataFrame(columns.T, index, COLUMNS.copy(), copy=False)
