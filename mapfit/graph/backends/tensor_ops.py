"""Runs PyTensor operations on NumPy arrays, without starting a compiler."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import singledispatch
from typing import Any

import numpy as np
from pymc.ode import DifferentialEquation
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, SpecifyShape

from mapfit.compat.pymc import is_parameter_check
from mapfit.compat.pytensor import core_node, scan_layout
from mapfit.errors import ModelError
from mapfit.graph.backends import stacks
from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression.node import input_slot
from mapfit.graph.expression.scalar_ops import translate, vectorised, wide
from mapfit.graph.rewrite import once_per_node, open_wrapped

# Operations that hand on their first input. Static shapes are not enforced, so data may change length.
PASS_THROUGH = (SpecifyShape, TypeCastingOp, TensorFromScalar, ScalarFromTensor)

_solver_lock = threading.Lock()


def widened(value: Any) -> Any:
    """An array in the widest dtype of its kind. Any other value is left as it is."""
    return value.astype(wide(value.dtype), copy=False) if hasattr(value, "astype") else value


def implementation(step: Apply) -> Callable:
    """A function from the values of a node's inputs to its output, or to a sequence of several."""
    return (lambda x, *_: x) if isinstance(step.op, PASS_THROUGH) else _implementation(step.op, step)


@singledispatch
def first_output_alone(op: Any, step: Apply) -> Callable:
    """The `implementation` of a node whose other outputs are not read, and so may be anything."""
    return implementation(step)


def as_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], *, static: bool = False
) -> Callable[..., list[Any]]:
    """A function from the values of `inputs` to a list of those of `outputs`.

    With `static`, the shapes in the types are exact, and what follows from them and from constants is done now.
    """
    arguments = [x.type() for x in inputs]
    outputs = open_wrapped(outputs, dict(zip(inputs, arguments, strict=True)))
    names = {x: f"i{i}" for i, x in enumerate(arguments)}
    scope: dict[str, Any] = {}

    def name(x: Variable) -> str:
        if x not in names:
            names[x] = f"v{len(names)}"
            if x.owner is None:
                scope[names[x]] = widened(x.data if isinstance(x, Constant) else x.get_value())
        return names[x]

    header = f"def run({', '.join(names.values())}):"
    lines = []
    steps = list(toposort(outputs))
    used = {*outputs, *(x for step in steps for x in step.inputs)}
    for i, step in enumerate(steps):
        function = first_output_alone(step.op, step) if used.isdisjoint(step.outputs[1:]) else implementation(step)
        reads = list(map(name, step.inputs))
        writes = list(map(name, step.outputs))
        if static and isinstance(step.op, Shape) and None not in step.inputs[0].type.shape:
            scope[writes[0]] = np.array(step.inputs[0].type.shape, int)
        elif static and len(writes) == 1 and all(read in scope for read in reads):
            scope[writes[0]] = function(*(scope[read] for read in reads))
        else:
            scope[f"f{i}"] = function
            lines.append((writes, reads, f"    {', '.join(writes)} = f{i}({', '.join(reads)})"))
    needed = set(map(name, outputs))
    body = [f"    return [{', '.join(map(name, outputs))}]"]
    for writes, reads, line in reversed(lines):
        if not needed.isdisjoint(writes):
            needed.update(reads)
            body.append(line)
    exec("\n".join([header, *reversed(body)]), scope)  # generated names only
    return scope["run"]


@singledispatch
def _implementation(op: Any, step: Apply) -> Callable:
    def perform(*values: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in step.outputs]
        arguments = [np.asarray(v) if isinstance(v, np.generic | int | float) else v for v in values]
        try:
            op.perform(step, arguments, storage)
        except (NotImplementedError, MethodNotDefined) as error:
            if isinstance(op, RandomVariable):  # a density with no way to draw, which its callers explain
                raise
            raise ModelError(
                f"The operation {op} cannot run in Python, and mapfit starts no compiler. Give it a `perform` method."
            ) from error
        return widened(storage[0][0]) if len(storage) == 1 else [widened(cell[0]) for cell in storage]

    return perform


