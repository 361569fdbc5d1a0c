"""Splits a term that adds up long sums into the rows of those sums.

PyMC gives a whole series one log density, such as c(theta) sum_t f_t + r. Traced, that is one row which reads an
earlier stage f. Here it becomes the rows c(theta) f_t and the remainder r, each of which reads few parameters.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.collect import collected
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ONE, ZERO, Node, constant, walk
from mapfit.graph.tracing.program import (
    Program,
    RowStage,
    inputs_in,
    is_reached,
    pruned,
    reaching,
    renumbered,
    substituted,
)


class Summand(NamedTuple):
    """The sum of a program's rows times `weights`, which has one for each row, or is None for ones."""

    stages: Program
    weights: np.ndarray | None


def summands(program: Program, weights: np.ndarray | None = None) -> list[Summand]:
    """Pieces that add up to the sum of a program's rows times `weights`, in none of which a row adds up a stage.

    A sum stays as it is unless the row is linear in it, with a coefficient that is data or is the same in every row.
    What is left of the rows comes last, with their checks.
    """
    last = program[-1]
    assert isinstance(last, RowStage)
    whole = Summand(program, weights)
    if len(program) == 1:
        return [whole]
    last = _with_guards_on_data(last)
    program = (*program[:-1], last)
    for slot in inputs_in(last.expression):
        source = last.inputs[slot.slot].source
        if not source or not isinstance(program[source - 1], RowStage):
            continue
        coefficient = slope(last.expression, slot)
        if coefficient is None or (coefficient.varies and coefficient.rows):
            continue
        slopes = {slot: coefficient} if coefficient.varies else _slopes_of_data(last, source)
        pieces = summands(*_rows_of_sums(program, weights, slopes))
        (rest,) = a.substitute([last.expression], dict.fromkeys(slopes, ZERO))
        if rest is not ZERO or last.checks:
            pieces += summands(pruned((*program[:-1], replace(last, expression=rest))), weights)
        return pieces
    return [whole]


def _with_guards_on_data(stage: RowStage) -> RowStage:
    changed = {x: _guarded_by_data(x, stage) for x in walk([stage.expression])}
    changed = {x: plain for x, plain in changed.items() if plain is not x}
    return substituted(stage, changed) if changed else stage


def _guarded_by_data(x: Node, stage: RowStage) -> Node:
    """PyMC's y log p, which is zero if y and p are, as zero wherever y is. It is then plainly linear in log p."""
    if x.op != "switch" or x.args[0].op != "and" or not x.args[0].varies or x.args[1].varies:
        return x
    condition, guard, product = x.args
    rows = a.connect("and", *(part for part in condition.args if not part.varies))
    factor = a.product(pair for pair in a.factors_of(product) if not pair[0].varies)
    differs = a.connect("and", rows, a.connect("or", guard, factor))
    return x if np.any(evaluate_on_data(differs, stage.data)) else a.switch(rows, ZERO, product)


def apart(summand: Summand, marked: np.ndarray) -> list[Summand]:
    """A piece for each input that reads the `marked` parameters, if the row is a sum of functions of one such each.

    Any other row stays whole. What reads none of them comes last, with the checks that read none or several.
    """
    *earlier, last = summand.stages
    assert isinstance(last, RowStage)
    reached = reaching(summand.stages, marked)
    is_marked = [is_reached(x, reached, marked) for x in last.inputs]

    def slots_of(x: Node) -> tuple[Node, ...]:
        return tuple(slot for slot in inputs_in(x) if is_marked[slot.slot])

    if len(slots_of(last.expression)) < 2:
        return [summand]
    last = _with_guards_on_data(last)
    parts: dict[tuple[Node, ...], list[Node]] = {}
    for part in _added_parts(last.expression, slots_of):
        slots = slots_of(part)
        if len(slots) > 1:
            return [summand]
        parts.setdefault(slots, []).append(part)
    parts[()] = parts.pop((), [])
    slots_of_checks = [slots_of(check) for check, _ in last.checks]
    owners = [slots if slots in parts else () for slots in slots_of_checks]
    pieces = []
    for slots, added in parts.items():
        checks = tuple(check for check, owner in zip(last.checks, owners, strict=True) if owner == slots)
        if added or checks:
            stage = replace(last, expression=collected(a.add(*added)), checks=checks, ranges=())
            pieces.append(Summand(pruned((*earlier, stage)), summand.weights))
    return pieces


