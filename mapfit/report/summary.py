"""A verdict and a table, as text and as notebook HTML."""

import html
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mapfit.errors import checked_count
from mapfit.report import printing
from mapfit.report.frames import ParameterEstimates

# Longer tables lose their middle, as pandas' do. `table` still has every row.
MOST_ROWS = 60
# Translucent, so that the page's own colours show through in light and dark themes alike.
_SOUND_COLOUR = "46, 160, 67"
_DOUBTFUL_COLOUR = "219, 130, 20"
_HEADINGS = {
    "estimate": "Estimate",
    "std_error": "Std. error",
    "p_value": "p-value",
    "lower": "Lower",
    "upper": "Upper",
}


def format_number(value: object, column: object = "") -> str:
    """The text of one cell: five significant digits, fewer in the columns ``z`` and ``p_value``, and a dash for NaN."""
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "-"
    if column == "p_value":
        return "<0.0001" if value < 1e-4 else f"{value:.4f}"
    if column == "z" and abs(value) < 1e6:
        return f"{value:.2f}"
    return f"{value:#.5g}".removesuffix(".") if value else "0"


@dataclass(frozen=True, repr=False)
class Summary:
    """What a fit found. It prints as text, and shows itself as HTML in a notebook.

    Attributes
    ----------
    verdict : str
        One line that says whether the numbers can be trusted.
    concerns : tuple of str
        Each reason for doubt, with its remedy. Empty for a sound fit.
    table : pandas.DataFrame
        The numbers.
    notes : tuple of str
        The statistics of the fit, and how it was made.
    """

    verdict: str
    concerns: tuple[str, ...]
    table: pd.DataFrame
    notes: tuple[str, ...]
    _parameters: ParameterEstimates | None = None
    _alpha: float = 0.05

    def to_latex(
        self,
        buf: Any = None,
        *,
        digits: int = 3,
        stars: bool = False,
        limits: bool = True,
        exponentiate: Any = False,
        **keywords: Any,
    ) -> str | None:
        """The table for a paper, with names in words, and the verdict, the concerns and the notes below it.

        `limits` shows the confidence limits. `digits`, `stars` and `exponentiate` are as for `mapfit.table`, and the
        other arguments go to pandas' method.
        """
        cells, notes = self._printed(digits, stars, limits, exponentiate)
        return printing.to_latex(cells, notes, buf, keywords.pop("escape", True), **keywords)

    def to_html(
        self,
        buf: Any = None,
        *,
        digits: int = 3,
        stars: bool = False,
        limits: bool = True,
        exponentiate: Any = False,
        **keywords: Any,
    ) -> str | None:
        """As `to_latex`, in HTML."""
        return printing.to_html(*self._printed(digits, stars, limits, exponentiate), buf, **keywords)

    def _printed(self, digits: int, stars: bool, limits: bool, exponentiate: Any) -> tuple[pd.DataFrame, list[str]]:
        digits = checked_count(digits, "digits=", least=0)
        all_estimates = [] if self._parameters is None else [self._parameters]
        labels = printing.labels_to_exponentiate(all_estimates, exponentiate)
        rows = []
        for _, row in printing.exponentiated(self.table, labels).iterrows():
            decimals = printing.decimals_for(row["estimate"], row["std_error"], digits)
            text = {key: printing.fixed_point(value, 1 if key == "df" else decimals) for key, value in row.items()}
            text |= {key: format_number(row[key], key) for key in ("z", "p_value")}
            text["estimate"] += printing.stars_for(row["p_value"]) if stars else ""
            rows.append(text)
        known = {} if self._parameters is None else self._parameters.printed_names
        names = {label: known.get(label, label) for label in self.table.index}
        cells = pd.DataFrame(rows, self.table.index.map(names), self.table.columns)
        notes = [self.verdict, *self.concerns, *printing.exponentiation_note(names, labels)]
        if limits:
            notes.append(f"Limits are Wald's, at {100 * (1 - self._alpha):g}%.")
        else:
            cells = cells.drop(columns=["lower", "upper"])
        if stars:
            notes.append(printing.STARS_KEY)
        notes += [note if note.endswith(".") else f"{note}." for note in self.notes]
        return cells.rename(columns=_HEADINGS | ({"z": "t"} if "df" in cells else {})), notes

    def _cells(self) -> pd.DataFrame:
        names = self.table.columns.tolist()
        rows = [list(map(format_number, row, names)) for row in self.table.to_numpy(object)]
        return pd.DataFrame(rows, self.table.index, self.table.columns, dtype=object)

    def __repr__(self) -> str:
        concerns = (textwrap.fill(text, 100, initial_indent="! ", subsequent_indent="  ") for text in self.concerns)
        notes = (textwrap.fill(text, 100, subsequent_indent="  ") for text in self.notes)
        return "\n".join([self.verdict, *concerns, "", self._cells().to_string(max_rows=MOST_ROWS), "", *notes])

    def _repr_html_(self) -> str:
        colour = _DOUBTFUL_COLOUR if self.concerns else _SOUND_COLOUR
        concerns = "".join(f'<div style="margin-top:.4em">{html.escape(text)}</div>' for text in self.concerns)
        notes = "<br>".join(map(html.escape, self.notes))
        return (
            f'<div class="{printing.NOT_MATH}" style="max-width:60em">'
            f'<div style="border-left:4px solid rgb({colour});background:rgba({colour},.12);padding:.5em .8em">'
            f"<b>{html.escape(self.verdict)}</b>{concerns}</div>"
            f"{self._cells().to_html(max_rows=MOST_ROWS, border=0)}"
            f'<div style="opacity:.8;font-size:.9em">{notes}</div></div>'
        )