@_implementation.register(DifferentialEquation)
def _one_at_a_time(op: Any, step: Apply) -> Callable:
    """PyMC's solver calls a compiled function, in whose one store two threads would mix their arguments."""
    perform = _implementation.dispatch(object)(op, step)

    def solve(*values: Any) -> Any:
        with _solver_lock:
            return perform(*values)

    return solve


@_implementation.register(CategoricalRV)
def _categorical(op: Any, step: Apply) -> Callable:
    """PyTensor searches each row's cumulative probabilities in a Python loop."""

    def draw(random: np.random.Generator, size: np.ndarray | None, p: np.ndarray) -> list:
        random = copy.deepcopy(random)
        uniform = random.uniform(size=p.shape[:-1] if size is None else tuple(size))
        return [random, (p.cumsum(axis=-1)[..., :-1] < uniform[..., None]).sum(axis=-1)]

    return draw


@_implementation.register(Elemwise)
@_implementation.register(ScalarOp)
def _elementwise(op: Any, step: Apply) -> Callable:
    scalar_op, dtype = getattr(op, "scalar_op", op), wide(step.outputs[0].dtype)
    function, name = vectorised(scalar_op), type(scalar_op).__name__
    reads_complex = any(wide(x.dtype).kind == "c" for x in step.inputs)
    if dtype.kind == "b" or reads_complex or all(wide(x.dtype) == dtype for x in step.inputs):
        return function
    if name == "Switch":
        return lambda *values: function(*values).astype(dtype, copy=False)
    if name in ("Cast", "Second"):
        return function
    return lambda *values: function(*(np.asarray(value, dtype) for value in values))


@_implementation.register(DimShuffle)
def _dimshuffle(op: Any, step: Apply) -> Callable:
    index = tuple(None if axis == "x" else slice(None) for axis in op.new_order) + (0,) * len(op.drop)
    order = (*op.shuffle, *op.drop)
    return lambda x: np.asarray(x).transpose(order)[index]


@_implementation.register(CAReduce)
def _reduction(op: Any, step: Apply) -> Callable:
    name = type(op.scalar_op).__name__
    ufunc = {"Add": np.add, "Mul": np.multiply, "AND": np.logical_and, "OR": np.logical_or}.get(name)
    if ufunc is None:
        return _implementation.dispatch(object)(op, step)
    return lambda x: ufunc.reduce(x, axis=op.axis if np.ndim(x) else None, dtype=wide(step.outputs[0].dtype))


@_implementation.register(Alloc)
def _alloc(op: Any, step: Apply) -> Callable:
    return lambda value, *shape: np.broadcast_to(value, tuple(map(int, shape)))


@_implementation.register(MakeVector)
def _make_vector(op: Any, step: Apply) -> Callable:
    return lambda *values: np.array(values, wide(op.dtype))


@_implementation.register(Join)
def _join(op: Any, step: Apply) -> Callable:
    return lambda *values: np.concatenate(values, axis=op.axis)


@_implementation.register(CheckAndRaise)
def _check(op: Any, step: Apply) -> Callable:
    if not is_parameter_check(op):
        return _implementation.dispatch(object)(op, step)
    return lambda value, *conditions: value if all(conditions) else np.full(np.shape(value), np.nan)


@_implementation.register(IfElse)
def _if_else(op: Any, step: Apply) -> Callable:
    def choose(condition: Any, *branches: Any) -> Any:
        chosen = branches[: op.n_outs] if condition else branches[op.n_outs :]
        return chosen if op.n_outs > 1 else chosen[0]

    return choose


@_implementation.register(OpFromGraph)
def _wrapped(op: Any, step: Apply) -> Callable:
    run = as_function(op.inner_inputs, op.inner_outputs)
    return run if len(step.outputs) > 1 else lambda *values: run(*values)[0]


