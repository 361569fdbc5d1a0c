"""Tracing turns a tensor into one scalar expression: that of its element in row i, for every i at once.

The question "what is this element?" passes backwards through the graph, and the rule for each Op (`rules`) answers it
by asking for elements of the Op's inputs. Indexing, joining and reshaping only change which element is asked for,
and sums over short axes are written out, so the answer is in terms of data columns and of inputs that are linear in
the parameters. An Op that cannot answer becomes a stage of its own, whose output later stages read as they would
read parameters.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import Maximum, Minimum

from mapfit.errors import ModelError
from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.collect import collected
from mapfit.graph.expression.node import ZERO, Node, Sign
from mapfit.graph.expression.scalar_ops import has_real_elements
from mapfit.graph.tracing.black_box import boxed, has_traceable_inputs
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.gaussian_form import batched_forms, gaussian_forms
from mapfit.graph.tracing.program import Address, OpStage, Program, RowStage
from mapfit.graph.tracing.rules import rule_for
from mapfit.graph.tracing.slots import (
    SHORT_AXIS,
    SHORT_SCALAR_AXIS,
    SMALL_MATRIX,
    Asking,
    Index,
    Positions,
    Question,
    Slots,
    take,
)
from mapfit.graph.tracing.support import hidden_checks
from mapfit.graph.tracing.ties import exact_ties

# A sum that all rows share is cheaper in a stage of its own than as a matrix of this many elements.
LARGEST_COPIED_SUM = 1_000_000


def trace(
    folder: Folder,
    output: Variable,
    positive: np.ndarray,
    elements: np.ndarray | None = None,
    joined: bool = False,
    make_stages: Callable[[Folder, np.ndarray], "EarlierStages"] | None = None,
) -> Program:
    """The program whose rows are the flattened elements of `output`, or those of them listed in `elements`.

    `positive`, of shape (parameters,), marks the parameters that are known to be positive. `joined` is as for
    `gaussian_forms`, and `make_stages` takes the place of `EarlierStages`.
    """
    if not has_real_elements(output):
        raise ModelError(
            f"{output} is of type {output.type}, where a dense tensor of real numbers is needed. "
            "Take the real part or the modulus of a complex value."
        )
    folder.learn([output])
    stages = (make_stages or EarlierStages)(folder, positive)
    stages.replaced.update(gaussian_forms(folder, output, joined))
    stages.replaced.update(batched_forms(folder))
    stages.replaced.update(exact_ties(folder, output))
    last = stages.row_stage(output, elements)
    return (*stages.done, last)


class EarlierStages:
    """The stages that come before a program's last. Each is added when its output is first needed."""

    def __init__(self, folder: Folder, positive: np.ndarray) -> None:
        self.folder = folder
        self.positive = positive
        self.done: list[RowStage | OpStage] = []
        self.apart: set[Variable] = set()  # each has a stage of its own, and is not written out even if it is short
        # An element must equal the maximum that it attains, to the last bit, so both are read from one stage.
        for step in (step for step in folder.reductions if isinstance(step.op.scalar_op, Maximum | Minimum)):
            size, results = math.prod(folder.shapes[step.inputs[0]]), math.prod(folder.shapes[step.out])
            if step.out.dtype.startswith("float") and size > results * (
                SHORT_AXIS if results > 1 else SHORT_SCALAR_AXIS
            ):
                self.apart.add(step.inputs[0])
        self.replaced: dict[Variable, Variable] = {}  # equal tensors that are cheaper to differentiate
        self.waiting: list[int] = []  # the sizes of the stages that are being traced, the last of the program first
        self._traced: dict[Variable, Address] = {}
        self._opaque: dict[Apply, list[Address]] = {}
        self._boxes: dict[Variable, Variable] = {}

    def row_stage(self, x: Variable, elements: np.ndarray | None = None) -> RowStage:
        """The stage whose rows are the elements of `x`, or those listed."""
        return RowTracer(self, x, elements).stage()

    def operand(self, x: Variable) -> Any:
        """The value of an input that is handed to an Op unread."""
        return self.folder.values[x]

    def address(self, x: Variable) -> Address:
        """Where the elements of `x` are: among the parameters, or else in a row stage that computes them."""
        if x in self.folder.columns:
            return Address(0, self.folder.columns[x])
        if x not in self._traced:
            stage = self.row_stage(x)
            self.done.append(stage)
            self._traced[x] = Address(len(self.done), np.arange(stage.size).reshape(self.folder.shapes[x]))
        return self._traced[x]

    def as_written(self, x: Variable) -> Variable:
        """`x` as a black box of the parameters, in which nothing is simplified."""
        if x not in self._boxes:
            self._boxes[x] = boxed(self.folder, x)
        return self._boxes[x]

    def opaque_address(self, x: Variable) -> Address:
        """Where the elements of `x` are, in a stage that runs its Op on whole tensors."""
        folder = self.folder
        if not has_traceable_inputs(folder, x.owner):
            x = self.as_written(x)
        step = x.owner
        if step not in self._opaque:
            inputs = tuple(self.address(i) if folder.varies(i) else self.operand(i) for i in step.inputs)
            shapes = tuple(folder.shapes[output] for output in step.outputs)
            starts = np.cumsum([0, *map(math.prod, shapes)])
            self.done.append(OpStage(int(starts[-1]), step, inputs, shapes))
            self._opaque[step] = [
                Address(len(self.done), np.arange(starts[i], starts[i + 1]).reshape(shape))
                for i, shape in enumerate(shapes)
            ]
        return self._opaque[step][x.index]

    def constant_value(self, address: Address) -> np.ndarray | None:
        """The elements at `address`, if the parameters turned out to cancel in the stage that computes them."""
        stage = self.done[address.source - 1] if address.source else None
        if not isinstance(stage, RowStage) or stage.expression.varies or stage.checks:
            return None
        return np.broadcast_to(evaluate_on_data(stage.expression, stage.data), stage.size)[address.columns]


