"""Which row of the data each element of a term belongs to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mapfit.errors import ModelError


@dataclass(frozen=True, eq=False)
class TermRows:
    """A likelihood term of this `shape`, with its missing responses in place.

    `present` marks the elements that have a response, or is None if all do. `first` is the number
    of the term's first row among all the model's rows, or None for a sum that has no rows.
    """

    shape: tuple[int, ...]
    present: np.ndarray | None
    first: int | None

    @property
    def length(self) -> int:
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
        return self.length if self.present is None else len(np.unique(self.local))


@dataclass(frozen=True, eq=False)
class RowMap:
    """`total` counts the model's rows before any is left out."""

    terms: Mapping[str, TermRows]
    total: int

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

    def require(self, purpose: str) -> None:
        if self.summed:
            raise ModelError(
                f"{purpose} needs a likelihood with one term a row, but the Potential {self.summed[0]!r} is a "
                "single sum. Give pm.Potential the vector of terms, without summing it."
            )

    def per_row(self, values: Any, name: str) -> np.ndarray:
        """An argument that must have one entry a row."""
        self.require(f"{name}=")
        if np.shape(values) != (self.total,):
            length = f"{len(values)}" if np.ndim(values) == 1 else f"shape {np.shape(values)}"
            raise ModelError(f"{name}= needs one entry for each of the {self.total} rows, but it has {length}.")
        return np.array(values)


def map_rows(
    terms: Sequence[tuple[str, bool, tuple[int, ...], np.ndarray | None, str | None]],
) -> RowMap:
    """Lay out terms, each given as (name, is a Potential, shape, present, its first dim)."""
    # A vector Potential with no dims follows another term of its length, wherever that was declared.
    owners: dict[int, Any] = {}
    for name, _, shape, _, dim in sorted(terms, key=lambda term: term[1] and term[4] is None):
        if shape:
            owners.setdefault(shape[0], dim or (name,))
    firsts: dict[Any, int] = {}
    laid_out, total = {}, 0
    for name, potential, shape, present, dim in terms:
        if potential and not shape:
            laid_out[name] = TermRows(shape, None, None)
            continue
        length = shape[0] if shape else 1
        group = (owners[length] if potential and dim is None and len(shape) == 1 else dim or (name,), length)
        if group not in firsts:
            firsts[group], total = total, total + length
        laid_out[name] = TermRows(shape, present, firsts[group])
    return RowMap(laid_out, total)
