"""Asks of a tensor: what is your element in row i? The answer is one scalar expression.

The question passes backwards through the graph. Indexing, joining and reshaping only change which
element is asked for, and sums over short axes are written out, so the answer is in terms of data
columns and of inputs that are linear in the parameters. Whatever cannot answer becomes a stage of
its own, whose output the later stage reads as it would read parameters.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All
from scipy import sparse

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.backends.tensor_ops import PASS_THROUGH, is_parameter_check
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.collect import collected
from mapfit.graph.expression.node import ZERO, Node, Sign
from mapfit.graph.expression.scalar_ops import apply
from mapfit.graph.rewrite import open_wrapped
from mapfit.graph.tracing import linear_maps, movement, small_matrices
from mapfit.graph.tracing.folding import ELEMENTWISE, UPDATES, Folder, blank, is_matmul, reduced_axes
from mapfit.graph.tracing.program import Address, OpStage, Program, RowStage
from mapfit.graph.tracing.slots import SHORT_AXIS, SHORT_SCALAR_AXIS, Index, Positions, Rule, Slots, take
from mapfit.graph.tracing.support import hidden_checks

_REDUCTIONS = {
    "Add": a.add,
    "Mul": a.multiply,
    "AND": lambda *parts: a.connect("and", *parts),
    "OR": lambda *parts: a.connect("or", *parts),
}


def trace(folder: Folder, output: Variable, positive: np.ndarray, elements: np.ndarray | None = None) -> Program:
    """The program for a tensor's flattened elements, or for those listed in `elements`.

    `positive` marks the parameters that are known to be positive.
    """
    folder.learn([output])
    stages = _Stages(folder, positive)
    last = RowTracer(stages, output, elements).stage()
    return (*stages.done, last)


class _Stages:
    """The stages that come before the last."""

    def __init__(self, folder: Folder, positive: np.ndarray) -> None:
        self.folder, self.positive = folder, positive
        self.done: list[RowStage | OpStage] = []
        self._addresses = dict[Variable, Address]()

    def address(self, x: Variable) -> Address:
        if x in self.folder.columns:
            return Address(0, self.folder.columns[x])
        if x not in self._addresses:
            stage = RowTracer(self, x).stage()
            self.done.append(stage)
            self._addresses[x] = Address(len(self.done), np.arange(stage.size).reshape(self.folder.shapes[x]))
        return self._addresses[x]

    def whole(self, x: Variable) -> Address:
        key = (step := x.owner, x.index)
        if key not in self._addresses:
            inputs = tuple(self.address(i) if self.folder.varies(i) else self.folder.values[i] for i in step.inputs)
            shapes = tuple(self.folder.shapes[output] for output in step.outputs)
            starts = np.cumsum([0, *map(math.prod, shapes)])
            self.done.append(OpStage(int(starts[-1]), step, inputs, shapes))
            for i, shape in enumerate(shapes):
                columns = np.arange(starts[i], starts[i + 1]).reshape(shape)
                self._addresses[step, i] = Address(len(self.done), columns)
        return self._addresses[key]

    def constant_value(self, address: Address) -> np.ndarray | None:
        """The output of a stage whose parameters turned out to cancel."""
        stage = self.done[address.source - 1] if address.source else None
        if not isinstance(stage, RowStage) or stage.expression.varies or stage.checks:
            return None
        return np.broadcast_to(evaluate_on_data(stage.expression, stage.data), stage.size)[address.columns]


class RowTracer:
    def __init__(self, stages: _Stages, output: Variable, elements: np.ndarray | None = None) -> None:
        self.stages, self.folder, self.output = stages, stages.folder, output
        self.shape = self.folder.shapes[output]
        self.slots = Slots(math.prod(self.shape) if elements is None else len(elements))
        self.checks: dict[Node, str] = {}
        if elements is None and len(self.shape) == 1 and self.slots.size > 1:
            self.index: Index = (self.slots.every_row,)
        elif self.shape and self.slots.size:
            flat = np.arange(self.slots.size) if elements is None else elements
            self.index = tuple(map(self.slots.positions, np.unravel_index(flat, self.shape)))
        else:
            self.index = ()

    def stage(self) -> RowStage:
        expression = collected(a.number(self._answer((self.output, self.index)))) if self.slots.size else ZERO
        needed = dict(hidden_checks(expression)) | self.checks
        checks = tuple((check, words) for check, words in needed.items() if check is not a.TRUE)
        return RowStage(self.slots.size, expression, checks, tuple(self.slots.data), tuple(self.slots.inputs))

    def _answer(self, question: tuple[Variable, Index]) -> Node:
        answers: dict[tuple[Variable, Index], Node] = {}
        pending: list[tuple[Any, Any]] = [(question, self._element(*question))]
        answer: Any = None
        while pending:
            try:
                x, index = pending[-1][1].send(answer)
            except StopIteration as finished:
                answer = answers[pending.pop()[0]] = finished.value
                continue
            # Broadcasting: an axis of length one has only one element to give.
            index = tuple(i if n != 1 else 0 for i, n in zip(index, self.folder.shapes[x], strict=True))
            if (answer := answers.get((x, index))) is None:
                pending.append(((x, index), self._element(x, index)))
        return answer

    def _element(self, x: Variable, index: Index) -> Rule:
        if not self.folder.varies(x):
            return self.slots.column(self.folder.values[x], index)
        if x in self.folder.columns:
            return self._read(self.stages.address(x), index)
        found = yield from self._operation(x.owner, x, index)
        return found or self._read(self.stages.whole(x), index)

    def _read(self, address: Address, index: Index) -> Node:
        columns = take(address.columns, index)
        return (
            self.slots.element(address.source, columns, Sign.UNKNOWN, False)
            if address.source
            else self.parameters(columns)
        )

    def parameters(self, columns: np.ndarray) -> Node:
        return self.slots.element(
            0, columns, Sign.POSITIVE if self.stages.positive[columns].all() else Sign.UNKNOWN, True
        )

    def _operation(self, step: Apply, x: Variable, index: Index) -> Rule:
        op, first = step.op, step.inputs[0]
        if isinstance(op, CheckAndRaise):
            for condition in step.inputs[1:] if is_parameter_check(op) else ():
                for question in self._conditions(condition):
                    self.checks.setdefault(a.truth((yield question)), op.msg)
            return (yield first, index)
        if isinstance(op, (Alloc, *PASS_THROUGH)):
            return (yield first, index[len(index) - len(self.folder.shapes[first]) :])
        if isinstance(op, DimShuffle):
            picked = dict(zip(op.new_order, index, strict=True))
            return (yield first, tuple(picked.get(axis, 0) for axis in range(first.ndim)))
        if isinstance(op, ELEMENTWISE):
            return (yield from self._elementwise(step, index))
        if isinstance(op, CAReduce):
            return (yield from self._reduction(step, index))
        if isinstance(op, special.LogSumExp | special.Softmax | special.LogSoftmax):
            return (yield from self._normalised(step, index))
        if is_matmul(op):
            return (yield from linear_maps.matmul(self, step, index))
        if count := self.folder.moved_inputs(step):
            return (yield from movement.moved(self, step, x, index, count))
        if isinstance(op, UPDATES) and not any(map(self.folder.varies, step.inputs[2:])):
            return (yield from movement.incremented(self, step, index))
        if type(op).__name__ in ("Dot", "StructuredDot") and sparse.issparse(self.folder.values.get(first)):
            return (yield from linear_maps.sparse_product(self, step, index))
        found = yield from small_matrices.element(step, index, self.folder.shapes)
        if found is None and small_matrices.is_better_inverted(step, self.folder.shapes):
            return (yield self._opened(step, lambda: small_matrices.times_inverse(step)), index)
        return linear_maps.running_total(self, step, index) if found is None and isinstance(op, CumOp) else found

    def _conditions(self, condition: Variable) -> Iterator[tuple[Variable, Index]]:
        """The elements that make up a check. One over the rows is checked row by row, in the same pass."""
        step, shape = condition.owner, self.folder.shapes[condition]
        if not self.folder.varies(condition) and np.all(self.folder.values[condition]):
            return
        if step is not None and isinstance(step.op, MakeVector):
            for part in step.inputs:
                yield from self._conditions(part)
        elif step is not None and isinstance(step.op, (All, *PASS_THROUGH)):
            yield from self._conditions(step.inputs[0])
        else:
            choices: list[Any] = [
                (self.index[axis],) if self.shape[axis : axis + 1] == (length,) else range(length)
                for axis, length in enumerate(shape)
            ]
            if math.prod(map(len, choices)) <= SHORT_AXIS:
                yield from ((condition, index) for index in itertools.product(*choices))
            else:
                self.folder.learn([everywhere := condition.all()])
                yield everywhere, ()

    def _elementwise(self, step: Apply, index: Index) -> Rule:
        op = getattr(step.op, "scalar_op", step.op)
        if len(step.outputs) > 1 or (hasattr(op, "fgraph") and op is not step.op):
            return None
        questions = [(x, index[len(index) - len(self.folder.shapes[x]) :]) for x in step.inputs]
        if type(op).__name__ == "Second":
            return (yield questions[1])
        args = [(yield questions[0])]
        if type(op).__name__ == "Switch" and args[0].op == "constant":
            return (yield questions[1 if args[0].payload else 2])
        for question in questions[1:]:
            args.append((yield question))
        if isinstance(op, special.LogAddExp):
            return a.logsumexp(*map(a.number, args))
        if isinstance(op, special.XLogY | special.XLog1PY):
            weight, inner = map(a.number, args)
            logarithm = a.log(a.scale(inner, 1.0, float(isinstance(op, special.XLog1PY))))
            term = a.multiply(weight, logarithm)
            return term if weight.varies else a.switch(a.equal(weight, ZERO), ZERO, term)
        return apply(op, step.out.dtype, *args)

    def _along(self, x: Variable, axes: tuple[int, ...], rest: Index) -> Generator[Any, Node, list[Node] | None]:
        """The elements along some axes, if they are few."""
        shape, kept = self.folder.shapes[x], iter(rest)
        choices: list[Any] = [range(n) if axis in axes else (next(kept),) for axis, n in enumerate(shape)]
        in_rows = any(isinstance(i, Positions) for i in rest)
        if math.prod(map(len, choices)) > (SHORT_AXIS if in_rows else SHORT_SCALAR_AXIS):
            return None
        parts = []
        for index in itertools.product(*choices):
            parts.append((yield x, index))
        return parts

    def _reduction(self, step: Apply, index: Index) -> Rule:
        x, axes, name = step.inputs[0], reduced_axes(step), type(step.op.scalar_op).__name__
        if (parts := (yield from self._along(x, axes, index))) is not None:
            if name in _REDUCTIONS:
                return _REDUCTIONS[name](*(parts if name in ("AND", "OR") else map(a.number, parts)))
            result = parts[0]
            for part in parts[1:]:
                result = apply(step.op.scalar_op, step.out.dtype, result, part)
            return result
        if name not in ("Add", "AND", "OR"):
            return None
        address = self.stages.address(x)
        if (value := self.stages.constant_value(address)) is not None:
            return self.slots.column(self.folder.run(step, [value])[0], index)
        columns = np.moveaxis(address.columns, axes, range(-len(axes), 0))
        columns = take(columns.reshape(*columns.shape[: -len(axes)], -1), index)
        total = self.slots.weighted_sum(address.source, columns, blank(columns.shape[-1:], 1.0))
        if name == "Add":
            return total
        return a.less(ZERO, a.scale(total, 1.0, 0.5 - columns.shape[-1] if name == "AND" else -0.5))

    def _normalised(self, step: Apply, index: Index) -> Rule:
        (x,), axes, reduces = step.inputs, reduced_axes(step), isinstance(step.op, special.LogSumExp)
        rest = index if reduces else tuple(i for axis, i in enumerate(index) if axis not in axes)
        if (parts := (yield from self._along(x, axes, rest))) is None:
            inner = {step.op.inner_inputs[0]: x}
            return (yield self._opened(step, lambda: open_wrapped(step.op.inner_outputs, inner)[0]), index)
        if reduces:
            return a.logsumexp(*parts)
        logarithm = a.subtract((yield x, index), a.logsumexp(*parts))
        return a.exp(logarithm) if isinstance(step.op, special.Softmax) else logarithm

    def _opened(self, step: Apply, build: Callable[[], Variable]) -> Variable:
        """Another graph for a node's output, built once and kept with the node."""
        if "opened" not in vars(step.tag):
            step.tag.opened = build()
        self.folder.learn([step.tag.opened])
        return step.tag.opened
