"""Rewrites a sum over rows as dot products, by moving it inwards past whatever the rows share.

That saves most of the passes over the rows, which a sampler needs. It gives up a digit or two to cancellation,
which an estimate could not afford.
"""

from dataclasses import dataclass

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import MINUS_INFINITY, ONE, Node, node


@dataclass(frozen=True)
class Summation:
    """A sum over rows. `weights` is the data slot of their weights, which add up to `total_weight`."""

    weights: Node
    total_weight: float
    weighted: bool  # if not, every weight is one

    def total(self, x: Node) -> Node:
        """The weighted sum of `x` over the rows."""
        offset, terms = a.terms_of(x)
        totals = []
        for term, coefficient in terms:
            factors = a.factors_of(term)
            shared = [(base, power) for base, power in factors if not base.rows]
            by_row = [(base, power) for base, power in factors if base.rows]
            if by_row:
                totals.append((a.product([*shared, (self._dot(by_row), 1.0)]), coefficient))
            else:
                totals.append((term, coefficient * self.total_weight))
        return a.combination(totals, offset * self.total_weight)

    def weigh(self, x: Node) -> Node:
        """`x` times the weights, as an array over the rows even if they share its value."""
        return a.multiply(x, self.weights if self.weighted or not x.rows else ONE)

    def _dot(self, factors: list[tuple[Node, float]]) -> Node:
        """The sum of a product. Without weights, one of its factors can take their place, and a pass is saved."""
        base, power = max(factors, key=lambda pair: pair[1])
        if self.weighted or power < 1 or factors == [(base, 1)]:
            return node("dot", (self.weights, a.product(factors)))
        return node("dot", (base, a.product([*factors, (base, -1.0)])))


def split_support(x: Node) -> tuple[Node, list[Node]]:
    """`x` without its branches of minus infinity, which a sum cannot pass, and the conditions that avoid them."""
    if x.op == "add":
        offset, terms = a.terms_of(x)
        conditions: list[Node] = []
        inner_terms = []
        for term, weight in terms:
            inner, needed = split_support(term) if weight > 0 else (term, [])
            inner_terms.append((inner, weight))
            conditions += needed
        return a.combination(inner_terms, offset), conditions
    if x.op == "switch" and MINUS_INFINITY in x.args[1:]:
        condition, if_true, if_false = x.args
        if if_false is not MINUS_INFINITY:
            condition, if_true = a.invert(condition), if_false
        inner, needed = split_support(if_true)
        return inner, [condition, *needed]
    return x, []
