"""Proofs that an expression is concave, by the rules for composing convex functions. They hold for any data.

The rules are those of Boyd and Vandenberghe 2004, Convex Optimization, section 3.2. They are sufficient and not
necessary, so an expression that has no proof may still be concave.
"""

from enum import Flag
from functools import reduce
from operator import and_

from mapfit.graph.expression.algebra import factors_of, terms_of
from mapfit.graph.expression.node import Node, Sign, walk


class _Bend(Flag):
    UNKNOWN = 0
    CONVEX = 1
    CONCAVE = 2
    AFFINE = 3

    def times(self, sign: float) -> "_Bend":
        """That of the product with a constant of this sign, where zero stands for either sign."""
        if sign > 0 or self in (_Bend.UNKNOWN, _Bend.AFFINE):
            return self
        return ~self if sign < 0 else _Bend.UNKNOWN


# Each increases in every argument, so it keeps this bend if its arguments have it.
_INCREASING = {
    **dict.fromkeys(("exp", "expm1", "softplus", "logsumexp", "maximum"), _Bend.CONVEX),
    **dict.fromkeys(("log", "log1p", "log_ndtr", "minimum"), _Bend.CONCAVE),
    "bracket": _Bend.AFFINE,
}


def is_concave(expression: Node, moving: frozenset[Node], scale: Node | None = None, power: float = 0.0) -> bool:
    """Whether `expression` is proved to be concave in the inputs `moving`.

    If one of those is given as a positive `scale` s, the coordinates are t = s ** `power`, and t times each other.
    """
    declared = _Bends(expression, moving)
    bends = declared if scale is None else _ScaledBends(expression, moving, scale, power, declared)
    return _Bend.CONCAVE in bends.of(expression)


class _Bends:
    """The bend of each part of an expression that depends on the inputs `moving`."""

    def __init__(self, expression: Node, moving: frozenset[Node]) -> None:
        self.found: dict[Node, _Bend] = {}
        for x in walk([expression], stop=lambda x: not x.varies):
            if x in moving or any(arg in self.found for arg in x.args):
                self.found[x] = self._rule(x)

    def of(self, x: Node) -> _Bend:
        return self.found.get(x, _Bend.AFFINE)

    def _rule(self, x: Node) -> _Bend:
        if x.op == "input":
            return _Bend.AFFINE
        if x.op == "add":
            return reduce(and_, (self.of(term).times(weight) for term, weight in terms_of(x)[1]))
        if x.op == "mul":
            bend = self._of_product([(base, power) for base, power in factors_of(x) if base in self.found])
            for base, power in factors_of(x):
                if base not in self.found and power % 2:
                    bend = bend.times(base.sign)
            return bend
        if x.op == "abs":
            return _Bend.CONVEX if self.of(x.args[0]) is _Bend.AFFINE else _Bend.UNKNOWN
        if x.op == "switch" and x.args[0] not in self.found:
            return self.of(x.args[1]) & self.of(x.args[2])
        return reduce(and_, map(self.of, x.args), _INCREASING.get(x.op, _Bend.UNKNOWN))

    def _of_product(self, factors: list[tuple[Node, float]]) -> _Bend:
        (base, power), *others = factors
        return _Bend.UNKNOWN if others else _of_power(self.of(base), base.sign, power)


class _ScaledBends(_Bends):
    """The same in the coordinates t = s ** `power`, and t times each other input."""

    def __init__(self, expression: Node, moving: frozenset[Node], scale: Node, power: float, declared: _Bends) -> None:
        self._scale = scale
        self._power = power
        self._declared = declared
        super().__init__(expression, moving)

    def _rule(self, x: Node) -> _Bend:
        if x is self._scale:
            return self._of_product([(x, 1.0)])
        if x.op == "log" and x.args[0] is self._scale:
            return _Bend.CONCAVE.times(self._power)
        return _Bend.UNKNOWN if x.op == "input" else super()._rule(x)

    def _of_product(self, factors: list[tuple[Node, float]]) -> _Bend:
        others = dict(factors)
        power_of_t = others.pop(self._scale, 0.0) / self._power
        if not power_of_t:
            return super()._of_product(factors)
        if not others:
            return _of_power(_Bend.AFFINE, Sign.POSITIVE, power_of_t)
        (base, power), *rest = others.items()
        if rest or power != power_of_t or self._scale in walk([base]):
            return _Bend.UNKNOWN
        # t f(u / t) is the perspective of f, and has its bend.
        return _of_power(self._declared.of(base), base.sign, power)


def _of_power(bend: _Bend, sign: int, power: float) -> _Bend:
    """The bend of a power of something that has this `bend` and this `Sign`."""
    if power == 1:
        return bend
    if bend is _Bend.AFFINE and power > 0 and power % 2 == 0:
        return _Bend.CONVEX
    if sign <= 0:
        return _Bend.UNKNOWN
    if power < 0:
        return _Bend.CONVEX if _Bend.CONCAVE in bend else _Bend.UNKNOWN
    return bend & (_Bend.CONVEX if power > 1 else _Bend.CONCAVE)
