"""Formulas: which columns they read, and the design matrices they give for old and new data."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mapfit.columns import require
from mapfit.errors import ModelError, listing

if TYPE_CHECKING:
    from formulaic import ModelSpec


@dataclass(frozen=True)
class ColumnExpression:
    """A column's name, or Python code over columns. `state` holds what transforms such as scale learnt."""

    text: str
    is_code: bool = False
    state: dict[str, Any] = field(default_factory=dict, compare=False)

    def evaluate(self, frame: pd.DataFrame, context: Mapping[str, Any], rows: np.ndarray) -> pd.Series:
        """One value for each row of a clean frame, indexed by `rows`."""
        if not self.is_code:
            return frame[self.text].set_axis(rows)
        from formulaic.transforms import TRANSFORMS
        from formulaic.utils.stateful_transforms import stateful_eval

        names = {**TRANSFORMS, **context, **dict(frame.items())}
        names["Q"] = frame.__getitem__
        try:
            with np.errstate(all="ignore"):
                values = stateful_eval(self.text, names, None, self.state, None)
            return pd.Series(getattr(values, "__wrapped__", values), index=frame.index).set_axis(rows)
        except Exception as error:
            raise ModelError(f"{self.text!r} cannot be evaluated as one value a row: {error}") from error

    def names(self) -> "Names":
        """The names that it reads."""
        if not self.is_code:
            return Names(columns=(self.text,))
        from formulaic.utils.code import sanitize_variable_names

        aliases: dict[str, str] = {}
        try:
            nodes = list(ast.walk(ast.parse(sanitize_variable_names(self.text, {}, aliases), mode="eval")))
        except SyntaxError as error:
            raise _unreadable(self.text, error.msg) from error

        def name(node: ast.AST) -> str | None:
            match node:
                case ast.Name(id=text):
                    return aliases.get(text, text)
                case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(text))]):
                    return text
            return None

        functions = [node.func for node in nodes if isinstance(node, ast.Call)]
        bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        values = [name(node) for node in nodes if node not in functions]
        return Names(
            values=tuple(value for value in values if value is not None and value not in bound),
            functions=tuple(filter(None, map(name, functions))),
            labels=tuple(filter(None, (name(operand) for node in nodes for operand in _used_as_labels(node)))),
        )


def _used_as_labels(node: ast.AST) -> list[ast.expr]:
    """The operands that this node takes as they are, whatever they look like."""
    match node:
        case ast.Call(func=ast.Name(id="C" | "hashed"), args=[first, *_]) | ast.Attribute(value=first):
            return [first]
        case ast.Compare(left=left, comparators=[ast.Constant(value=str())]):
            return [left]
    return []


@dataclass(frozen=True)
class Names:
    """Names that must be columns, that may be, and that are called; and those whose values are labels."""

    columns: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()


def _expression(factor: Any) -> ColumnExpression:
    return ColumnExpression(factor.expr, is_code=factor.eval_method.value != "lookup")


def _unreadable(text: str, reason: str) -> ModelError:
    return ModelError(
        f"The formula {text!r} cannot be read: {reason.rstrip('.')}. A column name with spaces or "
        "punctuation goes in backticks, as in `body mass`, and arithmetic goes in I(...)."
    )


