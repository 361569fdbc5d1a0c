"""The table of random effects."""

import numpy as np
import pandas as pd

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.inference.discrete import discrete_tables
from mapfit.inference.satterthwaite import with_normal_df
from mapfit.inference.wald import estimates_table


@np.errstate(all="ignore")
def effects_table(estimate: Estimate) -> pd.DataFrame:
    """The table of each effect's conditional mode, with its standard error given the parameters and 95% limits."""
    density = estimate.target.full
    if not density.latents and not density.problem.summed:
        raise ModelError("This fit has no random effects. Name the variables to integrate out in random=.")
    layout = density.problem.joint.layout
    tables = []
    for name, function in density.latents.items():
        values = function.values(estimate.theta)
        std_errors = function.conditional_std_errors(estimate.theta) if estimate.converged else values * np.nan
        labels = list(layout.names(layout.columns[name].ravel()))
        tables.append(estimates_table(labels, values, std_errors, 0.05, testable=False))
    return with_normal_df(estimate, pd.concat([*tables, *discrete_tables(estimate, 0.05).values()]))
