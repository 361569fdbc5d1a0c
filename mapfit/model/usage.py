"""How a model uses its variables and its data. `class_of` classifies the nodes, and each walk asks one question.

- `usages`: where does each free variable first meet the data? That tells what size of value would suit it.
- `indexings`: which tensors pick the elements of which? Those are group numbers.
- `sources` and `predictor_sources`: whose values reach a graph?
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Literal, NamedTuple

from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.compat.pymc import is_distribution
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.indexing import UPDATES
from mapfit.graph.rewrite import has_named_dims
from mapfit.graph.tracing.folding import JOINS, MOVES, is_matmul, is_sparse_product
from mapfit.model.structure import Structure


class OpClass(Enum):
    """What a node does with its inputs."""

    # On whole tensors
    SHAPE = auto()  # reads a shape, and no value
    INDEX = auto()
    REARRANGE = auto()
    JOIN = auto()
    MATMUL = auto()
    LINEAR = auto()  # any other linear map: a sum, a cumulative sum, an update or a sparse product
    OTHER = auto()  # such as a distribution or a factorisation
    # On elements
    ADD = auto()
    SUBTRACT = auto()
    NEGATE = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    CAST = auto()
    COMPARE = auto()
    SELECT = auto()
    EXP = auto()
    POSITIVE = auto()  # any other function that makes a scale of a real number
    POWER = auto()
    NONLINEAR = auto()


_SCALAR_CLASSES = {
    ps.Add: OpClass.ADD,
    ps.Sub: OpClass.SUBTRACT,
    ps.Neg: OpClass.NEGATE,
    ps.Mul: OpClass.MULTIPLY,
    ps.TrueDiv: OpClass.DIVIDE,
    ps.Cast: OpClass.CAST,
    ps.Exp: OpClass.EXP,
    **dict.fromkeys((ps.Pow, ps.Sqr, ps.Reciprocal), OpClass.POWER),
    **dict.fromkeys((ps.LT, ps.LE, ps.GT, ps.GE, ps.Maximum, ps.Minimum), OpClass.COMPARE),
    **dict.fromkeys((ps.Switch, ps.Second), OpClass.SELECT),
    **dict.fromkeys((ps.Softplus, ps.Abs, ps.Sqrt), OpClass.POSITIVE),
}
# The first that matches applies.
_TENSOR_CLASSES = (
    ((Shape, Shape_i), OpClass.SHAPE),
    ((Subtensor, AdvancedSubtensor), OpClass.INDEX),
    (MOVES, OpClass.REARRANGE),
    (JOINS, OpClass.JOIN),
    ((CumOp, *UPDATES), OpClass.LINEAR),
)
MOVING = {OpClass.INDEX, OpClass.REARRANGE}
SUMS = {OpClass.ADD, OpClass.SUBTRACT}
# These hand a variable on, and do not combine it with data.
_PASSIVE = MOVING | {OpClass.SHAPE, OpClass.JOIN, OpClass.LINEAR, OpClass.OTHER, OpClass.SELECT}
# These make a curve of a straight line.
_CURVED = {
    OpClass.DIVIDE,
    OpClass.COMPARE,
    OpClass.SELECT,
    OpClass.EXP,
    OpClass.POSITIVE,
    OpClass.POWER,
    OpClass.NONLINEAR,
}


def class_of(step: Apply) -> OpClass:
    """The class of a node, in a lowered graph or in the model's own."""
    op = step.op
    scalar_op = scalar_op_of(op)
    if isinstance(op, CAReduce):
        return OpClass.LINEAR if isinstance(scalar_op, ps.Add) else OpClass.NONLINEAR
    if isinstance(scalar_op, ps.ScalarOp):
        return _SCALAR_CLASSES.get(type(scalar_op), OpClass.NONLINEAR)
    for classes, operation in _TENSOR_CLASSES:
        if isinstance(op, classes):
            return operation
    if is_matmul(op):
        return OpClass.MATMUL
    return OpClass.LINEAR if is_sparse_product(op) else OpClass.OTHER


# Whose values reach a graph


