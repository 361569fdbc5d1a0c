"""Columns as people have them become plain numbers, booleans or categories, or are refused by name.

Every Series here is indexed by position in the user's data, so that a message can give the row.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from mapfit.errors import ModelError, listing, unknown_name, warn

# Digits with any separators, and perhaps a sign, currency, percent or exponent: 1.234,5 or $ 12 or (40%).
NUMBER = r"[-+\u2212(<>~]?\s*[$€£¥]?\s*[-+\u2212]?[.,]?\d[\d\s.,'\u2019_]*([eE][-+]?\d+)?\s*[%$€£¥]?[-)]?"
DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d)?"

# Text with more levels than this is suspect if the levels start with digits or are nearly one a row.
MANY_LEVELS = 20
# Shorter text is a code, in which case matters.
SHORTEST_WORD = 3
# The names of a misread file's columns are sought in this many of its first rows.
HEADER_ROWS = 10
# Whole floats up to this size are exactly integers.
LARGEST_EXACT = 2.0**53

YES_NO = [("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("failure", "success"), ("0", "1")]
EVENTS = [*YES_NO, ("censored", "event"), ("alive", "dead")]


def as_frame(data: Any) -> pd.DataFrame:
    """A DataFrame from one, from a dict of columns, or from a Polars or Arrow table."""
    if isinstance(data, pd.DataFrame):
        return data
    if hasattr(data, "to_pandas"):
        return data.to_pandas()
    if isinstance(data, Mapping):
        try:
            return pd.DataFrame(data, index=[0] if all(map(np.isscalar, data.values())) else None)
        except ValueError as error:
            raise ModelError(f"The data cannot be made into a DataFrame: {error}.") from error
    raise ModelError(f"The data must be a pandas DataFrame or a dict of columns, not {type(data).__name__}.")


def _spelling(name: object) -> str:
    """A name without what the eye cannot see: outer spaces, and how its accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).lstrip("\ufeff").split())


def find(frame: pd.DataFrame, name: str) -> pd.Series | None:
    """The column or index level with this name, if there is one."""
    labels = frame.columns.tolist()
    places = [i for i, label in enumerate(labels) if label == name]
    places = places or [i for i, label in enumerate(labels) if _spelling(label) == _spelling(name)]
    if len(places) > 1:
        raise ModelError(f"The data has {len(places)} columns named {name!r}. Rename or drop all but one.")
    if places:
        is_plain = frame.columns.is_unique and frame.columns.nlevels == 1 and isinstance(labels[places[0]], str)
        found = frame[labels[places[0]]] if is_plain else frame.iloc[:, places[0]]
        return found if found.index.identical(pd.RangeIndex(len(found))) else found.reset_index(drop=True)
    return pd.Series(frame.index.get_level_values(name)) if name in frame.index.names else None


def column(frame: pd.DataFrame, name: str) -> pd.Series:
    """The column with this name, or the likeliest reason why there is none."""
    found = find(frame, name)
    if found is not None:
        return found
    labels = [str(label) for label in frame.columns]
    top = [labels, *frame.head(HEADER_ROWS).reset_index().astype(str).to_numpy().tolist()]
    for row, cells in enumerate(top):
        cause = []
        for separator in ";\t|,":
            if any(separator in cell and name in _parts(cell, separator) for cell in map(str, cells)):
                cause = [f"its fields are separated by {separator!r}, so read it with sep={separator!r}"]
        if row and (cause or name in map(_spelling, cells)):
            cause.append(f"the names are in row {row - 1}, under a title, so read it with header={row}")
        if cause:
            raise ModelError(f"The data has no column {name!r}. The file was misread: {'; '.join(cause)}.")
    for label in labels:
        if _spelling(label).casefold() == name.casefold():
            raise ModelError(f"The data has no column {name!r}. It has {label!r}, and case matters.")
        if not label.isidentifier() and label.startswith(name):
            raise ModelError(f"The data has no column {name!r}. For {label!r}, write `{label}` in backticks.")
    raise unknown_name(name, labels, "the data's columns")


def _parts(cell: str, separator: str) -> list[str]:
    return [_spelling(part).strip("\"'") for part in cell.split(separator)]


