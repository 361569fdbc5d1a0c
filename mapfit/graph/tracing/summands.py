"""Splits a term that adds up long sums into the rows of those sums.

PyMC gives a whole series one log density, such as c(theta) sum_t f_t + r. Traced, that is one row which reads an
earlier stage f. Here it becomes the rows c(theta) f_t and the remainder r, each of which reads few parameters.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ONE, ZERO, Node, walk
from mapfit.graph.tracing.program import Program, RowStage, inputs_in, pruned, renumbered


class Summand(NamedTuple):
    """The sum of a program's rows times `weights`, which has one for each row, or is None for ones."""

    program: Program
    weights: np.ndarray | None


def summands(program: Program, weights: np.ndarray | None = None) -> list[Summand]:
    """Pieces that add up to the sum of a program's rows times `weights`, in none of which a row adds up a stage.

    A sum stays as it is unless the row is linear in it, with a coefficient that is data or is the same in every row.
    What is left of the rows comes last, with their checks.
    """
    last = program[-1]
    assert isinstance(last, RowStage)
    for slot in inputs_in(last.expression):
        source = last.inputs[slot.slot].source
        if not source or not isinstance(program[source - 1], RowStage):
            continue
        coefficient = slope(last.expression, slot)
        if coefficient is None or (coefficient.varies and coefficient.rows):
            continue
        pieces = summands(*_rows_of_sum(program, weights, slot, coefficient))
        (rest,) = a.substitute([last.expression], {slot: ZERO})
        if rest is not ZERO or last.checks:
            pieces += summands(pruned((*program[:-1], replace(last, expression=rest))), weights)
        return pieces
    return [Summand(program, weights)]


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


def _rows_of_sum(program: Program, weights: np.ndarray | None, slot: Node, coefficient: Node) -> Summand:
    """The stage that `slot` adds up, times the coefficient. The weight of its rows is M'w, for the slot's matrix M."""
    last = program[-1]
    linear = last.inputs[slot.slot]
    summed = program[linear.source - 1]
    assert isinstance(last, RowStage)
    assert isinstance(summed, RowStage)
    row_weights = np.ones(last.size) if weights is None else weights
    if coefficient.rows:
        row_weights = row_weights * evaluate_on_data(coefficient, last.data)
        coefficient = ONE
    if not slot.rows:
        row_weights = row_weights.sum(keepdims=True)
    by_column = row_weights if linear.matrix is None else linear.matrix.T @ row_weights
    counts = np.bincount(linear.columns, by_column, summed.size)

    shared = inputs_in(coefficient)
    moved = {x: renumbered(x, number) for number, x in enumerate(shared, start=len(summed.inputs))}
    (coefficient,) = a.substitute([coefficient], moved)
    inputs = (*summed.inputs, *(last.inputs[x.slot] for x in shared))
    scaled = replace(summed, expression=a.multiply(coefficient, summed.expression), inputs=inputs)
    return Summand(pruned((*program[:-1], scaled)), None if (counts == 1).all() else counts)
