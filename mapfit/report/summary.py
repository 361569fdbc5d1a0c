"""A verdict and a table, as text and as notebook HTML."""

import html
import math
import textwrap
from dataclasses import dataclass

import pandas as pd

# Longer tables lose their middle, as pandas' do. `table` still has every row.
MOST_ROWS = 60
# Translucent, so that the page's own colours show through in light and dark themes alike.
_SOUND_COLOUR = "46, 160, 67"
_DOUBTFUL_COLOUR = "219, 130, 20"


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

    def _cells(self) -> pd.DataFrame:
        columns = {name: [format_number(x, name) for x in values] for name, values in self.table.items()}
        return pd.DataFrame(columns, self.table.index)

    def __repr__(self) -> str:
        concerns = (textwrap.fill(text, 100, initial_indent="! ", subsequent_indent="  ") for text in self.concerns)
        notes = (textwrap.fill(text, 100, subsequent_indent="  ") for text in self.notes)
        return "\n".join([self.verdict, *concerns, "", self._cells().to_string(max_rows=MOST_ROWS), "", *notes])

    def _repr_html_(self) -> str:
        colour = _DOUBTFUL_COLOUR if self.concerns else _SOUND_COLOUR
        concerns = "".join(f'<div style="margin-top:.4em">{html.escape(text)}</div>' for text in self.concerns)
        notes = "<br>".join(map(html.escape, self.notes))
        # These classes stop MathJax from reading a label with dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:60em">'
            f'<div style="border-left:4px solid rgb({colour});background:rgba({colour},.12);padding:.5em .8em">'
            f"<b>{html.escape(self.verdict)}</b>{concerns}</div>"
            f"{self._cells().to_html(max_rows=MOST_ROWS, border=0)}"
            f'<div style="opacity:.8;font-size:.9em">{notes}</div></div>'
        )
