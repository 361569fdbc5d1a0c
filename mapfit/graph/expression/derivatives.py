"""Derivatives of an expression, in forward mode.

The derivative of a switch is the switch of the derivatives, so a branch that is not taken cannot spoil the result.
A function's own derivative comes from the table in `functions`. An operation that is not there takes PyTensor's
rule, and one that has no rule is differenced in that argument alone.
"""

from collections.abc import Iterable
from functools import lru_cache

from pytensor import scalar as ps
from pytensor.gradient import NullTypeGradError
from pytensor.graph.null_type import NullType
from pytensor.graph.utils import MethodNotDefined

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, input_slot, node, walk
from mapfit.graph.expression.scalar_ops import STEP_FUNCTIONS, translate

# What PyTensor raises for an operation that has no derivative.
NO_DERIVATIVE = (NotImplementedError, MethodNotDefined, NullTypeGradError)


class Derivative:
    """``Derivative(wrt)(y)`` is the expression for dy / d`wrt`. Parts that expressions share are done once."""

    def __init__(self, wrt: Node) -> None:
        self._known = {wrt: ONE}

    def __call__(self, root: Node) -> Node:
        known = self._known
        for x in walk([root], stop=lambda x: x in known or not x.varies or x.boolean):
            if x not in known:
                known[x] = self._chain_rule(x) if x.varies and not x.boolean else ZERO
        return known[root]

    def _chain_rule(self, x: Node) -> Node:
        inner = [self._known[arg] for arg in x.args]
        if all(derivative is ZERO for derivative in inner):
            return ZERO
        if x.op == "add":
            return a.combination(zip(inner, x.weights, strict=True))
        if x.op == "switch":
            return a.switch(x.args[0], inner[1], inner[2])
        return a.add(*(a.multiply(_partial(x, i), d) for i, d in enumerate(inner) if d is not ZERO))


def placeholders(count: int) -> tuple[Node, ...]:
    """The `count` arguments of the formula that a "difference" node carries."""
    return tuple(input_slot(("argument", i), rows=True, finite=False) for i in range(count))


def is_differenced(roots: Iterable[Node]) -> bool:
    """Whether any of the expressions takes a finite difference, and so is not exact to rounding."""
    return any(x.op == "difference" for x in walk(roots))


@lru_cache(maxsize=8192)
def _partial(x: Node, position: int) -> Node:
    """The derivative of `x` in one of its arguments."""
    if x.op == "mul":
        factors = a.factors_of(x)
        base, exponent = factors[position]
        factors[position] = base, exponent - 1
        return a.scale(a.product(factors), exponent)
    if x.op == "difference":
        formula, along, order = x.difference
        if position == along:
            return node("difference", x.args, (formula, along, order + 1))
        derivative = Derivative(placeholders(len(x.args))[position])(formula)
        return node("difference", x.args, (derivative, along, order))
    exact = _pytensor_rule(x, position) if x.op == "scalar_op" else a.FUNCTIONS[x.op].derivative(x, position)
    if exact is not None:
        return exact
    formula = node(x.op, placeholders(len(x.args)), x.payload)
    return node("difference", x.args, (formula, position, 1))


def _pytensor_rule(x: Node, position: int) -> Node | None:
    op = x.scalar_op
    if isinstance(op, STEP_FUNCTIONS):
        return ZERO
    inputs = [ps.float64() for _ in x.args]
    adjoint = ps.float64()
    try:
        derivative = op.pullback(inputs, [op(*inputs)], [adjoint])[position]
        if isinstance(derivative.type, NullType):
            return None
        return translate(derivative, {**dict(zip(inputs, x.args, strict=True)), adjoint: ONE})
    except NO_DERIVATIVE:
        return None
