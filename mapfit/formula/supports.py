"""What each kind of response may hold, and how its levels become numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.errors import ModelError, listing

type Levels = tuple[Any, ...]


def _no_levels(values: pd.Series, name: str) -> Levels:
    return ()


@dataclass(frozen=True)
class ResponseSupport:
    """The values that a response may take, in words and as a test, and how to find any levels."""

    rule: str
    holds: Callable[[np.ndarray], np.ndarray]
    levels: Callable[[pd.Series, str], Levels] = _no_levels
    lowest: float = -np.inf


def _is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.floor(y))


def _found(values: pd.Series) -> Levels:
    """The distinct values in order, with whole numbers as integers."""
    found = columns.levels_in(values)
    return tuple(int(level) if isinstance(level, float) and level.is_integer() else level for level in found)


def _two_levels(values: pd.Series, name: str) -> Levels:
    """The level that is not the event and the one that is, unless the response is numeric."""
    if values.dtype.kind == "b":
        return (False, True)
    if not columns.is_categorical(values):
        return ()
    found = _found(values)
    pair = columns.no_and_yes(found, columns.YES_NO)
    if pair is not None:
        spelling = {str(level).casefold(): level for level in found}
        return tuple(spelling.get(word, word) for word in pair)
    if len(found) != 2:
        raise ModelError(
            f"{name} holds {listing(map(repr, found))}, but it needs exactly two levels. Correct any stray "
            "values, or for more levels use family='categorical' or family='ordered'."
        )
    return found


def _unordered_levels(values: pd.Series, name: str) -> Levels:
    found = _found(values)
    if len(found) < 2:
        raise ModelError(f"{name} is {found[0]!r} in every row, but it needs at least two levels.")
    if len(found) > columns.MANY_LEVELS and len(found) > len(values) / 2:
        raise ModelError(f"{name} has {len(found)} levels in {len(values)} rows. Use a continuous family.")
    return found


def _ordered_levels(values: pd.Series, name: str) -> Levels:
    found = _unordered_levels(values, name)
    if columns.is_categorical(values) and values.cat.ordered:
        return found
    if isinstance(found[0], str):
        raise ModelError(
            f"{name} holds the text {listing(map(repr, found))}, whose order is unknown. Give it one with "
            "pd.Categorical(values, categories=[lowest, ..., highest], ordered=True)."
        )
    return tuple(sorted(found))


REAL = ResponseSupport("a finite number", np.isfinite)
POSITIVE = ResponseSupport("a number above 0", lambda y: y > 0, lowest=0.0)
NOT_NEGATIVE = ResponseSupport("a number from 0 up", lambda y: y >= 0, lowest=0.0)
PROPORTION = ResponseSupport("a number strictly between 0 and 1", lambda y: (y > 0) & (y < 1), lowest=0.0)
COUNT = ResponseSupport("a whole number from 0 up", _is_count)
SUCCESSES = ResponseSupport(
    "a whole number of successes, with the number of trials in `trials=`", _is_count, _two_levels
)
BINARY = ResponseSupport("0 or 1, or one of two text labels", lambda y: (y == 0) | (y == 1), _two_levels)
UNORDERED = ResponseSupport("a level", _is_count, _unordered_levels)
ORDERED = ResponseSupport("a level", _is_count, _ordered_levels)


def as_codes(values: pd.Series, name: str, levels: Levels) -> np.ndarray:
    """The response as floats: each value's position among the levels, if there are levels."""
    if not levels:
        return columns.as_numbers(values, name)
    yes_or_no = len(levels) == 2 and columns.no_and_yes(levels, columns.YES_NO) is not None

    def spelt(level: Any) -> Any:
        return level.casefold() if yes_or_no and isinstance(level, str) else level

    spellings = values.astype("category").map(spelt, na_action="ignore")
    codes = columns.as_levels(spellings, [spelt(level) for level in levels]).cat.codes.to_numpy(float)
    rule = f"the model knows only the levels {listing(map(repr, levels))}."
    columns.require((codes >= 0) & (codes < len(levels)), name, values, rule, values.index)
    return codes
