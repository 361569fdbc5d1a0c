"""A graph at many settings of some whole-number variables at once, as one graph with an axis for them in front.

PyTensor's own vectorisation loops over an index that differs by setting. Here every shape is known, and so is each
setting's index, so indexing of any kind becomes one fixed rearrangement, which the tracer follows.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.shape import Shape, Shape_i

from mapfit.compat.pymc import is_parameter_check
from mapfit.compat.pytensor import scan_layout
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.indexing import UPDATES
from mapfit.graph.rewrite import copy_graph, open_wrapped, opened_step
from mapfit.graph.tracing.folding import JOINS, MOVES, Folder


class ShapeVaries(Exception):
    """The shape of some tensor differs from one setting to another."""


def at_settings(
    folder: Folder, graph: Variable, settings: Mapping[Variable, np.ndarray], free: Collection[Variable]
) -> Variable:
    """`graph`, of shape (K, *its own), when each variable in `settings` takes the K values given, (K, *its shape).

    `folder` has some value for those variables, and so gives the shapes. `free` has the other variables whose values
    are unknown. A setting that fails a check of PyMC's whatever they are gives minus infinity, as it does in PyMC.
    """
    folder.learn([graph])
    stack = _Stack(folder, settings, free)
    for step in toposort([graph]):
        stack.visit(step)
    return open_wrapped([stack.whole(graph)], {})[0]


def with_steps_at_once(graph: Variable) -> Variable:
    """The graph with each Scan that has no state as its step along whole sequences, so that its elements come apart.

    The log density of a chain that a Scan draws is such a Scan, over the values and those before them.
    """
    replacements: dict[Variable, Variable] = {}
    for scan in toposort([graph]):
        layout = scan_layout(scan.op) if isinstance(scan.op, Scan) else None
        if layout is None or layout.reads or layout.n_carried or layout.stops_early or not layout.n_sequences:
            continue
        count, *given = copy_graph(scan.inputs, replacements)
        sequences = [x[:count] for x in given[: layout.n_sequences]]
        inputs, outputs = opened_step(scan)
        arguments = dict(zip(inputs, [*sequences, *given[len(given) - layout.n_constants :]], strict=True))
        for old, output in zip(scan.outputs, outputs, strict=True):
            steps = _at_every_step(output, arguments)
            replacements[old] = old.type.filter_variable(pt.broadcast_to(steps, (count, *tuple(steps.shape)[1:])))
    return open_wrapped(copy_graph([graph], replacements), {})[0] if replacements else graph


def _at_every_step(output: Variable, arguments: Mapping[Variable, Variable]) -> Variable:
    """An output of a Scan's step, with an axis for the steps in front. A check on it stays one check."""
    if output.owner is not None and isinstance(output.owner.op, CheckAndRaise):
        checked, *conditions = output.owner.inputs
        holds = [x.all() for x in vectorize_graph(list(_parts(conditions)), arguments)]
        return output.owner.op(_at_every_step(checked, arguments), *holds)
    return pt.atleast_Nd(vectorize_graph(output, arguments), n=output.ndim + 1)


