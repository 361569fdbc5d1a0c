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


def _with_one_normaliser(x: Node) -> Node:
    """The sum of y_k (a_k - s), for data y and one log-sum-exp s, as the sum of y_k a_k, less s times that of y_k.

    As it stands, each of the first derivatives of a multinomial's log density has a term for every category.
    """
    offset, terms = a.terms_of(x)
    readers: dict[Node, list[tuple[Node, Node, float]]] = defaultdict(list)
    for term, _ in terms:
        moving = [pair for pair in a.factors_of(term) if pair[0].varies]
        if term.finite and len(moving) == 1 and moving[0][0].op == "add" and moving[0][1] == 1:
            inner = moving[0][0]
            for part, weight in a.terms_of(inner)[1]:
                if part.op == "logsumexp" and part.varies:
                    readers[part].append((term, inner, weight))
    normaliser = max(readers, key=lambda part: len(readers[part]), default=None)
    if normaliser is None or len(readers[normaliser]) < 2:
        return x
    weights = dict(terms)
    parts, shares = [], []
    for term, inner, weight in readers[normaliser]:
        data = a.scale(a.divide(term, inner), weights.pop(term))
        parts.append(a.multiply(data, a.combination([(inner, 1.0), (normaliser, -weight)])))
        shares.append((data, weight))
    return a.add(a.combination(weights.items(), offset), *parts, a.multiply(a.combination(shares), normaliser))


@lru_cache(maxsize=512)
def collected(expression: Node) -> Node:
    """The expression with like terms of opposite signs collected in each of its sums.

    Terms that are linear in one input are left for the design matrix, where they cancel in the same way.
    """
    while True:
        sums = {x: _collected_sum(_with_one_normaliser(x)) for x in walk([expression]) if x.op == "add"}
        changed = {old: new for old, new in sums.items() if new is not old}
        if not changed:
            return expression
        (expression,) = a.substitute([expression], changed)
