"""Where a parameter first meets the data in a row's expression, and which of its values matter there. No data is seen.

At a meeting, a part G of the parameters alone is combined with a partner H that holds data. The row changes its
character only where the two are in balance, whatever the units and however G is written:

    G + H,  G < H     where G = -H, or G = H:  G is a place, like the c of ``log(x) - log(c)`` or ``w**2 - c**2``
    G * H             where that is as large as what it is added to, or about 1 inside a function such as exp
    G * H - 1         also where 1 / G = H: a place that is written as a ratio, like the c of ``x / c - 1``
    mod(H, G)         where G is a distance among the values of H

So is the difference of two places that have one partner, such as the d of ``x - c - d`` and ``x - c + d``.
Solving G for the parameter turns the values of H into values of the parameter.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, ZERO, Node, input_slot, walk

# Stands for the value that G is to have.
TARGET = input_slot(("target",), rows=True)
_COMPARISONS = ("less", "less_equal", "logsumexp")
# The arguments of these may have any units. Those of other functions are pure numbers.
_WITH_UNITS = ("mul", "log", "pow", "less", "less_equal", "equal", "sign")
_KEEPING_UNITS = ("abs", "switch")
_INVERSES = {
    "exp": a.log,
    "log": a.exp,
    "log1p": lambda y: a.call("expm1", y),
    "expm1": lambda y: a.call("log1p", y),
    "softplus": lambda y: a.log(a.call("expm1", y)),
    "sigmoid": lambda y: a.log(a.divide(y, a.subtract(ONE, y))),
    "abs": lambda y: y,
}


@dataclass(frozen=True, eq=False)
class Meeting:
    """`solution` is the value of the input `slot` at which G equals `TARGET`.

    At a place G is to equal `partner`. At a product it is to be about `yardstick` / `partner`, and otherwise about as
    large as `partner`.
    """

    slot: Node
    partner: Node
    solution: Node
    is_place: bool
    yardstick: Node | None
    is_outer: bool  # the partner holds the parameter too
    is_ratio: bool = False  # a place that is a length as well

    @cached_property
    def is_exclusive(self) -> bool:
        """Whether G holds no other parameter, so that it sizes this one whatever they are."""
        return all(x is TARGET for x in walk([self.solution]) if x.op == "input")

    @cached_property
    def is_logarithm(self) -> bool:
        """Whether G holds the parameter's logarithm, as for the base of a power."""
        return any(x.op == "exp" and TARGET in walk([x]) for x in walk([self.solution]))

    @property
    def is_amplitude(self) -> bool:
        """Whether G multiplies a curve, which is then added to data or to other parameters."""
        return self.yardstick is not None and self.yardstick.op != "constant" and self.partner.varies


@lru_cache(maxsize=256)
def meetings_in(expression: Node, parameters: frozenset[Node]) -> tuple[Meeting, ...]:
    """The first meeting on each path from one of the input slots `parameters`, inner ones first.

    Any other input counts as data. A meeting that parameters share is left to those that have none to themselves.
    In ``h * f(slope / h * x)`` it is the slope's, since the height h is an amplitude by itself further out.
    """
    nodes = list(walk([expression]))
    reads: dict[Node, frozenset[Node]] = {}
    with_data: set[Node] = set()
    for x in nodes:
        reads[x] = frozenset([x] if x in parameters else []).union(*(reads[arg] for arg in x.args))
        if (x.op in ("data", "input") and x not in parameters) or not with_data.isdisjoint(x.args):
            with_data.add(x)
    context = _Context(nodes)
    found = []
    shared_places: dict[tuple[Node, Node], None] = {}
    for x in nodes:
        partners = [arg for arg in x.args if arg in with_data]
        if not partners:
            continue
        alone = [reads[arg] for arg in x.args if arg not in with_data]
        met = frozenset().union(*(reads[arg] for arg in partners))
        for slot in sorted(frozenset().union(*alone), key=lambda slot: slot.slot):
            if slot in met and x.op != "mul":
                continue
            for own, partner, is_place, yardstick in _sides(x, with_data, context):
                solution = _solved(own, slot, TARGET)
                if solution is None:
                    continue
                meeting = Meeting(slot, partner, solution, is_place, yardstick, slot in met, is_place and x.op == "mul")
                if is_place and own.sign * partner.sign < 0:  # they never balance, so each term of G is a length
                    meeting = _as_if_alone(meeting, set())
                if is_place and not (meeting.is_exclusive or meeting.is_ratio or partner.varies):
                    shared_places[own, partner] = None
                found.append(meeting)
    found[:0] = _distances(list(shared_places))
    sized = {x.slot for x in found if x.is_exclusive and not x.is_outer}
    outer = [x for x in found if x.is_outer and x.is_exclusive and x.is_amplitude and x.slot not in sized]
    sized.update(x.slot for x in outer)
    kept = [x for x in found if x in outer or (not x.is_outer and (x.is_exclusive or x.slot not in sized))]
    return tuple(x if x.is_place or x.slot in sized else _as_if_alone(x, sized) for x in kept)


