"""Room in the random effects for groups that the fit never saw."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.subtensor import AdvancedSubtensor

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.graph.tracing.folding import Folder
from mapfit.model.identity import size_inputs
from mapfit.model.problem import Problem


def with_new_groups(fitted: Estimate, values: Mapping[str, Any]) -> Estimate:
    """The same fit, with effects for any group numbers in the new data that lie beyond the last.

    Such effects have no rows, so the likelihood is unchanged: each has its distribution's mean as its
    mode, and its variance as its uncertainty.
    """
    problem = fitted.target.problem
    if not problem.random or not values:
        return fitted
    data, coords, structure = dict(problem.data), dict(problem.coords), problem.structure
    for name, length, needed in _overruns(problem, problem.with_data(values)):
        shape = problem.joint.layout.shapes[name]
        dims = [dim for dim, n in zip(problem.dims.get(name, ()), shape, strict=False) if dim and n == length]
        sizes = [x for x in size_inputs(structure.named[name], structure.values) if x in data]
        if dims and dims[0] in problem.dim_lengths:
            holder = problem.dim_lengths[dims[0]]
            data[holder], coords[dims[0]] = np.maximum(data[holder], needed), None
        elif sizes and length in problem.data[sizes[0]]:
            axis = list(problem.data[sizes[0]]).index(length)
            data[sizes[0]] = np.maximum(data[sizes[0]], needed * (np.arange(len(data[sizes[0]])) == axis))
        else:
            raise ModelError(
                f"The new data have group number {needed - 1}, and {name!r} has only {length} groups. To predict "
                "for new groups, declare the effect as a Normal or an MvNormal with shape= or dims=."
            )
    if all(data[x] is problem.data[x] for x in data):
        return fitted
    return replace(fitted, target=fitted.target.on(replace(problem, data=data, coords=coords)))


def _overruns(problem: Problem, new: Problem) -> Iterator[tuple[str, int, int]]:
    """Each effect that the new data index beyond its end: its name, its length, and the length needed."""
    graphs = [density.graph for density in problem.structure.terms if density.kind != "prior"]
    effects: dict[Variable, str] = {p.value: p.name for p in problem.joint.parameters if p.name in problem.random}
    folder, updated = problem.joint.folder(), Folder(new.data)
    folder.learn(graphs)
    changed = {x for x in new.data if new.data[x] is not problem.data[x] and x.name is not None}
    for step in toposort(graphs):
        for axis, entry in enumerate(step.op.idx_list if isinstance(step.op, AdvancedSubtensor) else ()):
            if not isinstance(entry, int):
                continue
            roots = {x for x in ancestors([step.inputs[1 + entry]]) if x.owner is None}
            if roots & changed and not any(map(folder.varies, roots)):
                length, needed = folder.shapes[step.inputs[0]][axis], np.max(updated.value(step.inputs[1 + entry])) + 1
                for name in (effects[x] for x in ancestors(step.inputs[:1]) if x in effects):
                    if needed > length and length in problem.joint.layout.shapes[name]:
                        yield name, length, int(needed)
