"""Like terms that cancel are collected, so that they cancel in the data, once, and not at each evaluation.

PyMC's kernels write a squared distance as (x/l)^2 - 2 (x/l) (z/l) + (z/l)^2. As it stands, its rounding error changes
with l, and a square root near zero magnifies that into the derivatives. As (x^2 - 2 x z + z^2) / l^2 it is smooth.
"""

from collections import defaultdict
from functools import lru_cache

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import Node, walk


def _collected_sum(x: Node) -> Node:
    offset, terms = a.terms_of(x)
    groups: dict[tuple, list[tuple[Node, float]]] = defaultdict(list)
    for term, weight in terms:
        factors = a.factors_of(term)
        # Zero times infinite data may be meant as zero, so such a term stays by itself.
        alike = all(base.varies or base.finite for base, _ in factors)
        groups[tuple(pair for pair in factors if pair[0].varies or not alike)].append((term, weight))
    parts = []
    for moving, group in groups.items():
        weights = [weight for _, weight in group]
        cancels = min(weights) < 0 < max(weights)
        linear_in_an_input = [(base.op, power) for base, power in moving] == [("input", 1)]
        if moving and cancels and not linear_in_an_input:
            common = a.product(moving)
            group = [(a.multiply(common, a.combination((a.divide(t, common), w) for t, w in group)), 1.0)]
        parts += group
    return x if len(parts) == len(terms) else a.combination(parts, offset)


@lru_cache(maxsize=512)
def collected(expression: Node) -> Node:
    """The expression with like terms of opposite signs collected in each of its sums.

    Terms that are linear in one input are left for the design matrix, where they cancel in the same way.
    """
    while True:
        sums = {x: _collected_sum(x) for x in walk([expression]) if x.op == "add"}
        changed = {old: new for old, new in sums.items() if new is not old}
        if not changed:
            return expression
        (expression,) = a.substitute([expression], changed)
