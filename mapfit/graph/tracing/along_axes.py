"""Tracing rules for Ops along an axis. A short axis is written out within the row, and a long one becomes stages."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk as walk_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import special
from scipy import sparse

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import ZERO, Node, walk
from mapfit.graph.expression.scalar_ops import apply, has_a_derivative, in_order
from mapfit.graph.rewrite import once_per_node
from mapfit.graph.tracing import linear_maps, log_sum, small_matrices
from mapfit.graph.tracing.folding import ELEMENTWISE, blank, reduced_axes
from mapfit.graph.tracing.program import inputs_in
from mapfit.graph.tracing.repeats import LEAST_REPEATS, MANY_ELEMENTS, adds_up_rows
from mapfit.graph.tracing.slots import (
    FEW_TERMS,
    SHORT_AXIS,
    SHORT_SCALAR_AXIS,
    Asking,
    Index,
    Positions,
    take,
)
from mapfit.graph.tracing.underflow import is_a_logarithm, may_underflow

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

# A mixture or a softmax that is written out has a second derivative for each pair of its predictors. Past this many,
# writing that code takes longer than a whole fit in stages.
MOST_PREDICTORS = 36
# Short axes multiply where one lies within another. The derivatives of more nonlinear operations than this take longer
# to write than a whole fit in stages.
MOST_OPERATIONS = 400
# A running product in stages keeps a Jacobian for each. A larger one is an operation of its own, which keeps one.
LARGEST_RUNNING_PRODUCT = 10_000
# A sort that is written out compares every pair of its elements.
LONGEST_SORT = 5
# A shift must be finite, even where all terms are minus infinity.
LARGEST_SHIFT = 1e300


def _along(tracer: "RowTracer", x: Variable, axes: tuple[int, ...], rest: Index) -> Asking[list[Node] | None]:
    """The elements of `x` along `axes`, at `rest` on its other axes, or None if they are too many to write out."""
    kept = iter(rest)
    choices: list[Sequence[int | Positions]] = [
        range(length) if axis in axes else [next(kept)] for axis, length in enumerate(tracer.folder.shapes[x])
    ]
    length = math.prod(map(len, choices))
    if length > _longest_written_out(rest):
        return None
    parts = []
    for index in itertools.product(*choices):
        parts.append((yield x, index))
        if len(parts) == 2 < length and _is_in_rows(rest) and _count_operations(parts, length) > MOST_OPERATIONS:
            return None
    return parts


def _is_in_rows(index: Index) -> bool:
    return any(isinstance(i, Positions) for i in index)


def _longest_written_out(index: Index) -> int:
    return SHORT_AXIS if _is_in_rows(index) else SHORT_SCALAR_AXIS


def _count_operations(first: list[Node], length: int) -> int:
    """Roughly how many nonlinear operations `length` parts add to one, from the `first` two."""
    added = set(walk(first[1:])).difference(walk(first[:1]))
    return (length - 1) * sum(x.op != "add" and not _is_linear(x) for x in added)


def reduction(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a sum, a product, an extreme, or of "all" or "any"."""
    step = x.owner
    op = step.op.scalar_op
    (operand,) = step.inputs
    parts = None
    if x not in tracer.stages.apart:
        if isinstance(op, ps.Add | ps.Mul) and _is_large_inner(tracer, step):
            staged = yield from _inner_in_stages(tracer, step, index)
            if staged is not None:
                return staged
        parts = yield from _along(tracer, operand, reduced_axes(step), index)
        was_too_costly = parts is None and _reduced_length(tracer, step) <= _longest_written_out(index)
        if was_too_costly and isinstance(op, ps.Add | ps.Mul) and _is_positive(tracer, operand):
            return (yield _through_logarithms(tracer, step), index)
    if parts is None or _has_too_many_predictors(tracer, op, parts):
        if isinstance(op, ps.Add) and x not in tracer.stages.apart and may_underflow(tracer, operand):
            return (yield _through_logarithms(tracer, step), index)
        if isinstance(op, ps.Mul) and x.dtype.startswith("float"):
            return (yield _in_stages_of_products(tracer, step), index)
        if isinstance(op, ps.Maximum | ps.Minimum) and has_a_derivative(step.inputs[0]):
            tracer.folder.learn([_first_extreme(step)])
            return (yield _first_extreme(step), index)
        return _long_reduction(tracer, step, index) if isinstance(op, ps.Add | ps.AND | ps.OR) else None
    if isinstance(op, ps.AND | ps.OR):
        return a.connect("and" if isinstance(op, ps.AND) else "or", *parts)
    if isinstance(op, ps.Add | ps.Mul):
        return keeping_domain(a.add if isinstance(op, ps.Add) else a.multiply, *map(a.number, parts))
    result = parts[0]
    for part in parts[1:]:
        result = apply(op, x.dtype, result, part)
    return result


