"""Several fits side by side, for a paper."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mapfit.errors import ModelError, listing, unknown_name, warn
from mapfit.inference.hypotheses import same_data

STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"))
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(pd.DataFrame):
    """A DataFrame of text, whose labels stay text in LaTeX and in HTML."""

    @property
    def _constructor(self) -> type:
        return Table

    def _printed(self) -> pd.DataFrame:
        """One column of labels, left blank beside each standard error."""
        plain = pd.DataFrame(self)
        if self.index.nlevels == 2:
            plain.index = pd.Index(["" if part == "std_error" else label for label, part in self.index])
        return plain

    def __repr__(self) -> str:
        return self._printed().to_string()

    def _repr_html_(self) -> str:
        # These classes stop MathJax from reading a label with dollar signs as a formula.
        return self.to_html(border=0, classes="tex2jax_ignore mathjax_ignore")

    def to_html(self, *args: Any, **keywords: Any) -> Any:
        return self._printed().to_html(*args, **keywords)

    def to_latex(self, *args: Any, escape: bool = True, **keywords: Any) -> Any:
        def escaped(text: object) -> str:
            # After the line break that ends a row, LaTeX would read a bracket or a star as its argument.
            return "{}" * str(text).startswith(("[", "*")) + str(text).translate(_LATEX)

        plain = self._printed()
        plain = plain.map(escaped).rename(index=escaped, columns=escaped) if escape else plain
        return plain.to_latex(*args, **{"column_format": "l" + "r" * plain.shape[1], **keywords})


def _number(value: float, decimals: int) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:.{decimals}f}" if decimals <= 8 and abs(value) < 1e9 else f"{value:.3e}"


def _decimals(estimate: float, error: float, digits: int) -> int:
    """At least `digits` places, and enough to show two digits of the standard error."""
    size = error if error > 0 else abs(estimate)
    return max(digits, 1 - math.floor(math.log10(size))) if 0 < size < math.inf else digits


def _column(fit: Any, digits: int, stars: bool) -> tuple[dict, dict]:
    cells, fixed_values = {}, fit._estimate.target.fixed_values
    for (label, row), fixed in zip(fit.to_frame().iterrows(), fixed_values, strict=True):
        decimals = _decimals(row["estimate"], row["std_error"], digits)
        mark = next((mark for level, mark in STARS if stars and row["p_value"] < level), "")
        cells[label, "estimate"] = _number(row["estimate"], decimals) + mark
        cells[label, "std_error"] = f"({_number(row['std_error'], decimals) if math.isnan(fixed) else 'fixed'})"
    notes = {name: _number(getattr(fit, name), 2) for name in ("llf", "aic", "bic")}
    notes = {"nobs": "-" if math.isnan(fit.nobs) else f"{fit.nobs:.10g}", "n_params": str(fit.n_params), **notes}
    notes["estimator"] = fit._estimate.target.estimator
    notes["cov_type"] = fit._estimate.cov_type
    notes["findings"] = ", ".join(dict.fromkeys(finding.kind for finding in fit.diagnostics))
    return cells, notes


def table(fits: Mapping[str, Any] | Sequence[Any], params: Any = None, digits: int = 3, stars: bool = False) -> Table:
    """Several fits side by side: each estimate above its standard error, then the statistics of each fit.

    Parameters
    ----------
    fits : dict or list of Fit
        By the heading of each column.
    params : list of str, optional
        The variables or labels to show, in order. By default all.
    digits : int
        Decimal places. A row has more if its standard error needs them.
    stars : bool
        Mark p-values below 0.05, 0.01 and 0.001.

    Returns
    -------
    pandas.DataFrame
        Of text, indexed by label and ``"estimate"`` or ``"std_error"``. Its ``to_latex`` and ``to_html``
        escape the labels.

    Warns
    -----
    FitWarning
        If the fits have different data, so that their likelihoods cannot be compared.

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
        fits = {f"({k})": fit for k, fit in enumerate(fits if isinstance(fits, list | tuple) else [fits], start=1)}
    if not fits or not all(hasattr(fit, "_estimate") for fit in fits.values()):
        raise ModelError("table takes results of mapfit.fit, as in {'small': fit1, 'large': fit2}.")
    if not isinstance(digits, int) or digits < 0:
        raise ModelError(f"digits= must be a whole number from 0 up, but it is {digits!r}.")
    (first, reference), *others = fits.items()
    if differing := [name for name, fit in others if not same_data(reference._estimate, fit._estimate)]:
        warn(
            f"The responses or rows of {listing(map(repr, differing))} differ from those of {first!r}, so their llf, "
            "aic and bic cannot be compared. Fit all the models to the same complete rows."
        )
    columns = {name: _column(fit, digits, stars) for name, fit in fits.items()}
    rows = [(label, part) for label in _labels(fits, params) for part in ("estimate", "std_error")]
    usual = {"estimator": "MLE", "cov_type": "observed", "findings": ""}
    shown = [key for key in columns[first][1] if any(notes[key] != usual.get(key) for _, notes in columns.values())]
    cells = {
        name: [*(estimates.get(row, "") for row in rows), *(notes[key] for key in shown)]
        for name, (estimates, notes) in columns.items()
    }
    return Table(cells, pd.MultiIndex.from_tuples([*rows, *((key, "") for key in shown)]))


def _labels(fits: Mapping[str, Any], params: Any) -> list[str]:
    """Every label, with those of one variable together."""
    variables: dict[str, dict[str, None]] = {}
    for fit in fits.values():
        layout = fit._estimate.target.problem.layout
        for name, positions in layout.columns.items():
            variables.setdefault(name, {}).update(dict.fromkeys(layout.names(positions.ravel())))
    known = {label: {label: None} for labels in variables.values() for label in labels} | variables
    names = list(variables) if params is None else [params] if isinstance(params, str) else params
    for name in names:
        if name not in known:
            raise unknown_name(name, known, "params=")
    return list(dict.fromkeys(label for name in names for label in known[name]))
