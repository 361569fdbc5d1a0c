"""The named columns that a response's mean depends on, and other values of them as new data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mapfit.columns import is_categorical, is_dummy, levels_in
from mapfit.errors import ModelError, listing
from mapfit.model.layout import axis_values
from mapfit.model.usage import predictor_sources
from mapfit.predict.computed_columns import Relation, following, relations_among
from mapfit.predict.predictive import Predictive
from mapfit.predict.row_tables import require_frame


@dataclass(frozen=True)
class DummyFactor:
    """Columns of 0 and 1 in one matrix, of which no row has two. `levels` has each one's name by its label.

    The reference is the rows that have none of them, or the first if the factor `is_complete` and there are none.
    """

    levels: dict[str, Any]
    is_complete: bool

    def at(self, label: str | None) -> dict[str, int]:
        """The value of each column at one level, or at the reference."""
        if label is None and self.is_complete:
            label = next(iter(self.levels))
        return {other: int(other == label) for other in self.levels}


@dataclass(frozen=True, eq=False)
class Predictors:
    """The `columns` that the mean depends on, by label. `homes` says where each lies in a `pm.Data`."""

    base: Predictive
    columns: dict[str, pd.Series]
    levels: dict[str, list[Any]]  # of the columns that are categories or dummies
    homes: dict[str, tuple[str, int | None]] | None  # None for a formula, which reads the columns themselves
    others: dict[str, pd.Series]  # columns that the mean needs and that have no effect to report, such as offsets
    factors: dict[str, DummyFactor] = field(default_factory=dict)  # by the label of each of their columns
    groups: frozenset[str] = frozenset()  # the labels of those that pick a row's random effects
    relations: dict[str, Relation] = field(default_factory=dict)  # of the columns that move with others

    @property
    def all_columns(self) -> dict[str, pd.Series]:
        """`others` and `columns` together."""
        return self.others | self.columns

    def data(self, columns: Mapping[str, pd.Series]) -> pd.DataFrame | dict[str, np.ndarray]:
        """Other values of the columns, as new data for a prediction."""
        columns = following(columns, self.relations)
        if self.homes is None:
            return pd.DataFrame({**self.others, **columns})
        data: dict[str, np.ndarray] = {}
        for label, (name, position) in self.homes.items():
            values = columns[label].to_numpy()
            if position is None:
                data[name] = values
            else:
                if name not in data:
                    matrix = self.base.problem.data_of(name)
                    data[name] = matrix.take(range(len(values)), axis=0, mode="wrap").astype(float)
                data[name][:, position] = values
        return data


def with_relations(predictors: Predictors, at: Any) -> Predictors:
    """The predictors, with the relation of each column that was computed from others and is not held by `at`."""
    numbers = {
        name: x
        for name, x in predictors.columns.items()
        if x.dtype.kind in "fiub" and predictors.levels.get(name, [0, 1]) == [0, 1]
    }
    held = at if isinstance(at, Mapping) else {}
    return replace(predictors, relations={name: x for name, x in relations_among(numbers).items() if name not in held})


def predictors_of(base: Predictive) -> Predictors:
    """The columns of a formula's frame, or else the `pm.Data` that have a value for each row."""
    return _of_model(base) if base.problem.specification is None else _of_formula(base)


def _levels(values: pd.Series, is_category: bool) -> list[Any] | None:
    """The levels of a category, or of a dummy that varies. None for a number."""
    if is_category or is_categorical(values) or (is_dummy(values) and values.nunique() == 2):
        return levels_in(values)
    return None


