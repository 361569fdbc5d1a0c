"""The table of estimates for quantities, with limits from the likelihood's curvature or from its profile."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from mapfit.errors import check_method
from mapfit.inference.profile import profile_limits
from mapfit.inference.quantities import EstimatedQuantities
from mapfit.inference.wald import estimates_table, transformed_limits, zero_is_testable


def interval_table(
    blocks: Sequence[EstimatedQuantities],
    alpha: float = 0.05,
    method: str = "wald",
    advance: Callable[[], None] | None = None,
) -> pd.DataFrame:
    """The table with ``"wald"``, ``"transformed"`` or ``"profile"`` limits. `advance` is called after each profile."""
    check_method(method, ("wald", "transformed", "profile"))
    std_errors = np.concatenate([block.std_errors for block in blocks])
    limits = None
    if method == "profile":
        limits = profile_limits(blocks, alpha, advance)
    elif method == "transformed":
        values = np.concatenate([block.values for block in blocks])
        lower, upper = np.hstack([block.span for block in blocks])
        limits = transformed_limits(values, std_errors, lower, upper, alpha)
    return quantities_table(blocks, std_errors, alpha, limits)


def quantities_table(
    blocks: Sequence[EstimatedQuantities], std_errors: np.ndarray, alpha: float, limits: np.ndarray | None
) -> pd.DataFrame:
    """The table for m quantities in blocks, given m standard errors and, unless they are Wald's, (m, 2) limits."""
    labels = [label for block in blocks for label in block.labels]
    values = np.concatenate([block.values for block in blocks])
    lower, upper = np.hstack([block.span for block in blocks])
    testable = zero_is_testable(blocks[0].estimate.target, lower, upper)
    return estimates_table(labels, values, std_errors, alpha, testable, limits)
