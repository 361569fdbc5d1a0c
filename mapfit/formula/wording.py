"""A regression's labels in words, for a printed table: ``beta[Sex[T.M]]`` is "Sex: M"."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mapfit.formula.parse import RightSide
    from mapfit.formula.specification import Specification

TIMES = "\N{MULTIPLICATION SIGN}"
# One factor of a term: a column or code, in which brackets nest up to three deep, and any level, which is any text.
_CODE = r"(?:`[^`]*`|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|[^\[:`(])+"
_FACTOR = re.compile(rf"(?P<code>{_CODE})(?:\[(?:T\.)?(?P<level>.*?)\])?(?::|$)", re.DOTALL)
_CATEGORY = re.compile(r"C\((`[^`]*`|\w+)(?:,.*)?\)")


def term_in_words(term: str) -> str:
    """A column of a design matrix, by its label. One that cannot be read as factors stays as it is."""
    factors = list(_FACTOR.finditer(term))
    if "".join(factor[0] for factor in factors) != term:
        return term
    words = []
    for factor in factors:
        category = _CATEGORY.fullmatch(factor["code"])
        name = (category[1] if category else factor["code"]).replace("`", "")
        words.append(name if factor["level"] is None else f"{name}: {factor['level']}")
    return f" {TIMES} ".join(words)


def label_in_words(specification: Specification, variable: str, label: str) -> str:
    """The printed name of the parameter `label`, which is an element of `variable`."""
    inside = label[len(variable) + 1 : -1]
    if variable == "cutpoints":
        return f"Cutpoint {inside}"
    for parameter, name in zip(specification.designs, specification.coefficients, strict=True):
        if variable == name:
            words = _coefficient(specification, specification.designs[parameter], inside)
            return f"{words} ({parameter})" if parameter else words
    for grouping in specification.groupings:
        if variable == grouping.name("sd"):
            return f"SD of {_coefficient(specification, None, inside)} ({grouping.suffix})"
        if variable == grouping.name("corr"):
            return f"Correlation of {inside} ({grouping.suffix})"
    return label


def _coefficient(specification: Specification, design: RightSide | None, inside: str) -> str:
    """A term, and the level of the response that follows it if each level has an equation."""
    equation = ""
    levels = specification.levels if specification.definition.has_equation_per_level else ()
    for level in levels:
        if inside.endswith(f", {level}"):
            inside = inside.removesuffix(f", {level}")
            equation = f" ({specification.response.text} = {level})"
            break
    # A label has lost the backticks that tell a column named "a:b" from an interaction.
    return term_in_words(inside if design is None else design.quoted_labels.get(inside, inside)) + equation
