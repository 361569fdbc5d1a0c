"""New data for a fitted problem. Refits, predictions and everything else that takes `data=` go through `bind`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import CAReduce

from mapfit.distributions.censoring import unwrap
from mapfit.errors import ModelError, listing, name_of, unknown_name
from mapfit.graph.rewrite import copy_graph, copy_node
from mapfit.graph.tracing.folding import reduced_axes
from mapfit.model.new_groups import with_new_groups
from mapfit.model.private_copy import numeric_copy, numeric_view
from mapfit.model.problem import Problem
from mapfit.model.responses import Response, responses_of, split_responses, split_values
from mapfit.model.usage import index_inputs, sources


@dataclass(frozen=True, eq=False)
class NewData:
    """The result of `bind`.

    Attributes
    ----------
    fitted : Problem
        The problem on its old data. For a prediction it has a random effect for each new group too.
    problem : Problem
        The problem on the new data.
    from_frame : bool
        Whether a formula read the data.
    index : pandas.Index or None
        The labels of the user's rows, if they came in a DataFrame.
    complete : numpy.ndarray or None
        The positions in `index` of the rows that are used, if some were left out for a missing value.
    """

    fitted: Problem
    problem: Problem
    from_frame: bool = False
    index: pd.Index | None = None
    complete: np.ndarray | None = None

    @property
    def changed(self) -> set[Variable]:
        """The inputs that have new values."""
        return {x for x, value in self.problem.data.items() if value is not self.fitted.data[x]}

    def sized_for(self, response: Response, rv: Variable) -> tuple[Problem, tuple[int, ...]]:
        """The problem in which to predict a response whose distribution is `rv`, and the response's shape there.

        Data that were not given and are the same in every row, such as a number of trials, fill the new rows.
        """
        inputs = set(ancestors([rv, self.fitted.structure.responses[response.term]])) & set(self.fitted.data)
        before = response.values.shape
        after = self._shape(response, inputs & self.changed)
        if 0 in after:
            raise ModelError(f"The new data for {response.name!r} have no rows.")
        if before[:1] == after[:1]:
            return self.problem, after
        data = dict(self.problem.data)
        for x in inputs - self.changed:
            value = data[x]
            if isinstance(value, np.ndarray) and value.shape[:1] == before[:1] and (value == value[0]).all():
                data[x] = np.broadcast_to(value[0], (after[0], *value.shape[1:]))
        return replace(self.problem, data=data), after

    def _shape(self, response: Response, changed: set[Variable]) -> tuple[int, ...]:
        """Each axis of the response follows the data whose axis of that length has changed."""
        resized = {
            (before, after)
            for x in changed
            for before, after in zip(np.shape(self.fitted.data[x]), np.shape(self.problem.data[x]), strict=True)
            if before != after
        }
        shape = list(response.values.shape)
        for axis, length in enumerate(response.values.shape):
            lengths = {after for before, after in resized if before == length}
            if axis == 0 and not lengths:  # the data may be a series that is longer than the response by its lags
                lengths = {length + after - before for before, after in resized if 0 < before - length <= length / 2}
            if len(lengths) > 1:
                raise ModelError(f"The new data for {response.name!r} have different lengths: {sorted(lengths)}.")
            if lengths:
                shape[axis] = lengths.pop()
                resized = {(before, after) for before, after in resized if before != length}
        return tuple(shape)


def bind(problem: Problem, data: Any, *, response: bool, groups: bool = True) -> NewData:
    """Put new data in a problem.

    `data` holds values by name for `pm.Data` and observed variables, or is a frame for the problem's formula.
    With `response` it is a data set to fit. Without, it holds the predictors of rows to predict: these may be
    in groups that the fit never saw, and graphs that are evaluated on them must first go through
    `row_summaries.with_fitted_summaries`. Without `groups`, a frame's grouping factors are not read.
    """
    return _for_refit(problem, data) if response else _in_the_fitted_dims(new_rows(problem, data, groups))


def _for_refit(problem: Problem, data: Any) -> NewData:
    if problem.specification is not None and _is_frame(problem, data):
        specification = problem.specification.on(data)
        regrouped = _with_coords(problem, specification.group_coords)
        new = with_values(regrouped, specification.data.arrays, copy=False)  # those are private already
        new = replace(new, specification=specification)
        return NewData(problem, new, from_frame=True)
    new = with_values(problem, _named_values(data))
    _check_new_times(problem, new)
    return NewData(problem, new)


def _with_coords(problem: Problem, coords: Mapping[str, tuple[Any, ...]]) -> Problem:
    """The problem in which these dims have these labels, and their lengths."""
    changed = {dim: labels for dim, labels in coords.items() if labels != problem.coords[dim]}
    if not changed:
        return problem
    lengths = {problem.dim_lengths[dim]: np.array(len(labels)) for dim, labels in changed.items()}
    return problem.with_inputs(problem.data | lengths, coords={**problem.coords, **changed})


def new_rows(problem: Problem, data: Any, groups: bool = True) -> NewData:
    """As `bind` with no response, but the rows may change the length of a variable's dim."""
    index = data.index if isinstance(data, pd.DataFrame) else None
    complete, from_frame = None, False
    if problem.specification is not None and _is_frame(problem, data):
        encoded = problem.specification.encode(data, response=False, groups=groups)
        data, index, from_frame = encoded.arrays, encoded.frame.index, True
        if encoded.left_out:
            complete = encoded.rows
    values = _named_values(data)
    problem = _with_imputed_as_data(problem, values)
    has_groups = problem.random or problem.summed
    fitted = with_new_groups(problem, with_values(problem, values, copy=False)) if has_groups else problem
    return NewData(fitted, with_values(fitted, values, copy=False), from_frame, index, complete)


