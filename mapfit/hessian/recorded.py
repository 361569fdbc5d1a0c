"""Values and gradients of a `Function` at a `Vector`, so that a sampler's density can be recorded as machine code.

The kernels and the design matrices are those of `Rows`. A recording cannot choose among kernels, so it takes the one
that has every branch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from operator import add
from typing import Any

import numpy as np
from pytensor.tensor.math import Argmax, Max
from scipy import sparse

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.backends.recording import Vector, times
from mapfit.graph.backends.routines import Routine, compiled, in_python
from mapfit.graph.expression.node import data_slot
from mapfit.graph.tracing.folding import reduced_axes
from mapfit.hessian.design import Part
from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Kernel, Request, compile_kernel
from mapfit.hessian.predictors import Form
from mapfit.hessian.recurrence import Recurrence
from mapfit.hessian.rows import Rows
from mapfit.hessian.summation import Summation
from mapfit.hessian.tape import Tape
from mapfit.hessian.tensor_op import TensorOp

# The arrays of more rows than this leave the processor's caches. NumPy takes them in blocks, and on all cores.
MOST_ROWS = 250_000
# A table's maxima take a call for each row or for each column. Recording more calls than this is too slow.
MOST_MAXIMA = 200

# From the gradient in a function's elements to that in its argument.
type Pullback = Callable[[Any], Any]


def linearised(function: Function, x: Any) -> tuple[Any, Pullback]:
    """The elements at an array or a `Vector`, and their pullback."""
    if not isinstance(x, Vector):
        return function.values(x), lambda weights: function.total(x, 1, weights=weights).gradient
    tape = _forward((*function.earlier, function.last), x, False)

    def pullback(weights: Any) -> Any:
        return _backward(replace(tape, adjoints={len(tape.stages): weights}))

    return tape.values[-1], pullback


def native_total(terms: Sequence[tuple[Function, np.ndarray | None]], near: np.ndarray) -> Routine:
    """The sum of some functions' elements times their weights, and its gradient. It is minus infinity if not valid.

    A function that has no native form is called back. The point `near` tells which need zero times infinity to be zero.
    At another point where that matters, NumPy takes over.
    """
    shapes = [(), near.shape]

    def in_numpy(terms: Sequence[tuple[Function, np.ndarray | None]], theta: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, np.zeros(len(theta))
        for function, weights in terms:
            total = function.total(theta, 1, None, weights)
            value, gradient = value + total.value, gradient + total.gradient
        return -math.inf if math.isnan(value) else value, gradient

    def recorded(theta: Any) -> tuple[Any, Any]:
        values: list[Any] = []
        gradient = np.zeros(len(near), like=theta)
        others = []
        for function, weights in terms:
            try:
                value, gradient = _total(function, weights, theta, gradient.copy(), _needs_zeros_kept(function, near))
                values.append(value)
            except NotImplementedError:
                others.append((function, weights))
        if not values:
            raise NotImplementedError
        if others:
            value, rest = in_python(lambda theta: in_numpy(others, theta), len(near), shapes)(theta)
            values.append(value)
            gradient += rest
        total = reduce(add, values)
        outside = reduce(np.logical_or, [value == -math.inf for value in values])
        return np.where(outside, -math.inf, np.where(np.isfinite(gradient.sum()), total, math.nan)), gradient

    return compiled(recorded, len(near), shapes, lambda theta: in_numpy(terms, theta))


def _needs_zeros_kept(function: Function, theta: np.ndarray) -> bool:
    """Whether some element or derivative is NaN without that rule, as at a dose of zero."""
    tape = function.tape(theta)
    stages = [stage for stage in (*function.earlier, function.last) if isinstance(stage, Rows)]
    return not all(np.isfinite(x).all() for stage in stages for x in stage.per_row(tape, 1).values())


def _total(
    function: Function, weights: np.ndarray | None, theta: Vector, gradient: Any, keep_zeros: bool
) -> tuple[Any, Any]:
    """The weighted sum of the elements, and `gradient` with that of the sum added."""
    rows = function.last
    tape = _forward(function.earlier, theta, keep_zeros)
    tape.adjoints[0] = gradient
    data = (*rows.stage.data, np.ones(rows.size) if weights is None else weights)
    # A product that keeps zeros must not be split between the two sides of a dot product.
    summation = Summation(
        data_slot(len(data) - 1, finite=True), float(data[-1].sum()), keep_zeros or weights is not None
    )
    kernel = _kernel(rows, Request(_with_every_branch(rows.form), 1, "sums", summation), tape)
    valid, *outputs = kernel.function(*_predictors(rows, tape), *(evaluate_on_data(x, data) for x in kernel.columns))
    for position, i in kernel.first:
        _pull_back(rows.parts[i], outputs[position], tape)
    return np.where(valid, outputs[0], -math.inf), _backward(tape)


def _forward(stages: Sequence[Any], theta: Any, keep_zeros: bool) -> Tape:
    tape = Tape(tuple(stages), [theta], None, keep_zeros)
    for stage in stages:
        if isinstance(stage, Recurrence):
            tape.values.append(stage.values(tape))
            continue
        if isinstance(stage, TensorOp):
            tape.values.append(_extremes(stage, tape))
            continue
        if not isinstance(stage, Rows):
            raise NotImplementedError
        kernel = _kernel(stage, Request(_with_every_branch(stage.form), 1), tape)
        outputs = kernel.function(*_predictors(stage, tape), *map(stage.column, kernel.columns))
        tape.saved[stage] = [(i, outputs[position]) for position, i in kernel.first]
        tape.values.append(_in_every_row(outputs[0], stage.size, theta))
    return tape


def _extremes(stage: TensorOp, tape: Tape) -> Any:
    """The stage of a `Max` or an `Argmax` that has no derivative, as the shift within a long softmax is."""
    step = stage.stage.step
    if not (stage.is_constant and isinstance(step.op, Max | Argmax)):
        raise NotImplementedError
    (address,), axes = stage.stage.inputs, reduced_axes(step)
    places = np.arange(address.columns.size).reshape(address.columns.shape)
    places = np.moveaxis(places, axes, range(-len(axes), 0)).reshape(stage.size, -1)
    if min(places.shape) > MOST_MAXIMA:
        raise NotImplementedError

    def greatest(x: Any) -> Any:
        if len(places) <= places.shape[1]:
            return np.hstack([x[row].max() for row in places])
        return reduce(np.maximum, (x[column] for column in places.T))

    values = tape.values[address.source][address.columns.ravel()]
    if isinstance(step.op, Max):
        return greatest(values)
    row_of, position = np.divmod(np.argsort(places, axis=None), places.shape[1])
    return -greatest(np.where(values == greatest(values)[row_of], -1.0 * position, -math.inf))


def _backward(tape: Tape) -> Any:
    for source, stage in reversed(list(enumerate(tape.stages, start=1))):
        if source not in tape.adjoints:
            continue
        weights = tape.adjoints[source]
        if not isinstance(stage, Rows):
            stage.accumulate(tape, weights, 1)
            continue
        for i, derivative in tape.saved[stage]:
            # A row that nothing reads may have no derivative.
            weighted = np.where(weights == 0, 0.0, weights * derivative)
            _pull_back(stage.parts[i], weighted.sum() if stage.parts[i][0].shared else weighted, tape)
    return tape.adjoint(0)


def _kernel(rows: Rows, request: Request, tape: Tape) -> Kernel:
    if rows.size > MOST_ROWS:
        raise NotImplementedError
    return compile_kernel(request, (), tape.keep_zeros, rows.backend)


@lru_cache(maxsize=256)
def _with_every_branch(form: Form) -> Form:
    return replace(form, branches=())


def _matrix(part: Part, tape: Tape) -> Any:
    """A sparse product passes over zeros, which then absorb what is not finite."""
    return sparse.coo_array(part.matrix) if tape.keep_zeros else part.matrix


def _predictors(rows: Rows, tape: Tape) -> list[Any]:
    def value(part: Part) -> Any:
        read = tape.values[part.source][part.columns]
        product = read if part.matrix is None else times(_matrix(part, tape), read)
        return product[0] if part.shared else product

    return [reduce(add, map(value, parts)) for parts in rows.parts]


def _pull_back(parts: Sequence[Part], derivative: Any, tape: Tape) -> None:
    """Add X'g to the adjoints, where g is by row, or is the total for a predictor that the rows share."""
    for part in parts:
        gradient = derivative
        if part.matrix is not None:
            gradient = times(_matrix(part, tape).T, _in_every_row(derivative, part.matrix.shape[0], tape.values[0]))
        np.add.at(tape.adjoint(part.source), part.columns, gradient)


def _in_every_row(x: Any, size: int, like: Any) -> Any:
    if isinstance(x, Vector) and x.shape == (size,):
        return x
    result = np.empty(size, like=like)
    result[:] = x
    return result
