"""Formulas: their terms, and the design matrices they give for old and new data."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.columns import require
from mapfit.errors import ModelError, listing
from mapfit.formula.expressions import Aliases, ColumnExpression, unreadable, unwrapped, with_dummies

if TYPE_CHECKING:
    from formulaic import ModelSpec

# A column's name that could be taken for a number, the intercept, a call, an interaction or a level.
AMBIGUOUS_NAME = re.compile(r"[\d.]+|Intercept|.*[(:\[].*")


class ListedTerm(NamedTuple):
    """A term's label, the text of each of its factors, and the positions of its coefficients."""

    label: str
    factors: frozenset[str]
    columns: np.ndarray


def _without_backticks(quoted: tuple[str, ...]) -> tuple[str, ...]:
    bare = tuple(re.sub(r"(?<![^:])`([^`]+)`(?![^:\[])", r"\1", label) for label in quoted)
    return bare if len(set(bare)) == len(bare) else quoted


@dataclass(frozen=True)
class RightSide:
    """The right side of a formula. Once learnt from data, `terms` keeps its levels and contrasts.

    `factors` has the expression for each factor of the terms, by its text. formulaic only encodes their values.
    """

    terms: "ModelSpec"
    offsets: tuple[ColumnExpression, ...] = ()
    factors: Mapping[str, ColumnExpression] = field(default_factory=dict)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the design matrix's columns. A column's name keeps its backticks only if two would be alike."""
        return _without_backticks(tuple(self.terms.column_names))

    @cached_property
    def quoted_labels(self) -> dict[str, str]:
        """Each of `labels` with its backticks."""
        return dict(zip(self.labels, self.terms.column_names, strict=True))

    def listed_terms(self, first_column: int) -> list[ListedTerm]:
        """The terms other than the intercept, with their columns counted from `first_column` of the design matrix."""
        terms = {term: indices for term, indices in self.terms.term_indices.items() if term.degree}
        texts = [[factor.expr for factor in term.factors if factor.expr in self.factors] for term in terms]
        labels = _without_backticks(tuple(":".join(factors) for factors in texts))
        listed = zip(labels, texts, terms.values(), strict=True)
        return [ListedTerm(label, frozenset(x), np.array(indices, int) - first_column) for label, x, indices in listed]

    def expressions(self) -> list[ColumnExpression]:
        """Every factor of the terms that is not a literal, and then the offsets."""
        return [*self.factors.values(), *self.offsets]

    def matrix(
        self, frame: pd.DataFrame, context: Mapping[str, Any], rows: np.ndarray
    ) -> tuple["RightSide", np.ndarray]:
        """The design as learnt, and its matrix for a clean frame."""
        from formulaic.materializers import PandasMaterializer

        values = {text: self._in_levels(text, x.values(frame, context), rows) for text, x in self.factors.items()}
        for text, x in values.items():
            if type(x) is pd.Series and columns.is_categorical(x):
                values[text] = with_dummies(x)
        with self._explained():
            result = PandasMaterializer(pd.DataFrame(index=frame.index), values).get_model_matrix(self.terms)
            matrix = np.ascontiguousarray(result.__wrapped__, dtype=float)
        design = replace(self, terms=result.model_spec)
        for factor, (_, state) in design.terms.encoder_state.items():
            if "categories" in state:
                given = pd.Series(unwrapped(values[factor]))
                require(pd.notna(given.array), repr(factor), given, "every row needs a category.", rows)
            if "categories" in state and len(state["categories"]) < 2:
                raise ModelError(
                    f"{factor!r} is {state['categories'][0]!r} in every row that is used, so its effect "
                    "cannot be estimated. Remove it from the formula."
                )
        if not np.isfinite(matrix).all():
            for label, values in zip(design.labels, matrix.T, strict=True):
                rule = "a predictor must be finite. Correct the row or leave it out."
                require(np.isfinite(values), f"The term {label!r}", values, rule, rows)
        return design, matrix

    def _in_levels(self, factor: str, values: Any, rows: np.ndarray) -> Any:
        """A factor's values as the levels that were learnt for it, if it has any."""
        from formulaic.materializers import FactorValues

        _, state = self.terms.encoder_state.get(factor, (None, {}))
        if "categories" not in state:
            return values
        levels = state["categories"]
        matched = columns.as_levels(pd.Series(unwrapped(values)), levels)
        rule = f"the model knows only the categories {listing(map(repr, levels))}."
        codes = matched.array.codes
        require((codes >= 0) & (codes < len(levels)), repr(factor), matched, rule, rows)
        if isinstance(values, FactorValues):
            return FactorValues(matched, metadata=values.__formulaic_metadata__)
        return matched

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from formulaic.errors import DataMismatchWarning, FormulaicError

        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                # After this warning formulaic would encode an unseen category as the reference level.
                warnings.simplefilter("error", DataMismatchWarning)
                yield
        except DataMismatchWarning as warning:
            cause = str(warning).split(". They")[0]
            raise ModelError(f"In {str(self.terms.formula)!r}: {cause}. Add them to `levels`.") from None
        except (FormulaicError, ValueError, TypeError) as error:
            raise ModelError(f"The formula {str(self.terms.formula)!r} fails on this data: {error}") from error


