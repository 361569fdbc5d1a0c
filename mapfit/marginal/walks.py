"""Innovations that build a series, by a cumulative sum or product or a Scan, are exchanged for the series' states.

Each state depends on all earlier innovations z, so their Hessian is dense. But if s_t = F_t(earlier states) + b_t z_t,

    z_t = (s_t - F_t) / b_t,    with the Jacobian determinant prod_t 1 / |b_t|,

and the Hessian in the states is banded. The states take the places of the innovations in the joint vector.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from scipy import sparse

from mapfit.compat.pytensor import scan_layout
from mapfit.graph.expression.node import ZERO
from mapfit.graph.rewrite import copy_graph, open_wrapped
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.inlining import inlined
from mapfit.graph.tracing.program import Program
from mapfit.graph.tracing.slots import SHORT_AXIS
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.function import Function
from mapfit.hessian.scan import all_steps
from mapfit.marginal.sums import with_sums_apart
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter

# A line's slope is taken over this run, so that a scale near zero keeps its digits beside the state it is added to.
LONG_RUN = 2.0**80


class Exchange(NamedTuple):
    """One effect's innovations, exchanged for states."""

    effect: Parameter
    value: Variable  # the new variable
    backward: Variable  # the effect in terms of it
    start: np.ndarray
    log_jacobian: Variable  # of the effect's shape


class Walk(NamedTuple):
    """The `outputs` of one operation in terms of the new variables of its `exchanges`."""

    outputs: dict[Variable, Variable]
    exchanges: list[Exchange]


def first_walk(problem: Problem, effects: Sequence[Parameter]) -> Walk | None:
    """The first operation in the problem's terms that can be written in its states. Earlier `effects` are preferred."""
    steps = [x for x in toposort([term.graph for term in problem.structure.terms]) if isinstance(x.op, CumOp | Scan)]
    if not steps:
        return None
    probe = _Probe(problem, problem.folder(), effects)
    for step in steps:
        probe.folder.learn(step.outputs)
        if probe.folder.varies(step.outputs[0]):
            walk = _cumulative(step, probe) if isinstance(step.op, CumOp) else _recurrence(step, probe)
            if walk is not None:
                return walk
    return None


@dataclass(frozen=True)
class _Probe:
    """Asks how graphs depend on the effects."""

    problem: Problem
    folder: Folder
    effects: Sequence[Parameter]

    def traced(self, graph: Variable) -> Program:
        return trace(self.folder, graph, self.mask())

    def mask(self, *effects: Parameter) -> np.ndarray:
        return self.problem.layout.mask(p.name for p in effects)

    def effects_in(self, graph: Variable) -> list[Parameter]:
        function = Function(self.traced(graph))
        return [p for p in self.effects if function.involves(self.mask(p))]

    def with_effect_at(self, graph: Variable, p: Parameter, number: float) -> Variable:
        return copy_graph([graph], {p.value: pt.constant(np.full(self.problem.layout.shapes[p.name], number))})[0]

    def slope(self, graph: Variable, p: Parameter) -> Variable:
        return (self.with_effect_at(graph, p, LONG_RUN) - self.with_effect_at(graph, p, 0.0)) / LONG_RUN

    def innovations(self, graph: Variable, p: Parameter) -> np.ndarray | None:
        """For each element of a graph, the element of `p` that it alone is linear in, or -1. None if it is not so."""
        marked = self.mask(p)
        (program,), sums = with_sums_apart([inlined(self.traced(graph), marked)], marked)
        if len(sums.matrix):
            return None
        function = Function(program)
        try:
            designs = function.sparse_designs(np.flatnonzero(marked), len(marked))
        except NotRowwise:
            return None
        if any(function.last.form.depends_on((i, j)) for i in designs for j in designs):
            return None
        # Any point will do that is not special, as a scale of zero is.
        start = self.problem.start
        point = start + np.random.default_rng(0).uniform(0.01, 0.02, len(start)) * np.maximum(np.abs(start), start == 0)
        with np.errstate(all="ignore"):
            jacobian = sparse.coo_array(function.sparse_jacobian(point, np.flatnonzero(marked)))
        jacobian.eliminate_zeros()
        if len(np.unique(jacobian.row)) < jacobian.nnz or len(np.unique(jacobian.col)) < jacobian.nnz:
            return None
        picks = np.full(function.size, -1)
        picks[jacobian.row] = jacobian.col
        return picks.reshape(self.folder.shapes[graph])

    def at_start(self, graph: Variable) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.problem.evaluate_at([graph], self.problem.start, lowered=True)[0]

    def exchange(
        self, p: Parameter, value: Variable, picks: np.ndarray, surprise: Variable, slope: Variable, states: Variable
    ) -> Exchange:
        """The exchange in which the elements `picks` of `p` are surprise / slope. `states` is the old graph of them."""
        shape = self.problem.layout.shapes[p.name]
        start = self.problem.start[self.problem.layout.columns[p.name]].ravel()
        start[picks] = np.nan_to_num(self.at_start(states))
        picks = picks.ravel()
        backward = value.ravel()[picks].set((surprise / slope).ravel())
        log_jacobian = pt.zeros(math.prod(shape))[picks].set(-pt.log(slope**2).ravel() / 2)
        backward, log_jacobian = open_wrapped([backward.reshape(shape), log_jacobian.reshape(shape)], {})
        return Exchange(p, value, backward, start.reshape(shape), log_jacobian)


