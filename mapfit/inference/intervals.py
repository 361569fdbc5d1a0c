"""Tables of quantities, with limits by each method."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from mapfit.errors import check_method
from mapfit.inference.profile import profile_limits
from mapfit.inference.quantities import Quantities
from mapfit.inference.wald import estimates_table, transformed_limits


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
    return estimates_table(
        [label for block in blocks for label in block.labels], values, std_errors, alpha, testable, limits
    )
