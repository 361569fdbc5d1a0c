"""A series as a recursion: the distribution of each value, given the ones before it.

PyMC draws every series but a random walk with a Scan, whose body is that distribution. So `pm.AR`, `pm.GARCH11`,
`pm.EulerMaruyama` and a user's own `pm.CustomDist` are all read by one rule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import Subtensor

from mapfit.compat.pymc import drawing_graph, is_distribution, random_walk_parts
from mapfit.compat.pytensor import initial_states, scan_layout, whole_sequence
from mapfit.errors import ModelError
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.rewrite import copy_graph


class NoRecursion(ModelError):
    """The values depend on one another, in a way that gives no distribution for one of them given the past."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The values of {name!r} depend on one another through a Scan that cannot be read one step at a time. "
            "Let each step make one draw, and return it as it is or as `shift + scale * draw`. Or use fit.simulate."
        )


@dataclass(frozen=True, eq=False)
class Memory:
    """Something that a series carries from step to step: its own values, a volatility or an error."""

    lags: Mapping[int, Variable]  # what stands for its value so many steps ago
    initial: Variable  # (depth, ...): its values before the first step, the oldest first
    update: Variable  # its new value, from the stand-ins

    @property
    def depth(self) -> int:
        """The longest of its lags."""
        return max(self.lags)


@dataclass(frozen=True, eq=False)
class Start:
    """The distribution `rv` of a series' first `length` values. The response transposed by `axes` has its layout."""

    rv: Variable
    length: int
    axes: tuple[int, ...]

    def taken_from[Array: (np.ndarray, pt.TensorVariable)](self, series: Array, time_axis: int) -> Array:
        """The first values of a series, in the shape of `rv`."""
        first = series[(slice(None),) * time_axis + (slice(self.length),)].transpose(self.axes)
        return first if first.ndim == self.rv.ndim else first.squeeze(self.axes.index(time_axis))


@dataclass(frozen=True, eq=False)
class Recursion:
    """After its `start`, a series has the value y_t = shift + scale * innovation.

    Those three are graphs of stand-ins: the lags of the `memories`, and the present element of each of `sequences`.
    `value` stands for y_t in the memories' updates. `series` is the input that holds the known values, in the
    response's layout, and transposing it by `axes` puts time first.
    """

    series: Variable
    axes: tuple[int, ...]
    start: Start | None
    memories: tuple[Memory, ...]
    sequences: Mapping[Variable, Variable]
    value: Variable
    innovation: Variable
    shift: Variable
    scale: Variable

    @property
    def first_step(self) -> int:
        """The time of the first value that the recursion gives."""
        return 0 if self.start is None else self.start.length

    @cached_property
    def steps(self) -> Variable:
        """The known values after the start, of shape (steps, ...)."""
        return self.series.transpose(self.axes)[self.first_step :]

    @cached_property
    def histories(self) -> dict[Memory, Variable]:
        """Each memory's values, of shape (depth + steps, ...), with the known values in place of the draws."""
        histories = {m: pt.concatenate([m.initial, self.steps]) for m in self.memories if m.update is self.value}
        hidden = [memory for memory in self.memories if memory not in histories]
        if not hidden:
            return histories
        known = {self.value: self.steps} | self._along(histories)
        stand_ins = [*known, *(lag for memory in hidden for lag in memory.lags.values())]

        def update(*arguments: Variable) -> list[Variable]:
            return copy_graph([memory.update for memory in hidden], kept | dict(zip(stand_ins, arguments, strict=True)))

        # What no step changes is computed outside the loop.
        updates = [memory.update for memory in hidden]
        kept = {x: x for x in ancestors(updates) if set(stand_ins).isdisjoint(ancestors([x]))}
        starts = [
            {"initial": m.initial[0] if m.depth == 1 else m.initial, "taps": [-lag for lag in m.lags]} for m in hidden
        ]
        found = pytensor.scan(update, list(known.values()), starts, return_updates=False)
        for memory, values in zip(hidden, found if len(hidden) > 1 else [found], strict=True):
            histories[memory] = pt.concatenate([memory.initial, values])
        return histories

    def _along(self, histories: Mapping[Memory, Variable]) -> dict[Variable, Variable]:
        """The stand-ins' values at every step."""
        values = {x: sequence[: self.steps.shape[0]] for x, sequence in self.sequences.items()}
        for memory, history in histories.items():
            values |= {x: history[memory.depth - lag : -lag] for lag, x in memory.lags.items()}
        return values

    @cached_property
    def known_past(self) -> dict[Variable, Variable]:
        """Each stand-in's value at every known step, along a first axis."""
        return self._along(self.histories)


def batched(graphs: Sequence[Variable], values: Mapping[Variable, Variable]) -> list[Variable]:
    """Graphs of stand-ins, at `values` of those that have one more axis in front."""
    shaped = {x: pt.specify_shape(value, (None, *x.type.shape)) for x, value in values.items()}
    return list(vectorize_graph(list(graphs), shaped))


def recursion_of(rv: Variable, name: str) -> Recursion | None:
    """The recursion that draws `rv`, or None if it is no series. Raises `NoRecursion` if that cannot be read."""
    series = pt.tensor(shape=(None,) * rv.ndim, dtype=rv.dtype)
    walk = random_walk_parts(rv)
    if walk is not None:
        return _random_walk(series, *walk)
    drawn = drawing_graph(rv)
    if drawn is None or not any(map(_is_random_scan, ancestors([drawn], blockers=rv.owner.inputs))):
        return None
    axes = tuple(range(rv.ndim))
    head, head_axes = None, axes
    while not _is_random_scan(drawn):
        op, inputs = drawn.owner.op, drawn.owner.inputs
        if isinstance(op, DimShuffle) and op.is_transpose:
            axes = tuple(axes[k] for k in np.argsort(op.new_order))
        elif isinstance(op, Join) and len(inputs) == 2 and head is None:
            head, head_axes = inputs[0], axes
            inputs = inputs[1:]
        elif not isinstance(op, PASS_THROUGH) and not (isinstance(op, Subtensor) and _is_random_scan(inputs[0])):
            raise NoRecursion(name)
        drawn = inputs[0]
    return _from_scan(name, series, axes, drawn, head, head_axes)


