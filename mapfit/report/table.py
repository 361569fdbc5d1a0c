"""Several fits side by side, for a paper."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import listing, warn
from mapfit.inference.same_data import same_moments
from mapfit.predict.design import same_design
from mapfit.report import printing
from mapfit.report.printing import fixed_point
from mapfit.report.record import Record

# A row of the footer is left out if it would say this for every fit.
_USUAL = {"estimator": "MLE", "cov_type": "observed", "findings": ""}
_FOOTER_NAMES = {
    "nobs": "Observations",
    "n_params": "Parameters",
    "llf": "Log-likelihood",
    "aic": "AIC",
    "bic": "BIC",
    "estimator": "Estimator",
    "cov_type": "Standard errors",
    "findings": "Cautions",
}
_COV_TYPE_NAMES = {
    "observed": "model-based",
    "cluster": "clustered",
    "hac": "Newey-West",
    "survey": "survey design",
}


@dataclass(frozen=True)
class CellOptions:
    """How an estimate is written. The fields are arguments of `mapfit.table`."""

    digits: int
    stars: bool
    limits: bool
    alpha: float
    exponentiate: Any


class Table(pd.DataFrame):
    """A DataFrame of text. In LaTeX and HTML it has the names in ``attrs["names"]``, and ``attrs["notes"]`` below."""

    @property
    def _constructor(self) -> type:
        return Table

    def _printed(self, in_words: bool = True) -> pd.DataFrame:
        """One column of labels, left blank below each estimate."""
        plain = pd.DataFrame(self)
        if self.index.nlevels == 2:
            if in_words:
                plain = plain.copy()
                is_cov_type, is_findings = (self.index.isin([(key, "")]) for key in ("cov_type", "findings"))
                plain[is_cov_type] = plain[is_cov_type].replace(_COV_TYPE_NAMES)
                plain[is_findings] = plain[is_findings].replace("_", " ", regex=True)
            names = {"estimate": self.attrs.get("names", {}), "": _FOOTER_NAMES}
            if not in_words:
                names = {"estimate": {}, "": {}}
            plain.index = pd.Index([names[part].get(x, x) if part in names else "" for x, part in self.index])
        return plain

    def __repr__(self) -> str:
        return "\n".join([self._printed(in_words=False).to_string(), *self.attrs.get("notes", ())[1:]])

    def _repr_html_(self) -> str:
        return self.to_html(border=0)

    def to_html(self, buf: Any = None, **keywords: Any) -> Any:
        """As pandas' method, with one column of names, and the notes."""
        return printing.to_html(self._printed(), self.attrs.get("notes", ()), buf, **keywords)

    def to_latex(self, buf: Any = None, *, escape: bool = True, **keywords: Any) -> Any:
        """As pandas' method, with one column of names and the notes, and with all text escaped by default."""
        return printing.to_latex(self._printed(), self.attrs.get("notes", ()), buf, escape, **keywords)


def _estimate_cells(record: Record, options: CellOptions, exponentiate: set[str]) -> dict[tuple[str, str], str]:
    """The text of each estimate, standard error and pair of limits, by label and part."""
    table = printing.exponentiated(record.parameters.table(options.alpha), exponentiate)
    cells = {}
    for (label, row), fixed in zip(table.iterrows(), record.parameters.fixed, strict=True):
        decimals = printing.decimals_for(row["estimate"], row["std_error"], options.digits)
        text = {key: fixed_point(row[key], decimals) for key in ("estimate", "std_error", "lower", "upper")}
        cells[label, "estimate"] = text["estimate"] + (printing.stars_for(row["p_value"]) if options.stars else "")
        cells[label, "std_error"] = "(fixed)" if fixed else f"({text['std_error']})"
        cells[label, "limits"] = "(fixed)" if fixed else f"[{text['lower']}, {text['upper']}]"
    return cells


def _footer_cells(record: Record) -> dict[str, str]:
    statistics = record.statistics
    return {
        "nobs": "-" if math.isnan(statistics["nobs"]) else f"{statistics['nobs']:.10g}",
        "n_params": f"{statistics['n_params']:.0f}",
        **{name: fixed_point(statistics[name], 2) for name in ("llf", "aic", "bic")},
        "estimator": record.estimator,
        "cov_type": record.cov_type,
        "findings": ", ".join(dict.fromkeys(finding.kind for finding in record.findings)),
    }


def text_table(
    records: Mapping[str, Record], moments: Mapping[str, np.ndarray], params: Any, options: CellOptions
) -> Table:
    """A column of text for each record, under its key. `moments` has the `response_moments` of those that know them.

    `params` is as for `mapfit.table`.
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
    all_estimates = [record.parameters for record in records.values()]
    labels = printing.labels_named(all_estimates, params, "params=")
    rows = [(label, part) for label in labels for part in ("estimate", "limits" if options.limits else "std_error")]
    exponentiate = printing.labels_to_exponentiate(all_estimates, options.exponentiate)
    footers = {name: _footer_cells(record) for name, record in records.items()}
    shown = [key for key in footers[first] if any(footer[key] != _USUAL.get(key) for footer in footers.values())]
    columns = {}
    for name, record in records.items():
        cells = _estimate_cells(record, options, exponentiate)
        columns[name] = [cells.get(row, "") for row in rows] + [footers[name][key] for key in shown]
    table = Table(columns, pd.MultiIndex.from_tuples(rows + [(key, "") for key in shown]))
    known = {label: name for x in all_estimates for label, name in x.printed_names.items()}
    names = {label: known[label] for label in labels}
    notes = _notes(names, options, exponentiate)
    if any(record.cov_type == "survey" and math.isnan(record.statistics["aic"]) for record in records.values()):
        notes.append("With sampling weights the log-likelihood is a pseudo-likelihood.")
    table.attrs = {"names": names, "notes": notes}
    return table


def _notes(names: dict[str, str], options: CellOptions, exponentiate: set[str]) -> list[str]:
    """What stands below each estimate, which plain text leaves unsaid, and then what the options changed."""
    notes = ["Standard errors in parentheses."]
    if options.limits:
        notes = [f"{100 * (1 - options.alpha):g}% Wald limits in brackets."]
    notes += printing.exponentiation_note(names, exponentiate)
    if options.stars:
        notes.append(printing.STARS_KEY)
    return notes
