"""The rows of a formula's design, averaged over a grid of its predictors: what marginal means are made of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mapfit import columns
from mapfit.errors import ModelError, listing, unknown_name
from mapfit.formula.specification import MAIN, Specification
from mapfit.predict.predictors import values_at

# The grid of one term, and the table of means, may have this many rows.
MOST_CELLS = 100_000


@dataclass(frozen=True, eq=False)
class ReferenceGrid:
    """The `values` of each column that the main formula reads. The means are for each combination of those in `by`."""

    specification: Specification
    values: Mapping[str, list[Any]]
    by: list[str]

    @property
    def axes(self) -> list[pd.Index]:
        """The labels of the means, along each of `by`."""
        return [pd.Index(self.values[name], name=name, tupleize_cols=False) for name in self.by]

    def averaged_design(self) -> tuple[np.ndarray, np.ndarray]:
        """The design matrix (cells, coefficients) and the offset (cells,), averaged equally over the other columns.

        A term is averaged over its own columns alone, so the whole grid, which grows exponentially, is never made.
        """
        specification, design = self.specification, self.specification.designs[MAIN]
        terms = specification.terms(MAIN)
        # The first grid is one row, for the intercept. The offsets come last.
        read = [[], *([design.factors[x] for x in term.factors] for term in terms), specification.offsets(MAIN)]
        varied = [specification.reader.needs(expressions) for expressions in read]
        grids = [self._grid(names) for names in varied]
        arrays = specification.encode(pd.concat(grids, ignore_index=True), response=False, groups=False).arrays
        ends = np.cumsum([len(grid) for grid in grids])[:-1]
        blocks = np.split(arrays["X"], ends)
        matrix = self._by_cell(blocks[0], []).copy()
        for term, block, names in zip(terms, blocks[1:-1], varied[1:-1], strict=True):
            matrix[:, term.columns] = self._by_cell(block[:, term.columns], names)
        if "offset" not in arrays:
            return matrix, np.zeros(len(matrix))
        return matrix, self._by_cell(arrays["offset"][ends[-1] :, None], varied[-1])[:, 0]

    def _grid(self, varied: list[str]) -> pd.DataFrame:
        """Each combination of the `varied` columns, with every other column at a value that it can have."""
        count = _checked_cells(self.values, varied)
        fitted = self.specification.fitted_frame
        grid = {name: fitted[name].array.take(np.zeros(count, int)) for name in fitted}
        places = np.indices([len(self.values[name]) for name in varied]).reshape(len(varied), count)
        for name, values in self.values.items():
            # Categories stay categories, since a plain column of intervals or tuples would be read as text.
            dtype = fitted[name].dtype if columns.is_categorical(fitted[name]) else None
            place = places[varied.index(name)] if name in varied else np.zeros(count, int)
            grid[name] = pd.Series(values, dtype=dtype).array.take(place)
        return pd.DataFrame(grid)

    def _by_cell(self, block: np.ndarray, varied: list[str]) -> np.ndarray:
        """From a row for each combination of the `varied` columns to one for each cell, averaged over the others."""
        width = block.shape[1]
        block = block.reshape(*(len(self.values[name]) for name in varied), width)
        block = block.mean(axis=tuple(k for k, name in enumerate(varied) if name not in self.by))
        count = _checked_cells(self.values, self.by)
        places = np.indices([len(self.values[name]) for name in self.by]).reshape(len(self.by), count)
        picked = block[tuple(places[self.by.index(name)] for name in varied if name in self.by)]
        return np.broadcast_to(picked, (count, width))


def _checked_cells(values: Mapping[str, list[Any]], names: list[str]) -> int:
    count = math.prod(len(values[name]) for name in names)
    if count > MOST_CELLS:
        raise ModelError(
            f"{listing(names)} have {count:,} combinations, and the limit is {MOST_CELLS:,}. Choose fewer with at=."
        )
    return count


def reference_grid(specification: Specification, weights: np.ndarray, by: Any, at: Any) -> ReferenceGrid:
    """The grid for the arguments of `marginal_means`, given each fitted row's weight.

    A factor has its levels, and so has a predictor with just two values. Any other number is at its weighted mean.
    """
    reader, frame = specification.reader, specification.fitted_frame
    predictors = reader.needs(specification.designs[MAIN].factors.values())
    read = list(dict.fromkeys([*predictors, *reader.needs(specification.offsets(MAIN))]))
    names = list(by) if isinstance(by, list | tuple) else [by]
    at = {} if at is None else at
    if not isinstance(at, Mapping):
        raise ModelError(f"at= is a dict of values such as {{'age': [30, 50]}}, but it is {at!r}.")
    for keyword, given in (("by", names), ("at", at)):
        for name in given:
            if not isinstance(name, str) or name not in read:
                raise unknown_name(name, read, f"{keyword}=, which takes the columns of the formula's fixed terms")
    if not names or len(set(names)) < len(names):
        raise ModelError(f"by= must name one or more different columns, but it is {by!r}.")
    values = {}
    for name in read:
        column, is_number = frame[name], reader.kinds[name] == "number"
        if name in at:
            values[name] = list(dict.fromkeys(values_at(name, at[name], None if is_number else _levels(column))))
        elif not is_number or (name in predictors and _has_two_values(column.to_numpy())):
            values[name] = _levels(column)
        elif name in names:
            raise ModelError(f"{name!r} is a number, so give the values for its means, as in at={{{name!r}: [1, 2]}}.")
        else:
            values[name] = [np.average(column, weights=weights)]
    return ReferenceGrid(specification, values, names)


def _has_two_values(numbers: np.ndarray) -> bool:
    return bool(((numbers == numbers.min()) | (numbers == numbers.max())).all())


def _levels(column: pd.Series) -> list[Any]:
    return columns.levels_in(columns.whole_as_integers(column))
