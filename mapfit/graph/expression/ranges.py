"""Interval arithmetic: the least and the greatest value that an expression can take, in each row.

A range always holds every value, and may be wider than it need be. Plain interval arithmetic forgets that two parts
move together, so it puts a / (a + b) between 0 and infinity. A few rules restore the usual links: a share of a sum,
a correlation, a term less a log-sum-exp, a weighted average, a difference of one increasing function, and a branch
under its condition.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from pytensor import scalar as ps

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import NAN, Node, walk
from mapfit.graph.expression.polynomials import degrees_in
from mapfit.graph.expression.scalar_ops import STEP_FUNCTIONS, vectorised

type Numbers = np.ndarray | float

# Functions that never fall as an argument rises, each with the range of its arguments.
_INCREASING = {
    **dict.fromkeys(
        ("exp", "expm1", "sigmoid", "softplus", "erf", "ndtr", "log_ndtr", "logsumexp", "sign"), (-np.inf, np.inf)
    ),
    "log": (0.0, np.inf),
    "log1p": (-1.0, np.inf),
}
_INCREASING_OPS = {
    **dict.fromkeys((ps.Tanh, ps.ArcTan, ps.Sinh, ps.ArcSinh), (-np.inf, np.inf)),
    **dict.fromkeys((ps.ArcSin, ps.ArcTanh, ps.Erfinv), (-1.0, 1.0)),
    **dict.fromkeys(set(STEP_FUNCTIONS) - {ps.IntDiv}, (-np.inf, np.inf)),
}
_BOUNDED_OPS = {
    ps.Sin: (-1.0, 1.0),
    ps.Cos: (-1.0, 1.0),
    ps.Cosh: (1.0, np.inf),
    ps.ArcCos: (0.0, math.pi),
    ps.ArcTan2: (-math.pi, math.pi),
}
# Each weight of an average doubles the work, so only this many are followed, one within another.
MOST_NESTED_WEIGHTS = 2
# So does each condition around a branch. Two make a clip.
MOST_NESTED_CONDITIONS = 3


@dataclass(frozen=True, eq=False)
class Range:
    """From `lower` to `upper`, each one number or one for each row. Callers silence NumPy's warnings."""

    lower: Numbers = -np.inf
    upper: Numbers = np.inf

    def __add__(self, other: "Range") -> "Range":
        return Range(self.lower + other.lower, self.upper + other.upper)

    def __mul__(self, other: "Range") -> "Range":
        """Zero times an infinite end is zero, as the values themselves are finite."""
        ends = [np.multiply(x, y) for x in (self.lower, self.upper) for y in (other.lower, other.upper)]
        corners = np.array(np.broadcast_arrays(*ends))
        corners[np.isnan(corners)] = 0.0
        return Range(corners.min(axis=0), corners.max(axis=0))

    def __and__(self, other: "Range") -> "Range":
        """What both allow. An end that is NaN says nothing."""
        return Range(np.fmax(self.lower, other.lower), np.fmin(self.upper, other.upper))

    def __or__(self, other: "Range") -> "Range":
        return Range(np.minimum(self.lower, other.lower), np.maximum(self.upper, other.upper))

    def __abs__(self) -> "Range":
        return Range(np.maximum(np.maximum(self.lower, -self.upper), 0.0), np.maximum(-self.lower, self.upper))

    def __pow__(self, exponent: float) -> "Range":
        base = self
        if exponent % 2 == 0:
            base = abs(self)
        elif exponent % 1:
            base = self & NOT_NEGATIVE
        raised = base.mapped(lambda x: np.power(x, abs(exponent)))
        if exponent >= 0:
            return raised
        # A zero at an end takes the sign of the values beside it.
        inverse = Range(1 / np.where(raised.upper == 0, -0.0, raised.upper), 1 / np.add(raised.lower, 0.0))
        return inverse.where((raised.lower >= 0) | (raised.upper <= 0), Range())

    def scaled(self, factor: float) -> "Range":
        """The range of a multiple, which is not zero."""
        ends = self.lower * factor, self.upper * factor
        return Range(*ends) if factor > 0 else Range(*reversed(ends))

    def mapped(self, increasing: Callable[[Numbers], Numbers]) -> "Range":
        """The range of an increasing function."""
        return Range(increasing(self.lower), increasing(self.upper))

    def where(self, condition: np.ndarray | bool, other: "Range") -> "Range":
        """This range in the rows where the condition holds, and `other` in the rest."""
        return Range(np.where(condition, self.lower, other.lower), np.where(condition, self.upper, other.upper))

    def compact(self) -> "Range":
        """The same, with one number for an end that is alike in every row."""
        lower, upper = (np.asarray(end, float) for end in (self.lower, self.upper))
        if not lower.ndim and not upper.ndim:
            return Range(lower[()], upper[()])
        return Range(*(end.flat[0] if end.size and (end == end.flat[0]).all() else end for end in (lower, upper)))


