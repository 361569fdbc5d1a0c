"""A formula's random terms, gathered by grouping factor: their levels, their columns and their names in the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.errors import ModelError
from mapfit.formula.expressions import ColumnExpression
from mapfit.formula.parse import RandomTerm


@dataclass(frozen=True, eq=False)
class Groups:
    """The combinations of some factors' levels that occur. `codes` (groups, factors) has positions in `levels`."""

    levels: tuple[list[Any], ...]
    codes: np.ndarray

    @staticmethod
    def among(factors: Sequence[pd.Series]) -> "Groups":
        """Those in these rows, sorted."""
        categories = [values.astype("category").cat.remove_unused_categories().cat for values in factors]
        codes = np.column_stack([x.codes for x in categories]).astype(np.int64)
        numbers = _combined(codes)
        found = np.empty((numbers.max() + 1, len(factors)), np.int64)
        found[numbers] = codes
        return Groups(tuple(x.categories.tolist() for x in categories), found[np.lexsort(found.T[::-1])])

    @property
    def labels(self) -> list[Any]:
        """Each group's level, or its levels joined by colons."""
        if len(self.levels) == 1:
            return self.levels[0]
        return [":".join(str(x[k]) for x, k in zip(self.levels, row, strict=True)) for row in self.codes]

    def numbers(self, factors: Sequence[pd.Series]) -> np.ndarray:
        """Each row's group, from 0. Groups that are not among these are numbered on from the last."""
        codes = [columns.as_levels(x, levels).cat.codes for x, levels in zip(factors, self.levels, strict=True)]
        return _combined(np.concatenate([self.codes, np.column_stack(codes)]))[len(self.codes) :]


def _combined(codes: np.ndarray) -> np.ndarray:
    """A number for each distinct row of a matrix of codes, in order of first appearance."""
    numbers = np.zeros(len(codes), np.int64)
    for column in codes.T:
        numbers = pd.factorize(numbers * (column.max() + 1) + column)[0]
    return numbers


@dataclass(frozen=True, eq=False)
class Grouping:
    """The random terms of one parameter's formula that share their groups. Effects of two terms are independent.

    Attributes
    ----------
    parameter : str
        The parameter whose formula has them, or "" for the main one.
    suffix : str
        The end of each of its names in the model, as in ``sd_g`` and ``sd_psi_g``.
    groups : Groups
        Those of the data that the model was built on.
    """

    parameter: str
    suffix: str
    terms: tuple[RandomTerm, ...]
    groups: Groups = None  # type: ignore[assignment]

    def name(self, stem: str) -> str:
        """The model's name for one of its parts.

        The variables are ``sd``, ``corr`` and the effects ``u``; the data ``index`` and ``Z``; and the dims ``group``,
        ``effect`` and ``pair``.
        """
        return f"{stem}_{self.suffix}"

    @property
    def factors(self) -> tuple[ColumnExpression, ...]:
        """What stands after the bar."""
        return self.terms[0].factors

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the columns of Z, one for each effect of a group."""
        return tuple(label for term in self.terms for label in term.design.labels)

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The lengths of the runs of columns whose effects are correlated."""
        sizes: list[int] = []
        for term in self.terms:
            count = len(term.design.labels)
            sizes += [count] if term.is_correlated else [1] * count
        return tuple(sizes)

    def with_matrix(
        self, frame: pd.DataFrame, context: Mapping[str, Any], rows: np.ndarray
    ) -> tuple["Grouping", np.ndarray]:
        """This grouping with its columns learnt, and Z (rows, effects) for a clean frame."""
        designs, matrices = zip(*(term.design.matrix(frame, context, rows) for term in self.terms), strict=True)
        terms = tuple(replace(term, design=design) for term, design in zip(self.terms, designs, strict=True))
        learnt = replace(self, terms=terms)
        repeated = [label for label in learnt.labels if learnt.labels.count(label) > 1]
        if repeated:
            raise ModelError(
                f"Two random terms give each level of {terms[0].group!r} the effect {repeated[0]!r}, so their "
                "variances cannot be told apart. A term has an intercept unless it begins with 0, as in "
                "(1 | g) + (0 + x | g)."
            )
        return learnt, np.hstack(matrices)

    def with_index(
        self, frame: pd.DataFrame, context: Mapping[str, Any], rows: np.ndarray, learn: bool
    ) -> tuple["Grouping", np.ndarray]:
        """This grouping, with the groups of a clean frame if it is to `learn` them, and each row's group number."""
        factors = [columns.whole_as_integers(factor.evaluate(frame, context, rows)) for factor in self.factors]
        for factor, values in zip(self.factors, factors, strict=True):
            columns.require(values.notna().to_numpy(), repr(factor.text), values, "every row needs a group.", rows)
        groups = Groups.among(factors) if learn else self.groups
        if len(groups.codes) < 2:
            raise ModelError(
                f"{self.terms[0].group!r} is {groups.labels[0]!r} in every row that is used, so the variation "
                "between its levels cannot be estimated. Remove its random term."
            )
        return replace(self, groups=groups), groups.numbers(factors)


def groupings_of(terms: Mapping[str, Iterable[RandomTerm]]) -> tuple[Grouping, ...]:
    """The groupings of each parameter's random terms, in the order written. a:b and b:a are one."""
    gathered: dict[tuple[str, frozenset[ColumnExpression]], list[RandomTerm]] = {}
    for parameter, own in terms.items():
        for term in own:
            gathered.setdefault((parameter, frozenset(term.factors)), []).append(term)
    groupings: dict[str, Grouping] = {}
    for (parameter, _), shared in gathered.items():
        # PyMC reads "::" as the mark of a submodel, and ArviZ cannot store a slash.
        group = shared[0].group.replace("/", "_").replace("::", "_").strip(":")
        suffix = f"{parameter}_{group}" if parameter else group
        while suffix in groupings:
            suffix += "_"
        groupings[suffix] = Grouping(parameter, suffix, tuple(shared))
    return tuple(groupings.values())