def sources(graphs: Sequence[Variable], others: Iterable[Variable] = ()) -> set[Variable]:
    """The variables whose values, and not merely whose shapes, reach `graphs`. The walk stops at `others`."""
    shapes = [x for x in ancestors(graphs) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    return set(ancestors(graphs, [*shapes, *others]))


def predictor_sources(rv: Variable, others: Mapping[Variable, Variable]) -> tuple[set[Variable], set[Variable]]:
    """The variables that could be predictors of the distribution `rv`, and those that are used as group numbers.

    `others` gives the values of the model's other random variables. A distribution's own whole-number arguments,
    such as a number of trials, are not predictors.
    """
    reaching = sources([rv], others)
    reaching.update(ancestors([others[x] for x in reaching if x in others]))
    counts = []
    for x in reaching:
        if is_distribution(x) and x not in others:
            counts += [argument for argument in x.owner.inputs if _is_count(argument)]
    indices = [indexing.positions for indexing in indexings(x.owner for x in reaching if x.owner)]
    return reaching - sources(counts), sources(indices)


def _is_count(x: Variable) -> bool:
    return getattr(x, "dtype", "").startswith("int") and not is_distribution(x)


# Group numbers


class Indexing(NamedTuple):
    """An array `positions` picks elements of `indexed` along `axis`, as in ``u[group]``."""

    indexed: Variable
    axis: int
    positions: Variable


def indexings(steps: Iterable[Apply]) -> Iterator[Indexing]:
    """Each use of an array as an index among these nodes."""
    for step in steps:
        if not isinstance(step.op, AdvancedSubtensor):
            continue
        for axis, entry in enumerate(step.op.idx_list):
            if isinstance(entry, int):  # and not a slice
                yield Indexing(step.inputs[0], axis, step.inputs[1 + entry])


@lru_cache(maxsize=64)
def index_inputs(structure: Structure) -> frozenset[Variable]:
    """The structure's inputs that the log density uses as indices just as they stand."""
    steps = toposort([term.graph for term in structure.terms])
    return frozenset(indexing.positions for indexing in indexings(steps)).intersection(structure.inputs)


# Where each variable first meets the data

type Kind = Literal["threshold", "intercept", "factor", "amplitude", "divisor", "coefficients", "argument", "other"]

_KIND_OF_RECIPROCAL: dict[Kind, Kind] = {"factor": "divisor", "divisor": "factor"}


@dataclass(frozen=True)
class Usage:
    """How a variable first meets `data`.

    A ``"threshold"`` is compared with it, a ``"factor"`` multiplies it, a ``"divisor"`` divides it, and
    ``"coefficients"`` multiply it as a matrix. An ``"intercept"`` is added to a term made of it, and an
    ``"amplitude"`` multiplies a curve in it. An ``"argument"`` reaches a distribution without meeting any.
    """

    kind: Kind
    data: Variable | None = None
    logged: bool = False  # it is exponentiated on the way, so it stands for a positive value


@lru_cache(maxsize=64)
def usages(structure: Structure) -> dict[str, Usage]:
    """The `Usage` of each free variable, by name."""
    free = {structure.named[parameter.name]: parameter.name for parameter in structure.parameters}
    # For a tensor that no data reach, the free variables in it. For any other, the nearest data that it is made of.
    pure: dict[Variable, set[str]] = {variable: {name} for variable, name in free.items()}
    nearest_data: dict[Variable, Variable] = {x: x for x in structure.inputs if getattr(x, "ndim", 0)}
    varying = set(free)
    curves: set[Variable] = set()
    logged: set[str] = set()
    inverted: dict[Variable, set[str]] = {}  # those of a pure tensor's variables that it has as their reciprocals
    found: dict[str, Usage] = {}
    for step in toposort(structure.named.values(), blockers=free):
        operation = class_of(step)
        inputs = step.inputs[:1] if operation is OpClass.INDEX else step.inputs
        names = {name for x in inputs for name in pure.get(x, ())}
        data = next((nearest_data[x] for x in inputs if x in nearest_data), None)
        varies = not varying.isdisjoint(step.inputs)
        if varies:
            varying.update(step.outputs)
        only_hands_on = operation in _PASSIVE and any(x in pure for x in step.inputs)
        if data is not None and not only_hands_on:
            kind = _kind(step, operation, pure, varying, curves)
            for name in names:
                is_inverted = any(name in inverted.get(x, ()) for x in inputs)
                own = _KIND_OF_RECIPROCAL.get(kind, kind) if is_inverted else kind
                found.setdefault(name, Usage(own, data, name in logged))
            nearest_data.update({x: data if varies else x for x in step.outputs})
            if varies and (operation in _CURVED or not curves.isdisjoint(inputs)):
                curves.update(step.outputs)
        elif names:
            pure.update(dict.fromkeys(step.outputs, names))
            inverted.update(dict.fromkeys(step.outputs, _inverted(step, operation, pure, inverted)))
            if operation is OpClass.EXP:
                logged.update(names)
    for name, usage in found.items():
        # An operation of `pymc.dims` can only be evaluated once it is lowered.
        if usage.data is not None and usage.data.owner and any(map(has_named_dims, ancestors([usage.data]))):
            found[name] = replace(usage, data=structure.lower([usage.data])[0])
    return {name: found.get(name, Usage("argument", None, name in logged)) for name in free.values()}


def _inverted(
    step: Apply, operation: OpClass, pure: Mapping[Variable, set[str]], inverted: Mapping[Variable, set[str]]
) -> set[str]:
    """The free variables that are in the denominator of a node's result, so that ``x * (1 / a)`` is ``x / a``."""
    divides = operation is OpClass.DIVIDE or isinstance(scalar_op_of(step.op), ps.Reciprocal)
    names: set[str] = set()
    for position, x in enumerate(step.inputs, 1):
        below = inverted.get(x, set())
        names |= pure.get(x, set()) - below if divides and position == len(step.inputs) else below
    return names


def _kind(
    step: Apply, operation: OpClass, pure: Collection[Variable], varying: set[Variable], curves: set[Variable]
) -> Kind:
    """The part that free variables play at the node where they meet data."""
    if operation is OpClass.MATMUL:
        return "coefficients"
    if operation is OpClass.DIVIDE and step.inputs[1] in pure:
        return "divisor"
    if operation is OpClass.MULTIPLY:
        return "factor" if curves.isdisjoint(step.inputs) else "amplitude"
    if operation in (OpClass.SUBTRACT, OpClass.COMPARE) and not varying.issuperset(step.inputs):
        return "threshold"
    return "intercept" if operation in SUMS else "other"