NOT_NEGATIVE = Range(0.0, np.inf)
NOT_POSITIVE = Range(-np.inf, 0.0)
UNIT = Range(0.0, 1.0)

# The range of a weighted sum of input slots, which may know of ties among the parameters.
type LinearRange = Callable[[Sequence[tuple[Node, float]]], Range]


class Ranges:
    """The ranges of expressions in one stage's `data` and inputs. Nodes in `fixed` are kept at those values."""

    def __init__(
        self, data: Sequence[np.ndarray], linear: LinearRange, fixed: Mapping[Node, Range] | None = None, depth: int = 0
    ) -> None:
        self._data = data
        self._linear = linear
        self._fixed = fixed or {}
        self._depth = depth
        self._known = dict(self._fixed)

    def of(self, x: Node) -> Range:
        """The range of `x` over all values of the inputs."""
        for part in walk([x], stop=self._known.__contains__):
            if part not in self._known:
                self._known[part] = (self._from_arguments(part) & _from_sign(part)).compact()
        return self._known[x]

    def given(self, x: Node, condition: Node, holds: bool = True) -> Range:
        """The range of `x` where a condition holds, or fails. For 0 < g, it is that of k g + (x - k g)."""
        found = self.of(x)
        if condition.op == ("and" if holds else "or"):
            for part in condition.args:
                found &= self.given(x, part, holds)
        elif condition.op == "not":
            found = self.given(x, condition.args[0], not holds)
        elif condition.op in ("less", "less_equal"):
            gap = a.subtract(condition.args[1], condition.args[0])
            allowed = self._sum(gap) & (NOT_NEGATIVE if holds else NOT_POSITIVE)
            weights = dict(a.terms_of(gap)[1])
            for multiple in {weight / weights[term] for term, weight in a.terms_of(x)[1] if term in weights}:
                found &= allowed.scaled(multiple) + self._sum(a.combination([(x, 1.0), (gap, -multiple)]))
        return found

    def _from_arguments(self, x: Node) -> Range:
        match x.op:
            case "constant":
                return Range(x.value, x.value)
            case "data":
                column = np.asarray(self._data[x.slot], float)
                return Range(column, column)
            case "input":
                return self._linear([(x, 1.0)])
            case "add":
                return (
                    self._sum(x) & self._less_a_maximum(x) & self._difference(x) & self._average(x) & self._mixture(x)
                )
            case "mul":
                return self._product(a.factors_of(x)) & self._share(x) & _correlation(x)
            case "switch":
                return self._branches(x, ())
            case "abs":
                return abs(self.of(x.args[0]))
            case "pow":
                base, exponent = map(self.of, x.args)
                return (base.mapped(np.log) * exponent).mapped(np.exp).where(base.lower >= 0, Range())
        return self._function(x)

    def _function(self, x: Node) -> Range:
        function, domain = _evaluator(x), _increasing_over(x)
        arguments = [self.of(argument) for argument in x.args]
        if function is not None and domain is not None:
            arguments = [argument & Range(*domain) for argument in arguments]
            return Range(function(*(y.lower for y in arguments)), function(*(y.upper for y in arguments)))
        if function is not None and not x.varies:
            value = np.asarray(function(*(y.lower for y in arguments)), float)
            return Range(value, value)
        if x.op == "scalar_op":
            return Range(*_BOUNDED_OPS.get(type(x.scalar_op), ()))
        return Range()

    def _branches(self, x: Node, around: tuple[tuple[Node, bool], ...]) -> Range:
        """The range of a switch, where each of the conditions `around` it holds or fails as stated."""
        condition, *branches = x.args
        found = []
        for branch, holds in zip(branches, (True, False), strict=True):
            conditions = (*around, (condition, holds))
            inner = self.of(branch)
            if branch.op == "switch" and len(conditions) < MOST_NESTED_CONDITIONS:
                inner &= self._branches(branch, conditions)
            for known in conditions:
                inner &= self.given(branch, *known)
            found.append(inner)
        if NAN in branches:  # a branch with no value adds nothing to the range
            return found[1 - branches.index(NAN)]
        truth, (if_true, if_false) = self.of(condition), found
        return if_true.where(truth.lower == 1, if_false.where(truth.upper == 0, if_true | if_false))

    # Sums

    def _sum(self, x: Node) -> Range:
        offset, terms = a.terms_of(x)
        inputs = [(term, weight) for term, weight in terms if term.op == "input" and term not in self._fixed]
        total = Range(offset, offset) + self._linear(inputs)
        for term, weight in terms:
            if (term, weight) not in inputs:
                total += self.of(term).scaled(weight)
        # Where the data choose a term, as between the parts of a joined tensor, each choice may cancel other terms.
        chosen = [(term, weight) for term, weight in terms if term.op == "switch" and not term.args[0].varies]
        if len(chosen) == 1 and len(terms) > 1:
            [(term, weight)] = chosen
            condition, *branches = term.args
            sums = (self._sum(a.combination([(x, 1.0), (term, -weight), (branch, weight)])) for branch in branches)
            if_true, if_false = sums
            total &= if_true.where(self.of(condition).lower == 1, Range())
            total &= if_false.where(self.of(condition).upper == 0, Range())
        return total

    def _less_a_maximum(self, x: Node) -> Range:
        """A log-sum-exp is at least each of its arguments, which may cancel other terms: a softmax is at most 1."""
        found = Range()
        for term, weight in a.terms_of(x)[1]:
            if term.op in ("logsumexp", "softplus"):
                for argument in term.args:
                    other = self._sum(a.combination([(x, 1.0), (term, -weight), (argument, weight)]))
                    found &= Range(lower=other.lower) if weight > 0 else Range(upper=other.upper)
        return found

    def _difference(self, x: Node) -> Range:
        """f(u) - f(v) has the sign of u - v if f is increasing, as in the probability of an ordered level."""
        offset, terms = a.terms_of(x)
        if len(terms) != 2 or terms[0][1] != -terms[1][1]:
            return Range()
        (low, _), (high, _) = sorted(terms, key=lambda pair: pair[1])
        if (low.op, low.payload) != (high.op, high.payload) or _increasing_over(low) is None or low.op == "logsumexp":
            return Range()
        gap = self._sum(_factored(a.subtract(high.args[0], low.args[0])))
        return Range(np.where(gap.lower >= 0, offset, -np.inf), np.where(gap.upper <= 0, offset, np.inf))

    def _average(self, x: Node) -> Range:
        """A sum that is linear in a bounded weight w, as w p + (1 - w) q is, has its extremes at the ends of w."""
        if self._depth >= MOST_NESTED_WEIGHTS:
            return Range()
        factors = (base for term in x.args if term.op == "mul" for base in term.args)
        for weight in dict.fromkeys(factors):
            ends = self.of(weight)
            if not weight.varies or weight in self._fixed or not np.isfinite(ends.upper - ends.lower).all():
                continue
            complement = a.call(weight.op, a.negate(weight.args[0])) if weight.op in a.SYMMETRIC_CDFS else None
            degrees = degrees_in({weight, complement}, x)
            if degrees[x] == 1 and sum(degrees[term] for term in x.args) > 1:
                first, second = (self._fixing(weight, complement, end).of(x) for end in (ends.lower, ends.upper))
                return first | second
        return Range()

    def _mixture(self, x: Node) -> Range:
        """For weights w >= 0, sum w f lies within sum w, which is 1 on a simplex, times the range of all the f."""
        offset, terms = a.terms_of(x)
        choices = [[base for base, power in a.factors_of(term) if self._is_weight(base, power)] for term, _ in terms]
        found = Range()
        if len(terms) < 2 or not all(choices):
            return found
        for first in choices[0]:
            weights = [first, *(min(bases, key=partial(self._greatest_total, first)) for bases in choices[1:])]
            rests = (
                self._product(pair for pair in a.factors_of(term) if pair[0] is not weight).scaled(multiple)
                for (term, multiple), weight in zip(terms, weights, strict=True)
            )
            found &= Range(offset, offset) + self._sum(a.add(*weights)) * reduce(operator.or_, rests)
        return found

    def _is_weight(self, base: Node, power: float) -> bool:
        ends = self.of(base)
        return base.op == "input" and power == 1 and bool(np.all((ends.lower >= 0) & (ends.upper <= 1)))

    def _greatest_total(self, one: Node, other: Node) -> float:
        return float(np.max(self._sum(a.add(one, other)).upper))

    def _fixing(self, weight: Node, complement: Node | None, value: Numbers) -> "Ranges":
        fixed = {**self._fixed, weight: Range(value, value)}
        if complement is not None:
            fixed[complement] = Range(1 - value, 1 - value)
        return Ranges(self._data, self._linear, fixed, self._depth + 1)

    # Products

    def _product(self, factors: Iterable[tuple[Node, float]]) -> Range:
        return math.prod((self.of(base) ** exponent for base, exponent in factors), start=Range(1.0, 1.0))

    def _share(self, x: Node) -> Range:
        """Dividing by a sum gives no more, in size, than dividing by a part of it, which may cancel the numerator."""
        factors = a.factors_of(x)
        size: Numbers = np.inf
        for total, exponent in factors:
            if total.op != "add" or exponent > 0:
                continue
            others = [pair for pair in factors if pair[0] is not total]
            for part, weight in _parts(total, others):
                rest = self._sum(a.combination([(total, 1.0), (part, -weight)]))
                is_part = (self.of(part).lower >= 0) & (rest.lower >= 0)
                divisor = [(base, power * exponent) for base, power in a.factors_of(part)]
                size = np.fmin(size, np.where(is_part, weight**exponent * self._largest(others + divisor), np.inf))
        return Range(-size, size)

    def _largest(self, factors: Iterable[tuple[Node, float]]) -> Numbers:
        """The greatest size of a product, once like factors have cancelled."""
        powers: dict[Node, float] = defaultdict(float)
        logarithms = []
        for base, exponent in factors:
            if base.op == "exp":
                logarithms.append((base.args[0], exponent))
            else:
                powers[base] += exponent
        sizes = (abs(self.of(base)) ** exponent for base, exponent in powers.items())
        return math.prod(sizes, start=self._sum(a.combination(logarithms)).mapped(np.exp)).upper


