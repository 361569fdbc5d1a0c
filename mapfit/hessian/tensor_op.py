"""A stage without rows: one operation, differentiated by PyTensor, or by differences where that fails."""

import itertools
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.gradient import grad
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.tensor import TensorType, dvector

from mapfit.errors import ModelError
from mapfit.graph.backends.tensor_ops import as_function, implementation
from mapfit.graph.expression.node import Sign
from mapfit.graph.expression.scalar_ops import has_a_derivative
from mapfit.graph.tracing.black_box import BlackBox
from mapfit.graph.tracing.program import Address, OpStage, Program, RowStage, input_shape
from mapfit.graph.tracing.slots import Slots
from mapfit.hessian.tape import Tape
from mapfit.numerics import differences


@dataclass(frozen=True)
class _Rules:
    """The products with the Jacobian J of an operation f, and with its Hessian. None where PyTensor has no rule."""

    vjp: Callable | None = None  # (inputs, cotangents w) -> J'w
    jvp: Callable | None = None  # (inputs, any cotangents, tangents v) -> J v
    hvp: Callable | None = None  # (inputs, cotangents w, tangents v) -> the Hessian of w'f, times v


_known: WeakKeyDictionary[Apply, tuple[tuple, _Rules]] = WeakKeyDictionary()
_lock = threading.Lock()


def _is_real(x: Any) -> bool:
    return getattr(x.type, "dtype", "").startswith("float")


def _flattened(function: Callable) -> Callable[..., np.ndarray]:
    """A function's outputs as one vector, which is NaN outside its domain, as at a singular matrix."""

    def run(*values: Any) -> np.ndarray:
        try:
            return _flat(function(*values))
        except ModelError:
            raise
        except (ValueError, ArithmeticError):
            return np.array([np.nan])

    return run


def _rules(step: Apply, moving: tuple[int, ...], shapes: tuple[tuple[int, ...], ...]) -> _Rules:
    """`shapes` are those of the inputs and then of the outputs."""
    shaped = zip([*step.inputs, *step.outputs], shapes, strict=True)
    # A Scan's gradient needs the very types of its inner graph.
    exact = not isinstance(step.op, HasInnerGraph)
    types = [x.type.clone(shape=shape) if exact and type(x.type) is TensorType else x.type for x, shape in shaped]
    arguments = [kind() for kind in types[: len(step.inputs)]]
    inputs = [x if isinstance(x, Constant) else new for x, new in zip(step.inputs, arguments, strict=True)]
    outputs = Apply(step.op, inputs, [kind() for kind in types[len(inputs) :]]).outputs
    outputs = list(filter(_is_real, outputs))
    wrt = [inputs[i] for i in moving]
    cotangents = [x.type() for x in outputs]
    tangents = [x.type() for x in wrt]

    def reverse(ends: list[Any], variables: list[Any], weights: list[Any]) -> list[Any]:
        # Through one scalar, because `pullback` would ignore that one end may depend on another.
        total = sum((end * weight).sum() for end, weight in zip(ends, weights, strict=True))
        return grad(total, variables, disconnected_inputs="ignore")

    found: dict[str, Callable] = {}
    # The warnings are about how a user's Op spells its gradient. One that was never meant to be differentiated, or
    # not twice, may raise anything.
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        adjoints = reverse(outputs, wrt, cotangents)
        found["vjp"] = _flattened(as_function([*arguments, *cotangents], adjoints, static=exact))
        # The VJP is linear in the cotangents, so its own VJP in those is the JVP.
        for name, variables in (("jvp", cotangents), ("hvp", wrt)):
            graphs = reverse(adjoints, variables, tangents)
            found[name] = _flattened(as_function([*arguments, *cotangents, *tangents], graphs, static=exact))
    return _Rules(**found)


def _known_rules(step: Apply, moving: tuple[int, ...], shapes: tuple[tuple[int, ...], ...]) -> _Rules:
    """`_rules`, kept as long as the step. Those of linear algebra hold no data, and so serve its copies too."""
    core = getattr(step.op, "core_op", step.op)
    if type(core).__module__.startswith("pytensor.tensor.linalg") and not any(
        isinstance(x, Constant) for x in step.inputs
    ):
        step = _blank_step(step.op, tuple(x.type for x in step.inputs), tuple(x.type for x in step.outputs), shapes)
    with _lock:
        if _known.get(step, (None,))[0] != (moving, shapes):
            _known[step] = (moving, shapes), _rules(step, moving, shapes)
        return _known[step][1]


@lru_cache(maxsize=64)
def _blank_step(op: Op, inputs: tuple[Any, ...], outputs: tuple[Any, ...], shapes: Hashable) -> Apply:
    return Apply(op, [kind() for kind in inputs], [kind() for kind in outputs])


