"""Joins short terms that differ only in their numbers and in what they read, as those declared in a loop do.

Each term costs a pass of its own, and a kernel if its numbers are new. As the rows of one term they share both.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import sparse

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import Node, data_slot, input_slot, node, walk
from mapfit.graph.tracing.program import Linear, RowStage, as_matrix
from mapfit.graph.tracing.slots import leaf_for
from mapfit.graph.tracing.summands import Summand

# Fewer terms than this gain too little. A longer term than the second spends its time on its rows.
FEWEST_ALIKE = 4
MOST_ROWS = 500
# Expressions are joined by recursion, which must not be deep.
MOST_NODES = 150


def with_alike_joined(pieces: Sequence[Summand]) -> list[Summand]:
    """Pieces with the same sum, in which those of one form are one."""
    if len(pieces) < FEWEST_ALIKE:
        return list(pieces)
    forms: dict[Node, Node] = {}
    groups: dict[object, list[Summand]] = {}
    for number, piece in enumerate(pieces):
        stage = piece.stages[-1]
        assert isinstance(stage, RowStage)
        nodes = list(walk(_roots(stage)))
        key: object = number
        if len(piece.stages) == 1 and 0 < stage.size <= MOST_ROWS and len(nodes) <= MOST_NODES:
            for x in nodes:
                forms[x] = _form(x, forms)
            key = *(forms[x] for x in _roots(stage)), *(words for _, words in stage.checks)
        groups.setdefault(key, []).append(piece)
    joined = ([_joined(group, forms)] if len(group) >= FEWEST_ALIKE else group for group in groups.values())
    return [piece for group in joined for piece in group]


def _roots(stage: RowStage) -> list[Node]:
    return [stage.expression, *(check for check, _ in stage.checks)]


def _operands(x: Node, forms: dict[Node, Node]) -> list[tuple[Node, float]]:
    """The arguments, each with its weight or exponent. Those of a sum or a product are in the order of their forms."""
    if x.op not in ("add", "mul"):
        return [(arg, 1.0) for arg in x.args]
    pairs = zip(x.args, x.weights if x.op == "add" else x.exponents, strict=True)
    return sorted(pairs, key=lambda pair: (forms[pair[0]].rank, pair[1]))


def _form(x: Node, forms: dict[Node, Node]) -> Node:
    """`x` without its finite numbers other than exponents, given the `forms` of its arguments. It only compares."""
    if x.op == "constant" and math.isfinite(x.value) and not x.boolean:
        return node("number")
    operands = _operands(x, forms)
    payload = {"add": None, "mul": tuple(power for _, power in operands)}.get(x.op, x.payload)
    args = tuple(forms[arg] for arg, _ in operands)
    return node(x.op, args, payload, sign=x.sign, finite=x.finite, boolean=x.boolean)


def _joined(pieces: list[Summand], forms: dict[Node, Node]) -> Summand:
    """The rows of all these pieces, which have one form."""
    stages = [stage for piece in pieces for stage in piece.stages if isinstance(stage, RowStage)]
    data: list[np.ndarray] = []
    inputs: list[Linear] = []

    def in_rows(values: Sequence[float | np.ndarray]) -> np.ndarray:
        return np.concatenate([np.broadcast_to(x, stage.size) for x, stage in zip(values, stages, strict=True)])

    def column(values: Sequence[float]) -> Node:
        rows = in_rows(values).astype(float)
        leaf = leaf_for(rows, len(data))
        if leaf.rows:
            data.append(rows)
        return leaf

    @cache
    def joined(nodes: tuple[Node, ...]) -> Node:
        first = nodes[0]
        if first.op == "constant":
            return first if len(set(nodes)) == 1 else column([x.value for x in nodes])
        if first.op == "data":
            data.append(in_rows([stage.data[first.slot] for stage in stages]))
            return data_slot(len(data) - 1, sign=first.sign, finite=first.finite, boolean=first.boolean)
        if first.op == "input":
            inputs.append(_stacked([stage.inputs[first.slot] for stage in stages], [stage.size for stage in stages]))
            return input_slot(len(inputs) - 1, rows=not inputs[-1].is_shared, sign=first.sign, finite=first.finite)
        operands = [list(zip(*pairs, strict=True)) for pairs in zip(*(_operands(x, forms) for x in nodes), strict=True)]
        parts = [(joined(args), numbers) for args, numbers in operands]
        if first.op == "add":
            return a.add(column([x.offset for x in nodes]), *(a.multiply(x, column(weights)) for x, weights in parts))
        if first.op == "mul":
            return a.product((x, powers[0]) for x, powers in parts)
        args = tuple(x for x, _ in parts)
        return node(first.op, args, first.payload, sign=first.sign, finite=first.finite, boolean=first.boolean)

    expression, *conditions = map(joined, zip(*map(_roots, stages), strict=True))
    checks = tuple(zip(conditions, (words for _, words in stages[0].checks), strict=True))
    stage = RowStage(sum(stage.size for stage in stages), expression, checks, tuple(data), tuple(inputs))
    if all(piece.weights is None for piece in pieces):
        return Summand((stage,), None)
    return Summand((stage,), in_rows([1.0 if piece.weights is None else piece.weights for piece in pieces]))


def _stacked(inputs: list[Linear], sizes: list[int]) -> Linear:
    """One input for the rows of stages of these sizes, each of which reads the parameters by its own."""
    first = inputs[0]
    if all(x.is_shared and _are_equal(x, first) for x in inputs):
        return first
    columns = np.unique(np.concatenate([x.columns for x in inputs]))
    blocks = []
    for x, size in zip(inputs, sizes, strict=True):
        own = sparse.csr_array(as_matrix(x.matrix))
        own = own[np.arange(size) % own.shape[0]]
        places = np.searchsorted(columns, x.columns)[own.indices]
        blocks.append(sparse.csr_array((own.data, places, own.indptr), (size, len(columns))))
    return Linear(0, columns, sparse.vstack(blocks, "csr"))


def _are_equal(one: Linear, other: Linear) -> bool:
    return np.array_equal(one.columns, other.columns) and not abs(as_matrix(one.matrix) - as_matrix(other.matrix)).sum()
