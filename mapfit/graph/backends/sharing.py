"""The last rewrites before code is written, so that what several expressions need is computed once.

Sigmoids and softpluses of x and of -x share one exponential: a logit's value and derivatives need three of them, and a
mixture's six. Products share their powers. The shared forms lose no digits.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from mapfit.graph.expression.algebra import factors_of, negate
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


def with_shared_powers(roots: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """As `with_shared_exponentials`, with a node of its own for each power that several products have as a factor."""
    steps = [x for x in walk(roots, stop=inputs.__contains__) if x not in inputs]
    uses = Counter((base, abs(power)) for x in steps if x.op == "mul" for base, power in factors_of(x))
    shared = {factor for factor, count in uses.items() if count > 1 and factor[1] != 1}
    if not shared:
        return list(roots)
    new = {x: x for x in inputs}
    for x in steps:
        args = [new[arg] for arg in x.args]
        payload = x.payload
        if x.op == "mul" and not (len(args) == 1 and x.exponents[0] > 0):
            exponents = list(x.exponents)
            for i, (base, power) in enumerate(factors_of(x)):
                if (base, abs(power)) in shared:
                    args[i] = node("mul", (args[i],), (abs(power),))
                    exponents[i] = math.copysign(1.0, power)
            payload = tuple(exponents)
        is_shared = x.op == "mul" and len(args) == 1 and (x.args[0], x.exponents[0]) in shared
        new[x] = x if tuple(args) == x.args and not is_shared else node(x.op, tuple(args), payload)
    return [new[root] for root in roots]
