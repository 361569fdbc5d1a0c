"""From a row's expression to code for its derivatives in a few predictors. No data is seen here."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative, is_differenced
from mapfit.graph.expression.node import NAN, ONE, ZERO, Node, input_slot, walk


@dataclass(frozen=True, eq=False)
class Predictor:
    """A sum of input slots, each times a coefficient that depends on the data alone."""

    node: Node
    terms: tuple[tuple[Node, Node], ...]


@dataclass(frozen=True, eq=False)
class Form:
    """A row's expression in its predictors. `branches` are the conditions that all rows share."""

    expression: Node
    valid: Node
    predictors: tuple[Predictor, ...]
    branches: tuple[Node, ...]
    evaluate_branches: Callable


@dataclass(frozen=True, eq=False)
class Kernel:
    """Maps the predictors and `columns` to the value, then the derivatives that are not always zero."""

    function: Callable
    columns: tuple[Node, ...]
    first: tuple[int, ...]
    second: tuple[tuple[int, int], ...]
    differenced: bool


def as_linear(term: Node) -> tuple[Node, Node] | None:
    """`term` as an input slot times finite data."""
    moving = [(base, power) for base, power in a.factors_of(term) if base.varies]
    if len(moving) != 1 or moving[0][0].op != "input" or moving[0][1] != 1:
        return None
    coefficient = a.divide(term, moving[0][0])
    return (moving[0][0], coefficient) if coefficient.finite else None


def _inseparable_terms(roots: list[Node]) -> list[list[tuple[Node, float]]]:
    """Groups of linear terms that only ever appear added together, in the same proportions."""
    uses: dict[Node, list[tuple[object, float]]] = defaultdict(list)
    for parent in walk(roots, stop=lambda x: as_linear(x) is not None):
        if as_linear(parent) is None:
            for position, arg in enumerate(parent.args):
                summed = parent.op == "add"
                uses[arg].append((parent, parent.payload[1][position]) if summed else (object(), 1.0))
    groups: dict[tuple, list[tuple[Node, float]]] = defaultdict(list)
    for term, places in uses.items():
        if term not in roots and as_linear(term) is not None:
            weight = places[0][1]
            groups[tuple((place, w / weight) for place, w in places)].append((term, weight))
    return [group for group in groups.values() if len(group) > 1 and any(term.rows for term, _ in group)]


@lru_cache(maxsize=256)
def form(expression: Node, valid: Node) -> Form:
    """Find the predictors: ``a + b * x + u[g]`` is one, however many parameters it has."""
    replacements, definitions = {}, {}
    for number, group in enumerate(_inseparable_terms([expression, valid])):
        # A design matrix keeps a weight of one, so that it is not copied.
        group.sort(key=lambda pair: not (pair[0].op == "input" and pair[0].rows))
        merged, unit = input_slot(("sum", number), rows=True), group[0][1]
        replacements.update({term: ZERO for term, _ in group} | {group[0][0]: merged})
        linear = [(pair, weight / unit) for term, weight in group if (pair := as_linear(term))]
        definitions[merged] = tuple((slot, a.scale(data, weight)) for (slot, data), weight in linear)
    expression, valid = _replace_terms([expression, valid], replacements)
    nodes = list(walk([expression, valid]))
    predictors = tuple(Predictor(x, definitions.get(x, ((x, ONE),))) for x in nodes if x.op == "input")

    def is_guard(x: Node) -> bool:
        return x.boolean and x.varies and not x.rows

    branches = tuple(filter(is_guard, walk([expression, valid], stop=is_guard)))
    shared = tuple(p.node for p in predictors if not p.node.rows)
    return Form(expression, valid, predictors, branches, generate(shared, branches))


def _replace_terms(roots: list[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Replace terms where they are added. A slot inside another term, such as ``b * x``, stays."""
    kept = {x: x for x in walk(roots) if as_linear(x) is not None}
    return a.substitute(roots, kept | replacements)


def specialised(form: Form, branches: tuple[bool, ...]) -> list[Node]:
    """The expression and its validity for one setting of the guards, so that a branch no row takes costs nothing."""
    settings = {guard: a.TRUE if holds else a.FALSE for guard, holds in zip(form.branches, branches, strict=True)}
    return a.substitute([form.expression, form.valid], settings)


def data_columns(outputs: Sequence[Node], given: Sequence[Node] = ()) -> tuple[Node, ...]:
    """The largest parts that depend on the stage's data alone. Each is computed once, ahead of any pass."""
    moving = set(given)
    for x in walk(outputs):
        if x.varies or not moving.isdisjoint(x.args):
            moving.add(x)
    return tuple(x for x in walk(outputs, stop=lambda x: x not in moving) if x.rows and x not in moving)


@lru_cache(maxsize=512)
def kernel(form: Form, order: int, branches: tuple[bool, ...], keep_zeros: bool) -> Kernel:
    expression, valid = specialised(form, branches)
    nodes = tuple(predictor.node for predictor in form.predictors)
    by = [Derivative(x) for x in nodes]
    first = {i: d for i in range(len(nodes) if order else 0) if (d := by[i](expression)) is not ZERO}
    pairs = [(i, j) for i in first for j in first if j >= i] if order > 1 else []
    second = {(i, j): d for i, j in pairs if (d := by[j](first[i])) is not ZERO}
    outputs = (a.switch(valid, expression, NAN), *first.values(), *second.values())
    columns = data_columns(outputs)
    function = generate((*nodes, *columns), outputs, expression if keep_zeros else None)
    return Kernel(function, columns, tuple(first), tuple(second), is_differenced(outputs))
