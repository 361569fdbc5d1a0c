"""Derivatives of an expression: in forward mode, and in reverse mode for the step of a native loop.

The derivative of a switch is the switch of the derivatives, so a branch that is not taken cannot spoil the result.
A function's own derivative comes from the table in `functions`. An operation that is not there takes PyTensor's
rule, and one that has no rule is differenced in that argument alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from pytensor import scalar as ps
from pytensor.gradient import NullTypeGradError
from pytensor.graph.null_type import NullType
from pytensor.graph.utils import MethodNotDefined

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, input_slot, node, walk, with_arguments
from mapfit.graph.expression.scalar_ops import STEP_FUNCTIONS, translate

# What PyTensor raises for an operation that has no derivative.
NO_DERIVATIVE = (NotImplementedError, MethodNotDefined, NullTypeGradError)
# A tangent with more terms than this is added up once, and not again in each sum that reads it.
LONGEST_OPEN_SUM = 2


class Derivative:
    """``Derivative(wrt)(y)`` is the expression for dy / d`wrt`. Parts that expressions share are done once.

    If `wrt` maps inputs to their tangents, it is the derivative in that direction.
    """

    def __init__(self, wrt: Node | Mapping[Node, Node]) -> None:
        self._known = {wrt: ONE} if isinstance(wrt, Node) else dict(wrt)
        self._is_directional = not isinstance(wrt, Node)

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
        if x.op == "bracket":
            return node("bracket", (inner[0],))
        total = a.add(*(a.multiply(_partial(x, i), d) for i, d in enumerate(inner) if d is not ZERO))
        # Each sum that reads a long one would take in all of its terms, which for a softmax is their square.
        is_long = self._is_directional and total.op == "add" and len(total.args) > LONGEST_OPEN_SUM
        return node("bracket", (total,)) if is_long else total


def pullback(outputs: Sequence[Node], weights: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The derivative in each of `inputs` of the sum of `outputs` times constant `weights`, in one reverse pass.

    A branch that is not taken gets an adjoint of zero. So if it may have no derivative, the code must keep zeros.
    """
    shares: dict[Node, list[Node]] = defaultdict(list)
    for output, weight in zip(outputs, weights, strict=True):
        shares[output].append(weight)
    for x in reversed(list(walk(outputs, stop=lambda x: not x.varies or x.boolean))):
        if not x.varies or x.boolean:
            continue
        adjoint = a.add(*shares[x])
        if x.op == "switch":
            shares[x.args[1]].append(a.switch(x.args[0], adjoint, ZERO))
            shares[x.args[2]].append(a.switch(x.args[0], ZERO, adjoint))
            continue
        if x.op == "bracket":
            shares[x.args[0]].append(node("bracket", (adjoint,)))
            continue
        for i, arg in enumerate(x.args):
            if arg.varies:
                share = a.scale(adjoint, x.weights[i]) if x.op == "add" else a.multiply(_partial(x, i), adjoint)
                shares[arg].append(share)
    return [a.add(*shares[x]) for x in inputs]


def with_short_products(root: Node) -> Node:
    """An equal expression, whose products each have two factors that vary. The algebra cancels nothing across those.

    A product of n factors has n² second derivatives of about n factors each. In brackets they share their parts.
    """

    def paired(factors: list[tuple[Node, float]]) -> list[tuple[Node, float]]:
        if len(factors) <= 2:
            return factors
        middle = len(factors) // 2
        halves = factors[:middle], factors[middle:]
        return [half[0] if len(half) == 1 else (node("bracket", (a.product(paired(half)),)), 1.0) for half in halves]

    new: dict[Node, Node] = {}
    for x in walk([root]):
        if not x.args or not x.varies or x.boolean:
            new[x] = x
        elif x.op == "mul":
            factors = [(new[base], power) for base, power in a.factors_of(x)]
            moving = paired([factor for factor in factors if factor[0].varies])
            new[x] = a.product([*moving, *(factor for factor in factors if not factor[0].varies)])
        else:
            new[x] = with_arguments(x, new)
    return new[root]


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
