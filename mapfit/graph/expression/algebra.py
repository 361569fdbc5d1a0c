"""Constructors that keep an expression in a normal form that is accurate in the tails.

Sums and products are flat, so that ``1 - (1 - p)`` cancels, and a logarithm is pushed inwards until it meets the
exponential, sigmoid or probability that it undoes. Each rule is an identity wherever its left side has a value. It may
give a value elsewhere too, which `domain` takes away again, but it must never lose one.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.scalar import ScalarOp

from mapfit.graph.expression.node import (
    INFINITY,
    MINUS_INFINITY,
    NAN,
    ONE,
    ZERO,
    Node,
    Sign,
    constant,
    node,
    walk,
    with_arguments,
)

type Weighted = Iterable[tuple[Node, float]]

TRUE, FALSE = ONE, ZERO
SYMMETRIC_CDFS = ("sigmoid", "ndtr")  # F(-x) = 1 - F(x)


@dataclass(frozen=True)
class ScalarFunction:
    """All that is known of one function. The entries are in `functions`."""

    value: Callable  # on arrays, with the node's payload, if it has one, as the first argument
    # Given a node of this function and the position of an argument. None asks for finite differences.
    derivative: Callable[[Node, int], Node | None] = lambda node, position: None
    sign: Sign = Sign.UNKNOWN  # at finite arguments
    finite: bool = False  # wherever its arguments are
    boolean: bool = False
    iterative: bool = False  # takes as long as a hundred exponentials, unless its last argument is NaN
    domain: tuple[float, float] | None = None  # (m, c) for a logarithm, which needs m x + c >= 0
    pytensor_op: type[ScalarOp] | None = None  # the operation that is exactly this function


FUNCTIONS: dict[str, ScalarFunction] = {}
FUNCTION_OF_OP: dict[type[ScalarOp], str] = {}


def define(name: str, function: ScalarFunction) -> None:
    """Make `function` the meaning of nodes whose op is `name`."""
    FUNCTIONS[name] = function
    if function.pytensor_op is not None:
        FUNCTION_OF_OP[function.pytensor_op] = name


def call(op: str, *args: Node, payload: int | None = None) -> Node:
    """The node for one of `FUNCTIONS`, with no rule applied but constant folding."""
    function = FUNCTIONS[op]
    if all(arg.op == "constant" for arg in args):
        leading = () if payload is None else (payload,)
        with np.errstate(all="ignore"):
            return constant(float(function.value(*leading, *(np.float64(arg.value) for arg in args))))
    keeps_finite = function.finite or (op == "log" and args[0].sign == Sign.POSITIVE)
    finite = keeps_finite and all(arg.finite for arg in args)
    sign: int = function.sign
    if not finite and is_strict(sign):
        sign //= 2  # exp(-inf) is 0
    return node(op, args, payload, sign=sign, finite=finite, boolean=function.boolean)


def is_strict(sign: int) -> bool:
    """Whether a `Sign` excludes zero."""
    return abs(sign) == Sign.POSITIVE


# Sums


def terms_of(x: Node) -> tuple[float, list[tuple[Node, float]]]:
    """`x` as an offset and a list of (term, weight), whether or not it is a sum."""
    if x.op == "add":
        return x.offset, list(zip(x.args, x.weights, strict=True))
    return (x.value, []) if x.op == "constant" else (0.0, [(x, 1.0)])


def _common_sign(signs: list[int]) -> int:
    if min(signs) > 0:
        return max(signs)
    return min(signs) if max(signs) < 0 else Sign.UNKNOWN


def combination(parts: Weighted, offset: float = 0.0) -> Node:
    """`offset` plus the sum of weight * node over `parts`, flattened, with like terms merged."""
    weights: dict[Node, float] = {}
    for part, factor in parts:
        if factor:
            number, terms = terms_of(part)
            offset += factor * number if number else 0.0
            for term, weight in terms:
                weights[term] = weights.get(term, 0.0) + factor * weight
    _pair_log_gammas(weights)
    terms = sorted(((t, w) for t, w in weights.items() if w), key=lambda pair: pair[0].rank)
    if not terms or not math.isfinite(offset):
        return constant(offset)
    if not offset and len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]
    signs = [t.sign if w > 0 else -t.sign for t, w in terms]
    if offset:
        signs.append(Sign.POSITIVE if offset > 0 else Sign.NEGATIVE)
    args, factors = zip(*terms, strict=True)
    finite = all(t.finite and math.isfinite(w) for t, w in terms)
    return node("add", args, (offset + 0.0, factors), sign=_common_sign(signs), finite=finite)


def _pair_log_gammas(weights: dict[Node, float]) -> None:
    """Join gammaln(x + d) - gammaln(x), whose halves cancel to nothing at a large dispersion."""
    gammas = [t for t in weights if t.op == "log_gamma" and t.order == 0 and t.varies]
    gammas.sort(key=lambda t: (len(terms_of(t.args[0])[1]), terms_of(t.args[0])[0]))
    for position, base in enumerate(gammas):
        for other in gammas[position + 1 :]:
            if weights[base] and weights[base] == -weights[other]:
                step = subtract(other.args[0], base.args[0])
                if not step.varies:
                    pair = call("log_rising", base.args[0], step, payload=0)
                    weights[pair] = weights.get(pair, 0.0) + weights[other]
                    weights[base] = weights[other] = 0.0


def add(*parts: Node) -> Node:
    """The sum of `parts`."""
    return combination((part, 1.0) for part in parts)


def subtract(a: Node, b: Node) -> Node:
    """a - b."""
    return combination([(a, 1.0), (b, -1.0)])


def scale(x: Node, factor: float, offset: float = 0.0) -> Node:
    """factor * x + offset."""
    return combination([(x, factor)], offset)


def negate(x: Node) -> Node:
    """-x."""
    return scale(x, -1.0)


def without_cancellation(x: Node) -> Node:
    """Remove the cancellation from ``1 - F(x)`` and its kin, once the sum is complete."""
    if x.op != "add" or not x.offset:
        return x
    offset, terms = terms_of(x)
    for term, weight in terms:
        if term.op in SYMMETRIC_CDFS and weight == -offset:
            better, factor = call(term.op, negate(term.args[0])), offset
        elif term.op == "erf" and abs(weight) == abs(offset):
            better, factor = call("ndtr", scale(term.args[0], math.sqrt(2) * weight / offset)), 2 * offset
        elif term.op in ("exp", "expm1") and len(terms) == 1 and abs(weight) == abs(offset):
            if (term.op == "exp") == (weight == offset):
                continue
            better, factor = call("expm1" if term.op == "exp" else "exp", *term.args), weight
        else:
            continue
        return combination([(better, factor), *((t, w) for t, w in terms if t is not term)])
    return x


def _split_factor(x: Node) -> tuple[float, Node]:
    """`x` as a number times something."""
    offset, terms = terms_of(x)
    if not terms:
        return offset, ONE
    return (terms[0][1], terms[0][0]) if len(terms) == 1 and not offset else (1.0, x)


# Products


def factors_of(x: Node) -> list[tuple[Node, float]]:
    """`x` as a list of (base, exponent), whether or not it is a product."""
    return list(zip(x.args, x.exponents, strict=True)) if x.op == "mul" else [(x, 1.0)]


def product(parts: Weighted) -> Node:
    """The product of node ** exponent over `parts`, flattened, with like bases and all exponentials merged."""
    number = 1.0
    powers: dict[Node, float] = {}
    for part, exponent in parts:
        part = without_cancellation(part)
        integral = exponent.is_integer()
        factor, rest = _split_factor(part)
        if factor < 0 and not integral and rest is not ONE:
            factor, rest = 1.0, part
        if factor == 0 and exponent > 0:
            return ZERO
        if factor != 1:
            with np.errstate(all="ignore"):
                number *= float(np.float64(factor) ** exponent)
        inner = factors_of(rest)
        if not integral and not all(b.sign > 0 for b, _ in inner):
            inner = [(rest, 1.0)]  # sqrt(x y) is not sqrt(x) sqrt(y) if both are negative
        for base, power in inner:
            if base is not ONE:
                powers[base] = powers.get(base, 0.0) + power * exponent
    number *= _join_exponentials(powers)
    pairs = sorted(((b, p) for b, p in powers.items() if p and b is not ONE), key=lambda pair: pair[0].rank)
    if not pairs:
        return constant(number)
    if math.isinf(number):
        # Only the sign of the rest matters, so it has no derivative: Phi((inf - mu) / sigma) is 1 for every sigma.
        rest = product(pairs)
        return switch(less(ZERO, rest), constant(number), switch(less(rest, ZERO), constant(-number), NAN))
    if len(pairs) == 1 and pairs[0][1] == 1:
        return scale(pairs[0][0], number)
    signs = [b.sign if p % 2 == 1 else max(abs(b.sign), 1) for b, p in pairs]
    sign = min(map(abs, signs)) * math.prod(-1 if s < 0 else 1 for s in signs)
    finite = all(b.finite and (p > 0 or is_strict(b.sign)) and (p.is_integer() or b.sign > 0) for b, p in pairs)
    bases, exponents = zip(*pairs, strict=True)
    return scale(node("mul", bases, exponents, sign=sign, finite=finite), number)


def _join_exponentials(powers: dict[Node, float]) -> float:
    """Merge exponentials, and recognise a sigmoid written by hand. Returns the number left over."""
    number = 1.0
    for base, power in list(powers.items()):
        shifted_exponential = base.op == "add" and len(base.args) == 1 and base.args[0].op == "exp"
        if power < 0 and shifted_exponential and base.offset == base.weights[0] > 0:
            # 1 / (c + c exp(x)) = sigmoid(-x) / c
            sigmoid = call("sigmoid", negate(base.args[0].args[0]))
            powers[sigmoid] = powers.get(sigmoid, 0.0) - powers.pop(base)
            number *= base.offset**power
    exponentials = [(base, power) for base, power in powers.items() if base.op == "exp"]
    if not exponentials:
        return number
    exponent = combination((base.args[0], powers.pop(base)) for base, _ in exponentials)
    mirror = next((b for b in powers if b.op == "sigmoid" and b.args[0] is negate(exponent)), None)
    if mirror is not None and powers[mirror] >= 1:
        powers[mirror] -= 1
        joined = call("sigmoid", exponent)
    else:
        joined = call("exp", exponent)
    if joined.op == "constant":
        return number * joined.value
    powers[joined] = powers.get(joined, 0.0) + 1
    return number


def multiply(*parts: Node) -> Node:
    """The product of `parts`."""
    return product((part, 1.0) for part in parts)


def divide(a: Node, b: Node) -> Node:
    """a / b."""
    return product([(a, 1.0), (b, -1.0)])


def power(base: Node, exponent: Node) -> Node:
    """base ** exponent, as exp(exponent * log(base)) if the exponent varies and the base is not negative."""
    if exponent.op == "constant":
        return product([(base, exponent.value)])
    base = without_cancellation(base)
    return exp(multiply(exponent, log(base))) if base.sign > 0 else call("pow", base, exponent)


# Exponentials and logarithms


def exp(x: Node) -> Node:
    """exp(x), which undoes a logarithm."""
    return x.args[0] if x.op == "log" else call("exp", x)


def log(x: Node) -> Node:
    """log(x), in a form that does not pass through a probability or an exponential that could underflow."""
    x = without_cancellation(x)
    match x.op:
        case "exp":
            return x.args[0]
        case "sigmoid":
            return negate(call("softplus", negate(x.args[0])))
        case "ndtr":
            return call("log_ndtr", *x.args)
        case "switch":
            return switch(x.args[0], log(x.args[1]), log(x.args[2]))
        case "mul" if any(base.sign > 0 for base in x.args):
            unsigned = product((base, p) for base, p in factors_of(x) if base.sign <= 0)
            return combination([(log(unsigned), 1.0), *((log(b), p) for b, p in factors_of(x) if b.sign > 0)])
        case "add":
            return _log_of_sum(x) or _plain_log(x)
    return call("log", x)


def _plain_log(x: Node) -> Node:
    return call("log1p", scale(x, 1.0, -1.0)) if terms_of(x)[0] == 1 else call("log", x)


def _can_underflow(x: Node) -> bool:
    return any(base.op in ("exp", *SYMMETRIC_CDFS) and base.varies for base, _ in factors_of(x))


def _log_of_sum(x: Node) -> Node | None:
    """The logarithm of a sum in terms of the logarithms of its terms, or None if that is no more accurate."""
    offset, terms = terms_of(x)
    if len(terms) == 1 and not offset:
        term, weight = terms[0]
        if weight > 0:
            return scale(log(term), 1.0, math.log(weight))
        return scale(log1mexp(term.args[0]), 1.0, math.log(-weight)) if term.op == "expm1" else None
    choice = next((t for t, _ in terms if t.op == "switch" and not t.args[0].varies), None)
    if choice is not None and len(terms) <= 2:
        cases = [
            combination(((branch if t is choice else t, w) for t, w in terms), offset) for branch in choice.args[1:]
        ]
        return switch(choice.args[0], *map(log, cases))
    if not all(t.sign > 0 for t, _ in terms) or not any(_can_underflow(t) for t, _ in terms):
        return None
    terms = [*terms, (ONE, offset)] if offset else terms
    gains = [scale(log(t), 1.0, math.log(w)) for t, w in terms if w > 0]
    losses = [scale(log(t), 1.0, math.log(-w)) for t, w in terms if w < 0]
    if not losses:
        return logsumexp(*gains)
    if len(gains) != 1 or len(losses) != 1:
        return None
    (high, weight), (low, other_weight) = sorted(terms, key=lambda pair: -pair[1])
    if high.op == low.op == "sigmoid" and weight == -other_weight:
        gap = subtract(low.args[0], high.args[0])
        return add(gains[0], negate(call("softplus", *low.args)), log1mexp(gap))
    return add(gains[0], log1mexp(subtract(losses[0], gains[0])))


def log1mexp(x: Node) -> Node:
    """log(1 - exp(x)): the logarithm of the complement of a probability."""
    match x.op:
        case "log1mexp":
            return x.args[0]
        case "log":
            return log(scale(x.args[0], -1.0, 1.0))
        case "log1p":
            return log(negate(x.args[0]))
        case "log_ndtr":
            return call("log_ndtr", negate(x.args[0]))
        case "log_gammainc" | "log_gammaincc":
            return call("log_gammaincc" if x.op == "log_gammainc" else "log_gammainc", *x.args)
        case "log_betainc":
            return log_betainc(x.args[1], x.args[0], scale(x.args[2], -1.0, 1.0))
        case "switch":
            return switch(x.args[0], log1mexp(x.args[1]), log1mexp(x.args[2]))
        case "add" if x.payload == (0.0, (-1.0,)) and x.args[0].op == "softplus":
            return negate(call("softplus", negate(x.args[0].args[0])))
    return call("log1mexp", x)


def log_betainc(a: Node, b: Node, x: Node) -> Node:
    """The logarithm of the regularised incomplete beta function I_x(a, b), which is elementary if a or b is 1."""
    if b is ONE:
        return multiply(a, log(x))
    if a is ONE:
        return log1mexp(multiply(b, log(scale(x, -1.0, 1.0))))
    return call("log_betainc", a, b, without_cancellation(x))


def logsumexp(*parts: Node) -> Node:
    """log(sum(exp(part))). With a single other term of zero, that is a softplus."""
    kept = sorted((part for part in parts if part is not MINUS_INFINITY), key=lambda part: part.rank)
    if len(kept) < 2:
        return kept[0] if kept else MINUS_INFINITY
    if len(kept) == 2 and ZERO in kept:
        return call("softplus", add(*kept))
    return call("logsumexp", *kept)


# Conditions


def number(x: Node) -> Node:
    """`x`, with true and false as 1 and 0."""
    return switch(x, ONE, ZERO) if x.boolean else x


def truth(x: Node) -> Node:
    """The condition that `x` is true, or is not zero."""
    return x if x.boolean else invert(equal(x, ZERO))


def less(a: Node, b: Node, *, strict: bool = True) -> Node:
    """The condition a < b, or a <= b unless `strict`. It is TRUE or FALSE where signs and finiteness decide it."""
    if (a is MINUS_INFINITY and b.finite) or (b is INFINITY and a.finite):
        return TRUE
    if (b is MINUS_INFINITY and a.finite) or (a is INFINITY and b.finite):
        return FALSE
    op = "less" if strict else "less_equal"
    if not (a.finite and b.finite) and ZERO not in (a, b):
        return call(op, a, b)
    gap = without_cancellation(subtract(b, a))
    offset, terms = terms_of(gap)
    if not offset and len(terms) == 2 and terms[0][1] == -terms[1][1]:
        (high, _), (low, _) = sorted(terms, key=lambda pair: -pair[1])
        if high.op == low.op and high.op in SYMMETRIC_CDFS:
            return less(low.args[0], high.args[0], strict=strict)
    if gap.sign >= (Sign.POSITIVE if strict else Sign.NONNEGATIVE):
        return TRUE
    if gap.sign <= (Sign.NONPOSITIVE if strict else Sign.NEGATIVE):
        return FALSE
    return call(op, ZERO, gap) if a.varies and b.varies else call(op, a, b)


def equal(a: Node, b: Node) -> Node:
    """The condition a == b. It is FALSE where signs and finiteness decide it."""
    if any(x in (INFINITY, MINUS_INFINITY) and y.finite for x, y in ((a, b), (b, a))):
        return FALSE
    if (a.finite and b.finite) and is_strict(without_cancellation(subtract(a, b)).sign):
        return FALSE
    return call("equal", a, b)


def invert(x: Node) -> Node:
    """The negation of a condition, pushed inside any "and" and "or" by De Morgan's laws."""
    match x.op:
        case "not":
            return x.args[0]
        case "and" | "or":
            return connect("or" if x.op == "and" else "and", *map(invert, x.args))
    return call("not", x)