def _cumulative(step: Apply, probe: _Probe) -> Walk | None:
    """A cumulative product or long sum of increments, of which all but the first few hold an innovation each."""
    (output,) = step.outputs
    axis = step.op.axis
    if step.op.mode == "add" and math.prod(probe.folder.shapes[output]) <= SHORT_AXIS:  # a matrix of data then serves
        return None
    increments = pt.moveaxis(step.inputs[0], axis, 0)
    involved = probe.effects_in(increments)
    for p in involved:
        picks = probe.innovations(increments, p)
        if picks is None:
            continue
        first = int(np.argmax((picks >= 0).reshape(len(picks), -1).any(axis=1)))
        if (picks[first:] < 0).any():
            continue
        drift = probe.with_effect_at(increments, p, 0.0)
        if step.op.mode == "mul":
            states, exchange = _product(probe, p, increments, picks, first)
            return Walk({output: open_wrapped([pt.moveaxis(states, 0, axis)], {})[0]}, [exchange])
        offset = pt.constant(0.0)
        own = increments
        if len(involved) == 1:
            # The states are measured from where they would be with no innovations, which keeps their digits.
            own = increments - drift
            if Function(probe.traced(drift)).expression is not ZERO:
                offset = drift.cumsum(axis=0)
            drift = pt.zeros(picks.shape)
        value = p.value.type(name=p.name)
        leading = pt.concatenate([pt.zeros((1, *picks.shape[1:])), drift[:first]]).cumsum(axis=0)
        states = pt.concatenate([leading, value.ravel()[picks[first:]]])
        surprise = (states[1:] - states[:-1] - drift)[first:]
        slope = probe.slope(increments, p)[first:]
        exchange = probe.exchange(p, value, picks[first:], surprise, slope, own.cumsum(axis=0)[first:])
        return Walk({output: open_wrapped([pt.moveaxis(states[1:] + offset, 0, axis)], {})[0]}, [exchange])
    return None


def _product(
    probe: _Probe, p: Parameter, factors: Variable, picks: np.ndarray, first: int
) -> tuple[Variable, Exchange]:
    """The states of a cumulative product, in which b_t has the state before as a factor, and their exchange."""
    drift, value = probe.with_effect_at(factors, p, 0.0), p.value.type(name=p.name)
    leading = pt.concatenate([pt.ones((1, *picks.shape[1:])), drift[:first]]).cumprod(axis=0)
    states = pt.concatenate([leading, value.ravel()[picks[first:]]])
    surprise = (states[1:] - states[:-1] * drift)[first:]
    slope = (states[:-1] * probe.slope(factors, p))[first:]
    return states[1:], probe.exchange(p, value, picks[first:], surprise, slope, factors.cumprod(axis=0)[first:])


def _recurrence(step: Apply, probe: _Probe) -> Walk | None:
    """A Scan in which each state has innovations of its own."""
    layout = scan_layout(step.op)
    lags = [-min(reads) for reads in layout.reads]
    shapes = [probe.folder.shapes[x] for x in step.outputs]
    if layout.stops_early or layout.n_overwritten or layout.n_carried or probe.folder.varies(step.inputs[0]):
        return None
    count = probe.folder.values[step.inputs[0]]
    if not lags or any(shape[0] != count + lag for shape, lag in zip(shapes, lags, strict=False)):
        return None
    stand_ins, inputs, graphs = all_steps(step)

    def next_states(states: Sequence[Variable]) -> list[Variable]:
        """The Scan's outputs after their initial values, with each step reading these states."""
        replacements = dict(zip([*stand_ins, *inputs], [*states, *step.inputs], strict=True))
        outputs = copy_graph(graphs, replacements)
        return [x[lag:] for x, lag in zip(outputs, lags, strict=False)] + outputs[len(lags) :]

    random = np.random.default_rng(0)
    frozen = [pt.constant(random.uniform(0.5, 1, shape)) for shape in shapes]
    chosen = list(_own_innovations(next_states(frozen)[: len(lags)], probe))
    if len(chosen) < len(lags):
        return None
    values = {i: p.value.type(name=p.name) for i, p, _ in chosen}
    states: list[Variable] = list(frozen)
    for i, _, picks in chosen:
        initial = step.inputs[1 + layout.n_sequences + i][: lags[i]]
        if any(p in probe.effects_in(initial) for _, p, _ in chosen):
            return None
        states[i] = pt.concatenate([initial, values[i].ravel()[picks]])
    following = next_states(states)
    exchanges: list[Exchange] = []
    for i, p, picks in chosen:
        (graph,) = copy_graph([following[i]], {x.effect.value: x.backward for x in exchanges})
        surprise = states[i][lags[i] :] - probe.with_effect_at(graph, p, 0.0)
        exchanges.append(
            probe.exchange(p, values[i], picks, surprise, probe.slope(graph, p), step.outputs[i][lags[i] :])
        )
    outputs = open_wrapped(
        states[: len(lags)] + following[len(lags) :], {x.effect.value: x.backward for x in exchanges}
    )
    return Walk(dict(zip(step.outputs, outputs, strict=True)), exchanges)


def _own_innovations(states: list[Variable], probe: _Probe) -> Iterator[tuple[int, Parameter, np.ndarray]]:
    """For each state that has them, its position, an effect that no state before it reads, and its `innovations`."""
    involved = [probe.effects_in(graph) for graph in states]
    taken: set[Parameter] = set()
    for i in sorted(range(len(states)), key=lambda i: len(involved[i])):
        for p in involved[i]:
            picks = None if p in taken else probe.innovations(states[i], p)
            if picks is not None and (picks >= 0).all():
                yield i, p, picks
                break
        taken.update(involved[i])
