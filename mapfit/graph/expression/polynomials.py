"""Whether an expression is a polynomial in some of its parts, and of what degree."""

import math
from collections.abc import Callable, Container

from mapfit.graph.expression.node import Node, walk


def bent_arguments(x: Node, moves: Callable[[Node], bool]) -> list[Node]:
    """The arguments of `x` that keep it from being a polynomial in those that move."""
    if x.op == "add":
        return []
    if x.op == "mul":
        pairs = zip(x.args, x.exponents, strict=True)
        return [base for base, power in pairs if moves(base) and (power < 0 or power % 1)]
    inner = x.args[:1] if x.op == "switch" else x.args
    return list(inner) if any(map(moves, inner)) else []


def degrees_in(variables: Container[Node | None], expression: Node) -> dict[Node, float]:
    """A bound on the degree of each part of an expression as a polynomial in `variables`: infinite if it is none."""
    degrees: dict[Node, float] = {}
    for x in walk([expression], stop=variables.__contains__):
        if x in variables:
            degrees[x] = 1
        elif bent_arguments(x, lambda argument: degrees[argument] > 0):
            degrees[x] = math.inf
        elif x.op == "mul":
            degrees[x] = sum(degrees[base] * power for base, power in zip(x.args, x.exponents, strict=True))
        else:
            degrees[x] = max((degrees[argument] for argument in x.args), default=0)
    return degrees
