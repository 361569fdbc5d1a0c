"""What tables and plots share: the choice of a response, of its rows and of their groups, and the rows' weights."""

from itertools import compress
from typing import Any, Protocol

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from mapfit import columns
from mapfit.errors import ModelError, listing
from mapfit.estimate.estimate import Estimate
from mapfit.model.problem import Problem
from mapfit.model.responses import Response, responses_of
from mapfit.predict.predictive import Predictive

# Matplotlib has ten colours by default.
MOST_GROUPS = 10


class Tabulate(Protocol):
    """Gives the table of estimates for a graph of the model's variables, with limits by any method of `Fit.derived`.

    The bootstrap and the posterior lie in layers above this one, so the caller supplies it.
    """

    def __call__(self, fitted: Estimate, graph: Variable, method: str) -> pd.DataFrame: ...


def by_response[Table: (pd.DataFrame, pd.Series)](tables: dict[str, Table]) -> Table:
    """One response's table as it is, or several under their names."""
    if len(tables) == 1:
        return next(iter(tables.values()))
    flat = {name: table.set_axis(table.index.to_flat_index()) for name, table in tables.items()}
    return pd.concat(flat, names=["variable", "row"])


def only_response(fitted: Estimate, var_name: str | None, purpose: str) -> Response:
    """The observed variable named, or the model's only one. `purpose` begins any error."""
    responses = responses_of(fitted.target.problem, purpose, var_name)
    if len(responses) > 1:
        names = listing(repr(response.name) for response in responses)
        raise ModelError(f"{purpose} is for one observed variable, and the model has {names}. Choose with var_name=.")
    return responses[0]


def require_frame(problem: Problem) -> None:
    """Refuse a formula's problem whose design matrices are no longer those of its frame."""
    assert problem.specification is not None
    for name, matrix in problem.specification.data.arrays.items():
        if matrix.ndim == 2 and not np.array_equal(problem.data_of(name), matrix):
            raise ModelError("This fit was refitted to arrays, so its formula has no frame. Refit it to a DataFrame.")


def _values_by_row(predictive: Predictive) -> list[np.ndarray]:
    return predictive.at_estimate(*compress(predictive.parameters, predictive.has_rows))


def rows_are_alike(predictive: Predictive) -> bool:
    """Whether every row has the same distribution at the estimate."""
    return all((values == values[0]).all() for values in _values_by_row(predictive))


def chosen_rows(predictive: Predictive, rows: Any, *, is_new: bool) -> tuple[np.ndarray, pd.Index | None]:
    """The positions and the labels of the rows that the argument `rows` picks. By default it picks all new rows.

    Fitted rows that are all alike are stood for by the first, with None for its labels.
    """
    name = predictive.response.name
    if not is_new and rows_are_alike(predictive):
        return np.zeros(1, int), None
    if not is_new and rows is None:
        raise ModelError(
            f"The distribution of {name!r} differs from row to row. Give the covariates of interest as "
            "data=, or choose among the fitted rows with rows=, such as rows=-1 for the last."
        )
    labels = predictive.index
    if labels is not None and predictive.complete is not None:
        row = np.setdiff1d(np.arange(len(labels)), predictive.complete)[0]
        raise ModelError(f"Row {row} of `data` lacks a value that the model needs.")
    lengths = {len(values) for values in _values_by_row(predictive)}
    if len(lengths) > 1:
        raise ModelError(f"The new data give the parameters of {name!r} {listing(sorted(lengths))} rows.")
    if labels is None:
        labels = pd.RangeIndex(max(lengths, default=1))
    try:
        positions = np.atleast_1d(np.arange(len(labels))[slice(None) if rows is None else rows])
    except IndexError:
        raise ModelError(f"rows= must be positions among the {len(labels)} rows, not {rows!r}.") from None
    return positions, labels[positions]


def crossed(
    positions: np.ndarray, labels: pd.Index | None, values: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray, pd.Index]:
    """Every pair of a chosen row and a value: the rows' positions, the values, and the index of their table."""
    index = pd.Index(values, name=name)
    if labels is not None:
        index = pd.MultiIndex.from_product([labels.to_flat_index(), values], names=["row", name])
    return np.repeat(positions, len(values)), np.tile(values, len(positions)), index


def numbers_between(values: Any, name: str, above: float, below: float = np.inf) -> np.ndarray:
    """The argument `name` as a vector of numbers that lie strictly between two limits."""
    try:
        array = np.array(values, float, ndmin=1)
    except (TypeError, ValueError):
        raise ModelError(f"`{name}` must be numbers, not {values!r}.") from None
    if array.ndim != 1 or not len(array) or not ((array > above) & (array < below)).all():
        limits = [f" {word} {limit:g}" for word, limit in (("above", above), ("below", below)) if np.isfinite(limit)]
        raise ModelError(f"`{name}` must be one or more finite numbers{' and'.join(limits)}, not {values!r}.")
    return array


def rows_by_group(problem: Problem, by: Any, used: np.ndarray, most: int = MOST_GROUPS) -> dict[str, np.ndarray]:
    """The positions of the used rows in each group, by its label. More than `most` groups are refused."""
    if by is None:
        return {"": np.flatnonzero(used)}
    if problem.specification is not None:
        values = problem.specification.data.series("by", by)
    elif np.shape(by) == used.shape:
        values = columns.cleaned(pd.Series(by))
    else:
        raise ModelError(f"`by` needs a group for each of the {len(used)} rows, not shape {np.shape(by)}.")
    codes, levels = pd.factorize(values, sort=True)
    if len(levels) > most:
        raise ModelError(f"`by` has {len(levels)} groups, and a plot has room for {most}. Merge some with pd.qcut.")
    prefix = f"{by} = " if isinstance(by, str) else ""
    groups = {f"{prefix}{level}": np.flatnonzero(used & (codes == code)) for code, level in enumerate(levels)}
    return {label: members for label, members in groups.items() if len(members)}
