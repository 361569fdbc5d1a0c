"""Writes a row's expression in a few linear predictors, however many parameters those hold. No data is seen here."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ONE, ZERO, Node, input_slot, walk

# The predictors in which a row's value is differentiated: () is the value, (i,) a first derivative, (i, j) a second.
type Key = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Predictor:
    """`node` stands for a sum of `terms`: each an input slot, and a coefficient that depends on the data alone."""

    node: Node
    terms: tuple[tuple[Node, Node], ...]


@dataclass(frozen=True, eq=False)
class Form:
    """A row's `expression` in its `predictors`, and the condition under which it is `valid`.

    `branches` are the conditions that depend on the parameters and are the same in every row.
    """

    expression: Node
    valid: Node
    predictors: tuple[Predictor, ...]
    branches: tuple[Node, ...]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The node of each predictor."""
        return tuple(predictor.node for predictor in self.predictors)

    @cached_property
    def with_every_branch(self) -> "Form":
        """The form for native code, whose one kernel chooses among the branches as it runs."""
        return replace(self, branches=()) if self.branches else self

    @cached_property
    def _partials(self) -> "Partials":
        return Partials(self, self.expression)

    def depends_on(self, key: Key) -> bool:
        """Whether the derivative `key` can be other than zero."""
        return self._partials.of(key) is not ZERO

    def on_branch(self, branches: tuple[bool, ...]) -> list[Node]:
        """The expression and its validity, given the truth of each of the `branches`. Other branches cost nothing."""
        settings = {
            condition: a.TRUE if holds else a.FALSE for condition, holds in zip(self.branches, branches, strict=True)
        }
        return a.substitute([self.expression, self.valid], settings, keep_nan=True)


class Partials:
    """The partial derivatives of one expression in the predictors of a form, with common parts derived once."""

    def __init__(self, form: Form, expression: Node) -> None:
        self._by_predictor = [Derivative(x) for x in form.nodes]
        self._expression = expression

    def of(self, key: Key) -> Node:
        """The derivative in each of the predictors `key` in turn."""
        expression = self._expression
        for predictor in key:
            expression = self._by_predictor[predictor](expression)
        return expression


def as_linear(term: Node) -> tuple[Node, Node] | None:
    """`term` as an input slot and a coefficient of finite data, or None if it is not such a product."""
    varying = [(base, power) for base, power in a.factors_of(term) if base.varies]
    if len(varying) != 1:
        return None
    slot, power = varying[0]
    if slot.op != "input" or power != 1:
        return None
    coefficient = a.divide(term, slot)
    return (slot, coefficient) if coefficient.finite else None


@lru_cache(maxsize=256)
def form_of(expression: Node, valid: Node) -> Form:
    """Find the predictors of an expression: ``a + b * x + u[g]`` is a single one."""
    replacements: dict[Node, Node] = {}
    definitions = {}
    for number, group in enumerate(_inseparable_terms([expression, valid])):
        # A design matrix comes first and keeps a weight of one, so that it is not copied.
        group.sort(key=lambda pair: not (pair[0].op == "input" and pair[0].rows))
        leader, unit = group[0]
        merged = input_slot(("sum", number), rows=True)
        terms = []
        for term, weight in group:
            replacements[term] = merged if term is leader else ZERO
            linear = as_linear(term)
            assert linear is not None
            terms.append((linear[0], a.scale(linear[1], weight / unit)))
        definitions[merged] = tuple(terms)
    roots = _replace_terms([expression, valid], replacements)
    predictors = tuple(Predictor(x, definitions.get(x, ((x, ONE),))) for x in walk(roots) if x.op == "input")
    branches = tuple(filter(_is_branch, walk(roots, stop=_is_branch)))
    return Form(roots[0], roots[1], predictors, branches)


def _is_branch(x: Node) -> bool:
    return x.boolean and x.varies and not x.rows


def _inseparable_terms(roots: list[Node]) -> list[list[tuple[Node, float]]]:
    """Groups of linear terms that only ever appear added together, in the same proportions, with their weights."""
    uses: dict[Node, list[tuple[object, float]]] = defaultdict(list)
    for parent in walk(roots, stop=lambda x: as_linear(x) is not None):
        if as_linear(parent) is not None:
            continue
        for position, arg in enumerate(parent.args):
            if parent.op == "add":
                uses[arg].append((parent, parent.weights[position]))
            else:
                uses[arg].append((object(), 1.0))  # a use that no other term can share
    groups: dict[tuple, list[tuple[Node, float]]] = defaultdict(list)
    for term, places in uses.items():
        if term not in roots and as_linear(term) is not None:
            first_weight = places[0][1]
            proportions = tuple((place, weight / first_weight) for place, weight in places)
            groups[proportions].append((term, first_weight))
    return [group for group in groups.values() if len(group) > 1 and any(term.rows for term, _ in group)]


def _replace_terms(roots: list[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Replace terms where they are added. A slot inside another term, such as ``b * x``, stays."""
    kept = {x: x for x in walk(roots) if as_linear(x) is not None}
    return a.substitute(roots, kept | replacements)
