"""Random effects and discrete variables for groups that a fit never saw, at any level of a hierarchy."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.type import TensorType

from mapfit.errors import ModelError, listing
from mapfit.graph.tracing.folding import Folder
from mapfit.model.new_scalars import with_longer_stack
from mapfit.model.problem import Problem
from mapfit.model.usage import indexings

# A tensor, and its axis that runs over some groups.
type _Axis = tuple[Variable, int]


def with_new_groups(problem: Problem, new: Problem) -> Problem:
    """`problem` on its old rows, with random effects for any group numbers in the data of `new` beyond the last.

    Such effects have no rows, so the likelihood is unchanged: each is left with its own
    distribution. Data with a value for each group, such as the school of each class, grow with them.
    """
    changed = {x for x in new.data if new.data[x] is not problem.data[x] and x.name is not None}
    if not changed:
        return problem
    growth = _Growth(problem, new)
    for indexed, axis, index in indexings(toposort(growth.graphs)):
        roots = {x for x in ancestors([index]) if x.owner is None}
        if roots & changed and not any(map(growth.folder.varies, roots)):
            needed = int(np.max(Folder(new.data).value(index), initial=0)) + 1
            for stack in growth.short_stacks(indexed, axis, needed):
                return with_new_groups(with_longer_stack(problem, stack, needed), new)
            growth.reach(indexed, axis, needed)
    return growth.result()


class _Growth:
    """The data of `problem`, as its effects are given room for more groups."""

    def __init__(self, problem: Problem, new: Problem) -> None:
        self.problem = problem
        self.new = new
        self.data: dict[Variable, Any] = dict(problem.data)
        self.coords = dict(problem.coords)
        self.lacking: list[Variable] = []  # data by group that have no values for the new ones
        latent = (*problem.random, *problem.summed)
        self.effects = {p.value: p for p in problem.structure.parameters_named(latent)}
        self.graphs = [x.graph for x in problem.structure.terms if x.kind != "prior" or x.name in latent]
        self.folder = problem.joint.folder()
        self.folder.learn(self.graphs)

    def short_stacks(self, indexed: Variable, axis: int, needed: int) -> list[Variable]:
        """The stacks of scalar effects that run along that axis of a tensor, and are not so long."""
        stacks = [x for x, _ in self._along((indexed, axis)) if x.owner and isinstance(x.owner.op, MakeVector)]
        return [x for x in stacks if len(x.owner.inputs) < needed and self.effects.keys() & set(ancestors([x]))]

    def reach(self, indexed: Variable, axis: int, needed: int) -> None:
        """Make that axis of a tensor at least so long, if it runs over random effects."""
        length = self.folder.shapes[indexed][axis]
        if needed <= length:
            return
        roots = [(x, along) for x, along in self._along((indexed, axis)) if x.owner is None]
        effects = [root for root in roots if root[0] in self.effects]
        by_group = [root for root in roots if root[0] in self.data]
        if not effects:
            return
        needed = max([needed, *(np.shape(self.new.data[x])[along] for x, along in by_group)])
        for x, along in by_group:
            self._extend(x, along, needed)
        for x, along in effects:
            self._resize(self.effects[x].name, along, needed, follows_others=len(roots) > 1)

    def result(self) -> Problem:
        """The problem with all the room that was asked for."""
        if self.lacking:
            names = listing(dict.fromkeys(repr(x.name) if x.name else "an array in the model" for x in self.lacking))
            raise ModelError(
                f"The new data have a new group, and {names} has a value for each of the old groups only. Declare that "
                "with pm.Data, and pass it too, with the new groups' values after the old ones."
            )
        if all(self.data[x] is self.problem.data[x] for x in self.data):
            return self.problem
        return replace(self.problem, data=self.data, coords=self.coords)

    def _along(self, start: _Axis) -> list[_Axis]:
        """The tensors, back to the effects and the data, that have an element for each of the groups along an axis."""
        found = {start: None}
        pending = [start]
        while pending:
            for earlier in self._inputs_along(*pending.pop()):
                if earlier not in found:
                    found[earlier] = None
                    pending.append(earlier)
        return list(found)

    def _inputs_along(self, x: Variable, axis: int) -> Iterator[_Axis]:
        """What a tensor is made of that shares its axis. An effect is made of its distribution's parameters."""
        shapes, structure = self.folder.shapes, self.problem.structure
        inputs = [] if x.owner is None else x.owner.inputs
        if x in self.effects:
            step = structure.declared_distribution(self.effects[x]).owner
            inputs = structure.lower([given for given in step.inputs if isinstance(given.type, TensorType)])
            self.folder.learn(inputs)
        elif x.owner is not None and isinstance(x.owner.op, DimShuffle):
            if x.owner.op.new_order[axis] != "x":
                yield inputs[0], x.owner.op.new_order[axis]
            return
        length = shapes[x][axis]
        for earlier in inputs:
            shape = tuple(shapes.get(earlier) or ())
            if len(shape) == x.ndim and shape[axis] == length:
                yield earlier, axis
            elif len(shape) != x.ndim and length in shape:
                yield earlier, shape.index(length)

    def _extend(self, x: Variable, axis: int, needed: int) -> None:
        """Take data by group from the new data, or repeat them if they are the same in every group."""
        old, given = self.problem.data[x], self.new.data[x]
        first = np.take(old, [0], axis)
        if given.shape[axis] == needed and np.array_equal(np.take(given, range(old.shape[axis]), axis), old):
            self.data[x] = given
        elif given is old and (old == first).all():
            self.data[x] = np.repeat(first, max(needed, self.data[x].shape[axis]), axis)
        else:
            self.lacking.append(x)

    def _resize(self, name: str, axis: int, needed: int, follows_others: bool) -> None:
        """Lengthen an effect through its dim or its size. One with neither has the shape of its parameters."""
        problem = self.problem
        length = problem.shape_of(name)[axis]
        dim = dict(enumerate(problem.dims.get(name, ()))).get(axis)
        sizes = [x for x in problem.structure.sizes_of(name) if list(problem.data[x][axis : axis + 1]) == [length]]
        if dim is not None and dim in problem.dim_lengths:
            holder = problem.dim_lengths[dim]
            self.data[holder] = np.maximum(self.data[holder], needed)
            self.coords[dim] = None
        elif sizes:
            for x in sizes:  # a mixture has one for each component
                self.data[x] = self.data[x].copy()
                self.data[x][axis] = max(self.data[x][axis], needed)
        elif not follows_others:
            raise ModelError(
                f"The new data have group number {needed - 1}, and {name!r} has only {length} groups. To predict "
                "for new groups, declare it with dims=."
            )
