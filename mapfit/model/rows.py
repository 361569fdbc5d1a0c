"""Which row of the data each element of a term belongs to."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mapfit.errors import ModelError


@dataclass(frozen=True, eq=False)
class TermRows:
    """A likelihood term of this `shape`, with its missing responses in place.

    `present` marks the elements that have a response, or is None if all do. `first` is the number
    of the term's first row among all the model's rows, or None for a sum that has no rows. A row stands for
    several `observations` if it is a whole series, or a vector that is the term's only one. Series with
    gaps have a number each.
    """

    shape: tuple[int, ...]
    present: np.ndarray | None
    first: int | None
    observations: int | np.ndarray = 1

    @property
    def length(self) -> int:
        """The number of the term's rows, with those that are missing."""
        return self.shape[0] if self.shape else 1

    @cached_property
    def local(self) -> np.ndarray:
        """The term's own row for each element that is present."""
        elements = np.arange(math.prod(self.shape)) if self.present is None else np.flatnonzero(self.present)
        return elements // math.prod(self.shape[1:])

    @property
    def rows(self) -> np.ndarray:
        """The model's row for each element that is present."""
        return self.local + (self.first or 0)

    @property
    def count(self) -> int:
        """The number of the term's rows that have a response."""
        return self.length if self.present is None else len(np.unique(self.local))


@dataclass(frozen=True, eq=False)
class RowMap:
    """The rows of each likelihood term, by name. `total` counts the model's rows before any is left out.

    Where discrete variables are summed out, a row is a unit of that sum, such as a site. `data_rows` then has the rows
    as they were declared, and `units` the unit of each, or -1. If all would be one unit they are left as they are, and
    `joined_by` names the variables.
    """

    terms: Mapping[str, TermRows]
    total: int
    data_rows: "RowMap | None" = None
    units: np.ndarray | None = None
    joined_by: str | None = None

    @property
    def summed(self) -> list[str]:
        """The terms that have no rows."""
        return [name for name, term in self.terms.items() if term.first is None]

    @cached_property
    def used(self) -> np.ndarray:
        """Which of the rows have a response."""
        used = np.zeros(self.total, bool)
        for term in self.terms.values():
            if term.first is not None:
                used[slice(term.first, term.first + term.length) if term.present is None else term.rows] = True
        return used

    @property
    def observations(self) -> np.ndarray:
        """How many observations each row stands for: none if it has no response."""
        counts = self.used.astype(int)
        for term in self.terms.values():
            if np.max(term.observations) > 1:
                own = np.broadcast_to(term.observations, term.length)[term.local]
                counts[term.rows] = np.maximum(counts[term.rows], own)
        return counts

    def require(self, purpose: str) -> None:
        """Raise a ModelError, which begins with `purpose`, unless every term has rows."""
        if self.joined_by:
            raise ModelError(
                f"{purpose} needs independent rows, but summing out {self.joined_by} joins them all. Use the profile "
                "likelihood or the parametric bootstrap."
            )
        if self.summed:
            raise ModelError(
                f"{purpose} needs a likelihood with one term a row, but the Potential {self.summed[0]!r} is a "
                "single sum. Give pm.Potential the vector of terms, without summing it."
            )

    def per_row(self, values: ArrayLike, name: str) -> np.ndarray:
        """A copy of the argument `name`, which must have shape (total,)."""
        self.require(f"{name}=")
        if self.units is not None and np.shape(values) == self.units.shape:
            return self._per_unit(np.array(values), self.units, name)
        if np.shape(values) != (self.total,):
            length = f"{np.size(values)}" if np.ndim(values) == 1 else f"shape {np.shape(values)}"
            raise ModelError(f"{name}= needs one entry for each of the {self.total} rows, but it has {length}.")
        return np.array(values)

    def _per_unit(self, values: np.ndarray, units: np.ndarray, name: str) -> np.ndarray:
        """One of `values` for each unit, from one for each row of the data."""
        rows = np.flatnonzero(units >= 0)
        first = np.zeros(self.total, np.intp)
        first[units[rows[::-1]]] = rows[::-1]
        codes = pd.factorize(values)[0]
        differs = rows[codes[rows] != codes[first[units[rows]]]]
        if len(differs):
            raise ModelError(
                f"{name}= differs between rows {first[units[differs[0]]]} and {differs[0]}, which share a discrete "
                "variable and so count as one unit. Give all the rows of a unit one value."
            )
        return values[first]


@dataclass(frozen=True, eq=False)
class TermShape:
    """A likelihood term to lay out. `present` is as in `TermRows`, and `dim` names its first axis, if anything does."""

    name: str
    is_potential: bool
    shape: tuple[int, ...]
    present: np.ndarray | None
    dim: str | None
    observations: int | np.ndarray = 1

    @property
    def is_unlabelled_potential(self) -> bool:
        """Whether nothing says what its rows are."""
        return self.is_potential and self.dim is None

    @property
    def own_rows(self) -> Hashable:
        """A key for its rows, which terms share if they have the same dim."""
        return self.dim or (self.name,)


def map_rows(terms: Sequence[TermShape]) -> RowMap:
    """Number the model's rows. Terms with the same first dim share theirs, and any other term's come after."""
    # A vector Potential with no dims follows another term of its length, wherever that was declared.
    rows_by_length: dict[int, Hashable] = {}
    for term in sorted(terms, key=lambda term: term.is_unlabelled_potential):
        if term.shape:
            rows_by_length.setdefault(term.shape[0], term.own_rows)
    firsts: dict[Hashable, int] = {}
    laid_out = {}
    total = 0
    for term in terms:
        if term.is_potential and not term.shape:
            laid_out[term.name] = TermRows(term.shape, None, None)
            continue
        length = term.shape[0] if term.shape else 1
        follows = term.is_unlabelled_potential and len(term.shape) == 1
        group = (rows_by_length[length] if follows else term.own_rows, length)
        if group not in firsts:
            firsts[group] = total
            total += length
        laid_out[term.name] = TermRows(term.shape, term.present, firsts[group], term.observations)
    return RowMap(laid_out, total)
