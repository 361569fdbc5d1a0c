"""Writes small tensors out in scalars, with an expression for each element and no stages: the step of a native loop."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import NAN, ZERO, Node, constant
from mapfit.graph.expression.scalar_ops import has_real_elements
from mapfit.graph.tracing.black_box import has_traceable_inputs
from mapfit.graph.tracing.elimination import eliminated
from mapfit.graph.tracing.folding import Folder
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
            self._opaque[x.owner] = list(map(self._stored, eliminated(x.owner, self._tracer.elements)))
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
        self._known: dict[Question, Node] = {}

    def elements(self, x: Variable) -> np.ndarray:
        """An array of the shape of `x`, with the expression of each element."""
        shape = self.folder.shapes[x]
        if math.prod(shape) > self._limit:
            raise NotImplementedError
        return np.reshape(np.array([a.number(self._answer((x, index))) for index in np.ndindex(shape)]), shape)

    def _element(self, x: Variable, index: Index) -> Asking[Node]:
        if (x, index) not in self._known:
            if len(self._known) > self._limit or not has_real_elements(x):
                raise NotImplementedError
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
        if isinstance(x.owner.op, SearchsortedOp) and len(x.owner.inputs) == 2:
            return (yield from self._rank(x.owner, index))
        if self._is_a_lookup(x.owner):
            return (yield from self._looked_up(x.owner, index, ()))
        rule = rule_for(x.owner.op)
        found = None if rule is None else (yield from rule(self, x, index))
        return found or self._read(self.stages.opaque_address(x), index)

    def _rank(self, step: Apply, index: Index) -> Asking[Node]:
        """The number of elements of a sorted vector that come before a value."""
        knots, values = step.inputs
        value = yield values, index
        counts = []
        for k in range(self.folder.shapes[knots][0]):
            counts.append(a.number(a.less((yield knots, (k,)), value, strict=step.op.side == "left")))
        return a.add(*counts)

    def _is_a_lookup(self, step: Apply) -> bool:
        """Whether a node indexes some axes by single integers, of which one varies, and takes the others whole."""
        if not isinstance(step.op, Subtensor | AdvancedSubtensor):
            return False
        keys = step.inputs[1:]
        is_plain = all(isinstance(entry, int) or entry == slice(None) for entry in step.op.idx_list)
        are_integers = all(not self.folder.shapes[x] and "int" in x.dtype for x in keys)
        return is_plain and are_integers and any(map(self.folder.varies, keys))

    def _looked_up(self, step: Apply, index: Index, chosen: Index) -> Asking[Node]:
        """The element of a table, after the `chosen` positions on its first axes. It is NaN beyond the table's ends."""
        table, *keys = step.inputs
        entries = step.op.idx_list[len(chosen) :]
        if not entries:
            return (yield table, (*chosen, *index))
        if isinstance(entries[0], slice):
            return (yield from self._looked_up(step, index[1:], (*chosen, index[0])))
        length = self.folder.shapes[table][len(chosen)]
        key = yield keys[entries[0]], ()
        position = a.switch(a.less(key, ZERO), a.scale(key, 1.0, length), key)
        choices = [NAN]
        for k in range(length):
            choices.append((yield from self._looked_up(step, index, (*chosen, k))))
        return _chosen(position, [*choices, NAN], -1)


def _chosen(position: Node, choices: list[Node], first: int) -> Node:
    """The choice at a whole `position`, counted from `first`, by halving. Equal neighbours need no comparison."""
    if len(choices) == 1:
        return choices[0]
    half = len(choices) // 2
    lower, upper = _chosen(position, choices[:half], first), _chosen(position, choices[half:], first + half)
    return a.switch(a.less(position, constant(first + half)), lower, upper)
