"""Reads and writes of a small table at keys that depend on a state or a parameter, as choices among its elements."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from pytensor.graph.basic import Apply, Variable

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import NAN, ZERO, Node, constant
from mapfit.graph.indexing import UPDATES, Indexing
from mapfit.graph.tracing.rules import broadcast
from mapfit.graph.tracing.slots import Asking, Index
from mapfit.graph.tracing.trace import RowTracer


class MovingKeys:
    """Answers for a `tracer` that writes scalars. `spend` is told how many elements each piece of work takes."""

    def __init__(self, tracer: RowTracer, spend: Callable[[int], None]) -> None:
        self._tracer = tracer
        self._folder = tracer.folder
        self._spend = spend
        self._writes: dict[Apply, dict[Index, list[int | Node]]] = {}

    def element(self, step: Apply, indexing: Indexing, index: Index) -> Asking[Node]:
        """An element of the output of a read or a write. Raises NotImplementedError if a slice's bounds move too."""
        if any(map(self._folder.varies, indexing.bounds)):
            raise NotImplementedError
        if isinstance(step.op, UPDATES):
            return (yield from self._updated(step, indexing, index))
        table = step.inputs[0]
        return (yield from self._looked_up(table, (yield from self._coordinates(table, indexing, index))))

    def _coordinates(self, table: Variable, indexing: Indexing, index: Index) -> Asking[list[int | Node]]:
        """Where in `table` the element at `index` of its indexed part is: an integer on each axis, or an expression."""
        shapes = self._folder.shapes
        last = indexing.first + max(len(shapes[key]) for key in indexing.keys.values())
        in_keys = index[indexing.first : last]
        others = iter((*index[: indexing.first], *index[last:]))
        coordinates: list[int | Node] = []
        for axis, length in enumerate(shapes[table]):
            if axis not in indexing.keys:
                coordinates.append(self._sliced(table, indexing, axis)[cast("int", next(others))])
                continue
            key = a.number((yield broadcast(self._tracer, indexing.keys[axis], in_keys)))
            position = a.switch(a.less(key, ZERO), a.scale(key, 1.0, length), key)
            is_known = position.op == "constant" and 0 <= position.value < length
            if in_keys and not is_known:  # each of many keys chooses among the whole axis
                self._spend(length)
            coordinates.append(int(position.value) if is_known else position)
        return coordinates

    def _sliced(self, table: Variable, indexing: Indexing, axis: int) -> range:
        """The positions that are taken along an axis that has no key."""
        return range(self._folder.shapes[table][axis])[indexing.slice_of(axis, self._folder.value)]

    def _looked_up(self, table: Variable, coordinates: list[int | Node], chosen: Index = ()) -> Asking[Node]:
        """The element of a table, after the `chosen` positions on its first axes. It is NaN beyond the table's ends."""
        if len(chosen) == len(coordinates):
            return a.number((yield table, chosen))
        position = coordinates[len(chosen)]
        if isinstance(position, int):
            return (yield from self._looked_up(table, coordinates, (*chosen, position)))
        choices = [NAN]
        for k in range(self._folder.shapes[table][len(chosen)]):
            choices.append((yield from self._looked_up(table, coordinates, (*chosen, k))))
        return _chosen(position, [*choices, NAN], -1)

    def _updated(self, step: Apply, indexing: Indexing, index: Index) -> Asking[Node]:
        """An element of a table after each write in turn. It is NaN if one in its line goes beyond the table's ends."""
        table, values = step.inputs[:2]
        if step not in self._writes:
            self._writes[step] = yield from self._written_places(table, indexing)
        place = cast("tuple[int, ...]", index)
        before = result = a.number((yield table, index))
        for source, coordinates in self._writes[step].items():
            if any(isinstance(c, int) and c != i for c, i in zip(coordinates, index, strict=True)):
                continue
            new = a.number((yield broadcast(self._tracer, values, source)))
            if not step.op.set_instead_of_inc:
                new = keeping_domain(a.add, before if getattr(step.op, "ignore_duplicates", False) else result, new)
            for position, i, length in zip(coordinates, place, self._folder.shapes[table], strict=True):
                if isinstance(position, Node):
                    new = _chosen(position, [NAN, *[result] * i, new, *[result] * (length - i - 1), NAN], -1)
            result = new
        return result

    def _written_places(self, table: Variable, indexing: Indexing) -> Asking[dict[Index, list[int | Node]]]:
        """The `_coordinates` of each element of the part of a table that is written."""
        shapes = self._folder.shapes
        axes = [axis for axis in range(table.ndim) if axis not in indexing.keys]
        shape = [len(self._sliced(table, indexing, axis)) for axis in axes]
        shape[indexing.first : indexing.first] = np.broadcast_shapes(*(shapes[key] for key in indexing.keys.values()))
        self._spend(math.prod(shape))
        places = {}
        for index in np.ndindex(*shape):
            places[index] = yield from self._coordinates(table, indexing, index)
        return places


def _chosen(position: Node, choices: list[Node], first: int) -> Node:
    """The choice at a whole `position`, counted from `first`, by halving. Equal neighbours need no comparison."""
    if len(choices) == 1:
        return choices[0]
    half = len(choices) // 2
    lower, upper = _chosen(position, choices[:half], first), _chosen(position, choices[half:], first + half)
    return a.switch(a.less(position, constant(first + half)), lower, upper)