def _in_the_fitted_dims(new: NewData) -> NewData:
    fitted = new.fitted
    for name in fitted.joint.layout.shapes:
        for dim, length in fitted.dim_lengths.items():
            if dim in fitted.dims.get(name, ()) and new.problem.data[length] != fitted.data[length]:
                raise ModelError(f"The new data change the length of {dim!r}, and {name!r} has no estimates for that.")
    return new


def _with_imputed_as_data(problem: Problem, names: Collection[str]) -> Problem:
    """The problem whose distributions read each named predictor that has imputed values from an input of its own.

    Its log density is unchanged. In the fitted rows that input is NaN, since it is only there to be replaced.
    """
    structure = problem.structure
    whole = [structure.named[name] for name in names if f"{name}_unobserved" in problem.random]
    if not whole:
        return problem
    for step in toposort([structure.named[name] for name in structure.responses]):
        summarised = sources(step.inputs) & set(whole) if isinstance(step.op, CAReduce) else ()
        if summarised and 0 in reduced_axes(step):
            raise ModelError(
                f"The model takes a summary of {listing(x.name for x in summarised)} over the rows, which depends on "
                "the imputed values, so it cannot be kept for new rows. Use a number there, such as np.nanmean(x)."
            )
    inputs = {x: x.type(name=x.name) for x in whole}
    blanks = [np.full(x.shape, np.nan) for x in problem.evaluate_at(whole, problem.start)]
    graphs = [*structure.named.values(), *(part for x in whole for part in x.owner.inputs)]
    copies = dict(zip(graphs, copy_graph(graphs, inputs), strict=True))
    # Its own name stays with the graph that joins its two parts, from which its gaps are read.
    copies |= {x: copy_node(x.owner, [copies[part] for part in x.owner.inputs])[0] for x in whole}
    structure = replace(
        structure,
        named={name: copies[x] for name, x in structure.named.items()},
        values={copies[x]: value for x, value in structure.values.items()},
        inputs=(*structure.inputs, *inputs.values()),
    )
    return replace(problem, structure=structure, data=problem.data | dict(zip(inputs.values(), blanks, strict=True)))


def _is_frame(problem: Problem, data: Any) -> bool:
    """Whether `data` is for the problem's formula to read, and not values for the model's own `pm.Data`."""
    specification = problem.specification
    if specification is None:
        return False
    if not isinstance(data, Mapping):
        return True
    own_names = {*specification.data.arrays, *problem.structure.responses}
    has_every_column = len(data) > 0 and set(data) >= set(specification.reader.kinds)
    return has_every_column or not set(data) <= own_names


