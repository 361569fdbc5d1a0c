"""Values and gradients of a `Function` at a `Vector`, so that a pass that is often repeated can be recorded.

The kernels and the design matrices are those of `Rows`. A recording cannot choose among kernels, so it takes the one
that has every branch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from pytensor.tensor.math import Argmax, Max
from scipy import sparse

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.backends.recording import DENSE_PER_ENTRY, Vector, times
from mapfit.graph.backends.routines import Routine, compiled, in_python
from mapfit.graph.expression.node import data_slot
from mapfit.graph.tracing.folding import reduced_axes
from mapfit.hessian.design import Part
from mapfit.hessian.factors import CholeskyStage
from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Kernel, Request, compile_kernel
from mapfit.hessian.predictors import Key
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


def per_row(function: Function, x: Any, keys: tuple[Key, ...]) -> dict[Key, Any]:
    """`Function.per_row`, at an array or a `Vector`. A recording keeps zeros if the last such pass had to."""
    if not isinstance(x, Vector):
        return function.per_row(x, keys)
    tape = _forward(function.earlier, x, function.kept_zeros.get(("rows", keys), False))
    outputs = _outputs(function.last, tape, keys, "rows")
    return {key: _in_every_row(output, function.size, x) for key, output in outputs.items()}


def contracted_gradient(function: Function, x: Any, factors: Mapping[Key, Any], weights: np.ndarray | None) -> Any:
    """`Function.contracted_gradient`, at an array or a `Vector`."""
    if not isinstance(x, Vector):
        return function.contracted_gradient(x, factors, weights)
    rows, keys = function.last, tuple(factors)
    tape = _forward(function.earlier, x, function.kept_zeros.get(("contracted", keys), False))
    for (i,), output in _outputs(rows, tape, keys, "contracted", list(factors.values())).items():
        _pull_back_rows(rows, i, output if weights is None else output * weights, tape)
    return _backward(tape)


def hessian_product(function: Function, x: Any, direction: Any, weights: np.ndarray | None) -> Any:
    """At a `Vector`, the Hessian of the weighted sum times a direction: the change of the reverse pass along it."""
    stages: list[Any] = [*function.earlier, function.last]
    if not all(isinstance(stage, Rows) for stage in stages):
        raise NotImplementedError
    tape, change = (Tape(tuple(stages), [start], None, False) for start in (x, direction))
    for rows in stages:
        tangents = _predictors(rows, change)
        outputs = tape.saved[rows] = _outputs(rows, tape, 1, "directional", tangents)
        tape.values.append(_in_every_row(outputs[()], rows.size, x))
        moves = (output * tangents[key[0]] for key, output in outputs.items() if len(key) == 1)
        change.values.append(_in_every_row(reduce(add, moves, 0.0), rows.size, x))
    tape.adjoints[len(stages)] = np.ones(function.size) if weights is None else weights
    for source, rows in reversed(list(enumerate(stages, start=1))):
        outputs, adjoint = tape.saved[rows], tape.adjoint(source)
        for (i,) in (key for key in outputs if len(key) == 1):
            _pull_back_rows(rows, i, adjoint * outputs[i,], tape)
            _pull_back_rows(rows, i, change.adjoint(source) * outputs[i,] + adjoint * outputs.get((i, i), 0.0), change)
    return change.adjoint(0)


def numbers_read(function: Function) -> int:
    """About how many numbers a pass reads: each stage's elements, and the entries of its designs."""
    stages = [*function.earlier, function.last]
    parts = [part for rows in stages if isinstance(rows, Rows) for parts in rows.parts for part in parts]
    entries = sum(x.matrix.nnz if x.is_sparse else np.size(x.matrix) // DENSE_PER_ENTRY for x in parts)
    return sum(stage.size for stage in stages) + entries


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
    kernel = _kernel(rows, Request(rows.form.with_every_branch, 1, "sums", summation), tape)
    valid, *outputs = kernel.function(*_predictors(rows, tape), *(evaluate_on_data(x, data) for x in kernel.columns))
    for position, i in kernel.first:
        _pull_back(rows.parts[i], outputs[position], tape)
    return np.where(valid, outputs[0], -math.inf), _backward(tape)


def _forward(stages: Sequence[Any], theta: Any, keep_zeros: bool) -> Tape:
    tape = Tape(tuple(stages), [theta], None, keep_zeros)
    for stage in stages:
        tape.values.append(_values(stage, tape))
    return tape


def _values(stage: Any, tape: Tape) -> Any:
    """A stage's outputs. What its reverse pass needs stays on the tape."""
    if isinstance(stage, Recurrence):
        return stage.values(tape)
    if isinstance(stage, CholeskyStage):
        return stage.recorded_values(tape)
    if isinstance(stage, TensorOp):
        return _extremes(stage, tape)
    if not isinstance(stage, Rows):
        raise NotImplementedError
    outputs = _outputs(stage, tape, 1, "rows")
    tape.saved[stage] = [(key[0], output) for key, output in outputs.items() if key]
    return _in_every_row(outputs[()], stage.size, tape.values[0])


def _outputs(
    rows: Rows, tape: Tape, derivatives: int | tuple[Key, ...], output: Any, weights: Sequence[Any] = ()
) -> dict[Key, Any]:
    """What the kernel of a `Request` gives, by key, for any `weights` or tangents that it takes."""
    kernel = _kernel(rows, Request(rows.form.with_every_branch, derivatives, output), tape)
    outputs = kernel.function(*_predictors(rows, tape), *weights, *map(rows.column, kernel.columns))
    return dict(zip(kernel.keys, outputs, strict=True))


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
        if isinstance(stage, CholeskyStage):
            stage.record_adjoint(tape, weights)
            continue
        if not isinstance(stage, Rows):
            stage.accumulate(tape, weights, 1)
            continue
        for i, derivative in tape.saved[stage]:
            # A row that nothing reads may have no derivative.
            _pull_back_rows(stage, i, np.where(weights == 0, 0.0, weights * derivative), tape)
    return tape.adjoint(0)


def _kernel(rows: Rows, request: Request, tape: Tape) -> Kernel:
    if rows.size > MOST_ROWS:
        raise NotImplementedError
    return compile_kernel(request, (), tape.keep_zeros, rows.backend)


def _matrix(part: Part, tape: Tape) -> Any:
    """A sparse product passes over zeros, which then absorb what is not finite."""
    return sparse.coo_array(part.matrix) if tape.keep_zeros else part.matrix


def _predictors(rows: Rows, tape: Tape) -> list[Any]:
    def value(part: Part) -> Any:
        read = tape.values[part.source][part.columns]
        product = read if part.matrix is None else times(_matrix(part, tape), read)
        return product[0] if part.shared else product

    return [reduce(add, map(value, parts)) for parts in rows.parts]


def _pull_back_rows(rows: Rows, i: int, derivative: Any, tape: Tape) -> None:
    """`_pull_back`, from the derivative in predictor i of each row."""
    by_row = _in_every_row(derivative, rows.size, tape.values[0])
    _pull_back(rows.parts[i], by_row.sum() if rows.parts[i][0].shared else by_row, tape)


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