def _parts(total: Node, numerator: Sequence[tuple[Node, float]]) -> Iterator[tuple[Node, float]]:
    """The terms of a sum, and the sums in a numerator, each with its weight, that may cancel in their ratio."""
    bases = {base for base, _ in numerator}
    has_exponential = any(base.op == "exp" for base in bases)
    for term, weight in a.terms_of(total)[1]:
        if weight > 0 and any(
            base in bases or (has_exponential and base.op == "exp") for base, _ in a.factors_of(term)
        ):
            yield term, weight
    for base, exponent in numerator:
        if base.op == "add" and exponent > 0:
            yield base, 1.0


def _correlation(x: Node) -> Range:
    """By the inequality of Cauchy and Schwarz, sum u v / sqrt(sum u^2 sum v^2) is between -1 and 1."""
    factors = sorted(a.factors_of(x), key=lambda pair: pair[1])
    if [exponent for _, exponent in factors] != [-0.5, -0.5, 1.0]:
        return Range()
    first, second = (_squares(total) for total, _ in factors[:2])
    offset, terms = a.terms_of(factors[2][0])
    for term, weight in terms:
        pair = [base for base, power in a.factors_of(term) for _ in range(2 if power == 2 else 1)]
        if offset or len(pair) != 2 or any(power not in (1, 2) for _, power in a.factors_of(term)):
            return Range()
        u, v = pair if pair[0] in first and pair[1] in second else reversed(pair)
        if weight**2 > first.pop(u, 0.0) * second.pop(v, 0.0):
            return Range()
    return Range(-1.0, 1.0)


