"""One factor of a formula: the names that it reads, and its values in old and new rows."""

import ast
import keyword
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.errors import ModelError
from mapfit.formula.summaries import SUMMARIES, Summaries, remembering
from mapfit.numerics.row_probes import keeps_rows_apart, probed_rows, runs_along_rows

# A name in backticks, or else a string, inside which a backtick means nothing.
QUOTED = re.compile(r"""`([^`]+)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
ALIAS = re.compile(r"_mapfit_column_\d+_")


class Aliases(dict[str, str]):
    """Column names by the identifiers that stand for them. Those that formulaic makes up can be another column's."""

    def of(self, name: str) -> str:
        """The identifier for a name, which is the name itself if that is a plain one."""
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return name
        alias = next((alias for alias in self if self[alias] == name), f"_mapfit_column_{len(self)}_")
        self[alias] = name
        return alias

    def hide(self, text: str) -> str:
        """The text with an identifier for each name in backticks."""
        return QUOTED.sub(lambda found: f" {self.of(found[1])} " if found[1] else found[0], text).strip()

    def show(self, text: str) -> str:
        """The inverse of `hide`."""
        return ALIAS.sub(lambda found: f"`{self[found[0]]}`", text)


@dataclass(frozen=True)
class ColumnExpression:
    """A column's name, or Python code over columns. `state` holds what it learnt from the first rows that it read."""

    text: str
    is_code: bool = False
    state: dict[str, Any] = field(default_factory=dict, compare=False)

    def values(self, frame: pd.DataFrame, context: Mapping[str, Any]) -> Any:
        """Its values in a clean frame, as formulaic takes them. They may have several columns."""
        if not self.is_code:
            return frame[self.text]
        from formulaic.transforms import TRANSFORMS
        from formulaic.utils.stateful_transforms import stateful_eval

        aliases = Aliases()
        code = aliases.hide(self.text)
        read = {name: frame[name] for name in self.names().values if name in frame}
        read |= {alias: frame[name] for alias, name in aliases.items() if name in frame}
        summaries = self.state.setdefault(SUMMARIES, Summaries(len(frame)))
        names = {**TRANSFORMS, "C": _as_category, **context, **read, "Q": frame.__getitem__, SUMMARIES: summaries}
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(remembering(code, read), names, None, self.state, None)
        except Exception as error:
            raise ModelError(f"{self.text!r} fails on this data: {type(error).__name__}: {error}") from error
        finally:
            summaries.length = None

    def evaluate(self, frame: pd.DataFrame, context: Mapping[str, Any], rows: np.ndarray) -> pd.Series:
        """One value for each row of a clean frame, indexed by `rows`."""
        values = self.values(frame, context)
        try:
            return pd.Series(unwrapped(values), index=frame.index).set_axis(rows)
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.text!r} cannot be evaluated as one value a row: {error}") from error

    def sample(self, fitted: pd.DataFrame, context: Mapping[str, Any]) -> "Sample":
        """Some rows of the clean frame that was fitted, for `check_new_rows`."""
        rows = probed_rows(len(fitted))
        return Sample(
            fitted.iloc[rows].reset_index(drop=True), _as_array(self.values(fitted, context), len(fitted))[rows]
        )

    def check_new_rows(self, fitted: "Sample", new: pd.DataFrame, context: Mapping[str, Any]) -> None:
        """Refuse code that would mean something else in the clean frame `new` than it did in the fitted rows."""
        read = [name for name in dict.fromkeys(self.names().values) if name in new]
        if not read:
            return
        both = pd.DataFrame({name: _joined(fitted.frame[name], new[name]) for name in read})

        def at(positions: np.ndarray) -> np.ndarray:
            return _as_array(self.values(both.iloc[positions].reset_index(drop=True), context), len(positions))

        before = fitted.values
        after = _as_array(self.values(new, context), len(new))
        if not keeps_rows_apart(at, before, after) and not runs_along_rows(at, before):
            raise ModelError(
                f"{self.text!r} depends on the other rows of the data, so it would mean something else in new data. "
                "Make it a column beforehand, or write out what it takes from them, as in I(x - x.median())."
            )

    def names(self) -> "Names":
        """The names that it reads."""
        if not self.is_code:
            return Names(columns=(self.text,))
        aliases = Aliases()
        try:
            nodes = list(ast.walk(ast.parse(aliases.hide(self.text), mode="eval")))
        except SyntaxError as error:
            raise unreadable(self.text, error.msg) from error

        def name(node: ast.AST) -> str | None:
            match node:
                case ast.Name(id=text):
                    return aliases.get(text, text)
                case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(text))]):
                    return text
            return None

        functions = [node.func for node in nodes if isinstance(node, ast.Call)]
        bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        bound |= {n.arg for n in nodes if isinstance(n, ast.arg)}
        values = [name(node) for node in nodes if node not in functions]
        return Names(
            values=tuple(value for value in values if value is not None and value not in bound),
            functions=tuple(filter(None, map(name, functions))),
            labels=tuple(filter(None, (name(operand) for node in nodes for operand in _used_as_labels(node)))),
            objects=tuple(filter(None, (name(node.value) for node in nodes if isinstance(node, ast.Attribute)))),
        )