class RowTracer:
    """Traces one row stage. Rules use its `folder`, `slots` and `stages`, and add to its `checks` and `ranges`."""

    def __init__(self, stages: EarlierStages, output: Variable, elements: np.ndarray | None = None) -> None:
        self.stages = stages
        self.folder = stages.folder
        self.output = output
        self.shape = self.folder.shapes[output]
        self.slots = Slots(math.prod(self.shape) if elements is None else len(elements))
        self.is_inner = max(stages.waiting, default=0) > 1  # a later stage has rows, and is not just a total
        self._pending: list[tuple[Question, Asking[Node]]] = []
        self.checks: dict[Node, str] = {}
        self.ranges: list[tuple[Node, float, float]] = []
        if elements is None and len(self.shape) == 1 and self.slots.size > 1:
            self.index: Index = (self.slots.every_row,)
        elif self.shape and self.slots.size:
            flat = np.arange(self.slots.size) if elements is None else elements
            self.index = tuple(map(self.slots.positions, np.unravel_index(flat, self.shape)))
        else:
            self.index = ()

    def stage(self) -> RowStage:
        """The stage that computes the output."""
        self.stages.waiting.append(self.slots.size)
        expression = collected(a.number(self._answer((self.output, self.index)))) if self.slots.size else ZERO
        self.stages.waiting.pop()
        needed = dict(hidden_checks(expression)) | self.checks
        checks = tuple((check, words) for check, words in needed.items() if check is not a.TRUE)
        data, inputs = tuple(self.slots.data), tuple(self.slots.inputs)
        return RowStage(self.slots.size, expression, checks, data, inputs, tuple(self.ranges))

    def parameters(self, columns: np.ndarray) -> Node:
        """The leaf for the parameter at `columns`: one position, or one for each row."""
        sign = Sign.POSITIVE if self.stages.positive[columns].all() else Sign.UNKNOWN
        return self.slots.element(0, columns, sign, finite=True)

    def design(self, x: Variable, line: Callable[[Any], np.ndarray], source: int, columns: np.ndarray) -> Node:
        """The leaf for a weighted sum of a source's `columns`. `line` picks the weights from the value of `x`."""
        return self.slots.weighted_sum(source, columns, line(self.folder.values[x]))

    def computed_once(self, x: Variable, index: Index, operand: Variable, length: int) -> Node | None:
        """`x[index]` from a stage of its own, if it sums `length` elements of `operand` and many rows ask for each.

        A row of weights for every row that asks would take memory with the square of the rows, as for column means.
        """
        size = self.slots.size
        repeated = size > 2 * math.prod(self.folder.shapes[x]) and length > SHORT_AXIS
        if any(isinstance(i, Positions) for i in index):
            large = size * length > SMALL_MATRIX and operand not in self.folder.columns
        else:
            large = size * length > LARGEST_COPIED_SUM  # it would be copied into each row of a predictor that adds it
        if not (repeated and large):
            return None
        return self.read(self.stages.address(x), index)

    def askers(self) -> list[Variable]:
        """The tensors of this stage that wait for the present answer, from the output inwards."""
        return [x for (x, _), _ in self._pending]

    def _answer(self, question: Question) -> Node:
        """Runs the rules on a stack of its own, as a graph may be deeper than Python's recursion allows."""
        answers: dict[Question, Node] = {}
        pending = self._pending = [(question, self._element(*question))]
        answer = None  # which starts a rule
        while pending:
            try:
                x, index = pending[-1][1].send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = answers[pending.pop()[0]] = finished.value
                continue
            # Broadcasting: an axis of length one has only one element to give.
            index = tuple(i if n != 1 else 0 for i, n in zip(index, self.folder.shapes[x], strict=True))
            answer = answers.get((x, index))
            if answer is None:
                pending.append(((x, index), self._element(x, index)))
        return answers[question]

    def _element(self, x: Variable, index: Index) -> Asking[Node]:
        if not self.folder.varies(x):
            return self.slots.column(self.folder.values[x], index)
        if x in self.stages.replaced:
            return (yield self.stages.replaced[x], index)
        if x in self.folder.columns or (x in self.stages.apart and x is not self.output):
            return self.read(self.stages.address(x), index)
        rule = rule_for(x.owner.op) if has_traceable_inputs(self.folder, x.owner) else None
        found = None if rule is None else (yield from rule(self, x, index))
        return found or self.read(self.stages.opaque_address(x), index)

    def read(self, address: Address, index: Index) -> Node:
        """The leaf for the element at `index` of a stored tensor."""
        columns = take(address.columns, index)
        if address.source == 0:
            return self.parameters(columns)
        return self.slots.element(address.source, columns, Sign.UNKNOWN, finite=False)
