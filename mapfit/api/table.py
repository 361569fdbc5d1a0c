"""`table`: several fits side by side, for a paper."""

from collections.abc import Mapping, Sequence
from typing import Any

from mapfit.api.load import StoredFit, contents_of
from mapfit.errors import ModelError, checked_count
from mapfit.inference.same_data import response_moments
from mapfit.report.record import record_of
from mapfit.report.table import CellOptions, Table, text_table
from mapfit.result import Fit, estimate_of

type AnyFit = Fit | StoredFit


def table(
    fits: Mapping[str, AnyFit] | Sequence[AnyFit],
    params: Any = None,
    digits: int = 3,
    stars: bool = False,
    *,
    limits: bool = False,
    alpha: float = 0.05,
    exponentiate: Any = False,
) -> Table:
    """Several fits side by side: each estimate above its standard error, then the statistics of each fit.

    Parameters
    ----------
    fits : dict or list of Fit
        By the heading of each column. Results of `load` will do.
    params : list of str, optional
        The variables or labels to show, in order. By default all.
    digits : int
        Decimal places. A row has more if its standard error needs them.
    stars : bool
        Mark p-values below 0.05, 0.01 and 0.001.
    limits : bool
        Show Wald limits, of level ``1 - alpha``, in place of standard errors.
    alpha : float
    exponentiate : bool, str or list of str
        Show exp of these variables or labels, such as odds ratios. True takes a formula's coefficients, and in another
        model every parameter that has no bound.

    Returns
    -------
    pandas.DataFrame
        Of text, indexed by label and ``"estimate"``, ``"std_error"`` or ``"limits"``. Its ``to_latex`` and ``to_html``
        give names in words and a key, and escape all text.

    Warns
    -----
    FitWarning
        If the fits have different data, or under REML different designs, so that their likelihoods cannot be compared.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2, 4, 4, 5, 7, 8])
    ...     fits = {"free": mapfit.fit(), "known": mapfit.fit(fixed={"sigma": 1})}
    >>> table(fits).loc["mu"].to_numpy().tolist()
    [['5.000', '5.000'], ['(0.816)', '(0.408)']]
    """
    if not isinstance(fits, Mapping):
        listed: Sequence[Any] = fits if isinstance(fits, list | tuple) else [fits]
        fits = {f"({number})": fit for number, fit in enumerate(listed, start=1)}
    if not fits or not all(isinstance(fit, Fit | StoredFit) for fit in fits.values()):
        raise ModelError("table takes results of mapfit.fit or mapfit.load, as in {'small': fit1, 'large': fit2}.")
    digits = checked_count(digits, "digits=", least=0)
    records, moments = {}, {}
    for name, fit in fits.items():
        if isinstance(fit, StoredFit):
            records[name], known = contents_of(fit)
        else:
            fitted = estimate_of(fit, "table")
            records[name] = record_of(fitted)
            known = response_moments(fitted.target)
        if known is not None:
            moments[name] = known
    return text_table(records, moments, params, CellOptions(digits, stars, limits, alpha, exponentiate))
