"""Derivatives that have no formula, such as an incomplete gamma's in its shape, written as central differences.

Each is a sum of expressions at moved arguments, so a first and a second derivative share the calls that they both need.
"""

from collections.abc import Collection, Sequence

from mapfit.graph.expression.derivatives import placeholders
from mapfit.graph.expression.node import ONE, ZERO, Difference, Node, node, walk, with_arguments
from mapfit.graph.expression.pieces import grafted

# Eighth-order central differences at -4 ... 4 steps, for the first and the second derivative.
STENCILS = {
    1: (1 / 280, -4 / 105, 1 / 5, -4 / 5, 0.0, 4 / 5, -1 / 5, 4 / 105, -1 / 280),
    2: (-1 / 560, 8 / 315, -1 / 5, 8 / 5, -205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560),
}
# With those stencils, this share of an argument's scale leaves truncation and rounding near 1e-11.
STEP = 0.02


def with_differences_written(roots: Sequence[Node], inputs: Collection[Node]) -> list[Node]:
    """Equal expressions with no "difference" nodes. They are not in normal form, and so are good only for code."""
    steps = [x for x in walk(roots, stop=inputs.__contains__) if x not in inputs]
    if not any(x.op == "difference" for x in steps):
        return list(roots)
    new = {x: x for x in inputs}
    for x in steps:
        if x.op == "difference":
            new[x] = _derivative(x.difference, tuple(new[arg] for arg in x.args))
        else:
            new[x] = with_arguments(x, new)
    return [new[root] for root in roots]


def _derivative(difference: Difference, args: tuple[Node, ...]) -> Node:
    formula, along, order = difference
    arguments = placeholders(len(args))
    if order > 2:
        return _derivative((node("difference", arguments, (formula, along, 2)), along, order - 2), args)
    if order == 1 and formula.op == "difference" and formula.args == arguments:
        inner, other, inner_order = formula.difference
        if inner_order == 1 and other != along:
            # With steps h and k, 2 h k f_xy = D(x, y) - D(x) - D(y) for the second differences D along those moves.
            sums = tuple(_stencil(inner, args, moved, 2) for moved in ({along, other}, {along}, {other}))
            total = node("add", sums, (0.0, (0.5 / STEP**2, -0.5 / STEP**2, -0.5 / STEP**2)))
            return node("mul", (total, _scale(args[along]), _scale(args[other])), (1.0, -1.0, -1.0))
    total = node("add", (_stencil(formula, args, {along}, order),), (0.0, (STEP**-order,)))
    return node("mul", (total, _scale(args[along])), (1.0, -float(order)))


def _stencil(formula: Node, args: tuple[Node, ...], moved: set[int], order: int) -> Node:
    """The weighted sum of the formula's values, as the arguments at the positions `moved` take their steps together."""
    values = []
    for k, weight in enumerate(STENCILS[order], start=-4):
        if weight:
            point = [
                node("add", (x, _scale(x)), (0.0, (1.0, k * STEP))) if k and i in moved else x
                for i, x in enumerate(args)
            ]
            at_point = grafted([formula], dict(zip(placeholders(len(args)), point, strict=True)))
            values.append((with_differences_written(at_point, point)[0], weight))
    terms, weights = zip(*values, strict=True)
    return node("add", terms, (0.0, weights))


def _scale(x: Node) -> Node:
    """Such arguments are shapes, on which a function moves as a relative change, or as a standard deviation."""
    size = node("abs", (x,))
    least = node("minimum", (size, node("mul", (size,), (0.5,))))
    return node("switch", (node("equal", (size, ZERO), boolean=True), ONE, least))
