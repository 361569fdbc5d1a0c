"""Writes small tensors out in scalars, with an expression for each element and no stages: the step of a native loop."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import SearchsortedOp

from mapfit.compat.pytensor import scan_layout
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import NAN, Node
from mapfit.graph.expression.scalar_ops import has_real_elements
from mapfit.graph.indexing import indexing_of
from mapfit.graph.rewrite import opened_step
from mapfit.graph.tracing.black_box import has_traceable_inputs
from mapfit.graph.tracing.elimination import eliminated
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.moving_keys import MovingKeys
from mapfit.graph.tracing.program import Address
from mapfit.graph.tracing.rules import rule_for
from mapfit.graph.tracing.slots import Asking, Index, Question, Slots
from mapfit.graph.tracing.trace import EarlierStages, RowTracer


def in_scalars(
    outputs: Sequence[Variable], inputs: Mapping[Variable, np.ndarray], data: Mapping[Variable, Any], limit: int
) -> list[np.ndarray]:
    """For each output an array of expressions, given such an array for each of `inputs`, and the values of `data`.

    Raises NotImplementedError if an operation has no scalar form, or if over `limit` elements are needed on the way.
    """
    leaves: list[Node] = []
    columns = {}
    for x, elements in inputs.items():
        columns[x] = len(leaves) + np.arange(elements.size).reshape(elements.shape)
        leaves.extend(elements.flat)
    folder = Folder(data, columns, np.ones(len(leaves)))
    try:
        folder.learn(outputs)
    except Exception as error:  # an Op that must be run to tell its shape may raise anything at a sample of ones
        raise NotImplementedError from error
    if folder.ragged:
        raise NotImplementedError
    tracer = _ScalarTracer(folder, outputs[0], leaves, limit)
    return [tracer.elements(x) for x in outputs]


class _Expressions(Slots):
    """Each source is a list of expressions, which a read returns in place of a leaf."""

    def __init__(self, leaves: list[Node]) -> None:
        super().__init__(1)
        self.sources = [leaves]

    def element(self, source: int, columns: np.ndarray, sign: int, finite: bool) -> Node:
        return self.sources[source][int(columns)]

    def weighted_sum(self, source: int, columns: np.ndarray, weights: np.ndarray) -> Node:
        terms = [self.sources[source][column] for column in columns]
        return keeping_domain(lambda *parts: a.combination(zip(parts, map(float, weights), strict=True)), *terms)


class _NoStages(EarlierStages):
    """What would be a stage is written out too."""

    def __init__(self, folder: Folder, tracer: "_ScalarTracer") -> None:
        super().__init__(folder, np.zeros(len(tracer.expressions.sources[0]), bool))
        self._tracer = tracer

    def address(self, x: Variable) -> Address:
        if x in self.folder.columns:
            return Address(0, self.folder.columns[x])
        if x not in self._traced:
            self._traced[x] = self._stored(self._tracer.elements(x))
        return self._traced[x]

    def opaque_address(self, x: Variable) -> Address:
        if x.owner not in self._opaque:
            step = x.owner
            is_loop = isinstance(step.op, Scan)
            outputs = self._tracer.unrolled(step) if is_loop else eliminated(step, self._tracer.elements)
            self._opaque[step] = list(map(self._stored, outputs))
        return self._opaque[x.owner][x.index]

    def constant_value(self, address: Address) -> None:
        return None

    def _stored(self, elements: np.ndarray) -> Address:
        sources = self._tracer.expressions.sources
        sources.append(list(elements.flat))
        return Address(len(sources) - 1, np.arange(elements.size).reshape(elements.shape))


class _ScalarTracer(RowTracer):
    """A tracer of one row, which keeps its answers from one element to the next."""

    def __init__(self, folder: Folder, output: Variable, leaves: list[Node], limit: int) -> None:
        self.expressions = _Expressions(leaves)
        super().__init__(_NoStages(folder, self), output)
        self.slots = self.expressions
        self._limit = limit
        self._spent = 0
        self._known: dict[Question, Node] = {}
        self._keys = MovingKeys(self, self._spend)

    def elements(self, x: Variable) -> np.ndarray:
        """An array of the shape of `x`, with the expression of each element."""
        shape = self.folder.shapes[x]
        if math.prod(shape) > self._limit:
            raise NotImplementedError
        return np.reshape(np.array([a.number(self._answer((x, index))) for index in np.ndindex(shape)]), shape)

    def unrolled(self, scan: Apply) -> list[np.ndarray]:
        """The expressions of the outputs of a Scan with a fixed number of steps, such as the substeps of another."""
        layout = scan_layout(scan.op)
        if layout.stops_early or layout.n_overwritten or layout.n_carried or self.folder.varies(scan.inputs[0]):
            raise NotImplementedError
        n_steps = int(self.folder.values[scan.inputs[0]])
        arguments, body = opened_step(scan)
        self._spend(n_steps * len(list(ancestors(body))))
        given = [self.elements(x) for x in scan.inputs[1:]]
        sequences, constants = given[: layout.n_sequences], given[len(given) - layout.n_constants :]
        buffers = given[layout.n_sequences :]
        histories = [list(buffer[: -min(taps)]) for buffer, taps in zip(buffers, layout.reads, strict=False)]
        histories += [[] for _ in range(layout.n_series)]
        for t in range(n_steps):
            past = [history[tap] for history, taps in zip(histories, layout.reads, strict=False) for tap in taps]
            inputs = map(np.asarray, [*(sequence[t] for sequence in sequences), *past, *constants])
            results = in_scalars(body, dict(zip(arguments, inputs, strict=True)), {}, self._limit // n_steps)
            for history, result in zip(histories, results, strict=True):
                history.append(result[()])
        outputs = list(map(np.array, histories))
        if [x.shape for x in outputs] != [self.folder.shapes[x] for x in scan.outputs]:
            raise NotImplementedError
        return outputs

    def _spend(self, elements: int) -> None:
        self._spent += elements
        if self._spent > self._limit:
            raise NotImplementedError

    def _element(self, x: Variable, index: Index) -> Asking[Node]:
        if (x, index) not in self._known:
            if not has_real_elements(x):
                raise NotImplementedError
            self._spend(1)
            self._known[x, index] = yield from self._new_element(x, index)
        return self._known[x, index]

    def _new_element(self, x: Variable, index: Index) -> Asking[Node]:
        if not self.folder.varies(x) or x in self.folder.columns:
            return (yield from super()._element(x, index))
        if not has_traceable_inputs(self.folder, x.owner):
            raise NotImplementedError
        if isinstance(x.owner.op, CheckAndRaise):
            # Only what is computed from the checked value is spoiled, and not the whole row.
            value, *conditions = x.owner.inputs
            truths = []
            for condition in conditions:
                truths.append((yield condition, ()))
            return a.switch(a.connect("and", *truths), (yield value, index), NAN)
        if isinstance(x.owner.op, IfElse):
            return (yield from self._branch(x, index))
        if isinstance(x.owner.op, SearchsortedOp) and len(x.owner.inputs) == 2:
            return (yield from self._rank(x.owner, index))
        indexing = indexing_of(x.owner.op, x.owner.inputs)
        if indexing is not None and any(map(self.folder.varies, indexing.keys.values())):
            return (yield from self._keys.element(x.owner, indexing, index))
        rule = rule_for(x.owner.op)
        found = None if rule is None else (yield from rule(self, x, index))
        return found or self.read(self.stages.opaque_address(x), index)

    def _branch(self, x: Variable, index: Index) -> Asking[Node]:
        """An element of the branch that a condition chooses, if both have one shape."""
        condition, *branches = x.owner.inputs
        first, second = branches[x.index :: x.owner.op.n_outs]
        if self.folder.shapes[first] != self.folder.shapes[second]:
            raise NotImplementedError
        return a.switch((yield condition, ()), (yield first, index), (yield second, index))

    def _rank(self, step: Apply, index: Index) -> Asking[Node]:
        """The number of elements of a sorted vector that come before a value."""
        knots, values = step.inputs
        value = yield values, index
        counts = []
        for k in range(self.folder.shapes[knots][0]):
            counts.append(a.number(a.less((yield knots, (k,)), value, strict=step.op.side == "left")))
        return a.add(*counts)