def _squares(total: Node) -> dict[Node, float]:
    """The weight of each u in a sum of squares u^2, and nothing for any other sum."""
    offset, terms = a.terms_of(total)
    if offset < 0 or any(weight < 0 or term.op != "mul" or term.exponents != (2.0,) for term, weight in terms):
        return {}
    return {term.args[0]: weight for term, weight in terms}


def _factored(x: Node) -> Node:
    """A sum of two products with their common factors taken out, so that (b - m) / s - (a - m) / s is (b - a) / s."""
    offset, terms = a.terms_of(x)
    if offset or len(terms) != 2:
        return x
    common = [pair for pair in a.factors_of(terms[0][0]) if pair in a.factors_of(terms[1][0])]
    if not common:
        return x
    rests = [(a.product(pair for pair in a.factors_of(term) if pair not in common), weight) for term, weight in terms]
    return a.product([*common, (a.combination(rests), 1.0)])


def _increasing_over(x: Node) -> tuple[float, float] | None:
    return _INCREASING_OPS.get(type(x.scalar_op)) if x.op == "scalar_op" else _INCREASING.get(x.op)


def _evaluator(x: Node) -> Callable | None:
    if x.op == "scalar_op":
        return vectorised(x.scalar_op)
    if x.op == "logsumexp":  # the stable form subtracts the largest, which may be infinite here
        return lambda *terms: np.logaddexp.reduce(np.broadcast_arrays(*terms))
    if x.op not in a.FUNCTIONS:
        return None
    function = a.FUNCTIONS[x.op].value
    return function if x.payload is None else partial(function, x.payload)


def _from_sign(x: Node) -> Range:
    if x.boolean:
        return UNIT
    if x.sign:
        return NOT_NEGATIVE if x.sign > 0 else NOT_POSITIVE
    return Range()
