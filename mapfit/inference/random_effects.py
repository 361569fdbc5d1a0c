"""The table of random effects."""

import numpy as np
import pandas as pd

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.inference.wald import estimates_table


@np.errstate(all="ignore")
def effects_table(estimate: Estimate) -> pd.DataFrame:
    density = estimate.target.full
    if not density.latents:
        raise ModelError("This fit has no random effects. Name the variables to integrate out in random=.")
    layout, tables = density.problem.joint.layout, []
    for name, function in density.latents.items():
        values, std_errors = function.values(estimate.theta), function.conditional_std_errors(estimate.theta)
        labels = list(layout.names(layout.columns[name].ravel()))
        tables.append(
            estimates_table(labels, values, std_errors if estimate.converged else std_errors * np.nan, 0.05, False)
        )
    return pd.concat(tables)