@dataclass(frozen=True)
class RandomTerm:
    """(design | factors), or with two bars if the effects of a group are not correlated."""

    design: RightSide
    factors: tuple[ColumnExpression, ...]
    is_correlated: bool

    @property
    def group(self) -> str:
        """The name of its grouping factor."""
        return ":".join(factor.text for factor in self.factors)


class Parsed(NamedTuple):
    """A formula's response, if it has one, and the fixed and random terms of its right side."""

    response: ColumnExpression | None
    fixed: RightSide
    random: tuple[RandomTerm, ...]


class _Bar(NamedTuple):
    """The text on each side of a random term's bar."""

    effects: str
    groups: str
    is_correlated: bool


def _named_factor(factor: Any, aliases: Aliases) -> tuple[str, ColumnExpression]:
    """The text by which the terms know one of formulaic's factors, and its expression."""
    if factor.eval_method.value != "lookup":
        code = aliases.show(factor.expr)
        return code, ColumnExpression(code, is_code=True)
    name = aliases.get(factor.expr, factor.expr)
    return f"`{name}`" if AMBIGUOUS_NAME.fullmatch(name) else name, ColumnExpression(name)


def _right_side(parsed: Any, aliases: Aliases, intercept: bool) -> RightSide:
    from formulaic import Formula, ModelSpec, SimpleFormula
    from formulaic.parser.types import Factor, Term

    factors: dict[str, ColumnExpression] = {}

    def looked_up(factor: Any) -> Any:
        if factor.eval_method.value == "literal":
            return factor
        text, expression = _named_factor(factor, aliases)
        factors.setdefault(text, expression)
        return Factor(text, eval_method="lookup")

    terms, offsets = [], []
    for term in parsed:
        call = re.fullmatch(r"offset\((.*)\)", term.factors[0].expr)
        if call and len(term.factors) == 1:
            offsets.append(ColumnExpression(aliases.show(call[1]), is_code=True))
        else:
            terms.append(Term(map(looked_up, term.factors)))
    if intercept:
        terms = [*Formula("1"), *terms]
    specification = ModelSpec(SimpleFormula(list(dict.fromkeys(terms))), na_action="ignore", output="numpy")
    return RightSide(specification, tuple(offsets), factors)