def _added_parts(x: Node, slots_of: Callable[[Node], tuple[Node, ...]]) -> Iterator[Node]:
    """Expressions that add up to `x`. Products with data, and choices that read no slot, are spread over their sums."""
    varying = [factor for factor in a.factors_of(x) if factor[0].varies]
    if len(slots_of(x)) < 2:
        yield x
    elif x.op == "add":
        yield constant(x.offset)
        for term, weight in a.terms_of(x)[1]:
            yield from (a.scale(part, weight) for part in _added_parts(term, slots_of))
    elif x.op == "mul" and len(varying) == 1 and varying[0][1] == 1:
        data = a.divide(x, varying[0][0])
        yield from (a.multiply(data, part) for part in _added_parts(varying[0][0], slots_of))
    elif x.op == "switch" and not slots_of(x.args[0]):
        condition, chosen, other = x.args
        yield from (a.switch(condition, part, ZERO) for part in _added_parts(chosen, slots_of))
        yield from (a.switch(condition, ZERO, part) for part in _added_parts(other, slots_of))
    else:
        yield x


def slope(expression: Node, slot: Node) -> Node | None:
    """b, if the expression is a + b * slot, where neither a nor b depends on the slot. Otherwise None."""
    if not all(_keeps_linear(expression, slot)):
        return None
    derivative = Derivative(slot)(expression)
    return None if slot in inputs_in(derivative) else derivative


def _keeps_linear(expression: Node, slot: Node) -> Iterator[bool]:
    """For each node that depends on the slot, whether it is arithmetic. A step function has a zero derivative too."""
    dependent = {slot}
    for x in walk([expression]):
        if not dependent.isdisjoint(x.args):
            dependent.add(x)
            yield x.op in ("add", "mul") or (x.op == "switch" and x.args[0] not in dependent)


def _slopes_of_data(stage: RowStage, source: int) -> dict[Node, Node]:
    """The slots that read `source` and are only multiplied by data, each with that factor."""
    slots = [slot for slot in inputs_in(stage.expression) if stage.inputs[slot.slot].source == source]
    slopes = {slot: slope(stage.expression, slot) for slot in slots}
    return {slot: factor for slot, factor in slopes.items() if factor is not None and not factor.varies}


def _rows_of_sums(program: Program, weights: np.ndarray | None, slopes: dict[Node, Node]) -> Summand:
    """The one stage that these slots add up, times their `slopes`, of which only a single one may vary.

    The weight of its rows is the sum of M'w, over the slots' matrices M.
    """
    last = program[-1]
    summed = program[last.inputs[next(iter(slopes)).slot].source - 1]
    assert isinstance(last, RowStage)
    assert isinstance(summed, RowStage)
    counts = np.zeros(summed.size)
    coefficient = ONE
    for slot, factor in slopes.items():
        linear = last.inputs[slot.slot]
        row_weights = np.ones(last.size) if weights is None else weights
        if factor.rows or len(slopes) > 1:
            row_weights = row_weights * evaluate_on_data(factor, last.data)
        else:
            coefficient = factor
        if not slot.rows:
            row_weights = row_weights.sum(keepdims=True)
        by_column = row_weights if linear.matrix is None else linear.matrix.T @ row_weights
        counts += np.bincount(linear.columns, by_column, summed.size)

    shared = inputs_in(coefficient)
    moved = {x: renumbered(x, number) for number, x in enumerate(shared, start=len(summed.inputs))}
    (coefficient,) = a.substitute([coefficient], moved)
    inputs = (*summed.inputs, *(last.inputs[x.slot] for x in shared))
    scaled = replace(summed, expression=a.multiply(coefficient, summed.expression), inputs=inputs)
    return Summand(pruned((*program[:-1], scaled)), None if (counts == 1).all() else counts)
