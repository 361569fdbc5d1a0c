"""Several fits side by side, for a paper."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import listing, unknown_name, warn
from mapfit.inference.hypotheses import same_moments
from mapfit.predict.design import same_design
from mapfit.report.record import Record

STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"))
# A number with more decimal places than this, or as large as this, is written with an exponent.
MOST_DECIMALS = 8
LARGEST_PLAIN = 1e9
# A row of the footer is left out if it would say this for every fit.
_USUAL = {"estimator": "MLE", "cov_type": "observed", "findings": ""}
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
        """As pandas' method, with one column of labels."""
        return self._printed().to_html(*args, **keywords)

    def to_latex(self, *args: Any, escape: bool = True, **keywords: Any) -> Any:
        """As pandas' method, with one column of labels, and with all text escaped by default."""

        def escaped(text: object) -> str:
            # After the line break that ends a row, LaTeX would read a bracket or a star as its argument.
            guard = "{}" if str(text).startswith(("[", "*")) else ""
            return guard + str(text).translate(_LATEX)

        plain = self._printed()
        plain = plain.map(escaped).rename(index=escaped, columns=escaped) if escape else plain
        return plain.to_latex(*args, **{"column_format": "l" + "r" * plain.shape[1], **keywords})


def _number(value: float, decimals: int) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:.{decimals}f}" if decimals <= MOST_DECIMALS and abs(value) < LARGEST_PLAIN else f"{value:.3e}"


def _decimals(estimate: float, error: float, digits: int) -> int:
    """At least `digits` places, and enough to show two digits of the standard error."""
    size = error if error > 0 else abs(estimate)
    return max(digits, 1 - math.floor(math.log10(size))) if 0 < size < math.inf else digits


def _estimate_cells(record: Record, digits: int, stars: bool) -> dict[tuple[str, str], str]:
    """The text of each estimate and standard error, by label and part."""
    cells = {}
    for (label, row), fixed in zip(record.parameters.table(0.05).iterrows(), record.parameters.fixed, strict=True):
        decimals = _decimals(row["estimate"], row["std_error"], digits)
        mark = next((mark for level, mark in STARS if stars and row["p_value"] < level), "")
        cells[label, "estimate"] = _number(row["estimate"], decimals) + mark
        cells[label, "std_error"] = "(fixed)" if fixed else f"({_number(row['std_error'], decimals)})"
    return cells


def _footer_cells(record: Record) -> dict[str, str]:
    statistics = record.statistics
    return {
        "nobs": "-" if math.isnan(statistics["nobs"]) else f"{statistics['nobs']:.10g}",
        "n_params": f"{statistics['n_params']:.0f}",
        **{name: _number(statistics[name], 2) for name in ("llf", "aic", "bic")},
        "estimator": record.estimator,
        "cov_type": record.cov_type,
        "findings": ", ".join(dict.fromkeys(finding.kind for finding in record.findings)),
    }


def text_table(
    records: Mapping[str, Record], moments: Mapping[str, np.ndarray], params: Any, digits: int, stars: bool
) -> Table:
    """A column of text for each record, under its key. `moments` has the `response_moments` of those that know them.

    The other arguments are those of `mapfit.table`.
    """
    first = next(iter(moments or records))
    differing = [name for name in moments if not same_moments(moments[first], moments[name])]
    if differing:
        warn(
            f"The responses or rows of {listing(map(repr, differing))} differ from those of {first!r}, so their llf, "
            "aic and bic cannot be compared. Fit all the models to the same complete rows."
        )
    (leader, reference), *others = records.items()
    differing = [name for name, record in others if not same_design(reference.design, record.design)]
    if differing:
        warn(
            f"The llf, aic and bic of {listing(map(repr, differing))} cannot be compared with those of {leader!r}: a "
            "restricted likelihood (REML) compares only with another that has the same coefficients and design. To "
            "compare designs, fit them all by maximum likelihood (ML), without reml=True."
        )
    rows = [(label, part) for label in _labels(records.values(), params) for part in ("estimate", "std_error")]
    footers = {name: _footer_cells(record) for name, record in records.items()}
    shown = [key for key in footers[first] if any(footer[key] != _USUAL.get(key) for footer in footers.values())]
    columns = {}
    for name, record in records.items():
        cells = _estimate_cells(record, digits, stars)
        columns[name] = [cells.get(row, "") for row in rows] + [footers[name][key] for key in shown]
    return Table(columns, pd.MultiIndex.from_tuples(rows + [(key, "") for key in shown]))


def _labels(records: Iterable[Record], params: Any) -> list[str]:
    """The labels that `params` names, or all of them, with those of one variable together."""
    variables: dict[str, list[str]] = {}
    for record in records:
        for name, label in zip(record.parameters.variable.tolist(), record.parameters.label, strict=True):
            variables.setdefault(name, []).append(label)
    known = {label: [label] for labels in variables.values() for label in labels} | variables
    if params is None:
        params = list(variables)
    names = [params] if isinstance(params, str) else params
    for name in names:
        if name not in known:
            raise unknown_name(name, known, "params=")
    return list(dict.fromkeys(label for name in names for label in known[name]))
