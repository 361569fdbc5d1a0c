"""What a graph computes across the fitted rows keeps its fitted value when the graph is given new ones.

The axes that run over rows are followed from the data. A tensor that has lost them all, such as a mean, a median or a
table of group means, is a summary, and is computed from the fitted data, at whatever parameters. One that still has
them, such as a cumulative sum, a lag or a Scan, is computed from the new rows. An operation whose inside cannot be
seen is tried on each call, with `FittedGraph.check`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Argmax
from pytensor.tensor.sort import SortOp
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.compat.pymc import is_distribution
from mapfit.compat.pytensor import scan_layout
from mapfit.errors import ModelError
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.indexing import UPDATES
from mapfit.graph.rewrite import copy_graph, simplest_form, variable_inputs
from mapfit.graph.tracing.folding import ELEMENTWISE, JOINS, Folder, is_matmul, reduced_axes
from mapfit.model.problem import Problem
from mapfit.model.usage import OpClass, class_of, indexings, sources
from mapfit.numerics.row_probes import has_most_rows, keeps_rows_apart, runs_along_rows

REDUCTIONS = (CAReduce, LogSumExp, Argmax)


class Link(IntEnum):
    """How a tensor that has no rows depends on them. The later in this list, the more uses keep its fitted value."""

    SIZE = 1  # their number: fitted in x / n, and new in ones(n)
    ELEMENT = 2  # one of them: fitted in t - t[0], and new where it begins a lag or a Scan
    SUMMARY = 3  # several of them: always fitted


@dataclass(frozen=True, eq=False)
class _OpaqueStep:
    """An operation from rows to rows. `output` is a graph of `arguments`, whose row axes are in `axes`."""

    name: str
    arguments: list[Variable]
    axes: dict[Variable, int]
    output: Variable
    output_axis: int
    fitted: list[Variable]  # the lowered graph of each argument in the model
    new: list[Variable]  # and the same with summaries kept

    def _run(self, values: Mapping[Variable, Any]) -> np.ndarray:
        return np.moveaxis(Folder(values).value(self.output), self.output_axis, 0)

    def suits(self, old: Folder, new: Folder) -> bool:
        """Whether it treats each row by itself or runs along them, given the fitted inputs and the new ones."""
        after = {x: new.value(graph) for x, graph in zip(self.arguments, self.new, strict=True)}
        before = {x: old.value(graph) for x, graph in zip(self.arguments, self.fitted, strict=True) if x in self.axes}
        if all(np.array_equal(before[x], after[x]) for x in before):
            return True
        both = {x: np.concatenate([before[x], after[x]], axis) for x, axis in self.axes.items()}

        def at(positions: np.ndarray) -> np.ndarray:
            return self._run(after | {x: both[x].take(positions, axis) for x, axis in self.axes.items()})

        fitted = self._run(after | before)
        return keeps_rows_apart(at, fitted, self._run(after)) or runs_along_rows(at, fitted)


@dataclass(frozen=True, eq=False)
class FittedGraph:
    """A `graph` for new rows. It is the model's own graph if that has no summaries."""

    graph: Variable
    opaque: tuple[_OpaqueStep, ...] = ()
    by_block: tuple[Variable, ...] = ()  # the lowered graphs of summaries that have a value for each block of rows

    def check(self, fitted: Mapping[Variable, Any], new: Mapping[Variable, Any]) -> None:
        """Refuse new rows that an operation would compare with one another. Both give every input and parameter."""
        folders = Folder(fitted), Folder(new)
        for summary in self.by_block:
            if folders[0].value(summary).shape != folders[1].value(summary).shape:
                raise ModelError(
                    "The model reshapes its rows into blocks and summarises each, and the new rows have another number "
                    "of blocks, so it is not known which fitted block each belongs to. Number the groups in a pm.Data "
                    "and index by that, or compute the summary outside the model and give it as a pm.Data."
                )
        for step in self.opaque:
            if not step.suits(*folders):
                raise ModelError(
                    f"In the model, {step.name} makes each row depend on the other rows, so it would mean something "
                    "else in new data. Compute it outside the model, or write out what it takes from the rows in "
                    "tensor operations, as in x - x.min() or exp(x) / exp(x).sum()."
                )


