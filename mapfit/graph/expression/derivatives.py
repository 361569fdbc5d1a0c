"""Derivatives of an expression, in forward mode.

The derivative of a switch is the switch of the derivatives, so a branch that is not taken cannot
spoil the result. Rules are written here only where the form matters in the tails; any other
operation takes PyTensor's own rule, and one that has none is differenced in that argument alone.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pytensor.gradient import NullTypeGradError
from pytensor.graph.null_type import NullType
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import float64

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, input_slot, node, walk
from mapfit.graph.expression.scalar_ops import STEPS, translate

NO_DERIVATIVE = (NotImplementedError, MethodNotDefined, NullTypeGradError)


class Derivative:
    """Differentiates with respect to one input, remembering what it has done."""

    def __init__(self, wrt: Node) -> None:
        self._known = {wrt: ONE}

    def __call__(self, root: Node) -> Node:
        known = self._known
        for x in walk([root], stop=lambda x: x in known or not x.varies or x.boolean):
            if x not in known:
                known[x] = self._chain(x) if x.varies and not x.boolean else ZERO
        return known[root]

    def _chain(self, x: Node) -> Node:
        inner = [self._known[arg] for arg in x.args]
        if all(slope is ZERO for slope in inner):
            return ZERO
        if x.op == "add":
            return a.combination(zip(inner, x.payload[1], strict=True))
        if x.op == "switch":
            return a.switch(x.args[0], inner[1], inner[2])
        return a.add(*(a.multiply(_partial(x, i), d) for i, d in enumerate(inner) if d is not ZERO))


def _log_gamma(x: Node) -> Node:
    return a.call("log_gamma", x, payload=0)


@lru_cache(maxsize=8192)
def _partial(x: Node, position: int) -> Node:
    """The derivative of `x` in one of its arguments."""
    u = x.args[position]
    match x.op, position:
        case "mul", _:
            lowered = [(base, p - (i == position)) for i, (base, p) in enumerate(a.factors_of(x))]
            return a.scale(a.product(lowered), x.payload[position])
        case "exp" | "expm1", _:
            return a.exp(u)
        case "log", _:
            return a.divide(ONE, u)
        case "log1p", _:
            return a.divide(ONE, a.scale(u, 1.0, 1.0))
        case "pow", 0:
            return a.multiply(x.args[1], a.power(u, a.scale(x.args[1], 1.0, -1.0)))
        case "pow", 1:
            return a.multiply(x, a.log(x.args[0]))
        case "abs", _:
            # At zero either side will do, and abs(x) ** 2 then keeps its curvature.
            return a.switch(a.less(u, ZERO), a.negate(ONE), ONE)
        case "sign", _:
            return ZERO
        case "softplus", _:
            return a.call("sigmoid", u)
        case "sigmoid", _:
            return a.multiply(x, a.call("sigmoid", a.negate(u)))
        case "log1mexp", _:
            return a.negate(a.call("odds", u))
        case "odds", _:
            return a.multiply(x, a.scale(x, 1.0, 1.0))
        case "logsumexp", _:
            if len(x.args) == 2:
                return a.call("sigmoid", a.subtract(u, x.args[1 - position]))
            return a.exp(a.subtract(u, x))
        case "ndtr", _:
            return a.scale(a.exp(a.scale(a.multiply(u, u), -0.5)), 1 / math.sqrt(2 * math.pi))
        case "erf", _:
            return a.scale(a.exp(a.negate(a.multiply(u, u))), 2 / math.sqrt(math.pi))
        case "log_ndtr", _:
            return a.call("mills", u)
        case "mills", _:
            return a.negate(a.multiply(x, a.add(u, x)))
        case "log_gamma" | "log_rising", 0:
            return a.call(x.op, *x.args, payload=x.payload + 1)
        case "log_gammainc" | "log_gammaincc", 1:
            shape = x.args[0]
            kernel = a.subtract(a.multiply(a.scale(shape, 1.0, -1.0), a.log(u)), u)
            ratio = a.exp(a.subtract(kernel, a.add(_log_gamma(shape), x)))
            return ratio if x.op == "log_gammainc" else a.negate(ratio)
        case "log_betainc", 2:
            p, q, _ = x.args
            kernel = a.add(
                a.multiply(a.scale(p, 1.0, -1.0), a.log(u)),
                a.multiply(a.scale(q, 1.0, -1.0), a.log(a.scale(u, -1.0, 1.0))),
            )
            log_beta = a.subtract(a.add(_log_gamma(p), _log_gamma(q)), _log_gamma(a.add(p, q)))
            return a.exp(a.subtract(kernel, a.add(log_beta, x)))
        case "scalar_op", _ if (rule := _pytensor_rule(x.payload, x.args, position)) is not None:
            return rule
        case "difference", _:
            formula, along, order = x.payload
            if position == along:
                return node("difference", x.args, (formula, along, order + 1))
            slope = Derivative(placeholders(len(x.args))[position])(formula)
            return node("difference", x.args, (slope, along, order))
    return node("difference", x.args, (node(x.op, placeholders(len(x.args)), x.payload), position, 1))


def placeholders(count: int) -> tuple[Node, ...]:
    """The arguments of the formula that a "difference" node carries."""
    return tuple(input_slot(("argument", i), rows=True, finite=False) for i in range(count))


def _pytensor_rule(op: Any, args: tuple[Node, ...], position: int) -> Node | None:
    name = type(op).__name__
    if name in STEPS:
        return ZERO
    if name == "I1e":  # PyMC gives it no rule, and differences would be poor near zero
        from pymc.distributions.dist_math import i0e_scalar

        (u,) = args
        ratio = a.switch(a.equal(u, ZERO), a.scale(ONE, 0.5), a.divide(node("scalar_op", args, op), u))
        absolute = a.multiply(a.call("sign", u), node("scalar_op", args, op))
        return a.subtract(node("scalar_op", args, i0e_scalar), a.add(absolute, ratio))
    inputs, seed = [float64() for _ in args], float64()
    try:
        slope = op.pullback(inputs, [op(*inputs)], [seed])[position]
        if isinstance(slope.type, NullType):
            return None
        return translate(slope, {**dict(zip(inputs, args, strict=True)), seed: ONE})
    except NO_DERIVATIVE:
        return None


def is_differenced(roots: Iterable[Node]) -> bool:
    return any(x.op == "difference" for x in walk(roots))