class _Stack:
    """The `stacked` form of each tensor visited so far that depends on the settings."""

    def __init__(self, folder: Folder, settings: Mapping[Variable, np.ndarray], free: Collection[Variable]) -> None:
        self.folder = folder
        self.count = len(next(iter(settings.values())))
        self.stacked: dict[Variable, Variable] = {x: pt.constant(values) for x, values in settings.items()}
        self.unknown = set(free) - set(settings)
        self.shapes: dict[Variable, Variable] = {}  # those that are read, as constants

    def whole(self, x: Variable) -> Variable:
        """Any tensor with its axis of settings at full length."""
        return pt.broadcast_to(self._argument(x), (self.count, *self.folder.shapes[x]))

    def _argument(self, x: Variable) -> Variable:
        return self.stacked[x] if x in self.stacked else pt.as_tensor(self.shapes.get(x, x))

    def visit(self, step: Apply) -> None:
        if isinstance(step.op, Shape | Shape_i):
            self.shapes[step.outputs[0]] = pt.constant(self.folder.values[step.outputs[0]])
            return
        if not self.unknown.isdisjoint(step.inputs):
            self.unknown.update(step.outputs)
        if any(x in self.stacked for x in step.inputs):
            self.stacked.update(zip(step.outputs, self._outputs(step), strict=True))
        elif any(x in self.shapes for x in step.inputs):
            # Nothing may be left that reads a variable of the settings, even for its shape.
            inputs = [self.shapes.get(x, x) for x in step.inputs]
            self.shapes.update(
                zip(step.outputs, Apply(step.op, inputs, [x.type() for x in step.outputs]).outputs, strict=True)
            )

    def _outputs(self, step: Apply) -> list[Variable]:
        op = step.op
        if isinstance(op, PASS_THROUGH):
            return [self.whole(step.inputs[0])]
        if isinstance(op, CheckAndRaise):
            return [self._checked(step)]
        if isinstance(op, ScalarOp):
            return Elemwise(op)(*map(self._argument, step.inputs), return_list=True)
        moved = len(step.inputs) if isinstance(op, JOINS) else 1 + isinstance(op, UPDATES)
        is_moved = isinstance(op, (*MOVES, *JOINS)) or (isinstance(op, UPDATES) and op.set_instead_of_inc)
        if is_moved and not isinstance(op, DimShuffle) and self.unknown.isdisjoint(step.inputs[moved:]):
            return [self._moved(step, moved, output) for output in step.outputs]
        stand_ins = [x.type() for x in step.inputs]
        outputs = Apply(op, stand_ins, [x.type() for x in step.outputs]).outputs
        inputs = [self._typed(x) if x in self.stacked else self.shapes.get(x, x) for x in step.inputs]
        return vectorize_graph(outputs, dict(zip(stand_ins, inputs, strict=True)))

    def _typed(self, x: Variable) -> Variable:
        """The stacked form, declared to have the axes of length one that `x` is declared to have."""
        stacked = self.stacked[x]
        ones = [
            axis + 1 for axis, one in enumerate(x.type.broadcastable) if one and not stacked.broadcastable[axis + 1]
        ]
        return pt.specify_broadcastable(stacked, *ones) if ones else stacked

    def _moved(self, step: Apply, moved: int, output: Variable) -> Variable:
        """A rearrangement of the first `moved` inputs, which is run on their elements' numbers for each setting."""
        numbers, strides, parts, firsts = [], [], [], []
        first = 0
        for x in step.inputs[:moved]:
            shape = self.folder.shapes[x]
            firsts.append(first)
            numbers.append(first + np.arange(math.prod(shape)).reshape(shape))
            strides.append(math.prod(shape) if x in self.stacked else 0)
            parts.append((self.whole(x) if x in self.stacked else self._argument(x)).ravel())
            first += math.prod(shape) * (self.count if x in self.stacked else 1)
        indices = {x: self.folder.value(self.whole(x)) for x in step.inputs[moved:] if x in self.stacked}
        found = []
        for k in range(self.count if indices else 1):
            rest = [indices[x][k] if x in indices else self.folder.values[x] for x in step.inputs[moved:]]
            found.append(self.folder.run(step, numbers + rest)[output.index])
            if np.shape(found[-1]) != self.folder.shapes[output]:
                raise ShapeVaries
        origins = np.array(found, np.intp)
        setting = np.arange(self.count).reshape(-1, *[1] * (origins.ndim - 1))
        origins = origins + setting * np.array(strides)[np.searchsorted(firsts, origins, "right") - 1]
        source = pt.concatenate(parts) if len(parts) > 1 else parts[0]
        return source[pt.constant(origins)].astype(output.dtype)

    def _checked(self, step: Apply) -> Variable:
        """A check, in which each condition that depends on the settings spoils only the elements that it bears on."""
        checked, *conditions = step.inputs
        value, shape = self.whole(checked), self.folder.shapes[checked]
        if not is_parameter_check(step.op):
            return value
        for part in _parts(conditions):
            if part not in self.stacked:
                value = step.op(value, self._argument(part).all())
                continue
            holds, own = self.whole(part), self.folder.shapes[part]
            # The last axes of a vector parameter, as of a Categorical's probabilities, belong to one element.
            fits = (k for k in range(len(own), -1, -1) if _broadcasts(own[:k], shape))
            kept = next(fits)
            if kept < len(own):
                holds = holds.all(axis=tuple(range(1 + kept, 1 + len(own))))
            holds = pt.expand_dims(holds, tuple(range(1, 1 + len(shape) - kept)))
            value = pt.switch(holds, value, np.nan if part in self.unknown else -np.inf)
        return value


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))


def _parts(conditions: list[Variable]) -> Iterator[Variable]:
    """The tensors whose elements must all be true for `conditions` to be."""
    for condition in conditions:
        step = condition.owner
        if step is not None and isinstance(step.op, MakeVector):
            yield from _parts(step.inputs)
        elif step is not None and isinstance(step.op, (All, *PASS_THROUGH)):
            yield from _parts(step.inputs[:1])
        else:
            yield condition