def _bars_apart(hidden: str) -> tuple[str, dict[str, _Bar]]:
    """The text with a name in place of each random term, which formulaic cannot read, and the terms by those names."""
    from formulaic.parser.algos.tokenize import tokenize

    pieces = []
    bars: dict[str, _Bar] = {}
    opened: list[int] = []
    bar: tuple[int, int] | None = None  # where its parenthesis is, and where it is
    copied = 0
    for token in tokenize(hidden):
        kind = token.kind and token.kind.value
        position = token.source_start or 0
        if kind == "context" and token.token == "(":
            opened.append(position)
        elif kind == "operator" and "|" in token.token and opened and bar is None:
            bar = opened[-1], hidden.index("|", position)
        elif kind == "context" and token.token == ")" and opened:
            start = opened.pop()
            if bar is not None and start == bar[0]:
                name = f"_mapfit_random_{len(bars)}_"
                after = hidden[bar[1] + 1 : position].lstrip()
                bars[name] = _Bar(hidden[start + 1 : bar[1]], after.removeprefix("|"), not after.startswith("|"))
                pieces += [hidden[copied:start], f" {name} "]
                copied, bar = position + 1, None
    return "".join([*pieces, hidden[copied:]]), bars


def _random_terms(text: str, bar: _Bar, aliases: Aliases, read: Callable[[str], Any]) -> list[RandomTerm]:
    """One term for each grouping factor after the bar: a / b stands for a and a:b."""
    from formulaic import SimpleFormula

    effects, groups = read(bar.effects), read(bar.groups)
    if isinstance(effects, SimpleFormula) and isinstance(groups, SimpleFormula) and bar.effects.strip():
        design = _right_side(effects, aliases, intercept=False)
        factors = [tuple(_named_factor(x, aliases)[1] for x in term.factors) for term in groups if term.degree]
        if factors and len(effects) and not design.offsets:
            return [RandomTerm(design, own, bar.is_correlated) for own in factors]
    raise ModelError(
        f"The formula {text!r} has a random term that cannot be read. It needs an intercept or predictors before the "
        "bar and the column of groups after it, as in (1 | g), (x | g), (x || g) or (1 | a / b)."
    )


def parse(text: Any, names: list[str], intercept: bool = False) -> Parsed:
    """The parts of a formula. `names` are the columns that a dot stands for, and `intercept` insists on having one."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    if not isinstance(text, str):
        raise ModelError(f"A formula is a string such as 'y ~ x', not {text!r}.")
    aliases = Aliases()
    hidden = aliases.hide(text)
    # formulaic reads a name such as Sepal.Length without backticks.
    bare = {name for name in names if re.fullmatch(r"[^\W\d][\w.]*", name)} - set(aliases.values())
    available = [name if name in bare else aliases.of(name) for name in names]

    def read(part: str) -> Any:
        return Formula(part, _context={"__formulaic_variables_available__": available})

    try:
        hidden, bars = _bars_apart(hidden)
        formula = read(hidden)
        random = {name: _random_terms(text, bar, aliases, read) for name, bar in bars.items()}
    except (FormulaicError, SyntaxError) as error:
        raise unreadable(text, aliases.show(str(error).splitlines()[0])) from error
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", formula)
    if not isinstance(right, SimpleFormula):
        raise ModelError(
            f"The formula {text!r} has parts. Give each parameter its own, as in psi='~ x', and put a random term in "
            "parentheses, as in (1 | g)."
        )
    if left is not None and not (isinstance(left, SimpleFormula) and [len(t.factors) for t in left] == [1]):
        raise ModelError(
            f"The formula {text!r} needs one response. Arithmetic goes in I(...), binomial trials in "
            "`trials=`, and a name with spaces or punctuation in backticks."
        )
    fixed = [term for term in right if str(term) not in random]
    if any(factor.expr in random for term in [*fixed, *(left or ())] for factor in term.factors):
        raise ModelError(f"In the formula {text!r} a random term can only be added, as in 'y ~ x + (x | g)'.")
    response = None if left is None else _named_factor(left[0].factors[0], aliases)[1]
    added = tuple(own for term in right for own in random.get(str(term), ()))
    return Parsed(response, _right_side(fixed, aliases, intercept), added)