@dataclass(frozen=True)
class RightSide:
    """The right side of a formula. Once learnt from data, `terms` keeps its centring, knots and levels."""

    terms: "ModelSpec"
    offsets: tuple[ColumnExpression, ...] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the design matrix's columns."""
        return tuple(self.terms.column_names)

    def expressions(self) -> list[ColumnExpression]:
        """Every factor of the terms that is not a literal, and then the offsets."""
        factors = [factor for term in self.terms.formula for factor in term.factors]
        return [*(_expression(f) for f in factors if f.eval_method.value != "literal"), *self.offsets]

    def matrix(
        self, frame: pd.DataFrame, context: Mapping[str, Any], rows: np.ndarray
    ) -> tuple["RightSide", np.ndarray]:
        """The design as learnt, and its matrix for a clean frame."""
        from formulaic.materializers import PandasMaterializer

        materializer = PandasMaterializer(frame, context)
        with self._explained(materializer, rows):
            result = materializer.get_model_matrix(self.terms)
            matrix = np.ascontiguousarray(result.__wrapped__, dtype=float)
        design = RightSide(result.model_spec, self.offsets)
        for factor, (_, state) in design.terms.encoder_state.items():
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

    @contextmanager
    def _explained(self, materializer: Any, rows: np.ndarray) -> Iterator[None]:
        from formulaic.errors import DataMismatchWarning, FormulaicError

        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                # After this warning formulaic would encode an unseen category as the reference level.
                warnings.simplefilter("error", DataMismatchWarning)
                yield
        except DataMismatchWarning as warning:
            for factor, (_, state) in self.terms.encoder_state.items():
                if "categories" in state:
                    values = pd.Series(materializer.factor_cache[factor].values.__wrapped__)
                    rule = f"the model knows only the categories {listing(map(repr, state['categories']))}."
                    require(values.isin(state["categories"]).to_numpy(), repr(factor), values, rule, rows)
            cause = str(warning).split(". They")[0]
            raise ModelError(f"In {str(self.terms.formula)!r}: {cause}. Add them to `levels`.") from None
        except (FormulaicError, ValueError, TypeError) as error:
            raise ModelError(f"The formula {str(self.terms.formula)!r} fails on this data: {error}") from error


def _as_python_spells(text: str) -> str:
    """Quoted names inside calls in the Unicode form that Python gives them, or formulaic loses them."""

    def respell(quoted: re.Match[str]) -> str:
        before = re.sub(r"`[^`]*`", "", text[: quoted.start()])
        in_code = sum(map(before.count, "({")) > sum(map(before.count, ")}"))
        return unicodedata.normalize("NFKC", quoted[0]) if in_code else quoted[0]

    return re.sub(r"`[^`]*`", respell, text)


def parse(text: Any, columns: list[str], intercept: bool = False) -> tuple[ColumnExpression | None, RightSide]:
    """The response of a formula, if it has one, and its right side. `intercept` insists on having one."""
    from formulaic import Formula, ModelSpec, SimpleFormula
    from formulaic.errors import FormulaicError

    if not isinstance(text, str):
        raise ModelError(f"A formula is a string such as 'y ~ x', not {text!r}.")
    if re.search(r"(^|[~+])\s*\([^()`]*(\([^()]*\)[^()`]*)*\|", re.sub(r"`[^`]*`", "x", text)):
        raise ModelError(
            f"The formula {text!r} has a random effect, which `regression` does not build. Write the model "
            "with Bambi and fit that: mapfit.fit(bambi.Model(formula, data), priors=False)."
        )
    try:
        formula = Formula(_as_python_spells(text), _context={"__formulaic_variables_available__": columns})
    except (FormulaicError, SyntaxError) as error:
        raise _unreadable(text, str(error).splitlines()[0]) from error
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", formula)
    if not isinstance(right, SimpleFormula):
        raise ModelError(f"The formula {text!r} has parts. Give each parameter its own, as in psi='~ x'.")
    if left is not None and not (isinstance(left, SimpleFormula) and [len(t.factors) for t in left] == [1]):
        raise ModelError(
            f"The formula {text!r} needs one response. Arithmetic goes in I(...), binomial trials in "
            "`trials=`, and a name with spaces or punctuation in backticks."
        )
    terms, offsets = [], []
    for term in right:
        call = re.fullmatch(r"offset\((.*)\)", term.factors[0].expr)
        if call and len(term.factors) == 1:
            offsets.append(ColumnExpression(call[1], is_code=True))
        else:
            terms.append(term)
    if intercept and "1" not in terms:
        terms = [*Formula("1"), *terms]
    design = RightSide(ModelSpec(SimpleFormula(terms), na_action="ignore", output="numpy"), tuple(offsets))
    return None if left is None else _expression(left[0].factors[0]), design
