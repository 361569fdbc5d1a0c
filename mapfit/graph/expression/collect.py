"""Like terms that cancel are collected, so that they cancel in the data, once, and not at each evaluation.

PyMC's kernels write a squared distance as (x/l)^2 - 2 (x/l) (z/l) + (z/l)^2. As it stands, its rounding error changes
with l, and a square root near zero magnifies that into the derivatives. As (x^2 - 2 x z + z^2) / l^2 it is smooth.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import combinations

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, constant, walk

# Every pair of a sum's exponentials is tried, so a sum of more than this many is left as it is.
MOST_POWERS = 8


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


def _with_offsets_multiplied_out(x: Node) -> Node:
    """(k + c) u as k u + c u, where a part of c u cancels another term of the sum.

    So in a Weibull's log hazard, (k - 1) (log t - log s) - log s, whose log s grows as 1 / k when k goes to zero.
    """
    _, terms = a.terms_of(x)
    weights = dict(terms)
    for term, weight in terms:
        if term.op != "mul" or term.exponents != (1, 1) or not term.finite:
            continue
        for shifted, u in (term.args, term.args[::-1]):
            c = a.terms_of(shifted)[0]
            if any(part.varies and weights.get(part) == -weight * c * w for part, w in a.terms_of(u)[1]):
                k_times_u = a.multiply(a.scale(shifted, 1.0, -c), u)
                return a.combination([(x, 1.0), (term, -weight), (k_times_u, weight), (u, weight * c)])
    return x


def _log_ratio(first: Node, second: Node) -> tuple[Node, Node] | None:
    """A positive k and data d, if second / first is exp(k d) once what the two share has cancelled."""
    ratio = a.divide(second, first)
    if ratio.op != "exp":
        return None
    offset, terms = a.terms_of(ratio.args[0])
    if offset or len(terms) != 2:
        return None
    one, other = (a.factors_of(term) for term, _ in terms)
    k = a.product(pair for pair in one if pair in other)
    d = a.combination((a.divide(term, k), weight) for term, weight in terms)
    return (k, d) if k.varies and k.sign > 0 and d.finite and not d.varies else None


def _with_powers_paired(x: Node) -> Node:
    """u - u exp(k d) as the greater of the two, times expm1(-k |d|), with the sign of d.

    So is the hazard (t / s)^k - (e / s)^k between two times, whose halves cancel to nothing as k goes to zero.
    """
    offset, terms = a.terms_of(x)
    powers = [pair for pair in terms if pair[0].varies and any(base.op == "exp" for base, _ in a.factors_of(pair[0]))]
    if len(powers) > MOST_POWERS:
        return x
    for (first, weight), (second, other_weight) in combinations(powers, 2):
        log_ratio = _log_ratio(first, second) if weight == -other_weight else None
        if log_ratio is None:
            continue
        k, d = log_ratio
        rises = a.less(ZERO, d)
        sign = a.switch(rises, ONE, constant(-1))
        greater = a.switch(rises, second, first)  # as u exp(k d) it would lose its digits where u is far the smaller
        difference = a.multiply(sign, greater, a.call("expm1", a.negate(a.multiply(k, sign, d))))
        others = [(term, w) for term, w in terms if term not in (first, second)]
        return a.combination([(difference, weight), *others], offset)
    return x


def _rewritten_sum(x: Node) -> Node:
    for rule in (_with_one_normaliser, _with_offsets_multiplied_out, _with_powers_paired, _collected_sum):
        x = rule(x)
    return x


@lru_cache(maxsize=512)
def collected(expression: Node) -> Node:
    """The expression with like terms of opposite signs collected in each of its sums.

    Terms that are linear in one input are left for the design matrix, where they cancel in the same way.
    """
    while True:
        sums = {x: _rewritten_sum(x) for x in walk([expression]) if x.op == "add"}
        changed = {old: new for old, new in sums.items() if new is not old}
        if not changed:
            return expression
        (expression,) = a.substitute([expression], changed)