def with_fitted_summaries(problem: Problem, graph: Variable, n_rows: int) -> FittedGraph:
    """A graph of the model's variables, such as a response with `n_rows` rows, with its summaries of those kept."""
    structure = problem.structure
    variables = [rv for rv in structure.values if rv is not graph]
    steps = list(toposort([graph], blockers=variables))
    rows = _Rows(problem, steps, n_rows)
    rewriter = _Rewriter(rows, variables)
    for step in steps:
        rewriter.add(step)
    result = rewriter.new.get(graph, graph)
    reaching = sources([result], variables)
    opaque = []
    for output in (x for step in steps for x in step.outputs if x in rows.axes and rewriter.new[x] in reaching):
        if rows.is_opaque(output.owner):
            opaque.append(_opaque_step(rows, output, rewriter.new[output].owner.inputs))
        elif rows.pools_rows(output):
            opaque += _pooling_step(rows, output, rewriter.new[output])
    scalars = [x for x in rows.links if math.prod(rows.shape(x)) == 1]
    by_block = [rows.lowered[x] for x in ancestors([graph], [*variables, *scalars]) if x in rows.by_block]
    return FittedGraph(result, tuple(opaque), tuple(by_block))


def _pooling_step(rows: "_Rows", output: Variable, new: Variable) -> list[_OpaqueStep]:
    """All that leads from the data to `output` as one operation, or none if the data say how rows are tied."""
    [lowered] = rows.problem.structure.lower([new])
    [axis] = rows.axes[output]
    length = rows.shape(output)[axis]
    roots = variable_inputs([lowered])
    axes = {x: rows.axes[x][0] for x in roots if x in rows.axes and length in rows.shape(x)}
    if not axes or any(rows.shape(x).count(length) > 1 for x in axes):  # such as a matrix of neighbours
        return []
    return [_OpaqueStep("a sum over rows", roots, axes, lowered, axis, roots, roots)]


def _opaque_step(rows: "_Rows", output: Variable, new_inputs: Sequence[Variable]) -> _OpaqueStep:
    step, lower = output.owner, rows.problem.structure.lower
    given = {x: new for x, new in zip(step.inputs, new_inputs, strict=True) if not isinstance(x, Constant)}
    arguments = {x: x.type() for x in given}
    return _OpaqueStep(
        name=str(step.op),
        arguments=list(arguments.values()),
        axes={arguments[x]: rows.axes[x][0] for x in given if x in rows.axes},
        output=simplest_form([output], arguments)[0],
        output_axis=rows.axes[output][0],
        fitted=lower(list(given)),
        new=lower(list(given.values())),
    )


def _operands(step: Apply) -> list[Variable]:
    """A node's inputs, less the conditions of a check, which say nothing of its value."""
    return step.inputs[:1] if isinstance(step.op, CheckAndRaise) else step.inputs


