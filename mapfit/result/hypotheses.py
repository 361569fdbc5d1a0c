"""The members of `Fit` for the likelihood itself, and for tests."""

from typing import Any

import numpy as np
import pandas as pd

from mapfit.result.base import Estimates


class Hypotheses(Estimates):
    def loglike(self, point: Any) -> float:
        """The log-likelihood at any point, without priors. It is minus infinity outside the support.

        `point` is a dict by variable or by label, or a vector like `params`. Parameters that it leaves
        out are at their estimates.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Exponential("y", pm.HalfFlat("rate"), observed=[2.0, 3.0])
        ...     fit = mapfit.fit()
        >>> fit.loglike({"rate": 1})
        -5.0
        """
        from mapfit.inference import hypotheses

        return hypotheses.loglike(self._estimate, point)

    def _used_rows(self) -> tuple[np.ndarray, pd.Index]:
        from mapfit.predict.predictive import fitted_index

        target = self._estimate.target
        used, index = target.full.rows.used, fitted_index(target.problem, target.full.rows.total)
        return used, (pd.RangeIndex(len(used), name="row") if index is None else index)[used]

    @property
    def llf_obs(self) -> pd.Series:
        """Each row's part of `llf`, times its weight. A row whose response is missing is left out."""
        from mapfit.inference import sandwich as robust

        values, (used, index) = robust.row_values(self._estimate), self._used_rows()
        return pd.Series(values[used], index, name="llf")

    @property
    def score_obs(self) -> pd.DataFrame:
        """The gradient of each row's part of `llf`, in the parameters of `information`."""
        from mapfit.inference import sandwich as robust

        (free, scores), (used, index) = robust.row_scores(self._estimate), self._used_rows()
        return pd.DataFrame(scores[used], index, self._labels[free])

    def lr_test(self, null: Any) -> pd.Series:
        """The likelihood-ratio test: ``statistic``, ``df`` and ``p_value``.

        `null` is a dict like ``fixed=``, or the Fit of a nested model to the same data. If it holds one
        parameter on an edge, such as a variance at zero, the p-value is from the mixture of chi-squareds.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=14)
        ...     fit = mapfit.fit()
        >>> fit.lr_test({"p": 0.5}).round(4).to_dict()
        {'statistic': 3.2913, 'df': 1.0, 'p_value': 0.0696}
        """
        from mapfit.inference import hypotheses

        return hypotheses.lr_test(self._estimate, null._estimate if isinstance(null, Estimates) else null)

    def wald_test(self, null: Any) -> pd.Series:
        """Wald's test, with the fit's own covariance: ``statistic``, ``df`` and ``p_value``.

        `null` is a dict like ``fixed=``, or one or a list of expressions that are zero under the null.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     p = pm.Uniform("p", 0, 1, shape=2)
        ...     y = pm.Binomial("y", n=20, p=p, observed=[14, 8])
        ...     fit = mapfit.fit()
        >>> fit.wald_test(p[0] - p[1]).round(4).to_dict()
        {'statistic': 4.0, 'df': 1.0, 'p_value': 0.0455}
        """
        from mapfit.inference import hypotheses

        return hypotheses.wald_test(self._estimate, null)

    def score_test(self, null: Any) -> pd.Series:
        """The score test: ``statistic``, ``df`` and ``p_value``. `null` is a dict like ``fixed=``.

        It uses the observed information under the null, in a sandwich if the fit has robust or
        clustered errors.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, logit_p=pm.Flat("b"), observed=14)
        ...     fit = mapfit.fit()
        >>> fit.score_test({"b": 0}).round(4).to_dict()
        {'statistic': 3.2, 'df': 1.0, 'p_value': 0.0736}
        """
        from mapfit.inference import hypotheses

        return hypotheses.score_test(self._estimate, null)
