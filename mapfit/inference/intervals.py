"""The table of estimates for quantities, with limits from the likelihood's curvature or from its profile."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from mapfit.errors import check_method, listing, warn
from mapfit.hessian.parameters import Parameters
from mapfit.inference.profile import profile_limits
from mapfit.inference.quantities import EstimatedQuantities
from mapfit.inference.wald import estimates_table, transformed_limits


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
        limits = transformed_limits(values, std_errors, lower, upper, alpha, _df(blocks))
    return quantities_table(blocks, std_errors, alpha, limits)


def quantities_table(
    blocks: Sequence[EstimatedQuantities], std_errors: np.ndarray, alpha: float, limits: np.ndarray | None
) -> pd.DataFrame:
    """The table for m quantities in blocks, given m standard errors and, unless they are Wald's, (m, 2) limits."""
    labels = [label for block in blocks for label in block.labels]
    values = np.concatenate([block.values for block in blocks])
    testable = np.concatenate([block.testable for block in blocks])
    for block in blocks:
        _explain_gaps(block)
    return estimates_table(labels, values, std_errors, alpha, testable, limits, _df(blocks))


def _df(blocks: Sequence[EstimatedQuantities]) -> np.ndarray | None:
    found = [block.df for block in blocks if block.df is not None]
    return np.concatenate(found) if found else None


def _explain_gaps(block: EstimatedQuantities) -> None:
    """Warn of an estimate or a standard error that is missing, unless one of the fit's findings is the reason."""
    fitted = block.estimate
    if isinstance(block.function, Parameters) or not fitted.at_maximum:
        return
    labels, undefined = np.array(block.labels), np.isnan(block.values)
    if undefined.any():
        warn(
            f"{listing(labels[undefined])} has no value at the estimate: its formula meets something like 0 / 0, "
            "missing data, or the logarithm or root of a negative number. Check the expression against params."
        )
    rough = ~undefined & ~np.isfinite(block.std_errors)
    if rough.any() and not fitted.findings:
        warn(
            f"{listing(labels[rough])} has no standard error, as it is infinite or has no finite slope at the "
            "estimate. Use method='bootstrap', or a function of it that is smooth there."
        )