class _Rows:
    """The row `axes` of each tensor that has any, and the `links` of each that depends on rows and has none."""

    def __init__(self, problem: Problem, steps: list[Apply], n_rows: int) -> None:
        self.problem, self.n_rows = problem, n_rows
        self.drawn: set[Variable] = set()  # distributions, and what is made from them
        for step in steps:
            if any(is_distribution(x) for x in step.outputs) or not self.drawn.isdisjoint(step.inputs):
                self.drawn.update(step.outputs)
        used = dict.fromkeys(x for step in steps for x in (*step.inputs, *step.outputs))
        tensors = [x for x in used if x not in self.drawn and hasattr(x.type, "dtype")]
        self.lowered = dict(zip(tensors, problem.structure.lower(tensors), strict=True))
        self.folder = problem.joint.folder()
        self.folder.learn(list(self.lowered.values()))
        self.axes = self._data_axes([step for step in steps if self.drawn.isdisjoint(step.outputs)])
        self.links: dict[Variable, Link] = {}
        self.by_block: set[Variable] = set()
        self._divisors = _divisors(steps)
        for step in steps:
            if self.drawn.isdisjoint(step.outputs):
                self._follow(step)

    def shape(self, x: Variable) -> tuple[int, ...]:
        """A tensor's shape in the fitted rows."""
        return self.folder.shapes[self.lowered[x]] if x in self.lowered else ()

    def is_known(self, x: Variable) -> bool:
        """Whether the data alone decide a tensor."""
        return x in self.lowered and not self.folder.varies(self.lowered[x])

    def _data_axes(self, steps: list[Apply]) -> dict[Variable, tuple[int, ...]]:
        """Data have the response's rows, or a few more for its lags, or a row for each group that those index."""
        structure = self.problem.structure
        responses = {structure.named[name] for name in structure.responses}
        data = [x for x in self.lowered if (x in self.problem.data or x in responses) and self.shape(x)]
        axes: dict[Variable, tuple[int, ...]] = {}
        for x in data:
            first, *others = self.shape(x)
            if first >= self.n_rows and has_most_rows(self.n_rows, first):
                axes[x] = (0,)
            elif self.n_rows in others:
                axes[x] = (1 + others.index(self.n_rows),)
        for indexed, axis, positions in indexings(steps):
            if not axes.keys().isdisjoint(ancestors([positions])):
                behind = set(ancestors([indexed], structure.values))
                axes |= {x: (0,) for x in data if x in behind and self.shape(x)[0] == self.shape(indexed)[axis]}
        return axes

    def _follow(self, step: Apply) -> None:
        with_rows = [x for x in _operands(step) if x in self.axes]
        links = [self.links[x] for x in _operands(step) if x in self.links]
        if not with_rows and not links:
            return
        for output in step.outputs:
            axes = self._output_axes(step, output, with_rows) if with_rows else self._sized_axes(step, output)
            if axes and self._summarises_blocks(step, axes):
                self.by_block.add(output)
                self.links[output] = Link.SUMMARY
            elif axes:
                self.axes[output] = axes
            else:
                self.links[output] = self._first_link(step) if with_rows else max(links)

    def _summarises_blocks(self, step: Apply, axes: tuple[int, ...]) -> bool:
        """Whether a node reduces one of the axes into which the rows were reshaped. Blocks are groups by position."""
        if not isinstance(step.op, REDUCTIONS) and not is_matmul(step.op):
            return False
        for x in step.inputs:
            lengths = [self.shape(x)[axis] for axis in self.axes.get(x, ())]
            if len(lengths) > len(axes) and _are_near(math.prod(lengths), self.n_rows):
                return not self.makes_shares(step.outputs[0], x)
        return False

    def makes_shares(self, totals: Variable, terms: Variable) -> bool:
        """Whether the `totals` of groups of `terms` are those of a softmax with parameters, as in a conditional logit.

        They are no summary: the shares of each group's alternatives must add up to 1 in new rows too.
        """
        if self.is_known(terms):
            return False
        if isinstance(totals.owner.op, LogSumExp):
            return True
        source = _unmoved(terms).owner
        return totals in self._divisors and source is not None and class_of(source) is OpClass.EXP

    def _first_link(self, step: Apply) -> Link:
        if class_of(step) is OpClass.SHAPE:
            return Link.SIZE
        if class_of(step) is not OpClass.INDEX:
            return Link.SUMMARY
        # The place of the last row follows from their number. A place among sorted rows is a quantile.
        chosen_by_values = any(x in self.axes or self.links.get(x, Link.SIZE) > Link.SIZE for x in step.inputs[1:])
        is_sorted = any(x.owner and isinstance(x.owner.op, SortOp) for x in ancestors(step.inputs[:1]))
        return Link.SUMMARY if chosen_by_values or is_sorted else Link.ELEMENT

    def _like_rows(self, output: Variable, lengths: set[int]) -> tuple[int, ...]:
        """The axes that have one of these lengths, or else nearly one."""
        shape = self.shape(output)
        exact = tuple(axis for axis, length in enumerate(shape) if length in lengths)
        return exact or tuple(k for k, length in enumerate(shape) if any(_are_near(length, n) for n in lengths))

    def _sized_axes(self, step: Apply, output: Variable) -> tuple[int, ...]:
        """The rows that a node makes out of their number, as `ones` and `arange` do."""
        if isinstance(step.op, (*ELEMENTWISE, *JOINS)) or not any(map(self._holds_size, step.inputs)):
            return ()
        return self._like_rows(output, {self.n_rows})

    def _holds_size(self, x: Variable) -> bool:
        return x in self.links and getattr(x.type, "dtype", "").startswith("int") and len(self.shape(x)) <= 1

    def _output_axes(self, step: Apply, output: Variable, with_rows: list[Variable]) -> tuple[int, ...]:
        op, shape, first = step.op, self.shape(output), step.inputs[0]
        own = self.axes.get(first, ())
        if class_of(step) is OpClass.SHAPE or not shape:
            return ()
        if isinstance(op, ELEMENTWISE):
            return tuple(sorted({axis + len(shape) - x.ndim for x in with_rows for axis in self.axes[x]}))
        if isinstance(op, DimShuffle):
            return tuple(k for k, axis in enumerate(op.new_order) if axis in own)
        if isinstance(op, REDUCTIONS):
            kept = [axis for axis in range(first.ndim) if axis not in reduced_axes(step)]
            return tuple(k for k, axis in enumerate(kept) if axis in own)
        if is_matmul(op):
            left = {axis for axis in own if axis != len(shape) - 1}
            right = {axis for axis in self.axes.get(step.inputs[1], ()) if axis != len(shape) - 2}
            return tuple(sorted(left | right))
        if isinstance(op, Nonzero):
            return (0,)
        if isinstance(op, UPDATES) and (own or any(x in self.axes for x in step.inputs[2:])):
            return own or tuple(axis for axis, length in enumerate(shape) if length == self.n_rows)
        if own and self.shape(first) == shape:
            return own
        axes = self._like_rows(output, {self.shape(x)[axis] for x in with_rows for axis in self.axes[x]})
        if axes or class_of(step) not in (OpClass.INDEX, OpClass.REARRANGE, OpClass.JOIN):
            return axes
        return self._selected_axes(step, output, with_rows)

    def _selected_axes(self, step: Apply, output: Variable, with_rows: list[Variable]) -> tuple[int, ...]:
        """The axes of a few of the rows, or of all of them in another shape."""
        if isinstance(step.op, AdvancedSubtensor):
            indices = step.inputs[1:]
            can_follow_rows = any(x in self.axes or (x.name and x in self.problem.data) for x in ancestors(indices))
            if not can_follow_rows:
                return ()
            return tuple(range(len(self.shape(output))))[:1]
        other_lengths = [1]
        for x in with_rows:
            other_lengths += [length for axis, length in enumerate(self.shape(x)) if axis not in self.axes[x]]
        return tuple(axis for axis, length in enumerate(self.shape(output)) if length not in other_lengths)

    def pools_rows(self, output: Variable) -> bool:
        """Whether each row of a tensor gathers other rows, as when pairs of rows are compared and summed."""
        step = output.owner
        if len(self.axes[output]) > 1:
            return False
        if isinstance(step.op, UPDATES):
            return any(x in self.axes for x in step.inputs[2:])
        # A Scan with a state has its initial values cut off its output.
        loop = step.inputs[0].owner if isinstance(step.op, Subtensor) else step
        if loop is not None and isinstance(loop.op, Scan):
            return self._reduces_rows_inside(loop)
        contracts = isinstance(step.op, REDUCTIONS) or is_matmul(step.op)
        return contracts and any(len(self.axes.get(x, ())) > 1 for x in step.inputs)

    def _reduces_rows_inside(self, loop: Apply) -> bool:
        """Whether a Scan's step reduces something that it makes from a tensor with all the rows."""
        count = scan_layout(loop.op).n_constants
        pairs = list(zip(reversed(loop.inputs), reversed(loop.op.inner_inputs), strict=False))[:count]
        whole = {inner for outer, inner in pairs if outer in self.axes}
        reductions = [x for x in toposort(loop.op.inner_outputs) if isinstance(x.op, REDUCTIONS) or is_matmul(x.op)]
        return any(not whole.isdisjoint(ancestors(x.inputs)) for x in reductions)

    def is_opaque(self, step: Apply) -> bool:
        """Whether a node maps rows to as many rows, in a way that its kind does not tell."""
        with_rows = [x for x in (*step.inputs, *step.outputs) if x in self.axes]
        if class_of(step) is not OpClass.OTHER or isinstance(
            step.op, (*ELEMENTWISE, *JOINS, *REDUCTIONS, Scan, Nonzero)
        ):
            return False
        if self.axes.keys().isdisjoint(step.inputs) or any(len(self.axes[x]) > 1 for x in with_rows):
            return False
        if isinstance(step.op, Softmax | LogSoftmax):
            return self.axes[step.inputs[0]][0] in reduced_axes(step)
        # A matrix with a row and a column for each row ties them together by design, as a covariance does.
        lengths = {self.shape(x)[self.axes[x][0]] for x in with_rows}
        return len(lengths) == 1 and all(self.shape(x).count(*lengths) == 1 for x in with_rows)