def _as_if_alone(meeting: Meeting, sized: set[Node]) -> Meeting:
    """The meeting without the other terms of a sum, as of the rates in ``exp(-(p + q) x)``, if nothing sizes those.

    Each would otherwise be measured from where the other happened to start.
    """
    others = {x for x in walk([meeting.solution]) if x.op == "input" and x is not TARGET}
    sums = [x for x in walk([meeting.solution]) if x.op == "add" and not others.isdisjoint(x.args)]
    if len(sums) != 1 or not others.isdisjoint(sized) or not others.issubset(sums[0].args):
        return meeting
    (solution,) = a.substitute([meeting.solution], dict.fromkeys(others, ZERO))
    return replace(meeting, solution=solution) if TARGET in walk([solution]) else meeting


class _Context:
    """What becomes of each node: the `numbers` must be pure numbers, as a log density is, and `sums` hold the terms."""

    def __init__(self, nodes: list[Node]) -> None:
        self.numbers = {nodes[-1]}
        self.sums: dict[Node, list[Node]] = defaultdict(list)  # the innermost first
        self.choices = {branch: x for x in nodes if x.op == "switch" for branch in x.args[1:]}
        self.exponentials = {x.args[0]: x for x in nodes if x.op == "exp"}
        self.logarithms = {x.args[0]: x for x in nodes if x.op == "log"}
        self.log_sums = {term: x for x in nodes if x.op == "logsumexp" for term in x.args}
        factors = {whole: _multiplied_by_data(whole) for whole in nodes}
        self.products = {x: whole for whole, x in factors.items() if x is not None}
        self._levels: dict[Node, Node | None] = {}
        for x in reversed(nodes):
            if x.op == "add":
                for term in x.args:
                    self.sums[term].insert(0, x)
            elif x.op not in _WITH_UNITS and (x.op not in _KEEPING_UNITS or x in self.numbers):
                self.numbers.update(x.args)

    def yardstick(self, x: Node) -> Node:
        """The size at which a node matters: its `level` if it has one, and else that of the rest of its sum."""
        level = self.level(x)
        if level is not None or not self.sums[x]:
            return level or ONE
        weight, rest = _apart(self.sums[x][0], x)
        return a.scale(ONE if rest is ZERO else rest, 1 / weight)

    def yardstick_of_exponential(self, x: Node) -> Node:
        """That of exp(x), which is also a term of the sum in a `logsumexp`, and 1 if there is no such exponential."""
        if x in self.exponentials:
            return self.yardstick(self.exponentials[x])
        level = self.level(self.log_sums[x]) if x in self.log_sums else None
        return a.exp(a.negate(level)) if level is not None and level.rows else ONE

    def level(self, x: Node) -> Node | None:
        """The data or the number that a node is added to, directly or further out. No parameter can mislead that."""
        if x not in self._levels:
            self._levels[x] = next(self._levels_of(x), None)
        return self._levels[x]

    def _levels_of(self, x: Node) -> Iterator[Node]:
        if x in self.logarithms:  # in log(x) - log(y), the size of x is that of y
            level = self.level(self.logarithms[x])
            if level is not None and level.rows:
                yield a.exp(a.negate(level))
        if x in self.numbers:
            yield ONE
        for whole in self.sums[x]:
            weight, rest = _apart(whole, x)
            offset, terms = a.terms_of(rest)
            known = a.combination((pair for pair in terms if not pair[0].varies), offset)
            level = ONE if whole in self.numbers else self.level(whole) if known is ZERO else known
            if level is not None:
                yield a.scale(level, 1 / weight)
        level = self.level(self.choices[x]) if x in self.choices else None
        if level is not None:
            yield level
        level = self.level(self.products[x]) if x in self.products else None
        if level is not None:  # in x * w - y, the size of x is that of y / w, and in y / x that of y
            factors = dict(a.factors_of(self.products[x]))
            power = factors.pop(x)
            yield a.product([(a.divide(level, a.product(factors.items())), power)])


