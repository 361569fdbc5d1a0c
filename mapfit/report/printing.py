"""What every printed table shares: its numbers, its stars, its words, and its form in LaTeX and in HTML."""

import html
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, listing, names_of, unknown_name
from mapfit.formula.wording import TIMES
from mapfit.report.frames import ParameterEstimates

STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"))
STARS_KEY = "; ".join(f"{mark} p < {level}" for level, mark in reversed(STARS)) + "."
# A number with more decimal places than this, or as large as this, is written with an exponent.
MOST_DECIMALS = 8
LARGEST_PLAIN = 1e9
# These classes stop MathJax from reading a label with dollar signs as a formula.
NOT_MATH = "tex2jax_ignore mathjax_ignore"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # pdfLaTeX stops at these, though it reads accented letters.
    | {TIMES: r"$\times$", "≤": r"$\leq$", "≥": r"$\geq$", "≠": r"$\neq$", "≈": r"$\approx$", "∞": r"$\infty$"}
    | {"\N{MINUS SIGN}": "$-$"}
)
# It stops at Greek too. A letter on its own is a symbol, whereas words need a document that is set up for them.
_GREEK_SYMBOL = re.compile(r"(?<![\u0370-\u03ff])[βγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩα](?![\u0370-\u03ff])")
_MINUS = re.compile(r"(?<![^\s\[(])-(?=\d)")


def fixed_point(value: float, decimals: int) -> str:
    """A number with so many decimal places, or a dash if it is not finite."""
    if not math.isfinite(value):
        return "-"
    if decimals <= MOST_DECIMALS or not value:
        return f"{value:z.{min(decimals, MOST_DECIMALS)}f}" if abs(value) < LARGEST_PLAIN else f"{value:.3e}"
    # A value far above its error, as a ratio near 1 can be, keeps the places that the error calls for.
    places = decimals + math.floor(math.log10(abs(value)))
    return f"{value:.{np.clip(places, 3, np.finfo(float).precision)}e}"


def decimals_for(estimate: float, std_error: float, digits: int) -> int:
    """At least `digits` places, and enough to show two digits of the standard error."""
    size = std_error if std_error > 0 else abs(estimate)
    return max(digits, 1 - math.floor(math.log10(size))) if 0 < size < math.inf else digits


def stars_for(p_value: float) -> str:
    """The mark that `STARS_KEY` explains."""
    return next((mark for level, mark in STARS if p_value < level), "")


def labels_named(all_estimates: Sequence[ParameterEstimates], names: Any, where: str) -> list[str]:
    """The labels of one or more variables or labels in any of several fits, or with None of every variable."""
    variables: dict[str, list[str]] = {}
    for estimates in all_estimates:
        for variable, label in zip(estimates.variable.tolist(), estimates.label, strict=True):
            variables.setdefault(variable, []).append(label)
    known = {label: [label] for labels in variables.values() for label in labels} | variables
    found = []
    for name in names_of(variables if names is None else names):
        if name not in known:
            raise unknown_name(name, known, where)
        found += known[name]
    return list(dict.fromkeys(found))


def labels_to_exponentiate(all_estimates: Sequence[ParameterEstimates], exponentiate: Any) -> set[str]:
    """The labels that the argument `exponentiate` picks: True for the coefficients, or variables and labels."""
    if exponentiate is False:
        return set()
    if exponentiate is True:
        return {label for estimates in all_estimates for label in estimates.label[estimates.is_coefficient]}
    if not isinstance(exponentiate, Collection):
        raise ModelError(f"exponentiate= is True, or names of parameters, but it is {exponentiate!r}.")
    return set(labels_named(all_estimates, exponentiate, "exponentiate="))


@np.errstate(over="ignore")
def exponentiated(table: pd.DataFrame, labels: Collection[str]) -> pd.DataFrame:
    """A table of estimates with exp(b) for those `labels`. Its error is exp(b) se(b), and its test that of b = 0."""
    table, rows = table.copy(), table.index.isin(list(labels))
    table.loc[rows, ["estimate", "lower", "upper"]] = np.exp(table.loc[rows, ["estimate", "lower", "upper"]])
    table.loc[rows, "std_error"] *= table.loc[rows, "estimate"]
    return table


def exponentiation_note(names: dict[str, str], labels: Collection[str]) -> list[str]:
    """The sentence that says which of the rows `names`, by label, are exponentiated. There is none if no row is."""
    others = [name for label, name in names.items() if label not in labels]
    if len(others) == len(names):
        return []
    exceptions = f", except {listing(others, len(others))}" if others else ""
    return [f"Estimates are exponentiated{exceptions}."]


def to_latex(cells: pd.DataFrame, notes: Sequence[str], buf: Any, escape: bool, **keywords: Any) -> str | None:
    """A table of text with its notes below, as pandas' `to_latex` returns or writes it."""

    def escaped(text: object) -> str:
        # After the line break that ends a row, LaTeX would read a bracket or a star as its argument.
        protection = "{}" if str(text).startswith(("[", "*")) else ""
        return protection + _GREEK_SYMBOL.sub(_greek_command, str(text).translate(_LATEX))

    if escape:
        cells = cells.map(lambda cell: _MINUS.sub("$-$", escaped(cell))).rename(index=escaped, columns=escaped)
    text = cells.to_latex(**{"column_format": "l" + "r" * cells.shape[1], **keywords})
    if notes:
        below = "\\par\\smallskip{\\footnotesize " + " ".join(map(escaped, notes)) + "\\par}\n"
        text = re.sub(r"\\end\{(tabular|longtable)\}\n", lambda end: end[0] + below, text)
    return _delivered(text, buf, keywords.get("encoding"))


def _greek_command(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter[0]).split()[-1].lower().replace("lamda", "lambda")
    return f"$\\{name.capitalize() if letter[0].isupper() else name}$"


def to_html(cells: pd.DataFrame, notes: Sequence[str], buf: Any, **keywords: Any) -> str | None:
    """A table of text with its notes as a footer, as pandas' `to_html` returns or writes it."""
    encoding = keywords.pop("encoding", None)
    text = cells.to_html(**{"classes": NOT_MATH, **keywords})
    if notes:
        cell = f'<td colspan="{cells.shape[1] + 1}" style="text-align:left">{html.escape(" ".join(notes))}</td>'
        text = f"{text.removesuffix('</table>')}  <tfoot><tr>{cell}</tr></tfoot>\n</table>"
    return _delivered(text, buf, encoding)


def _delivered(text: str, buf: Any, encoding: str | None) -> str | None:
    if buf is None:
        return text
    if isinstance(buf, str | Path):
        Path(buf).expanduser().write_text(text, encoding or "utf-8")
    else:
        buf.write(text)
    return None
