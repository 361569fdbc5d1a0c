"""`marginal_means`: a regression's adjusted means, and the contrasts among them."""

from typing import Any

import pandas as pd

from mapfit.predict import marginal_means as means
from mapfit.result import Fit, estimate_of


def marginal_means(
    fit: Fit, by: Any, at: Any = None, scale: str = "response", contrast: str | None = None, alpha: float = 0.05
) -> pd.DataFrame:
    """A regression's linear predictor at each level of a factor, averaged equally over the other factors.

    Numbers are at their means, and random effects at zero. A predictor with just two values counts as a factor.

    Parameters
    ----------
    fit : Fit
        Of a `regression` model.
    by : str or list of str
        The columns whose levels are the table's rows. A number needs values in `at`.
    at : dict, optional
        Values for some columns, in place of their means or of all their levels. A list is averaged over, unless its
        column is in `by`.
    scale : {"response", "link"}
        Whether the average goes through the inverse link. For an ordered or a categorical response that gives the
        probability of each level.
    contrast : {"pairwise", "reference"}, optional
        Give differences on that scale, ``"b - a"``, of each mean from every earlier one or from the first. Their
        p-values and limits hold jointly, by the multivariate normal or t. That is Tukey's or Dunnett's method.
    alpha : float

    Examples
    --------
    >>> import pandas as pd, mapfit
    >>> data = pd.DataFrame({"g": list("aabbcc"), "y": [1, 3, 4, 6, 9, 11]})
    >>> fit = mapfit.fit(mapfit.regression("y ~ g", data, "poisson"))
    >>> marginal_means(fit, "g", contrast="pairwise")["estimate"].round(3).to_dict()
    {'b - a': 3.0, 'c - a': 8.0, 'c - b': 5.0}
    """
    return means.marginal_means(estimate_of(fit, "marginal_means"), by, at, scale, contrast, alpha)
