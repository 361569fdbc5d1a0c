"""Tables of quantities, with limits by each method."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from mapfit.errors import check_method
from mapfit.hessian.transforms import ElementwiseTransform
from mapfit.inference.profile import profile_limits
from mapfit.inference.quantities import Quantities
from mapfit.inference.wald import critical_value, wald_table


@np.errstate(all="ignore")
def transformed_limits(
    values: np.ndarray, std_errors: np.ndarray, lower: np.ndarray, upper: np.ndarray, alpha: float
) -> np.ndarray:
    """Wald limits on the log or logit scale of each value's range, brought back to its own scale."""
    box = ElementwiseTransform(lower, upper)
    centre = box.forward(values)
    margin = critical_value(alpha) * std_errors / box.derivative(centre)
    limits = np.column_stack([box.backward(centre - margin), box.backward(centre + margin)])
    # A value that has rounded to its edge has no logit, and its error is as small as that rounding.
    for row in np.flatnonzero(~np.isfinite(centre)):
        limits[row] = np.clip(
            values[row] + critical_value(alpha) * std_errors[row] * np.array([-1, 1]), lower[row], upper[row]
        )
    return limits


def interval_table(
    blocks: list[Quantities], alpha: float = 0.05, method: str = "wald", advance: Callable[[], None] | None = None
) -> pd.DataFrame:
    """The table of estimates, with ``"wald"``, ``"transformed"`` or ``"profile"`` limits."""
    check_method(method, ("wald", "transformed", "profile"))
    parts = [(block.values, block.std_errors, *block.span) for block in blocks]
    values, std_errors, lower, upper = map(np.concatenate, zip(*parts, strict=True))
    testable = (lower < 0) & (upper > 0) & (not blocks[0].estimate.target.prior_names)
    limits = profile_limits(blocks, alpha, advance) if method == "profile" else None
    if method == "transformed":
        limits = transformed_limits(values, std_errors, lower, upper, alpha)
    return wald_table(
        [label for block in blocks for label in block.labels], values, std_errors, alpha, testable, limits
    )
