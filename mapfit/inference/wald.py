"""The table that every set of estimates is shown in."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapfit.errors import ModelError


def critical_value(alpha: float) -> float:
    """The normal quantile for a two-sided interval of level ``1 - alpha``."""
    if not 0 < alpha < 1:
        raise ModelError(f"alpha must be between 0 and 1, such as 0.05 for 95% limits, but it is {alpha!r}.")
    return -float(special.ndtri(alpha / 2))


@np.errstate(all="ignore")
def wald_table(index: Any, values: np.ndarray, errors: np.ndarray, alpha: float, testable: Any = True) -> pd.DataFrame:
    """Estimates with Wald limits, and with a test of zero for those that are `testable`."""
    z, margin = np.where(testable & (errors > 0), values / errors, np.nan), critical_value(alpha) * errors
    columns = [values, errors, z, 2 * special.ndtr(-np.abs(z)), values - margin, values + margin]
    return pd.DataFrame(np.column_stack(columns), index, ["estimate", "std_error", "z", "p_value", "lower", "upper"])
