"""A sum over rows and its gradient, for a sampler, which asks for little else many thousands of times.

The sum is pushed inwards, past whatever the rows share, and ends in dot products. That saves most of
the passes over the rows. It gives up a digit or two to cancellation, which an estimate could not afford.
"""

import math
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np

from mapfit.graph.backends.numpy import evaluate_on_data, generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import MINUS_INFINITY, ONE, ZERO, Node, data_slot, node, walk
from mapfit.hessian.density import JointDensity
from mapfit.hessian.design import Part, scatter
from mapfit.hessian.kernels import specialised
from mapfit.hessian.rows import Rows


def _without_walls(x: Node, conditions: list[Node]) -> Node:
    """`x` where it is finite. What makes it so joins the `conditions`."""
    if x.op == "add":
        offset, terms = a.terms_of(x)
        return a.combination(((_without_walls(t, conditions) if w > 0 else t, w) for t, w in terms), offset)
    if x.op == "switch" and MINUS_INFINITY in x.args[1:]:
        holds = x.args[2] is MINUS_INFINITY
        conditions.append(x.args[0] if holds else a.invert(x.args[0]))
        return _without_walls(x.args[1 if holds else 2], conditions)
    return x


def _total(x: Node, count: float, weights: Node, weighted: bool) -> Node:
    offset, terms = a.terms_of(x)
    totals = []
    for term, factor in terms:
        shared, rows = ([pair for pair in a.factors_of(term) if pair[0].rows == kind] for kind in (False, True))
        if not rows:
            totals.append((term, factor * count))
            continue
        first, power = max(rows, key=lambda pair: pair[1])
        left = weights if weighted or power < 1 or rows == [(first, 1)] else first
        right = a.product(rows if left is weights else [*rows, (first, -1.0)])
        totals.append((a.product([*shared, (node("dot", (left, right)), 1.0)]), factor))
    return a.combination(totals, offset * count)


def _reader(parts: tuple[Part, ...]) -> Callable[[np.ndarray], Any]:
    """A predictor as a function of the parameters."""
    first, *others = (itemgetter(part.first) if part.matrix is None else part.times for part in parts)
    return (lambda theta: sum([read(theta) for read in others], first(theta))) if others else first


def _total_with_gradient(stage: Rows, weights: np.ndarray | None) -> Callable[[np.ndarray, np.ndarray], float]:
    """A function of the parameters that adds the gradient to its second argument, and returns the value."""
    form, count = stage.form, stage.size if weights is None else float(weights.sum())
    data = (*stage.stage.data, np.ones(stage.size) if weights is None else weights)
    weight, nodes = data_slot(len(data) - 1, finite=True), tuple(predictor.node for predictor in form.predictors)

    readers, guards_at = list(map(_reader, stage.parts)), generate(nodes, form.branches)

    @cache
    def code(branches: tuple[bool, ...]) -> tuple[Callable, list, list]:
        expression, *conditions = specialised(form, branches)
        expression = _without_walls(expression, conditions)
        valid = a.connect("and", *conditions)
        outputs = [
            node("all", (valid,)) if valid.rows else valid,
            _total(expression, count, weight, weights is not None),
        ]
        targets: list[Part] = []
        for x, parts in zip(nodes, stage.parts, strict=True):
            if (slope := Derivative(x)(expression)) is not ZERO:
                if x.rows:
                    slope = a.multiply(slope, ONE if weights is None and slope.rows else weight)
                outputs += [slope if x.rows else _total(slope, count, weight, weights is not None)] * len(parts)
                targets += parts
        fixed = tuple(x for x in walk(outputs, stop=lambda x: not x.varies) if not x.varies and x.op != "constant")
        return generate((*nodes, *fixed), tuple(outputs)), [evaluate_on_data(x, data) for x in fixed], targets

    def evaluate(theta: np.ndarray, gradient: np.ndarray) -> float:
        inputs = [read(theta) for read in readers]
        function, fixed, targets = code(guards_at(*inputs))
        valid, value, *slopes = function(*inputs, *fixed)
        if not valid:
            return -np.inf
        for part, slope in zip(targets, slopes, strict=True):
            if part.matrix is None:
                gradient[part.first] += slope
            else:
                scatter(gradient, part, slope * part.matrix[0] if part.shared else part.backward(slope))
        return value

    return evaluate


def first_order(density: JointDensity) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """`Density.evaluate` at order 1, for thousands of calls: the terms of one stage share a gradient and one check."""
    staged = [x for x in density.terms if x.function.earlier or len(x.function.last.blocks) > 1]
    simple = [_total_with_gradient(x.function.last, x.weights) for x in density.terms if x not in staged]

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, np.zeros(len(theta))
        for add_to in simple:
            value += add_to(theta, gradient)
        for term in staged:
            part = term.function.total(theta, 1, None, term.weights)
            value += part.value
            gradient += part.gradient
        if value == -math.inf or math.isfinite(value + gradient.dot(gradient)):
            return value, gradient
        return density.evaluate(theta, 1)[:2]

    return evaluate
