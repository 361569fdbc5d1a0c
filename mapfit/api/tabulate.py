"""`Fit.derived`, in the form in which survival curves and return levels call it."""

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.predict.row_tables import Tabulate
from mapfit.result import Fit, estimate_of


def tabulator(fit: Fit, title: str, alpha: float) -> Tabulate:
    """Tables from `fit` with limits of coverage ``1 - alpha`` and no test. Warnings call the quantity `title`."""

    def tabulate(fitted: Estimate, graph: Variable, method: str) -> pd.DataFrame:
        source = fit
        if fitted is not estimate_of(fit, title):  # it has gained an effect for each new group
            if method == "posterior":
                raise ModelError("The posterior has no draws for a group that the fit never saw. Use method='wald'.")
            source = Fit(fitted, progressbar=False)
        return source.derived({title: graph}, alpha=alpha, method=method).assign(z=np.nan, p_value=np.nan)

    return tabulate