def cleaned(values: pd.Series) -> pd.Series:
    """Any column as NumPy numbers, nullable booleans, times, or categories. Blank text is missing."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype in (np.float64, np.int64):
        return values
    if isinstance(dtype, pd.CategoricalDtype):
        return values if dtype.categories.inferred_type != "string" else _tidy(values, sort=False)
    if dtype.kind in "OU":
        values = values.astype(object) if isinstance(dtype, pd.ArrowDtype | pd.SparseDtype) else values
        kind = types.infer_dtype(values, skipna=True)
        if kind in ("datetime", "date", "timedelta", "period"):
            return values.infer_objects() if kind in ("timedelta", "period") else pd.to_datetime(values)
        if kind == "boolean":
            return values.astype("boolean")
        if kind in ("integer", "floating", "mixed-integer-float", "decimal", "empty") or not values.count():
            return pd.Series(values.to_numpy(dtype=float, na_value=np.nan), index=values.index)
        return _tidy(values if kind == "string" else values.map(str, "ignore"), sort=True)
    if dtype.kind == "b":
        return values.astype("boolean")
    if dtype.kind in "iu" and not values.isna().any():
        return pd.Series(values.to_numpy(dtype="int64"), index=values.index)
    if dtype.kind in "iuf":
        return pd.Series(values.to_numpy(dtype=float, na_value=np.nan), index=values.index)
    return values


def _tidy(values: pd.Series, sort: bool) -> pd.Series:
    """Text as categories, merging those that differ only in spacing or in the encoding of accents."""
    is_ordered = is_categorical(values) and values.dtype.ordered
    codes, found = _coded(values)
    labels = [" ".join(unicodedata.normalize("NFC", label).split()) for label in found]
    levels = [label for label in (sorted(set(labels)) if sort else dict.fromkeys(labels)) if label]
    if is_categorical(values) and levels == found:
        return values
    positions = {level: position for position, level in enumerate(levels)}
    codes = np.array([*(positions.get(label, -1) for label in labels), -1])[codes]
    return pd.Series(pd.Categorical.from_codes(codes, levels, is_ordered), index=values.index)


def _coded(values: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each value's position in a list of levels, or -1 if it is missing, and that list. Some levels may be unused."""
    if is_categorical(values):
        return values.array.codes, values.dtype.categories.tolist()
    codes, levels = values.array.factorize()
    return codes, levels.tolist()


def is_categorical(values: pd.Series) -> bool:
    """Whether a column has pandas' categorical dtype."""
    return isinstance(values.dtype, pd.CategoricalDtype)


def levels_in(values: pd.Series) -> list[Any]:
    """The distinct values that occur, in the order of their categories or else sorted."""
    return values.astype("category").cat.remove_unused_categories().cat.categories.tolist()


def is_dummy(values: pd.Series | np.ndarray) -> bool:
    """Whether every value is 0 or 1."""
    return bool(((values == 0) | (values == 1)).all())


def whole_as_integers(values: pd.Series) -> pd.Series:
    """Whole floats as integers, so that a missing value elsewhere in a column does not turn the level 2 into 2.0."""
    if values.dtype.kind == "f" and ((values % 1 == 0) & (values.abs() <= LARGEST_EXACT)).all():
        return values.astype("int64")
    return values


def _meaning(level: object) -> object:
    """A level as a number if it is one or spells one, with true as 1. Any other is itself."""
    if not isinstance(level, str):
        return level
    try:
        return float({"false": 0, "true": 1}.get(level.casefold(), level))
    except ValueError:
        return level


def _are_identical(levels: Sequence[Any], others: Sequence[Any]) -> bool:
    return [(type(x), x) for x in levels] == [(type(x), x) for x in others]


def as_levels(values: pd.Series, levels: Sequence[Any]) -> pd.Series:
    """Values as categories that begin with `levels`. Each is the level that it equals, or else the one that it means.

    So True, 1, 1.0 and "1" are one level. Two texts stay apart, as "1" and "01" may be different codes. A value
    that is none of the levels gets a further category.
    """
    if is_categorical(values) and _are_identical(values.dtype.categories.tolist(), levels):
        return values.cat.as_unordered() if values.dtype.ordered else values
    codes, found = pd.factorize(values)
    positions = {level: k for k, level in enumerate(levels)}
    by_meaning: dict[tuple[bool, object], list[Any]] = {}
    for level in levels:
        by_meaning.setdefault((isinstance(level, str), _meaning(level)), []).append(level)
    categories, lookup = list(levels), []
    for value in found.tolist():
        if value not in positions:
            meant = by_meaning.get((not isinstance(value, str), _meaning(value)), [])
            if len(meant) == 1:
                positions[value] = positions[meant[0]]
            else:
                positions[value] = len(categories)
                categories.append(value)
        lookup.append(positions[value])
    return pd.Series(pd.Categorical.from_codes(np.array([*lookup, -1])[codes], categories), index=values.index)


