"""Expressions cut into pieces, each with its first and second derivatives in the few results that it reads.

Those are single numbers, however many directions the chain rule is then applied in: preaccumulation (Griewank and
Walther 2008, Evaluating Derivatives, chapter 10).
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ZERO, Node, input_slot, walk, with_arguments


class Piece(NamedTuple):
    """The `value` of the leaf `result`, as an expression of `leaves`.

    `partials` has the derivatives that are not zero, by the positions of one leaf, or of two in order.
    """

    result: Node
    leaves: tuple[Node, ...]
    value: Node
    partials: dict[tuple[int, ...], Node]


def grafted(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The expressions with some nodes replaced. No rule of the algebra is applied, so none can widen a domain."""
    new = dict(replacements)
    for x in walk(roots, stop=new.__contains__):
        if x not in new:
            new[x] = with_arguments(x, new)
    return [new[root] for root in roots]


def pieces_of(roots: Sequence[Node]) -> tuple[list[Piece], list[Node]]:
    """The pieces, each after those that it reads, and the leaf that stands for each of the `roots`.

    A cut is made at a function of several results that is read twice, or by anything but a sum or a switch. Without
    it, its derivatives would be multiplied out.
    """
    nodes = list(walk(roots))
    readers = Counter(arg for x in nodes for arg in x.args)
    in_curves = {arg for x in nodes if x.op not in ("add", "switch") and not x.boolean for arg in x.args}
    pieces: list[Piece] = []
    new: dict[Node, Node] = {}
    reads: dict[Node, set[Node]] = {}
    for x in nodes:
        new[x] = with_arguments(x, new)
        reads[x] = {x} if x.op == "input" else set().union(*(reads[arg] for arg in x.args if not x.boolean))
        is_shared = len(reads[x]) > 1 and (readers[x] > 1 or x in in_curves)
        if is_shared or (x in roots and x.op != "input"):
            result = input_slot(("piece", len(pieces)), rows=x.rows, sign=x.sign, finite=x.finite)
            leaves = tuple(leaf for leaf in walk([new[x]]) if leaf.op in ("input", "data"))
            pieces.append(Piece(result, leaves, new[x], dict(_partials(new[x], leaves))))
            if not x.boolean:  # a leaf could not serve as a condition
                new[x], reads[x] = result, {result}
            roots = [result if root is x else root for root in roots]
    return pieces, list(roots)


def _partials(value: Node, leaves: tuple[Node, ...]) -> Iterator[tuple[tuple[int, ...], Node]]:
    derivatives = {i: Derivative(leaf) for i, leaf in enumerate(leaves) if leaf.varies}
    for i, derivative in derivatives.items():
        first = derivative(value)
        found = [((i,), first), *(((i, j), other(first)) for j, other in derivatives.items() if j >= i)]
        yield from (pair for pair in found if pair[1] is not ZERO)
