"""Columns of the data that were computed from others, such as a square or an interaction, and so move with them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapfit.columns import is_dummy

# A relation is exact if it leaves less than this share unexplained, which allows for data in single precision.
EXACT = 1e-5
# What a straight line leaves of a column is rounding if it is below this share of the column's spread.
ROUNDING = 1e-9
# A relation needs this many more distinct points than coefficients. Any three points lie on a parabola.
SPARE_POINTS = 2
# The functions of one positive column that are looked for, beside products.
OF_POSITIVE = (np.log, np.sqrt, np.reciprocal)


@dataclass(frozen=True, eq=False)
class Relation:
    """A column as a linear function of its `sources` and of `term(*sources)`, each less its entry in `centres`."""

    sources: tuple[str, ...]
    term: Callable[..., np.ndarray]
    centres: np.ndarray
    slopes: np.ndarray
    mean: float

    def values(self, columns: Mapping[str, pd.Series]) -> np.ndarray:
        """The column, of shape (rows,), at these values of its sources."""
        sources = [columns[name].to_numpy(float) for name in self.sources]
        return self.mean + (np.column_stack([*sources, self.term(*sources)]) - self.centres) @ self.slopes


def following(columns: Mapping[str, pd.Series], relations: Mapping[str, Relation]) -> dict[str, pd.Series]:
    """The columns, with each that has a relation computed again."""
    columns = dict(columns)
    for name, relation in relations.items():
        values = pd.Series(relation.values(columns), columns[name].index)
        # A formula may read a column of 0 and 1 as a category.
        columns[name] = values.astype(columns[name].dtype) if is_dummy(values) else values
    return columns


def relations_among(columns: Mapping[str, pd.Series]) -> dict[str, Relation]:
    """The relation of each numeric column that others determine. Its sources are free, or come before it here.

    Where either of two columns gives the other, as with x and its root, the later is taken for the computed one.
    """
    table = pd.DataFrame({name: x.to_numpy(float, na_value=np.nan) for name, x in columns.items()})
    table = table[np.isfinite(table).all(axis=1)]
    data = {name: x.to_numpy() for name, x in table.items() if x.min() < x.max()}
    if len(data) < 2:
        return {}
    place = {name: k for k, name in enumerate(data)}
    found = [pair for sources, term in _terms_in_span(data) for pair in _columns_of_term(data, sources, term)]

    def order(pair: tuple[str, Relation]) -> tuple[bool, int]:
        last = max(place[source] for source in pair[1].sources)
        return place[pair[0]] < last, last

    relations: dict[str, Relation] = {}
    taken: set[str] = set()
    for name, relation in sorted(found, key=order):
        if name not in taken:
            relations[name] = relation
            taken |= {name, *relation.sources}
    return relations


def _standardised(matrix: np.ndarray) -> np.ndarray:
    return (matrix - matrix.mean(axis=0)) / matrix.std(axis=0)


def _less_fit(values: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """The residuals of least squares with an intercept."""
    values = values - values.mean(axis=0)
    predictors = _standardised(predictors)
    return values - predictors @ np.linalg.lstsq(predictors, values)[0]


def _terms_in_span(data: Mapping[str, np.ndarray]) -> Iterator[tuple[tuple[str, ...], Callable[..., np.ndarray]]]:
    """The products and functions of columns that are linear in the columns, and so may be one of them.

    Those are orthogonal to a random residual w, so the one matrix X' diag(w) X tries every product.
    """
    names, raw = list(data), np.column_stack(list(data.values()))
    matrix = _standardised(raw)
    noise = _less_fit(np.random.default_rng(0).normal(size=len(matrix)), matrix)
    if noise.std() < ROUNDING:  # there are too few rows to tell
        return
    in_span = np.abs(matrix.T @ (noise[:, None] * matrix)) <= EXACT * np.sqrt((matrix**2).T @ matrix**2)
    overlap = np.abs(raw).T @ np.abs(raw) > 0
    for i, j in np.argwhere(np.triu(in_span & overlap)):
        if i != j:
            yield (names[i], names[j]), np.multiply
        elif not is_dummy(raw[:, i]):
            yield (names[i],), np.square
    for (name, x), function in itertools.product(data.items(), OF_POSITIVE):
        if x.min() > 0 and abs(noise @ _standardised(function(x))) <= EXACT * np.sqrt(len(x)):
            yield (name,), function


def _columns_of_term(
    data: Mapping[str, np.ndarray], sources: tuple[str, ...], term: Callable[..., np.ndarray]
) -> Iterator[tuple[str, Relation]]:
    """Each other column that is this term, or the same after it or its sources were centred or scaled."""
    linear = np.column_stack([data[name] for name in sources])
    values = term(*linear.T)
    if values.min() == values.max():
        return
    curve = _less_fit(values, linear)
    if curve.std() <= ROUNDING * values.std():
        return
    design = np.column_stack([linear, values])
    has_spare_points = len(pd.DataFrame(linear).drop_duplicates()) >= 1 + design.shape[1] + SPARE_POINTS
    rests = _less_fit(np.column_stack(list(data.values())), linear)
    errors = _less_fit(rests, curve[:, None]).std(axis=0)
    for (name, column), spread, error in zip(data.items(), rests.std(axis=0), errors, strict=True):
        if spread <= ROUNDING * column.std() or error > EXACT * spread:
            continue
        # A column of -1 and 1 that is a product may be a factor of its own, in a fractional design.
        if np.array_equal(column, values) and (is_dummy(column) or len(np.unique(column)) > 2):
            yield name, Relation(sources, term, np.zeros(design.shape[1]), np.eye(design.shape[1])[-1], 0.0)
        elif has_spare_points and not is_dummy(column):
            slopes = np.linalg.lstsq(_standardised(design), column - column.mean())[0] / design.std(axis=0)
            yield name, Relation(sources, term, design.mean(axis=0), slopes, column.mean())
