"""New points for random effects that have an element for each row, or a covariance that is a function of the data.

The effects belong to the fitted points. New ones are therefore put after those, as rows with no response, and the
integral then gives their effects the distribution that the others imply.
"""

from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky

from mapfit.graph.tracing.folding import core_op_of
from mapfit.model.new_data import NewData, with_values
from mapfit.model.problem import Problem
from mapfit.model.responses import responses_of
from mapfit.model.usage import indexings, sources


def covariance_inputs(problem: Problem) -> list[Variable]:
    """The named arrays behind a matrix that is factorised, in the effects' density or on their way to a response."""
    structure = problem.structure
    graphs = [term.graph for term in structure.terms if term.name in problem.random]
    graphs += [x for name in structure.responses for x in structure.named[name].owner.inputs]
    steps = toposort(graphs, list(structure.values))
    behind = sources([step.inputs[0] for step in steps if isinstance(core_op_of(step.op), Cholesky)])
    return [x for x, value in problem.data.items() if x in behind and x.name and np.ndim(value)]


def effects_by_row(problem: Problem) -> list[str]:
    """The effects that have an element for each row of a response, which no index picks."""
    if not problem.random or not problem.structure.responses:
        return []
    structure = problem.structure
    lengths = {response.values.shape[:1] for response in responses_of(problem, "predict")} - {()}
    effects = [p for p in structure.parameters_named(problem.random) if problem.shape_of(p.name)[:1] in lengths]
    steps = toposort([term.graph for term in structure.terms if term.kind == "observed"]) if effects else []
    picked = set(ancestors([x.indexed for x in indexings(steps) if x.axis == 0]))
    return [p.name for p in effects if p.value not in picked]


def moved_points(new: NewData) -> list[Variable]:
    """The `covariance_inputs` that have other values in the new data."""
    inputs = covariance_inputs(new.fitted) if new.fitted.random else []
    return [x for x in inputs if not np.array_equal(new.fitted.data[x], new.problem.data[x])]


def with_points_appended(new: NewData) -> Problem | None:
    """The fitted problem with the new rows after its own. None unless they have new points, one each."""
    old, moved = new.fitted, moved_points(new)
    response, *others = responses_of(old, "predict")
    before = response.values.shape[:1]
    if others or response.is_split or any(old.data[x].shape[:1] != before for x in moved):
        return None
    if any(old.data[x].shape[1:] != new.problem.data[x].shape[1:] for x in moved):  # a matrix of distances
        return None
    problem, shape = new.sized_for(response, old.structure.named[response.term])
    if not moved and (shape[:1] == before or not effects_by_row(old)):
        return None
    used = set(ancestors([term.graph for term in old.structure.terms]))
    by_row = [x for x, value in old.data.items() if x in used and np.shape(value)[:1] == before and x.name]
    if any(x not in by_row for x in new.changed if x.name and x not in old.dim_lengths.values()):
        return None
    values = {x.name: np.concatenate([old.data[x], problem.data[x]]) for x in by_row if x is not response.holder}
    values[response.name] = np.concatenate([response.values, np.full(shape, np.nan)])
    problem = with_values(old, values)
    data = dict(problem.data)
    for name in old.random:
        for size in old.structure.sizes_of(name):
            if tuple(old.data[size][-1:]) == before:
                data[size] = np.array([*old.data[size][:-1], before[0] + shape[0]])
    problem = replace(problem, data=data)
    return None if any(problem.shape_of(name) == old.shape_of(name) for name in effects_by_row(old)) else problem