def _unmoved(x: Variable) -> Variable:
    """The tensor whose elements `x` picks or rearranges."""
    while x.owner is not None and class_of(x.owner) in (OpClass.INDEX, OpClass.REARRANGE):
        x = x.owner.inputs[0]
    return x


def _divisors(steps: list[Apply]) -> set[Variable]:
    """The tensors that something is divided by, or whose logarithm is taken."""
    dividing = (step for step in steps if isinstance(scalar_op_of(step.op), ps.TrueDiv | ps.Log | ps.Reciprocal))
    return {_unmoved(step.inputs[-1]) for step in dividing}


def _are_near(a: int, b: int) -> bool:
    return has_most_rows(min(a, b), max(a, b))


class _Rewriter:
    """Builds the graph for new rows, a node at a time. What needs no change is the model's own variable."""

    def __init__(self, rows: _Rows, variables: list[Variable]) -> None:
        self.rows, self.variables = rows, variables
        self.new: dict[Variable, Variable] = {}
        self._versions: dict[tuple[Variable, Link], Variable] = {}
        self._on_fitted_data: dict[Variable, Variable] = {x: x for x in variables if not rows.is_known(x)}

    def add(self, step: Apply) -> None:
        """Fill in `new` for a node that has rows or is a distribution. The rest are built when they are used."""
        rows = self.rows
        outputs = [x for x in step.outputs if x in rows.axes or x in rows.drawn]
        if not outputs:
            return
        if isinstance(step.op, (*JOINS, *UPDATES, Scan)):
            least = Link.SUMMARY
        elif isinstance(step.op, ELEMENTWISE) and _is_real(outputs[0]):
            least = Link.SIZE
        else:
            least = Link.ELEMENT
        copies = self._rebuilt(step, least)
        self.new |= {x: copies[x.index] for x in outputs}

    def _rebuilt(self, step: Apply, least: Link) -> list[Variable]:
        """A node's outputs, from inputs in which links from `least` up have their fitted values."""
        changes = {x: self._version(x, least) for x in _operands(step)}
        if all(x is new for x, new in changes.items()):
            return step.outputs
        return copy_graph(step.outputs, {x: x for x in step.inputs} | changes)

    def _version(self, x: Variable, least: Link) -> Variable:
        if x not in self.rows.links:
            return self.new.get(x, x)
        if (x, least) not in self._versions:
            self._versions[x, least] = self._linked(x, least)
        return self._versions[x, least]

    def _linked(self, x: Variable, least: Link) -> Variable:
        rows, step = self.rows, x.owner
        if rows.axes.keys().isdisjoint(_operands(step)):
            # In sum(x) / n the number of rows is part of the summary.
            is_statistic = rows.links[x] is Link.SUMMARY and _is_real(x)
            return self._rebuilt(step, Link.SIZE if is_statistic else least)[x.index]
        if rows.links[x] < least:
            return self._rebuilt(step, least)[x.index]
        if isinstance(step.op, UPDATES) and rows.makes_shares(x, step.inputs[1]):
            return self._rebuilt(step, Link.ELEMENT)[x.index]
        if isinstance(step.op, UPDATES) and all(map(rows.is_known, step.inputs[2:])):
            return self._by_group(x)
        return self._fitted(x)

    def _by_group(self, table: Variable) -> Variable:
        """A table that the rows are added into. A group that had no fitted rows takes its value from the new ones."""
        step, shape = table.owner, self.rows.shape
        indices = map(self._fitted, step.inputs[2:])
        counts = Folder({}).value(step.op(pt.zeros(shape(table)), pt.ones(shape(step.inputs[1])), *indices))
        if counts.all():
            return self._fitted(table)
        return pt.where(counts > 0, self._fitted(table), self._rebuilt(step, Link.ELEMENT)[0])

    def _fitted(self, x: Variable) -> Variable:
        """The graph of `x` on the fitted data. The parameters stay in it, so that their error reaches a prediction."""
        rows, copies = self.rows, self._on_fitted_data
        known = [y for y in ancestors([x], self.variables) if rows.is_known(y)]
        for y in ancestors([x], [*known, *copies]):
            if y not in copies and rows.is_known(y) and not isinstance(y, Constant):
                value = rows.folder.values[rows.lowered[y]]
                copies[y] = (
                    pt.constant(np.asarray(value)) if isinstance(y.type, pt.TensorType) else y.type.make_constant(value)
                )
        return copies.setdefault(x, copy_graph([x], copies)[0])


def _is_real(x: Variable) -> bool:
    return getattr(x.type, "dtype", "").startswith("float")
