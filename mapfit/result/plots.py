"""The members of `Fit` for plots."""

from __future__ import annotations

from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from mapfit.errors import ModelError, check_alpha
from mapfit.estimate.estimate import Estimate
from mapfit.result.posterior import Sampled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mapfit.inference.quantities import Quantities

# The pairs of this many parameters fill two rows of a slide.
MOST_PAIRED = 4


def _chosen(estimate: Estimate, params: Any, fitted: Estimate) -> list[Quantities]:
    """The quantities in `params` one by one, or all the parameters of `fitted`, less those that it fixes."""
    from mapfit.inference.quantities import parameters, quantities
    from mapfit.report.plot_data import elements

    names, free = fitted.target.problem.layout.names, fitted.target.free
    blocks = [parameters(estimate, names(free))] if params is None else quantities(estimate, params)
    return [one for one in elements(blocks) if one.labels[0] not in names(~free)]


class Plots(Sampled):
    @np.errstate(all="ignore")
    def plot_profile(self, params: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Figure:
        """The profile log-likelihood of each parameter, with Wald's quadratic and the profile limits.

        Parameters
        ----------
        params : str, PyTensor expression, or a list or dict of them, optional
            Variables, labels or derived quantities. By default every free parameter.
        alpha : float
            The cut is for limits of level ``1 - alpha``.
        ax : matplotlib.axes.Axes or an array of them, optional
            One for each panel.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Poisson("y", pm.HalfFlat("rate"), observed=[0, 1, 2])
        ...     figure = mapfit.fit().plot_profile()
        >>> figure.axes[0].get_xlabel()
        'rate'
        """
        from mapfit.report.panels import legend, panels
        from mapfit.report.plots import profile_panel

        check_alpha(alpha)
        chosen = _chosen(self._estimate, params, self._estimate)
        figure, axes = panels(len(chosen), ax)
        for axis, quantity in zip(axes, chosen, strict=True):
            profile_panel(axis, quantity, alpha)
        legend(figure, axes, ax is None)
        return figure

    @np.errstate(all="ignore")
    def plot_compare(self, params: Any = None, *, ax: Any = None) -> Figure:
        """The posterior, the MLE's normal approximation, the profile likelihood and the prior, on one axis.

        A fit that has no draws is sampled first, as for `compare`. The arguments are those of `plot_profile`.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[4, 1, 7])
        ...     figure = mapfit.fit(progressbar=False).plot_compare()
        >>> [text.get_text() for text in figure.legends[0].texts]
        ['posterior', 'profile likelihood', 'normal approximation', 'prior']
        """
        from mapfit.posterior.comparison import maximum
        from mapfit.report.panels import legend, panels
        from mapfit.report.plots import compare_panel

        chosen = _chosen(maximum(self._estimate, False), params, self._estimate)
        figure, axes = panels(len(chosen), ax)
        draws = self._flat_draws(self._draws, params)
        for column, (axis, quantity) in enumerate(zip(axes, chosen, strict=True)):
            compare_panel(axis, quantity, None if draws is None else draws[:, column])
        legend(figure, axes, ax is None)
        return figure

    @np.errstate(all="ignore")
    def plot_contour(self, params: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Figure:
        """For each pair of parameters: likelihood-ratio regions, the MLE's Wald ellipse, and any posterior draws.

        The other parameters are profiled out.

        Parameters
        ----------
        params : str or list of str, optional
            Two or more parameters, by variable or by label. By default the first four, or as many as `ax` can show.
        alpha : float
            The regions have the level ``1 - alpha``. A thinner line marks 50%.
        ax : matplotlib.axes.Axes or an array of them, optional
            One for each pair.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2, 4, 4, 5, 7, 8])
        ...     figure = mapfit.fit().plot_contour()
        >>> figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()
        ('mu', 'sigma')
        """
        from mapfit.inference.quantities import parameters
        from mapfit.posterior.comparison import maximum
        from mapfit.report.panels import legend, panels
        from mapfit.report.plots import contour_panel

        check_alpha(alpha)
        free = self._labels[self._estimate.target.free]
        labels = [label for label in dict.fromkeys(parameters(self._estimate, params).labels) if label in free]
        if params is None:
            labels = labels[: MOST_PAIRED if ax is None else int((1 + np.sqrt(1 + 8 * np.size(ax))) / 2)]
        if len(labels) < 2:
            raise ModelError("A contour plot needs two free parameters. For one, use plot_profile().")
        mle, pairs = maximum(self._estimate, False), list(combinations(range(len(labels)), 2))
        figure, axes = panels(len(pairs), ax, square=True)
        draws = self._flat_draws(self._posterior, labels)
        for axis, (i, j) in zip(axes, pairs, strict=True):
            contour_panel(axis, mle, labels[i], labels[j], None if draws is None else draws[:, [i, j]], alpha)
        legend(figure, axes, ax is None)
        if params is None and ax is None and len(labels) < len(free):
            figure.supxlabel(f"The first {len(labels)} of {len(free)} parameters", color="0.4", fontsize="medium")
        return figure

    def plot_residuals(
        self, kind: str = "quantile", *, var_name: Any = None, random_seed: Any = None, ax: Any = None
    ) -> Figure:
        """Residuals against normal quantiles, and against the fitted mean, for each observed variable.

        Where the fitted mean is constant or does not exist, the second panel is against the row. The arguments are
        those of `residuals`. Given one axis for each variable, only the first panel is drawn.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2, 4, 4, 5, 7, 8])
        ...     figure = mapfit.fit().plot_residuals()
        >>> [axis.get_xlabel() for axis in figure.axes]
        ['normal quantile', 'row']
        """
        from mapfit.model.responses import responses_of
        from mapfit.predict.residuals import residuals
        from mapfit.report.panels import legend, panels
        from mapfit.report.plot_data import against
        from mapfit.report.plots import quantile_panel, trend_panel

        responses = responses_of(self._estimate.target.problem, "A residual", var_name)
        found = [residuals(self._estimate, kind, x.name, random_seed).to_numpy() for x in responses]
        each = 1 if ax is not None and np.size(ax) < 2 * len(responses) else 2
        figure, axes = panels(each * len(responses), ax, square=True)
        for response, values, mine in zip(responses, found, np.reshape(axes, (-1, each)), strict=True):
            across, name = against(self._estimate, response)
            shown = ~np.isnan(values)
            quantile_panel(mine[0], values[shown], kind)
            if each == 2:
                trend_panel(mine[1], across[shown], values[shown], kind, name)
            for axis in mine if len(responses) > 1 else ():
                axis.set_title(response.name, parse_math=False)
        legend(figure, axes, ax is None)
        return figure

    def _flat_draws(self, drawn: Any, params: Any) -> np.ndarray | None:
        """One column for each quantity that `_chosen` gives."""
        from mapfit.posterior.draws import quantity_draws
        from mapfit.posterior.sample import Sample

        if not isinstance(drawn, Sample):
            return None
        draws = quantity_draws(drawn, self._estimate, lambda joint: _chosen(joint, params, self._estimate))[1]
        return draws.reshape(-1, draws.shape[-1])
