"""Constant folding and shape inference: every shape in a graph, and every value that the data alone decide."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp, Second
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i

from mapfit.compat.pytensor import core_axes, scan_layout
from mapfit.graph.backends.tensor_ops import PASS_THROUGH, implementation, widened
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.indexing import READS, UPDATES

ELEMENTWISE = (Elemwise, ScalarOp, special.LogAddExp, special.XLogY, special.XLog1PY)
# Each element of the output of these is an element of their first input.
MOVES = (
    DimShuffle,
    basic.Alloc,
    basic.ExtractDiag,
    basic.Split,
    extra_ops.Repeat,
    JoinDims,
    SplitDims,
    Reshape,
    *READS,
    *PASS_THROUGH,
)
JOINS = (basic.Join, basic.MakeVector)
# The values of the inputs of these, from this position on, decide the shape of the output.
_SIZED_FROM: dict[type[Op], int] = {
    **dict.fromkeys((basic.AllocEmpty, basic.ARange, basic.Eye, basic.Nonzero, extra_ops.Unique), 0),
    **dict.fromkeys((basic.Alloc, basic.Split, extra_ops.Repeat, Reshape, subtensor.Subtensor), 1),
}


def core_op_of(op: Op) -> Op:
    """The Op that a Blockwise runs for each element of its batch, or else `op` itself."""
    return op.core_op if isinstance(op, Blockwise) else op


def is_matmul(op: Op) -> bool:
    """Whether `op` is a product of dense matrices, or of batches of them."""
    return isinstance(core_op_of(op), Dot)


def is_sparse_product(op: Op) -> bool:
    """Whether `op` is a product of matrices of which one may be sparse."""
    # By name, as importing pytensor.sparse is slow.
    return type(op).__name__ in ("Dot", "StructuredDot") and not isinstance(op, Dot)


def reduced_axes(step: Apply) -> tuple[int, ...]:
    """The axes of its input that a reduction or a softmax runs along, counted from the front."""
    ndim = step.inputs[0].ndim
    return tuple(range(ndim)) if step.op.axis is None or not ndim else tuple(axis % ndim for axis in step.op.axis)


def blank(shape: tuple[int, ...], value: ArrayLike = 0) -> np.ndarray:
    """An array of one value that takes no memory."""
    return np.broadcast_to(value, shape)


_zeros = lru_cache(maxsize=256)(blank)
_broadcast_shapes = lru_cache(maxsize=256)(np.broadcast_shapes)


class Folder:
    """Evaluates what depends on the data alone, once, and follows the parameters through the rest.

    `data` gives values for variables. `columns` gives, for each parameter variable, the position of
    each of its elements in the parameter vector. `sample` is any value of that vector: a few
    operations can only tell their shape by being run.
    """

    def __init__(
        self,
        data: Mapping[Variable, Any],
        columns: Mapping[Variable, np.ndarray] | None = None,
        sample: np.ndarray | None = None,
    ) -> None:
        self.values: dict[Variable, Any] = dict(data)
        self.columns = dict(columns or {})
        self.shapes = {x: np.shape(v) for x, v in (*self.values.items(), *self.columns.items())}
        self.sample = sample
        self._samples = {x: _sample_of(x, sample[c]) for x, c in self.columns.items()} if sample is not None else {}
        self.ragged: set[Variable] = set()  # whose shapes may move with the parameters, and are known at the sample
        self.reductions: list[Apply] = []  # the sums, maxima and so on, along an axis of what moves with the parameters
        self.factors: list[Variable] = []  # the lower Cholesky factors that move with the parameters
        self._computed: dict[tuple, list[Any]] = {}
        self._implementations: dict[Apply, Callable] = {}

    def copy(self) -> "Folder":
        """A plain folder that knows what this one does, and learns apart from it."""
        other = Folder({})
        # What was computed is known by the identities of arrays, which the copy may outlive.
        for name in vars(other).keys() - {"sample", "_computed"}:
            setattr(other, name, getattr(self, name).copy())
        other.sample = self.sample
        return other

    def varies(self, x: Variable) -> bool:
        """Whether a variable that has been learnt depends on the parameters."""
        return x not in self.values

    def learn(self, outputs: Sequence[Variable]) -> None:
        """Fill in `shapes` for `outputs` and their ancestors, `values` for the fixed, and `columns` for parameters."""
        if all(x in self.shapes for x in outputs):
            return
        with np.errstate(all="ignore"):
            for step in toposort(outputs, blockers=self.shapes):
                self._learn_roots(step.inputs)
                self._learn(step)
        self._learn_roots(outputs)

    def value(self, x: Variable) -> Any:
        """The value of a variable that does not depend on the parameters."""
        self.learn([x])
        return self.values[x]

    def moved_inputs(self, step: Apply) -> int:
        """If a node only rearranges the elements of its first inputs, how many inputs those are."""
        op = step.op
        if isinstance(op, JOINS):
            return len(step.inputs)
        if isinstance(op, MOVES) or isinstance(core_op_of(op), Reshape):  # einsum reshapes within a batch
            count = 1
        elif isinstance(op, UPDATES) and op.set_instead_of_inc:
            count = 2
        else:
            return 0
        return 0 if any(map(self.varies, step.inputs[count:])) else count

    def run(self, step: Apply, leading: Sequence[Any]) -> list[Any]:
        """A node's outputs, with `leading` in place of its first inputs."""
        if step not in self._implementations:
            self._implementations[step] = implementation(step)
        result = self._implementations[step](*leading, *[self.values[x] for x in step.inputs[len(leading) :]])
        return [result] if len(step.outputs) == 1 else list(result)

    def _learn_roots(self, variables: Sequence[Variable]) -> None:
        for x in variables:
            if x not in self.shapes:
                self.values[x] = widened(x.data if isinstance(x, Constant) else x.get_value())
                self.shapes[x] = () if isinstance(self.values[x], slice) else np.shape(self.values[x])

    def _learn(self, step: Apply) -> None:
        if self._reads_only_a_shape(step) or not any(map(self.varies, step.inputs)):
            self.fold(step)
        else:
            self._learn_varying(step)

    def _reads_only_a_shape(self, step: Apply) -> bool:
        """Whether a node needs no more of its first input than a shape that is known, and nothing else that varies."""
        if type(scalar_op_of(step.op)) is Second:
            return not self.varies(step.inputs[1]) and step.inputs[0] not in self.ragged
        return type(step.op) in (Shape, Shape_i) and step.inputs[0] not in self.ragged

    def fold(self, step: Apply) -> None:
        """Compute the outputs of a node that does not depend on the parameters, from the values that it reads now."""
        if self._reads_only_a_shape(step):
            self._store(step, self.run(step, [_zeros(self.shapes[step.inputs[0]])]))
            return
        # PyMC repeats itself, and gammaln of a million counts is worth computing only once.
        inputs = [self.values[x] for x in step.inputs]
        # Two of a user's scalar Ops are equal if their class is, whatever they hold.
        key = (step.op, id(getattr(step.op, "scalar_op", None)), *map(self._identity, inputs))
        if key not in self._computed:
            self._computed[key] = self.run(step, inputs)
        self._store(step, self._computed[key])

    def _may_change_shape(self, step: Apply) -> bool:
        """Whether the shapes of a node's outputs may depend on the parameters, as that of ``x[x > a]`` does."""
        op, inputs = step.op, step.inputs
        if isinstance(op, Shape | Shape_i):
            return False
        if isinstance(op, UPDATES):
            return inputs[0] in self.ragged
        if not self.ragged.isdisjoint(inputs):
            return True
        if isinstance(op, Scan):
            return scan_layout(op).stops_early or self.varies(inputs[0])
        if isinstance(op, subtensor.AdvancedSubtensor):
            return any(self.varies(index) and index.dtype == "bool" for index in inputs[1:])
        return type(op) in _SIZED_FROM and any(map(self.varies, inputs[_SIZED_FROM[type(op)] :]))

    def _learn_varying(self, step: Apply) -> None:
        if type(step.op) is Elemwise and not self.ragged:  # most nodes are these, and none of what follows applies
            self.shapes.update(zip(step.outputs, self._output_shapes(step), strict=True))
            return
        if isinstance(step.op, CAReduce):
            self.reductions.append(step)
        if isinstance(step.op, Cholesky) and step.op.lower:
            self.factors.append(step.out)
        if self._may_change_shape(step):
            self.ragged.update(x for x in step.outputs if None in getattr(x.type, "shape", ()))
        moved = step.inputs[: self.moved_inputs(step)]
        if not moved or not all(x in self.columns for x in moved):
            self.shapes.update(zip(step.outputs, self._output_shapes(step), strict=True))
            return
        # Parameters that are only rearranged are still parameters.
        for output, columns in zip(step.outputs, self.run(step, [self.columns[x] for x in moved]), strict=True):
            self.columns[output] = np.asarray(columns).astype(np.intp, copy=False)
            self.shapes[output] = np.shape(columns)

    @staticmethod
    def _identity(value: object) -> Hashable:
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            return value.shape, value.dtype.kind, value.item()
        return id(value)

    def _store(self, step: Apply, values: Sequence[Any]) -> None:
        for output, value in zip(step.outputs, values, strict=True):
            self.values[output] = value
            self.shapes[output] = np.shape(value)

    def _output_shapes(self, step: Apply) -> list[tuple[int, ...]]:
        op, shapes = step.op, [self.shapes[x] for x in step.inputs]
        if isinstance(op, ELEMENTWISE):
            return [_broadcast_shapes(*shapes)] * len(step.outputs)
        if isinstance(op, (CheckAndRaise, special.Softmax, special.LogSoftmax, *UPDATES, *PASS_THROUGH)):
            return shapes[:1]
        if isinstance(op, CAReduce | special.LogSumExp):
            axes = reduced_axes(step)
            return [tuple(length for axis, length in enumerate(shapes[0]) if axis not in axes)]
        if is_matmul(op):
            (*batch_a, rows, inner_a), (*batch_b, inner_b, columns) = shapes
            if inner_a != inner_b:
                raise ValueError(f"a matrix with {inner_a} columns multiplies one with {inner_b} rows")
            return [(*_broadcast_shapes(tuple(batch_a), tuple(batch_b)), rows, columns)]
        count = self.moved_inputs(step)
        if count:
            return [np.shape(moved) for moved in self.run(step, list(map(_zeros, shapes[:count])))]
        if isinstance(op, Scan) and not self._may_change_shape(step) and self.values[step.inputs[0]] > 0:
            return self._scan_shapes(step)
        if isinstance(op, DifferentialEquation):  # running it would wait for its compiler
            return op.infer_shape(step, shapes)
        # A matrix operation may fail at the sample, which is often singular, so its signature is tried first.
        return _shapes_from_signature(op, shapes) or list(map(np.shape, self._sampled(step.outputs)))

    def _scan_shapes(self, step: Apply) -> list[tuple[int, ...]]:
        """One step shows the shape of each output at one time, and the inputs say how many times are kept."""
        layout = scan_layout(step.op)
        n_steps, *inputs = self._sampled(step.inputs)
        shapes = list(map(np.shape, self.run(step, [1, *inputs])))
        n_states = len(layout.reads)
        buffers = inputs[layout.n_sequences :][:n_states]
        series_lengths = inputs[layout.n_sequences + n_states + layout.n_carried :][: layout.n_series]
        for i, room in enumerate([*map(len, buffers), *series_lengths]):
            length, *rest = shapes[i]
            shapes[i] = (int(min(length + n_steps - 1, room)), *rest)
        return shapes

    def _sampled(self, variables: Sequence[Variable]) -> list[Any]:
        """The values of `variables` at the sample."""

        def known(x: Variable) -> Any:
            return self._samples[x] if self.varies(x) else self.values[x]

        for step in toposort(variables, blockers=[*self._samples, *self.values]):
            self._samples.update(zip(step.outputs, self.run(step, list(map(known, step.inputs))), strict=True))
        return list(map(known, variables))


def _sample_of(x: Variable, values: np.ndarray) -> np.ndarray:
    """An integer that a loop's step reads may be an index."""
    return values.astype(np.int64) if "int" in x.dtype else values


def _shapes_from_signature(op: Op, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]] | None:
    """The shapes of an Op's outputs, if its signature decides them from the `shapes` of its inputs."""
    axes = core_axes(op)
    if axes is None or len(axes[0]) != len(shapes):
        return None
    input_axes, output_axes = axes
    lengths: dict[str, int] = {}
    batches = []
    for names, shape in zip(input_axes, shapes, strict=True):
        lengths.update(zip(reversed(names), reversed(shape), strict=False))
        batches.append(shape[: len(shape) - len(names)])
    if not all(name in lengths for names in output_axes for name in names):
        return None
    batch = np.broadcast_shapes(*batches)
    return [(*batch, *(lengths[name] for name in names)) for names in output_axes]