def _is_random_scan(x: Variable) -> bool:
    """A Scan that stops early is no series: it is how a truncated distribution draws until it is within its limits."""
    if x.owner is None or not isinstance(x.owner.op, Scan) or scan_layout(x.owner.op).stops_early:
        return False
    return any(map(is_distribution, ancestors(x.owner.op.inner_outputs)))


def _random_walk(series: Variable, first: Variable, innovation: Variable) -> Recursion:
    time_axis = series.ndim - 1 - innovation.owner.op.ndim_supp
    axes = (time_axis, *(axis for axis in range(series.ndim) if axis != time_axis))
    last, value = (pt.tensor(shape=(None,) * (series.ndim - 1), dtype=series.dtype) for _ in range(2))
    memory = Memory({1: last}, series.transpose(axes)[:1], value)
    sequences = {}
    if isinstance(innovation.owner.op, RandomVariable):  # whose parameters then have time first, if they vary with it
        parameters = innovation.owner.op.dist_params(innovation.owner)
        present = [x[0] if x.type.broadcastable[0] else x[0].type() for x in parameters]
        sequences = {now: x for now, x in zip(present, parameters, strict=True) if now.owner is None}
        if sequences:
            innovation = innovation.owner.op.make_node(innovation.owner.inputs[0], None, *present).default_output()
    return Recursion(series, axes, Start(first, 1, axes), (memory,), sequences, value, innovation, last, pt.constant(1))


def _from_scan(
    name: str, series: Variable, axes: tuple[int, ...], drawn: Variable, head: Variable | None, head_axes: tuple
) -> Recursion:
    """`drawn` is the Scan's output that holds the series, and `head` is what is joined in front of it."""
    step, layout = drawn.owner, scan_layout(drawn.owner.op)
    if layout.n_overwritten:
        raise NoRecursion(name)
    start, outer = None, list(step.inputs)
    if head is not None:
        start = _start(name, head, head_axes, step, drawn.index)
        outer = copy_graph(outer, {start.rv: start.taken_from(series, axes[0])})
    n_read = layout.n_sequences + sum(map(len, layout.reads))
    stand_ins = [x.type() for x in step.op.inner_inputs[:n_read]]
    first_carried = 1 + layout.n_sequences + len(layout.reads)
    carried = outer[first_carried:][: layout.n_carried]
    constants = outer[len(outer) - layout.n_constants :]
    arguments = dict(zip(step.op.inner_inputs, [*stand_ins, *carried, *constants], strict=True))
    outputs = copy_graph(step.op.inner_outputs, arguments)

    innovation, shift, scale = _affine(name, outputs[drawn.index])
    value = outputs[drawn.index].type()
    given = {innovation: ((value - shift) / scale).astype(innovation.dtype)} | {outputs[drawn.index]: value}
    updates = copy_graph(outputs[: len(layout.reads)], given | {x: x for x in arguments.values()})
    lagged = iter(stand_ins[layout.n_sequences :])
    buffers = outer[1 + layout.n_sequences : first_carried]
    memories = tuple(
        Memory({-tap: next(lagged) for tap in reads}, initial_states(buffer), update)
        for reads, buffer, update in zip(layout.reads, buffers, updates, strict=True)
    )
    known = [shift, scale, *updates, *constants, *(memory.initial for memory in memories)]
    if any(map(is_distribution, ancestors(known))):
        raise NoRecursion(name)
    sequences = dict(zip(stand_ins, map(whole_sequence, outer[1 : 1 + layout.n_sequences]), strict=False))
    return Recursion(series, axes, start, memories, sequences, value, innovation, shift, scale)


def _start(name: str, head: Variable, axes: tuple[int, ...], step: Apply, index: int) -> Start:
    """The start, if `head` is a distribution from which the series' own lags begin."""
    layout = scan_layout(step.op)
    while head.owner is not None and isinstance(head.owner.op, DimShuffle) and head.owner.op.is_expand_dims:
        head = head.owner.inputs[0]
    if not is_distribution(head) or index >= len(layout.reads):
        raise NoRecursion(name)
    if head not in ancestors([step.inputs[1 + layout.n_sequences + index]]):
        raise NoRecursion(name)
    return Start(head, -min(layout.reads[index]), axes)


def _affine(name: str, x: Variable) -> tuple[Variable, Variable, Variable]:
    """A draw, a shift and a scale such that x = shift + scale * draw."""
    if is_distribution(x):
        return x, pt.constant(0), pt.constant(1)
    inputs = [] if x.owner is None else x.owner.inputs
    random = [part for part in inputs if any(map(is_distribution, ancestors([part])))]
    if len(random) != 1:
        raise NoRecursion(name)
    draw, shift, scale = _affine(name, random[0])
    op = scalar_op_of(x.owner.op)
    others = [part for part in inputs if part is not random[0]]
    if isinstance(x.owner.op, PASS_THROUGH):
        return draw, shift, scale
    if isinstance(op, ps.Add):
        return draw, pt.add(shift, *others), scale
    if isinstance(op, ps.Mul):
        return draw, pt.mul(shift, *others), pt.mul(scale, *others)
    if isinstance(op, ps.Sub) and inputs[0] is random[0]:
        return draw, shift - others[0], scale
    raise NoRecursion(name)