def refuse_disguised(values: pd.Series, name: str, advice: str = "") -> None:
    """Refuse text that holds numbers, dates or identifiers, which would become one dummy for each value."""
    codes, found = _coded(values)
    counts = np.bincount(codes[codes >= 0])
    levels = [str(found[code]) for code in np.flatnonzero(counts)]
    counts = counts[counts > 0]

    def matching(pattern: str) -> np.ndarray:
        return np.array([re.fullmatch(pattern, level) is not None for level in levels])

    numeric, dates = matching(NUMBER), matching(DATE)
    if dates.mean() > 0.5:
        raise ModelError(
            f"{name} holds dates or times as text, such as {levels[dates.argmax()]!r}. Convert it to a "
            f"number, such as the days since a start.{advice}"
        )
    if numeric.mean() > 0.5 or counts[numeric].sum() > counts.sum() / 2:
        raise _text_for_numbers(values, name, advice)
    if len(levels) > MANY_LEVELS and matching(r"\W*\d.*").mean() > 0.5:
        raise _text_for_numbers(values, name, advice)
    if len(levels) > max(MANY_LEVELS, len(values) / 2):
        raise ModelError(
            f"{name} is text with {len(levels)} different values in {len(values)} rows, such as "
            f"{levels[0]!r}, and each would get a coefficient. Leave it out or convert it.{advice}"
        )


def warn_of_misspelt(values: pd.Series, name: str, advice: str = "") -> None:
    """Warn of categories that look like one word typed in two ways, such as "east", "East" and "east."."""
    seen: dict[str, str] = {}
    for level in values.cat.categories:
        visible = "".join(c for c in _spelling(level) if c.isprintable()).rstrip(".")
        # Case does tell short codes and mixed ones apart, such as the genotypes "Aa" and "AaBb".
        usual_cases = (visible.lower(), visible.upper(), visible.title(), visible.capitalize())
        is_word = len(visible) >= SHORTEST_WORD and visible in usual_cases
        first = seen.setdefault(visible.casefold() if is_word else visible, level)
        if first != level:
            warn(f"{name} has both {first!r} and {level!r}, and each gets a coefficient. Spell them alike.{advice}")
            return


def _text_for_numbers(values: pd.Series, name: str, advice: str = "") -> ModelError:
    text = values.dropna().astype(str).astype(object)
    words = text[~text.str.fullmatch(NUMBER)]
    odd = text[pd.to_numeric(text, errors="coerce").isna()]
    if len(words):
        example, remedy = words, "Correct it, or if it marks a missing value read the file with na_values="
    elif len(odd):
        example = odd
        remedy = "Remove any symbols, or read the file with the decimal= and thousands= that it was saved with"
    else:
        example, remedy = text, "Convert it with pd.to_numeric"
    shown = f"{example.iloc[0]!r} in row {example.index[0]}"
    return ModelError(f"{name} holds text in place of numbers, such as {shown}. {remedy}.{advice}")


def as_numbers(values: pd.Series, name: str) -> np.ndarray:
    """A column that must be numeric, as a new float array with NaN where it is missing."""
    values = cleaned(values)
    if is_categorical(values):
        if values.cat.categories.dtype.kind not in "biuf" and values.notna().any():
            raise _text_for_numbers(values, name)
        return values.astype(float).to_numpy(copy=True)
    if values.dtype.kind not in "biuf":
        raise not_numbers(values, name)
    return values.to_numpy(dtype=float, na_value=np.nan, copy=True)


def not_numbers(values: pd.Series, name: str) -> ModelError:
    """The error for a column of dates, complex numbers or the like, where real numbers are needed."""
    return ModelError(
        f"{name} holds {values.dtype} values. Convert it to real numbers in units that you choose, "
        "such as `(dates - start).dt.days` for dates."
    )


def no_and_yes(levels: Iterable[object], pairs: list[tuple[str, str]]) -> tuple[str, str] | None:
    """The pair of words, if any, that these levels are spellings of."""
    words = {str(level).casefold() for level in levels}
    return next((pair for pair in pairs if words <= set(pair)), None)


def as_flags(values: pd.Series, name: str) -> np.ndarray:
    """An event indicator as 1, 0 and NaN."""
    values = cleaned(values)
    rule = "it must be 1 (or true, or yes) for an event and 0 (or false, or no) for a censored row."
    if is_categorical(values) and values.cat.categories.dtype.kind not in "biuf":
        levels = levels_in(values)
        pair = no_and_yes(levels, EVENTS)
        if pair is None:
            raise ModelError(f"{name} holds {listing(map(repr, levels))}, but {rule}")
        values = values.astype(object).map(lambda level: float(level.casefold() == pair[1]), "ignore")
    flags = as_numbers(values, name)
    require(np.isnan(flags) | (flags == 0) | (flags == 1), name, flags, rule, values.index)
    return flags


def require(valid: Any, name: str, values: Any, rule: str, rows: Any = None) -> None:
    """Refuse the first value that is not valid. `rows` holds each value's position in the user's data."""
    if not np.all(valid):
        first = int(np.argmin(valid))
        value = np.asarray(values)[first]
        shown = repr(value.item() if isinstance(value, np.generic) else value).removesuffix(".0")
        raise ModelError(f"{name} is {shown} in row {first if rows is None else rows[first]}, but {rule}")