def connect(op: str, *conditions: Node) -> Node:
    """The "and" or the "or" of conditions."""
    result, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    for condition in dict.fromkeys(map(truth, conditions)):
        if condition is decisive:
            return decisive
        if condition.op != "constant":
            result = condition if result.op == "constant" else call(op, result, condition)
    return result


def switch(condition: Node, a: Node, b: Node) -> Node:
    """`a` where the condition holds, and `b` elsewhere."""
    condition = truth(condition)
    if condition.op == "constant":
        return a if condition is TRUE else b
    if condition.op == "not":
        return switch(condition.args[0], b, a)
    a = a.args[1] if a.op == "switch" and a.args[0] is condition else number(a)
    b = b.args[2] if b.op == "switch" and b.args[0] is condition else number(b)
    if a is b:
        return a
    if not condition.varies and a.varies and b.varies:
        # Branches of one form are computed once: a Bernoulli's two softplus calls become one.
        (factor_a, rest_a), (factor_b, rest_b) = _split_factor(a), _split_factor(b)
        if rest_a.op == rest_b.op and rest_a.op in ("softplus", "log_ndtr"):
            rest_a = rest_b = call(rest_a.op, switch(condition, *rest_a.args, *rest_b.args))
        if rest_a is rest_b:
            return multiply(switch(condition, constant(factor_a), constant(factor_b)), rest_a)
        if b is negate(a):
            return multiply(switch(condition, ONE, constant(-1)), a)
    sign = min(a.sign, b.sign, key=abs) if a.sign * b.sign > 0 else Sign.UNKNOWN
    if a is ZERO and condition.op in ("less", "less_equal") and condition.args == (b, ZERO):
        sign = Sign.NONNEGATIVE
    return node("switch", (condition, a, b), sign=sign, finite=a.finite and b.finite)


_CONSTRUCTORS: dict[str, Callable[..., Node]] = {
    "switch": switch,
    "not": invert,
    "and": lambda *conditions: connect("and", *conditions),
    "or": lambda *conditions: connect("or", *conditions),
}


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node], keep_nan: bool = False) -> list[Node]:
    """The expressions with some of their nodes replaced. With `keep_nan`, a new factor of zero does not hide a NaN."""
    roots = list(roots)
    done: dict[Node, Node] = {}
    for old in walk(roots):
        args = tuple(done[arg] for arg in old.args)
        if old in replacements:
            new = replacements[old]
        elif args == old.args:
            new = old
        elif old.op == "add":
            new = combination(zip(args, old.weights, strict=True), old.offset)
        elif old.op == "mul":
            new = product(zip(args, old.exponents, strict=True))
            if new is ZERO and keep_nan:
                for base in (base for base in args if base.varies and not base.finite):
                    new = switch(call("equal", base, base), new, NAN)
        elif old.op in _CONSTRUCTORS:
            new = _CONSTRUCTORS[old.op](*args)
        else:
            new = with_arguments(old, done)
        done[old] = new
    return [done[root] for root in roots]