def _multiplied_by_data(whole: Node) -> Node | None:
    """The x of a product that is data times x or 1 / x, if it is one."""
    varying = [(x, power) for x, power in a.factors_of(whole) if x.varies] if whole.op == "mul" else []
    return varying[0][0] if len(varying) == 1 < len(whole.args) and abs(varying[0][1]) == 1 else None


def _apart(whole: Node, term: Node) -> tuple[float, Node]:
    """A term's weight in a sum, and the rest of the sum."""
    weight = whole.weights[whole.args.index(term)]
    return weight, a.subtract(whole, a.scale(term, weight))


def _distances(places: list[tuple[Node, Node]]) -> Iterator[Meeting]:
    """Given G and H of the places that parameters share: the differences of those among one H, which are lengths."""
    for (own, partner), (other, its_partner) in combinations(places, 2):
        for sign in (1.0, -1.0):
            if a.scale(its_partner, sign) is partner:
                distance = a.subtract(own, a.scale(other, sign))
                slots = [x for x in walk([distance]) if x.op == "input"]
                solution = _solved(distance, slots[0], TARGET) if len(slots) == 1 else None
                if solution is not None:
                    yield Meeting(slots[0], partner, solution, False, None, False)


def _sides(x: Node, with_data: set[Node], context: _Context) -> Iterator[tuple[Node, Node, bool, Node | None]]:
    """For a node that has arguments with data and without: G, H, whether G is a place, and any yardstick."""
    if x.op == "add":
        offset, terms = a.terms_of(x)
        own = a.combination((term, weight) for term, weight in terms if term not in with_data)
        partner = a.combination(((term, weight) for term, weight in terms if term in with_data), offset)
        yardstick = context.yardstick_of_exponential(x)
        if yardstick.op == "constant":
            yield own, a.negate(partner), True, None
        else:  # the logarithm of an amplitude
            yield a.exp(own), a.exp(partner), False, yardstick
    elif x.op == "mul":
        own = a.product((base, power) for base, power in a.factors_of(x) if base not in with_data)
        partner = a.product((base, power) for base, power in a.factors_of(x) if base in with_data)
        for whole in context.sums[x][:1]:
            weight, rest = _apart(whole, x)
            if rest.op == "constant" and rest.value * weight < 0 and not partner.varies:
                yield a.divide(a.scale(rest, -1 / weight), own), partner, True, None
        yield own, partner, False, context.yardstick(x)
    elif x.op == "pow":
        logarithm, exponent = a.log(x.args[0]), x.args[1]
        yield (logarithm, exponent, False, ONE) if exponent in with_data else (exponent, logarithm, False, ONE)
    elif len(x.args) == 2 and (x.op in _COMPARISONS or x.op == "scalar_op"):
        own, partner = sorted(x.args, key=lambda arg: arg in with_data)
        yield own, partner, x.op in _COMPARISONS, None


def _solved(x: Node, slot: Node, value: Node) -> Node | None:
    """The slot at which `x` has this value, or None if it is not in one place under functions with inverses."""
    if x is slot:
        return value
    inner = [arg for arg in x.args if slot in walk([arg])]
    if len(inner) != 1:
        return None
    (arg,) = inner
    if x.op == "add":
        weight, rest = _apart(x, arg)
        value = a.scale(a.subtract(value, rest), 1 / weight)
    elif x.op == "mul":
        rest = a.product((base, power) for base, power in a.factors_of(x) if base is not arg)
        value = a.product([(a.divide(value, rest), 1 / x.exponents[x.args.index(arg)])])
    elif x.op in _INVERSES:
        value = _INVERSES[x.op](value)
    else:
        return None
    return _solved(arg, slot, value)