def _used_as_labels(node: ast.AST) -> list[ast.expr]:
    """The operands that this node takes as they are, whatever they look like."""
    match node:
        case ast.Call(func=ast.Name(id="C" | "hashed") | ast.Attribute(attr="groupby"), args=[first, *_]):
            return first.elts if isinstance(first, ast.List) else [first]
        case ast.Call(func=ast.Attribute(attr="astype"), args=[ast.Name(id="float") | ast.Constant(value="float")]):
            return []
        case ast.Call(func=ast.Attribute(value=first, attr="astype" | "isin" | "map" | "replace")):
            return [first]
        case ast.Compare(left=left, comparators=[ast.Constant(value=str())]):
            return [left]
    return []


@dataclass(frozen=True, eq=False)
class Sample:
    """Some of the fitted rows, and the `values` that an expression had in them."""

    frame: pd.DataFrame
    values: np.ndarray


@dataclass(frozen=True)
class Names:
    """Names that must be columns, that may be, and that are called.

    The values of `labels` are levels, and `objects` have their methods or attributes used, as dates do.
    """

    columns: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()


def unreadable(text: str, reason: str) -> ModelError:
    """The error for a formula, or a part of one, that is not well formed."""
    return ModelError(
        f"The formula {text!r} cannot be read: {reason.rstrip('.')}. A column name with spaces or "
        "punctuation goes in backticks, as in `body mass`, and arithmetic goes in I(...)."
    )


def unwrapped(values: Any) -> Any:
    """A factor's values without formulaic's notes on how to encode them."""
    return getattr(values, "__wrapped__", values)


def _as_category(data: Any, *args: Any, levels: Any = None, **kwargs: Any) -> Any:
    """formulaic's C, which by itself would take True for none of the `levels` 0 and 1."""
    from formulaic.transforms import C

    if levels is not None:
        data = columns.as_levels(pd.Series(unwrapped(data)), list(levels))
    elif not args and not kwargs:
        return with_dummies(data)
    return C(data, *args, levels=levels, **kwargs)


def with_dummies(data: Any) -> Any:
    """Categories that are to have the default contrasts. formulaic makes dummies through pandas, far more slowly."""
    from formulaic.materializers import FactorValues
    from formulaic.transforms.contrasts import TreatmentContrasts

    def encoder(values: Any, reduced_rank: bool, encoder_state: dict[str, Any], **_: Any) -> Any:
        series = unwrapped(values)
        if not (isinstance(series, pd.Series) and columns.is_categorical(series)):
            series = pd.Series(series).astype("category")
        # New data have been given the levels that were learnt.
        levels = encoder_state.setdefault("categories", series.dtype.categories.tolist())
        dummies = np.arange(len(levels))[:, None] == series.array.codes
        return TreatmentContrasts().apply(dummies.T, levels, reduced_rank, "numpy")

    return FactorValues(data, kind="categorical", spans_intercept=True, encoder=encoder)


def _joined(first: pd.Series, second: pd.Series) -> pd.Series:
    if columns.is_categorical(first) and columns.is_categorical(second):
        levels = list(dict.fromkeys([*first.cat.categories, *second.cat.categories]))
        first, second = (x.cat.set_categories(levels, ordered=first.cat.ordered) for x in (first, second))
    return pd.concat([first, second], ignore_index=True)


def _as_array(values: Any, length: int) -> np.ndarray:
    """A factor's values with rows along the first axis."""
    values = unwrapped(values)
    if isinstance(values, dict):
        return np.column_stack([x for key, x in values.items() if not str(key).startswith("__")])
    return np.asarray(values) if np.ndim(values) else np.full(length, values)
