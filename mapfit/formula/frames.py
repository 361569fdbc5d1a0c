"""The complete rows of a DataFrame, read the same way for the fit and for all later data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.errors import ModelError, listing
from mapfit.formula.expressions import ColumnExpression


@dataclass(frozen=True)
class Reader:
    """How each column is read, and the functions and constants that the formulas take from the caller.

    A "label" is numeric and used as in C(rank). It is read as integers where it can be, so that a
    missing value elsewhere in the column does not turn the level 2 into 2.0. A "flag" was boolean
    in the fit, and later data may give it as 0 and 1.
    """

    kinds: Mapping[str, Literal["number", "label", "flag", "category", "other"]]
    context: Mapping[str, Any]

    def needs(self, expressions: Iterable[ColumnExpression]) -> list[str]:
        """The columns that these expressions read."""
        needed = []
        for expression in expressions:
            names = expression.names()
            needed += [name for name in names.columns + names.values if name in self.kinds]
        return list(dict.fromkeys(needed))

    def read(self, frame: pd.DataFrame, expressions: Iterable[ColumnExpression]) -> dict[str, pd.Series]:
        """Every row of the columns that these expressions need."""
        return {name: self._as_kind(columns.column(frame, name), name) for name in self.needs(expressions)}

    def _as_kind(self, raw: pd.Series, name: str) -> pd.Series:
        values, kind = columns.cleaned(raw), self.kinds[name]
        if kind == "category":
            return values if columns.is_categorical(values) else values.astype("category")
        if kind == "other" or (kind == "flag" and values.dtype.kind == "b"):
            return values
        if (kind == "label" and values.dtype.kind == "i") or (kind != "flag" and values.dtype == float):
            return values
        if kind == "flag":
            flags = columns.as_levels(values, [False, True])
            if len(flags.cat.categories) == 2:
                return flags.astype(object).astype("boolean")
        return pd.Series(columns.as_numbers(values, f"The column {name!r}"))

    def complete(
        self, read: Mapping[str, pd.Series], length: int, optional: set[str], also: dict[str, np.ndarray]
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows with a value in every column that is not optional, and their positions.

        `also` holds anything else that a row must have, as a mask by name.
        """
        present = {name: pd.notna(values.array) for name, values in read.items() if name not in optional}
        present |= also
        rows = np.flatnonzero(np.logical_and.reduce([np.ones(length, bool), *present.values()]))
        if not len(rows):
            gaps = [f"{name!r} is missing in {(~has).sum()}" for name, has in present.items() if not has.all()]
            if not gaps:
                raise ModelError("The data has no rows.")
            raise ModelError(f"None of the {length} rows is complete: {listing(gaps)}.")
        kept = {name: self._kept(values, rows, name) for name, values in read.items()}
        return pd.DataFrame(kept, index=pd.RangeIndex(len(rows)), copy=False), rows

    def _kept(self, values: pd.Series, rows: np.ndarray, name: str) -> pd.Series:
        if len(rows) < len(values):
            values = values.iloc[rows].reset_index(drop=True)
        if columns.is_categorical(values):
            is_used = np.bincount(values.array.codes + np.intp(1), minlength=len(values.dtype.categories) + 1)[1:] > 0
            return values if is_used.all() else values.cat.remove_unused_categories()
        if values.dtype.kind == "b":
            return values.astype(bool)
        return columns.whole_as_integers(values) if self.kinds[name] == "label" else values


def reader_for(
    frame: pd.DataFrame,
    predictors: list[ColumnExpression],
    others: list[ColumnExpression],
    groups: list[ColumnExpression],
    caller: Mapping[str, Any],
) -> Reader:
    """Decide how to read each column, and refuse a predictor that is not what it seems.

    A column that only names `groups` is taken as it is, so that a new group can have a name of any type.
    """
    from formulaic.transforms import TRANSFORMS

    kinds: dict[str, Any] = {}
    context: dict[str, Any] = {}
    for expression in [*(x for x in groups if x.is_code), *others, *predictors]:
        names = expression.names()
        context |= {name: caller[name] for name in names.functions if name not in TRANSFORMS and name in caller}
        for name in names.columns + names.values:
            if name in names.values and columns.find(frame, name) is None:
                if name in TRANSFORMS:
                    continue
                # Knots and constants may come from the caller. A column may not: its rows could be any.
                if name in caller and not _is_column(caller[name], len(frame)):
                    context[name] = caller[name]
                    continue
                if name in ("bool", "float", "int", "str"):  # as in x.astype(float)
                    continue
            raw = columns.column(frame, name)
            checked = expression in predictors and name not in names.objects
            kind = _kind(raw, name, as_label=name in names.labels, checked=checked)
            kinds[name] = "label" if kinds.get(name) == "label" else kind
    for expression in groups:
        if not expression.is_code:
            columns.column(frame, expression.text)
            kinds.setdefault(expression.text, "other")
    return Reader(kinds, context)


def _is_column(value: Any, length: int) -> bool:
    return isinstance(value, pd.Series | pd.DataFrame) or (
        isinstance(value, np.ndarray | list) and np.shape(value)[:1] == (length,)
    )


def _kind(raw: pd.Series, name: str, as_label: bool, checked: bool) -> str:
    values = columns.cleaned(raw)
    if columns.is_categorical(values):
        if checked and not as_label and not columns.is_categorical(raw) and values.count():
            quoted = name if name.isidentifier() else f"`{name}`"
            advice = f" If these really are categories, write C({quoted})."
            columns.refuse_disguised(values, f"The column {name!r}", advice)
            columns.warn_of_misspelt(values, f"The column {name!r}", f" If they do differ, write C({quoted}).")
        return "category"
    if values.dtype.kind == "b":
        return "flag"
    if values.dtype.kind in "iuf":
        return "label" if as_label else "number"
    if checked and not as_label:
        raise columns.not_numbers(values, f"The column {name!r}")
    return "other"