def order_statistic(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a short sort within each row, in comparisons, which show the search where its kinks are."""
    axis = x.owner.op.axis
    rank, rest = index[axis], (*index[:axis], *index[axis + 1 :])
    if not _is_in_rows(rest) or not isinstance(rank, int) or tracer.folder.shapes[x][axis] > LONGEST_SORT:
        return None
    parts = yield from _along(tracer, x.owner.inputs[0], (axis,), rest)
    if parts is None:
        return None
    # Each pass carries the least of what is left to its place.
    for place in range(rank + 1):
        for i in reversed(range(place, len(parts) - 1)):
            parts[i : i + 2] = in_order(*map(a.number, parts[i : i + 2]))
    return parts[rank]


def _is_large_inner(tracer: "RowTracer", step: Apply) -> bool:
    """Whether a short reduction has many terms in all, and lies within another, as a unit's rows do in its nodes."""
    length, size = _reduced_length(tracer, step), tracer.slots.size
    is_large = length > FEW_TERMS or size * length >= MANY_ELEMENTS
    is_once_a_row = math.prod(tracer.folder.shapes[step.out]) <= size
    return tracer.is_inner and is_large and is_once_a_row and 2 < length <= SHORT_AXIS


def _inner_in_stages(tracer: "RowTracer", step: Apply, index: Index) -> Asking[Node | None]:
    """A nonlinear sum as a stage, which is computed once however many read it. Terms that may repeat are one too.

    The logarithm of a sum of positive terms stays whole, since the algebra gives it a form that does not underflow.
    """
    (operand,) = step.inputs
    kept = iter(index)
    first = yield operand, tuple(0 if axis in reduced_axes(step) else next(kept) for axis in range(operand.ndim))
    if not _nonlinear([first]):
        return None
    if isinstance(step.op.scalar_op, ps.Mul):
        is_worth_it = _is_broadcast_to(tracer, operand) and _is_positive(tracer, operand)
        return (yield _through_logarithms(tracer, step), index) if is_worth_it else None
    if first.sign > 0 and any(map(is_a_logarithm, tracer.askers())):
        return None
    if step.out is not tracer.output:
        return tracer.read(tracer.stages.address(step.out), index)
    return _long_reduction(tracer, step, index) if _is_broadcast_to(tracer, operand) else None


def _is_broadcast_to(tracer: "RowTracer", x: Variable) -> bool:
    """Whether the parameters reach `x` only through far smaller tensors, so that equal data make equal elements."""
    folder = tracer.folder

    def operands(y: Variable) -> list[Variable]:
        is_elementwise = y.owner is not None and isinstance(y.owner.op, (*ELEMENTWISE, CheckAndRaise))
        return list(filter(folder.varies, y.owner.inputs)) if is_elementwise else []

    shapes = [folder.shapes[y] for y in walk_graph([x], operands) if not operands(y)]
    return math.prod(np.broadcast_shapes(*shapes)) * LEAST_REPEATS <= math.prod(folder.shapes[x])


def _reduced_length(tracer: "RowTracer", step: Apply) -> int:
    return math.prod(tracer.folder.shapes[step.inputs[0]][axis] for axis in reduced_axes(step))


def _is_positive(tracer: "RowTracer", x: Variable) -> bool:
    """Whether the form and the data of `x` show that all its elements are."""
    expression = tracer.stages.row_stage(x).expression
    cases = expression.args[1:] if expression.op == "switch" else [expression]
    return all(a.without_cancellation(case).sign > 0 for case in cases)


def _through_logarithms(tracer: "RowTracer", step: Apply) -> Variable:
    """A sum or a product of positive terms as an exponential, whose logarithm does not underflow."""
    tracer.folder.learn([_as_exponential(step)])
    return _as_exponential(step)


@once_per_node
def _as_exponential(step: Apply) -> Variable:
    reduction = special.logsumexp if isinstance(step.op.scalar_op, ps.Add) else pt.sum
    return pt.exp(reduction(pt.log(step.inputs[0]), axis=reduced_axes(step)))


def _has_too_many_predictors(tracer: "RowTracer", op: ps.ScalarOp, parts: list[Node]) -> bool:
    """Whether a sum or a product is cheaper in stages. The linear terms of a sum are one predictor between them.

    Predictors that are dense in a few parameters, as the options of a choice are, need no derivative for each pair.
    """
    if len(parts) <= FEW_TERMS or not isinstance(op, ps.Add | ps.Mul):
        return False
    inputs = inputs_in(*(_nonlinear(parts) if isinstance(op, ps.Add) else parts))
    if len(inputs) <= FEW_TERMS:
        return False
    linears = [tracer.slots.inputs[x.slot] for x in inputs]
    if any(x.source or sparse.issparse(x.matrix) for x in linears):
        return True
    return len(np.unique(np.concatenate([x.columns for x in linears]))) > FEW_TERMS


def _with_reduced_axes_last(step: Apply) -> Variable:
    """The input of a reduction, with all that it runs along as one last axis."""
    (x,) = step.inputs
    axes = reduced_axes(step)
    kept = x.ndim - len(axes)
    return pt.moveaxis(x, axes, range(kept, x.ndim)).flatten(kept + 1)


def _in_stages_of_products(tracer: "RowTracer", step: Apply) -> Variable:
    """A long product as that of a few shorter ones, which are a stage. No derivative then divides by a zero."""
    shorter, whole = _products_by_length(step)(_reduced_length(tracer, step))
    tracer.folder.learn([whole])
    tracer.stages.apart.add(shorter)
    return whole


@once_per_node
def _products_by_length(step: Apply) -> Callable[[int], tuple[Variable, Variable]]:
    return cache(partial(_products_of_four, _with_reduced_axes_last(step)))


def _products_of_four(x: Variable, length: int) -> tuple[Variable, Variable]:
    """The products of each four elements along the last axis, and the product of those."""
    padded = pt.concatenate([x, x[..., :1].ones_like()], -1)
    places = np.minimum(np.arange(4 * math.ceil(length / 4)), length)
    shorter = pt.mul(*(padded[..., places[k::4]] for k in range(4)))
    return shorter, shorter.prod(-1)


@once_per_node
def _first_extreme(step: Apply) -> Variable:
    """A maximum or a minimum as the first element that attains it. PyTensor's derivative adds up all that are tied."""
    flat = _with_reduced_axes_last(step)
    position = pt.argmax(flat if isinstance(step.op.scalar_op, ps.Maximum) else -flat, axis=-1, keepdims=True)
    return pt.switch(pt.eq(pt.arange(flat.shape[-1]), position), flat, 0.0).sum(axis=-1)


def _long_reduction(tracer: "RowTracer", step: Apply, index: Index) -> Node:
    """A sum is a linear input that reads an earlier stage. "All" and "any" compare the count of true elements."""
    (operand,) = step.inputs
    axes = reduced_axes(step)
    shared = tracer.computed_once(step.out, index, operand, _reduced_length(tracer, step))
    if shared is not None:
        return shared
    address = tracer.stages.address(operand)
    value = tracer.stages.constant_value(address)
    if value is not None:
        return tracer.slots.column(tracer.folder.run(step, [value])[0], index)
    columns = np.moveaxis(address.columns, axes, range(-len(axes), 0))
    columns = take(columns.reshape(*columns.shape[: -len(axes)], -1), index)
    total = tracer.slots.weighted_sum(address.source, columns, blank(columns.shape[-1:], 1.0))
    if isinstance(step.op.scalar_op, ps.Add):
        return total
    needed = columns.shape[-1] if isinstance(step.op.scalar_op, ps.AND) else 1
    return a.less(ZERO, a.scale(total, 1.0, 0.5 - needed))


@once_per_node
def _opened(step: Apply) -> tuple[Variable, tuple[Variable, Variable]]:
    """LogSumExp, Softmax or LogSoftmax, from log sum exp(x) = m + log sum exp(x - m); and its two reductions.

    Any m near the greatest x prevents overflow. A whole number has no derivative, and so costs nothing in a Hessian.
    """
    (x,) = step.inputs
    axes = reduced_axes(step)
    greatest = pt.floor(pt.clip(x, -LARGEST_SHIFT, LARGEST_SHIFT)).max(axes)
    shift = pt.floor(greatest)
    total = pt.exp(x - pt.expand_dims(shift, axes)).sum(axes)
    result = shift + pt.log(total)
    if not isinstance(step.op, special.LogSumExp):
        result = x - pt.expand_dims(result, axes)
    return pt.exp(result) if isinstance(step.op, special.Softmax) else result, (greatest, total)


def _count_predictors(parts: list[Node]) -> int:
    """Roughly how many predictors these expressions have: one for each that is linear, and the inputs of the rest."""
    nonlinear = _nonlinear(parts)
    linear = [part for part in parts if part.varies and part not in nonlinear]
    return min(len(linear), len(inputs_in(*linear))) + len(inputs_in(*nonlinear))


def _has_many_long_sums(tracer: "RowTracer", parts: list[Node]) -> bool:
    """Whether many of their inputs add up rows of a stage. Each pair of those is a product of whole Jacobians."""
    linears = [tracer.slots.inputs[x.slot] for x in inputs_in(*parts) if x.rows]
    return sum(x.source > 0 and adds_up_rows(x) for x in linears) > log_sum.MOST_LEVELS_IN_A_ROW


def _nonlinear(parts: list[Node]) -> list[Node]:
    return [part for part in parts if not all(_is_linear(term) for term, _ in a.terms_of(part)[1])]


def _is_linear(term: Node) -> bool:
    moving = [(base.op, power) for base, power in a.factors_of(term) if base.varies]
    return moving in ([], [("input", 1)])


def normalised(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node]:
    """LogSumExp, Softmax and LogSoftmax. With many terms, the sum is a stage of its own."""
    step = x.owner
    axes = reduced_axes(step)
    reduces = isinstance(step.op, special.LogSumExp)
    rest = index if reduces else tuple(i for axis, i in enumerate(index) if axis not in axes)
    parts = yield from _along(tracer, step.inputs[0], axes, rest)
    if parts is None or _count_predictors(parts) > MOST_PREDICTORS or _has_many_long_sums(tracer, parts):
        opened, reductions = _opened(step)
        tracer.folder.learn([opened])
        tracer.stages.apart.update(reductions)
        result = yield opened, index
        if isinstance(step.op, special.Softmax):
            tracer.ranges.append((result, 0.0, 1.0))
        elif not reduces:
            tracer.ranges.append((result, -math.inf, 0.0))
        return result
    if reduces:
        return keeping_domain(a.logsumexp, *parts)

    def share(own: Node, *terms: Node) -> Node:
        logarithm = a.subtract(own, a.logsumexp(*terms))
        return a.exp(logarithm) if isinstance(step.op, special.Softmax) else logarithm

    return keeping_domain(share, (yield step.inputs[0], index), *parts)


def cumulative(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a running sum or product."""
    written_out = yield from small_matrices.cumulative(tracer, x, index)
    step = x.owner
    if written_out is not None or step.op.mode == "add":
        return written_out or linear_maps.running_total(tracer, x, index)
    shape = tracer.folder.shapes[x]
    if math.prod(shape) > LARGEST_RUNNING_PRODUCT:
        return None
    products = _running_products_by_length(step)(shape[step.op.axis])
    tracer.folder.learn(products)
    tracer.stages.apart.update(products[1:])
    return (yield products[-1], index)


@once_per_node
def _running_products_by_length(step: Apply) -> Callable[[int], list[Variable]]:
    """Every element that is asked for must meet the same graph, or each would add stages of its own."""
    return cache(partial(_running_products, step.inputs[0], step.op.axis))


def _running_products(x: Variable, axis: int, length: int) -> list[Variable]:
    """`x`, and the products of its last 4, 16, 64, ... elements along an axis, until that is all `length` of them.

    Each is a product of four shifts of the one before (Hillis and Steele 1986), so no derivative divides by a zero.
    """
    products = [x]
    span = 1
    while span < length:
        padded = pt.concatenate([pt.take(products[-1], [0], axis).ones_like(), products[-1]], axis)
        shifts = [np.maximum(np.arange(1, length + 1) - k * span, 0) for k in range(4)]
        products.append(pt.mul(*(pt.take(padded, shift, axis) for shift in shifts)))
        span *= 4
    return products
