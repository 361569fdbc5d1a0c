"""Where a parameter first meets the data in a row's expression, and which of its values matter there. No data is seen.

At a meeting, a part G of the parameters alone is combined with a partner H that holds data. The row changes its
character only where the two are in balance, whatever the units and however G is written:

    G + H,  G < H     where G = -H, or G = H:  G is a place, like the c of ``log(x) - log(c)`` or ``w**2 - c**2``
    G * H             where that is as large as what it is added to, or about 1 inside a function such as exp
    mod(H, G)         where G is a distance among the values of H

Solving G for the parameter turns the values of H into values of the parameter.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, Node, input_slot, walk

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

    @cached_property
    def is_exclusive(self) -> bool:
        """Whether G holds no other parameter, so that it sizes this one whatever they are."""
        return all(x is TARGET for x in walk([self.solution]) if x.op == "input")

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
    for x in nodes:
        partners = [arg for arg in x.args if arg in with_data]
        alone = [reads[arg] for arg in x.args if arg not in with_data]
        met = frozenset().union(*(reads[arg] for arg in partners))
        for slot in sorted(frozenset().union(*alone) if partners else (), key=lambda slot: slot.slot):
            if slot in met and x.op != "mul":
                continue
            for own, partner, is_place, yardstick in _sides(x, with_data, context):
                solution = _solved(own, slot, TARGET)
                if solution is not None:
                    found.append(Meeting(slot, partner, solution, is_place, yardstick, slot in met))
    sized = {x.slot for x in found if x.is_exclusive and not x.is_outer}
    outer = [x for x in found if x.is_outer and x.is_exclusive and x.is_amplitude and x.slot not in sized]
    sized.update(x.slot for x in outer)
    return tuple(x for x in found if x in outer or (not x.is_outer and (x.is_exclusive or x.slot not in sized)))


class _Context:
    """What becomes of each node: the `numbers` must be pure numbers, as a log density is, and `sums` hold the terms."""

    def __init__(self, nodes: list[Node]) -> None:
        self.numbers = {nodes[-1]}
        self.sums: dict[Node, Node] = {}
        self.exponentials = {x.args[0]: x for x in nodes if x.op == "exp"}
        self.logarithms = {x.args[0]: x for x in nodes if x.op == "log"}
        for x in reversed(nodes):
            if x.op == "add":
                self.sums.update(dict.fromkeys(x.args, x))
            elif x.op not in _WITH_UNITS and (x.op not in _KEEPING_UNITS or x in self.numbers):
                self.numbers.update(x.args)

    def yardstick(self, x: Node) -> Node:
        """The size at which a node matters: that of the rest of its sum, or of the data in that if it has any."""
        if x in self.logarithms:  # in log(x) - log(y), the size of x is that of y
            level = self.yardstick(self.logarithms[x])
            if level.rows and not level.varies:
                return a.exp(a.negate(level))
        if x in self.numbers or x not in self.sums:
            return ONE
        offset, terms = a.terms_of(self.sums[x])
        others = dict(terms)
        weight = others.pop(x)
        if self.sums[x] in self.numbers or not (others or offset):
            return a.scale(ONE, 1 / weight)
        known = {term: weight for term, weight in others.items() if not term.varies}
        return a.scale(a.combination((known if known or offset else others).items(), offset), 1 / weight)


def _sides(x: Node, with_data: set[Node], context: _Context) -> Iterator[tuple[Node, Node, bool, Node | None]]:
    """For a node that has arguments with data and without: G, H, whether G is a place, and any yardstick."""
    if x.op == "add":
        offset, terms = a.terms_of(x)
        own = a.combination((term, weight) for term, weight in terms if term not in with_data)
        partner = a.combination(((term, weight) for term, weight in terms if term in with_data), offset)
        yardstick = context.yardstick(context.exponentials[x]) if x in context.exponentials else ONE
        if yardstick.op == "constant":
            yield own, a.negate(partner), True, None
        else:  # the logarithm of an amplitude
            yield a.exp(own), a.exp(partner), False, yardstick
    elif x.op == "mul":
        own = a.product((base, power) for base, power in a.factors_of(x) if base not in with_data)
        partner = a.product((base, power) for base, power in a.factors_of(x) if base in with_data)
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
        weight = x.weights[x.args.index(arg)]
        value = a.scale(a.subtract(value, a.subtract(x, a.scale(arg, weight))), 1 / weight)
    elif x.op == "mul":
        rest = a.product((base, power) for base, power in a.factors_of(x) if base is not arg)
        value = a.product([(a.divide(value, rest), 1 / x.exponents[x.args.index(arg)])])
    elif x.op in _INVERSES:
        value = _INVERSES[x.op](value)
    else:
        return None
    return _solved(arg, slot, value)