def _of_formula(base: Predictive) -> Predictors:
    specification = base.problem.specification
    assert specification is not None
    reader, frame, rows = specification.reader, specification.data.frame, specification.data.rows
    require_frame(base.problem)
    offsets = [x for design in specification.designs.values() for x in design.offsets]
    terms = [x for x in specification.predictors if x not in offsets]
    needed = [*specification.predictors, *specification.group_factors, *specification.arguments.values()]
    read = {name: values.iloc[rows].reset_index(drop=True) for name, values in reader.read(frame, needed).items()}
    columns = {name: read.pop(name) for name in reader.needs(terms)}
    found = {name: _levels(x, reader.kinds[name] != "number" or x.dtype.kind == "b") for name, x in columns.items()}
    groups = frozenset(reader.needs(specification.group_factors))
    return Predictors(base, columns, {name: x for name, x in found.items() if x is not None}, None, read, groups=groups)


def _of_model(base: Predictive) -> Predictors:
    problem = base.problem
    columns, levels = {}, {}
    homes: dict[str, tuple[str, int | None]] = {}
    factors: dict[str, DummyFactor] = {}
    distribution = base.distribution.uncensored
    graph, indices = predictor_sources(distribution.rv, distribution.others)
    for name in problem.discrete_in(distribution.rv):  # a predictor may act through these, as on a site's occupancy
        rv = problem.structure.named[name]
        graph |= predictor_sources(rv, {x: value for x, value in distribution.others.items() if x is not rv})[0]
    for name, x in problem.structure.named.items():
        values = problem.data.get(x)
        if x not in graph or x is base.response.holder or not isinstance(values, np.ndarray):
            continue
        if values.shape[:1] != base.shape[:1] or values.ndim not in (1, 2):
            continue
        mine: dict[str, tuple[int | None, np.ndarray]]
        if values.ndim == 1:
            mine = {name: (None, values)}
        else:
            axis = axis_values(values.shape, problem.dims.get(name, ()), problem.coords)[1]
            mine = {f"{name}[{at}]": (k, values[:, k]) for k, at in enumerate(axis)}
            for members in _exclusive_dummies(values):
                is_complete = bool(values[:, members].any(axis=1).all())
                factor = DummyFactor({f"{name}[{axis[k]}]": axis[k] for k in members}, is_complete)
                factors |= dict.fromkeys(factor.levels, factor)
        for label, (position, column) in mine.items():
            columns[label], homes[label] = pd.Series(column), (name, position)
            found = _levels(columns[label], x in indices)
            if found is not None:
                levels[label] = found
    groups = frozenset(name for name in columns if problem.random and problem.structure.named.get(name) in indices)
    return Predictors(base, columns, levels, homes, {}, factors, groups)


def _exclusive_dummies(matrix: np.ndarray) -> list[list[int]]:
    """The positions of each set of two or more columns of 0 and 1 that are never 1 in the same row."""
    sets: list[list[int]] = []
    taken: list[np.ndarray] = []  # for each set, the rows in which one of its columns is 1
    for k, column in enumerate(matrix.T):
        ones = column == 1
        if not is_dummy(column) or ones.all() or not ones.any():
            continue
        # A factor's columns are usually neighbours, so the latest set is tried first.
        place = next((j for j in reversed(range(len(sets))) if not (taken[j] & ones).any()), None)
        if place is None:
            sets.append([k])
            taken.append(ones)
        else:
            sets[place].append(k)
            taken[place] |= ones
    return [members for members in sets if len(members) > 1]


def constant_column(column: pd.Series, value: Any) -> pd.Series:
    """`value` in each row of `column`, whose categories it keeps."""
    return pd.Series(value, column.index, dtype=column.dtype if is_categorical(column) else None)


def values_at(name: str, given: Any, levels: list[Any] | None) -> list[Any]:
    """The one or more values that ``at=`` gives a factor with these `levels`, or with None a number."""
    values = list(given) if np.ndim(given) else [given]
    for value in values or [None]:
        if levels is None and not (isinstance(value, int | float | np.number) and np.isfinite(value)):
            raise ModelError(f"In at=, {name!r} must be a finite number, but it is {value!r}.")
        if levels is not None and (np.ndim(value) or value not in levels):
            raise ModelError(f"In at=, {name!r} must be one of {listing(map(repr, levels))}, but it is {value!r}.")
    return values if levels is None else [levels[levels.index(value)] for value in values]