def _named_values(data: Any) -> dict[str, Any]:
    if not isinstance(data, Mapping | pd.DataFrame):
        raise ModelError(
            "data must be a dict of new values by name, for pm.Data and observed variables, such as {'x': new_x}, "
            f"but it is a {type(data).__name__}."
        )
    return {str(name_of(name)): values for name, values in data.items()}


def with_values(problem: Problem, values: Mapping[str, Any], *, copy: bool = True) -> Problem:
    """The problem with these arrays for its `pm.Data` and observed variables, whose dims and sizes follow them.

    They need a `copy` if they are the user's, and the problem may be kept after the user's call has returned.
    """
    read = numeric_copy if copy else numeric_view
    structure = problem.structure
    data = dict(problem.data)
    coords = dict(problem.coords)
    holders = {name: x for name, x in structure.named.items() if x in data}
    holders |= {x.name: x for x in structure.inputs if x.name in structure.deterministics}  # imputed predictors
    for name, response in structure.responses.items():
        holders.update((name, x) for x in ancestors([response]) if x in data)
    for name, value in values.items():
        if name in split_responses(problem):
            masks, value = split_values(structure, problem.data, name, read(name, value))
            data |= masks
            name = f"{name}_observed"
        if name not in holders:
            raise unknown_name(name, holders, "the new data, which can name pm.Data and observed variables")
        holder, new = holders[name], read(name, value)
        is_index = holder in index_inputs(structure) and holder.dtype != "bool"
        data[holder] = _group_numbers(name, new, problem.data[holder]) if is_index else new
        if new.ndim != holder.ndim:
            raise ModelError(f"The new {name!r} has shape {new.shape}, but it needs {holder.ndim} axes.")
        for dim, length in zip(problem.dims.get(name, ()), new.shape, strict=False):
            if dim and dim in problem.dim_lengths and data[problem.dim_lengths[dim]] != length:
                data[problem.dim_lengths[dim]] = np.array(length)
                coords[dim] = None
        _resize_responses(problem, holder, data)
    return problem.with_inputs(data, coords=coords)


def _resize_responses(problem: Problem, holder: Variable, data: dict[Variable, Any]) -> None:
    """In `data`, make the size that PyMC recorded for a response follow the shape of its new values."""
    structure = problem.structure
    before, after = np.shape(problem.data[holder]), data[holder].shape
    if before == after:
        return
    for name, response in structure.responses.items():
        if holder not in ancestors([response]):
            continue
        for size in structure.sizes_of(name):
            shared = min(len(data[size]), len(after))
            if tuple(problem.data[size][:shared]) == before[:shared]:
                data[size] = np.array([*after[:shared], *data[size][shared:]])


def _group_numbers(name: str, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """pandas codes an unknown category as -1, which as an index would silently mean the last group."""
    wrong = (new % 1 != 0) | ((new < 0) & (old.min(initial=0) >= 0))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise ModelError(f"{name!r} numbers groups from 0, but it is {new[first]:g} in row {first[0] if first else 0}.")
    return new.astype(np.int64)


def _check_new_times(old: Problem, new: Problem) -> None:
    """Refuse new times under the old censoring intervals, which would turn censored rows into events."""
    for name in old.structure.responses:
        wrapper = unwrap(old.structure.named[name])
        if wrapper is None or wrapper.kind != "interval":
            continue
        before, after = (responses_of(problem, "refit", name)[0].values for problem in (old, new))
        start, new_start = (problem.evaluate_at([wrapper.lower])[0] for problem in (old, new))
        if np.isinf(start).all() or not np.array_equal(start, new_start, equal_nan=True):
            continue
        if before.shape == after.shape:
            unchanged = np.isnan(after) | (after == before)
            # Only a simulation censors an event exactly at its row's end of follow-up.
            simulated = (~unchanged & (after == start)).any() and not (after > start).any()
            if unchanged.all() or simulated:
                continue
        raise ModelError(
            f"The censoring of {name!r} was worked out from the times it was declared with, so it does not apply to "
            "new ones. Declare the times and `event` or `upper` as pm.Data, or refit a regression to a DataFrame."
        )
