"""The last rewrite before code is written: sigmoids and softpluses of x and of -x share one exponential.

A logit's value and derivatives need three of them, and a mixture's six. The shared forms lose no digits.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from mapfit.graph.expression.algebra import negate
from mapfit.graph.expression.node import ZERO, Node, node, walk


def _reciprocal(x: Node) -> Node:
    return node("mul", (x,), (-1.0,))


def _shared_form(op: str, x: Node, sign: float) -> Node:
    """The sigmoid or the softplus of ``sign * x``."""
    rising = node("exp", (x,))
    falling = _reciprocal(rising)
    if op == "sigmoid":
        return _reciprocal(node("add", (falling if sign > 0 else rising,), (1.0, (1.0,))))
    remainder = node("log1p", (node("minimum", (rising, falling)),))
    return node("add", (remainder, node("maximum" if sign > 0 else "minimum", (x, ZERO))), (0.0, (1.0, sign)))


def with_shared_exponentials(roots: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """Equal expressions that are not in normal form, and so are good only for writing code."""
    steps = [x for x in walk(roots, stop=inputs.__contains__) if x not in inputs]
    met: dict[Node, Node] = {}  # for an argument and for its negative, the one that is computed first
    for x in steps:
        if x.op in ("sigmoid", "softplus") and x.args[0] not in met:
            argument = x.args[0]
            met[negate(argument)] = met[argument] = argument
    shared = {x: met[x.args[0]] for x in steps if x.op in ("sigmoid", "softplus")}
    uses = Counter(shared.values())
    new = {x: x for x in inputs}
    if len(uses) == len(shared):
        return list(roots)
    for x in steps:
        if x in shared and uses[shared[x]] > 1:
            argument = shared[x]
            new[x] = _shared_form(x.op, new[argument], 1.0 if argument is x.args[0] else -1.0)
        else:
            args = tuple(new[arg] for arg in x.args)
            new[x] = x if args == x.args else node(x.op, args, x.payload)
    return [new[root] for root in roots]
