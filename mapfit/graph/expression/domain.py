"""Keeps an expression's domain through the rules that simplify it.

An identity such as ``sqrt(v) ** 2 = v`` or ``exp(log(x)) = x`` holds only where its left side has a value. So each
operation compares the conditions that its arguments need with those that its result still needs, and puts what was
lost into a guard, ``switch(condition, result, NaN)``. Guards move outwards, and so never stand in a later rule's way.
"""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import NAN, ZERO, Node, walk

_COMPARISONS = ("less", "less_equal", "equal")
_NOTHING: frozenset[Node] = frozenset()
_known: WeakKeyDictionary[Node, frozenset[Node]] = WeakKeyDictionary()


def conjuncts(condition: Node) -> list[Node]:
    """The conditions of which `condition` is the "and"."""
    parts = walk([condition], stop=lambda x: x.op != "and")
    return [x for x in parts if x.op != "and" and x is not a.TRUE]


def is_guard(x: Node) -> bool:
    """Whether `x` is NaN unless a condition on the parameters holds."""
    return x.op == "switch" and x.args[2] is NAN and x.args[0].varies


def nonnegative_arguments(x: Node) -> list[Node]:
    """What must not be negative for the logarithm or the roots that `x` itself takes to have a value."""
    if x.op == "mul":
        return [base for base, power in a.factors_of(x) if base.varies and not power.is_integer()]
    domain = a.FUNCTIONS[x.op].domain if x.op in a.FUNCTIONS else None
    return [] if domain is None else [a.scale(x.args[0], *domain)]


def needs(root: Node) -> frozenset[Node]:
    """Conditions on the parameters without which `root` is NaN."""
    for x in walk([root], stop=lambda x: x in _known or not x.varies or x.boolean):
        if x not in _known:
            _known[x] = _needs_given_arguments(x) if x.varies and not x.boolean else _NOTHING
    return _known[root]


def _needs_given_arguments(x: Node) -> frozenset[Node]:
    if is_guard(x):
        return _known[x.args[1]].union(conjuncts(x.args[0]))
    if x.op == "switch":
        condition, first, second = x.args[0], _known[x.args[1]], _known[x.args[2]]
        found = set(first & second)
        found.update(a.connect("or", a.invert(condition), need) for need in first - second)
        found.update(a.connect("or", condition, need) for need in second - first)
    else:
        found = {a.less(ZERO, argument, strict=False) for argument in nonnegative_arguments(x)}
        found.update(*(_known[arg] for arg in x.args))
    return frozenset(found - {a.TRUE})


def _all(conditions: Iterable[Node]) -> Node:
    return a.connect("and", *sorted(conditions, key=lambda condition: condition.rank))


def _unguarded(x: Node) -> Node:
    while is_guard(x):
        x = x.args[1]
    return x


def keeping_domain(build: Callable[..., Node], *args: Node) -> Node:
    """``build(*args)``, for an operation that gives NaN for NaN, with no value wherever an argument has none."""
    needed = _NOTHING.union(*map(needs, args))
    if not needed:
        return build(*args)
    result = build(*map(_unguarded, args))
    return a.switch(_all(needed - needs(result)), result, NAN)


def comparing(build: Callable[..., Node], *args: Node) -> Node:
    """The comparison ``build(*args)``, which is false wherever an argument has no value."""
    needed = _NOTHING.union(*map(needs, args))
    if not needed:
        return build(*args)
    result = build(*map(_unguarded, args))
    if result.op in _COMPARISONS:
        needed = needed.difference(*map(needs, result.args))
    return a.connect("and", result, _all(needed))
