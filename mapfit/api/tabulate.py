"""`Fit.derived`, in the form in which survival curves and return levels call it."""

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from mapfit.estimate.estimate import Estimate
from mapfit.predict.row_tables import Tabulate
from mapfit.result import Fit


def tabulator(fit: Fit, title: str, alpha: float) -> Tabulate:
    """Tables from `fit` with limits of coverage ``1 - alpha`` and no test. Warnings call the quantity `title`."""

    def tabulate(fitted: Estimate, graph: Variable, method: str) -> pd.DataFrame:
        # An estimate that has gained effects for new groups cannot use what `fit` has cached, such as its draws.
        source = fit if fitted is fit._estimate else Fit(fitted, _progressbar=fit._progressbar)
        return source.derived({title: graph}, alpha=alpha, method=method).assign(z=np.nan, p_value=np.nan)

    return tabulate