class Operation:
    """Runs a stage's operation on the values that a tape holds."""

    def __init__(self, stage: OpStage) -> None:
        self.stage = stage
        run = implementation(stage.step)
        self._run = _flattened(run if len(stage.shapes) > 1 else lambda *values: [run(*values)])

    def inputs(self, tape: Tape) -> list[Any]:
        """The value of each input, in its own shape."""
        return [
            np.asarray(tape.values[x.source][x.columns], float if _is_real(variable) else variable.dtype)
            if isinstance(x, Address)
            else x
            for x, variable in zip(self.stage.inputs, self.stage.step.inputs, strict=True)
        ]

    def evaluate(self, inputs: list[Any]) -> np.ndarray:
        """The outputs, flattened and joined. They are NaN outside the operation's domain."""
        result = self._run(*inputs)
        return result if len(result) == self.stage.size else np.full(self.stage.size, np.nan)


class TensorOp:
    """The `Stage` of an operation that has no rows. Each direction of a derivative costs a pass through it."""

    def __init__(self, stage: OpStage) -> None:
        self.stage = stage
        self.size = stage.size
        step = stage.step
        self.operation = Operation(stage)
        self._moving = tuple(
            i for i, x in enumerate(stage.inputs) if isinstance(x, Address) and has_a_derivative(step.inputs[i])
        )
        self._input_pieces = _pieces([stage.inputs[i].columns.shape for i in self._moving])
        self._output_pieces = [p for p, x in zip(_pieces(stage.shapes), step.outputs, strict=True) if _is_real(x)]
        self._real = np.repeat([_is_real(x) for x in step.outputs], [np.prod(s, dtype=int) for s in stage.shapes])
        self.is_constant = not self._moving or not self._real.any()
        shapes = (*(input_shape(x) for x in stage.inputs), *stage.shapes)
        self._rules = _Rules() if self.is_constant else _known_rules(step, self._moving, shapes)

    @property
    def differenced(self) -> bool:
        """Whether it lacks a rule for its first or second derivatives."""
        return not self.is_constant and self._rules.hvp is None

    @property
    def uses_rules(self) -> bool:
        """Whether any of its derivatives come from the Op's own rule."""
        return self._rules.vjp is not None

    @property
    def differenced_inputs(self) -> int:
        """How many numbers its gradient is differenced in."""
        return 0 if self.is_constant or self.uses_rules else self._input_pieces[-1][0].stop

    def _as_inputs(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[where].reshape(shape) for where, shape in self._input_pieces]

    def _as_outputs(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[where].reshape(shape) for where, shape in self._output_pieces]

    def _shifted(self, inputs: list[Any], shift: np.ndarray) -> list[Any]:
        inputs = list(inputs)
        for i, piece in zip(self._moving, self._as_inputs(shift), strict=True):
            inputs[i] = inputs[i] + piece
        return inputs

    def _evaluate(self, inputs: list[Any], shift: np.ndarray) -> np.ndarray:
        return self.operation.evaluate(self._shifted(inputs, shift))

    def _differentiable_inputs(self, tape: Tape) -> list[Any]:
        """The inputs, with 1 for each NaN if that changes no output that has a value.

        A switch may discard the outputs that read a NaN, but a rule would multiply it by their zero weights.
        """
        inputs = self.operation.inputs(tape)
        if not any(np.isnan(inputs[i]).any() for i in self._moving):
            return inputs
        filled = [np.where(np.isnan(x), 1.0, x) if i in self._moving else x for i, x in enumerate(inputs)]
        outputs = self.operation.evaluate(inputs)
        is_same = np.isnan(outputs) | (outputs == self.operation.evaluate(filled))
        return filled if is_same.all() else inputs

    def _tangents(self, tape: Tape) -> tuple[np.ndarray, np.ndarray]:
        """How the inputs move along each direction of the tape, and the directions that move them."""
        addresses = [self.stage.inputs[i] for i in self._moving]
        tangents = np.concatenate([tape.jacobian(x.source)[x.columns.ravel()] for x in addresses])
        values = np.concatenate([tape.values[x.source][x.columns.ravel()] for x in addresses])
        tangents[np.isnan(values)] = 0.0  # an element with no value spoils only the outputs that read it
        used = np.flatnonzero(tangents.any(axis=0))
        return tangents[:, used], used

    def _line(self, inputs: list[Any], tangent: np.ndarray) -> tuple[differences.Line, float]:
        def line(t: float) -> np.ndarray:
            return self._evaluate(inputs, t * tangent)

        size = np.abs(_flat([inputs[i] for i in self._moving])[tangent != 0]).max()
        # An input's own size has its units. One that is zero, or is small only by chance, says nothing of its scale.
        sizes = [size] if size >= 1 else [size, 1.0]
        return line, differences.best_step(line, *(each / np.abs(tangent).max() for each in sizes if each))

    def _jvp(self, inputs: list[Any], tangent: np.ndarray) -> np.ndarray:
        if self._rules.jvp is not None:
            result = np.zeros(self.size)
            result[self._real] = self._rules.jvp(*inputs, *self._as_outputs(result), *self._as_inputs(tangent))
            if np.isfinite(result).all():
                return result
        return differences.first_derivative(*self._line(inputs, tangent))

    def _vjp(self, inputs: list[Any], weights: np.ndarray) -> np.ndarray:
        count = self._input_pieces[-1][0].stop
        if np.isnan(weights).any():
            return np.full(count, np.nan)
        if self._rules.vjp is not None:
            adjoints = self._rules.vjp(*inputs, *self._as_outputs(weights))
            if np.isfinite(adjoints).all():
                return adjoints
        units = (np.eye(1, count, i)[0] for i in range(count))
        return np.array([weights @ differences.first_derivative(*self._line(inputs, unit)) for unit in units])

    def _differenced_vjp(self, inputs: list[Any], weights: np.ndarray, tangent: np.ndarray, step: float) -> np.ndarray:
        """The Hessian times `tangent`, for an Op with a rule for its first derivatives alone, as an ODE solver has."""
        vjp, cotangents = self._rules.vjp, self._as_outputs(weights)
        assert vjp is not None
        return differences.first_derivative(lambda t: vjp(*self._shifted(inputs, t * tangent), *cotangents), step)

    def _hessian(self, inputs: list[Any], weights: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        if np.isnan(weights).any():
            return np.full((tangents.shape[1],) * 2, np.nan)
        hvp = self._rules.hvp
        if hvp is not None:
            cotangents = self._as_outputs(weights)
            rows = [hvp(*inputs, *cotangents, *self._as_inputs(tangent)) for tangent in tangents.T]
            if all(np.isfinite(row).all() for row in rows):
                return np.array(rows) @ tangents
        steps = np.array([self._line(inputs, tangent)[1] for tangent in tangents.T])
        if self._rules.vjp is not None:
            rows = [self._differenced_vjp(inputs, weights, *pair) for pair in zip(tangents.T, steps, strict=True)]
            if all(np.isfinite(row).all() for row in rows):
                product = np.array(rows) @ tangents
                return (product + product.T) / 2
        scaled = differences.differenced_hessian(
            lambda shift: weights @ self._evaluate(inputs, shift), tangents * steps
        )
        return scaled / np.outer(steps, steps)

    def values(self, tape: Tape) -> np.ndarray:
        """The outputs, of shape (size,)."""
        return self.operation.evaluate(self.operation.inputs(tape))

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The outputs' tangents, of shape (size, tape.width)."""
        result = np.zeros((self.size, tape.width))
        if not self.is_constant:
            inputs = self._differentiable_inputs(tape)
            tangents, used = self._tangents(tape)
            for column, tangent in zip(used, tangents.T, strict=True):
                result[:, column] = self._jvp(inputs, tangent)
        return result

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """The reverse pass for the outputs times `weights`. See `Stage.accumulate`."""
        if self.is_constant:
            return
        inputs = self._differentiable_inputs(tape)
        adjoints = self._vjp(inputs, weights)
        for i, piece in zip(self._moving, self._as_inputs(adjoints), strict=True):
            np.add.at(tape.adjoint(self.stage.inputs[i].source), self.stage.inputs[i].columns, piece)
        if order > 1:
            tangents, used = self._tangents(tape)
            if len(used):
                tape.hessian[np.ix_(used, used)] += self._hessian(inputs, weights, tangents)


def differenced_program(function: Callable[[np.ndarray], np.ndarray], columns: np.ndarray, size: int) -> Program:
    """The program for a function of some parameters whose derivatives are all taken by differences."""
    operation = OpStage(size, BlackBox(function).applied([dvector()], 1), (Address(0, columns),), ((size,),))
    slots = Slots(size)
    expression = slots.element(1, np.arange(size), Sign.UNKNOWN, finite=False)
    return operation, RowStage(size, expression, (), (), tuple(slots.inputs))


def _pieces(shapes: Sequence[tuple[int, ...]]) -> list[tuple[slice, tuple[int, ...]]]:
    """Where arrays of these shapes lie once they are flattened and joined."""
    ends = itertools.accumulate(map(math.prod, shapes))
    return [(slice(end - math.prod(shape), end), shape) for end, shape in zip(ends, shapes, strict=True)]


def _flat(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=float)