@_implementation.register(Blockwise)
def _blockwise(op: Any, step: Apply) -> Callable:
    if isinstance(op.core_op, Dot):
        return np.matmul
    core_step = core_node(step)
    core, batch_ndim = implementation(core_step), op.batch_ndim(step)
    if batch_ndim == 0:
        return core
    single = len(step.outputs) == 1
    looped = np.vectorize(lambda *values: core(*values) if single else tuple(core(*values)), signature=op.signature)

    def run(*values: Any) -> Any:
        if stacks.can_run(op.core_op, values[0]):
            with suppress(np.linalg.LinAlgError):  # the loop tells which matrices are singular
                return stacks.run(op.core_op, *(np.asarray(value, wide(step.out.dtype)) for value in values))
        if not single or any(np.shape(value)[:batch_ndim] != (1,) * batch_ndim for value in values):
            return looped(*values)
        return np.asarray(core(*(value[(0,) * batch_ndim] for value in values)))[(None,) * batch_ndim]

    return run


@_implementation.register(Cholesky)
@_implementation.register(MatrixInverse)
@_implementation.register(SolveBase)
def _invertible(op: Any, step: Apply) -> Callable:
    """A singular matrix gives NaN, in the shape of the last input."""
    perform = _implementation.dispatch(object)(op, step)

    def run(*values: np.ndarray) -> np.ndarray:
        with suppress(np.linalg.LinAlgError):
            result = perform(*values)
            if result.shape == values[-1].shape:
                return result
        return np.full(values[-1].shape, np.nan)

    return run


@once_per_node
def _loop_body(step: Apply) -> Callable:
    """A body of scalars becomes plain arithmetic, which takes a tenth of the time of calling NumPy on each."""
    inputs, outputs = step.op.inner_inputs, step.op.inner_outputs
    slots = tuple(input_slot(i, rows=False, finite=False) for i in range(len(inputs)))
    if all(getattr(x, "ndim", 1) == 0 and x.dtype.startswith("float") for x in (*inputs, *outputs)):
        with suppress(NotImplementedError):
            return generate(slots, tuple(translate(x, dict(zip(inputs, slots, strict=True))) for x in outputs))
    return as_function(inputs, outputs, static=True)


@_implementation.register(Scan)
def _scan(op: Any, step: Apply) -> Callable:
    """A loop over the inner graph. Each state is a ring buffer that its taps read and write."""
    layout, body = scan_layout(op), _loop_body(step)
    taps = layout.reads
    origins = [-min(0, *reads) for reads in taps]
    writes = layout.writes
    cuts = np.cumsum([layout.n_sequences, len(taps), layout.n_carried, layout.n_series])

    def loop(n_steps: Any, *values: Any) -> Any:
        sequences, states = values[: cuts[0]], [np.array(state) for state in values[cuts[0] : cuts[1]]]
        carried, kept_lengths, shared = (
            values[cuts[1] : cuts[2]],
            values[cuts[2] : cuts[3]],
            values[cuts[3] :],
        )
        reading = [(s, o + tap) for s, o, reads in zip(states, origins, taps, strict=True) for tap in reads]
        writing = [(s, o + tap) for s, o, slots in zip(states, origins, writes, strict=True) for tap in slots]
        # A result may be a view of a state that is about to be overwritten.
        aliased = any(state.ndim > 1 for state in states)
        produced = []
        done = 0
        for t in range(int(n_steps)):
            past = [state[(t + shift) % len(state)] for state, shift in reading]
            results = body(*[sequence[t] for sequence in sequences], *past, *carried, *shared)
            if aliased:
                results = [np.array(result) if isinstance(result, np.ndarray) else result for result in results]
            for (state, shift), result in zip(writing, results, strict=False):
                state[(t + shift) % len(state)] = result
            done = t + 1
            rest = results[len(writing) :]
            if rest:
                produced.append(rest[: layout.n_series])
                carried = tuple(rest[layout.n_series : layout.n_series + len(carried)])
                if layout.stops_early and rest[-1]:
                    break
        for i in range(layout.n_overwritten, len(states)):
            filled = origins[i] + done
            states[i] = np.roll(states[i], -filled, 0) if filled > len(states[i]) else states[i][:filled]
        series = [np.array([row[i] for row in produced[-int(n) :]]) for i, n in enumerate(kept_lengths)]
        outputs = [*states, *series, *carried]
        return outputs if len(outputs) > 1 else outputs[0]

    return loop
