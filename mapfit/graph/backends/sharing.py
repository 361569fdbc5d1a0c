"""The last rewrites before code is written, so that what several expressions need is computed once.

Sigmoids and softpluses of x and of -x share one exponential: a logit's value and derivatives need three of them, and a
mixture's six. Products share their powers. The shared forms lose no digits. An iterative function is left
out in the rows whose data do not need it, as a tail probability is in those that are not censored.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from mapfit.graph.expression.algebra import FUNCTIONS, factors_of, negate
from mapfit.graph.expression.node import NAN, ZERO, Node, node, walk, with_arguments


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
            met[argument] = argument
            met.setdefault(negate(argument), argument)  # out of normal form, two arguments can have one negative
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


def without_idle_calls(roots: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """Equal expressions, whose iterative functions get NaN in the rows where the data choose a branch without them."""
    steps = [x for x in walk(roots, stop=inputs.__contains__) if x not in inputs]
    calls = {x for x in steps if x.rows and x.op in FUNCTIONS and FUNCTIONS[x.op].iterative}
    if not calls:
        return list(roots)
    # For each node, the conditions on the data that every path to it passes, each with the truth that it needs.
    needs: dict[Node, frozenset[tuple[Node, bool]]] = dict.fromkeys(roots, frozenset())
    for x in reversed(steps):
        for position, arg in enumerate(x.args):
            passed = needs[x] if x.rows else frozenset()  # a sum over the rows reads them all
            if x.op == "switch" and position and not x.args[0].varies:
                passed |= {(x.args[0], position == 1)}
            needs[arg] = needs.get(arg, passed) & passed
    new = {x: x for x in inputs}
    for x in steps:
        new[x] = with_arguments(x, new)
        if x in calls:
            *others, last = new[x].args
            for condition, truth in sorted(needs[x], key=lambda pair: pair[0].rank):
                last = node("switch", (condition, last, NAN) if truth else (condition, NAN, last))
            new[x] = node(x.op, (*others, last))
    return [new[root] for root in roots]
