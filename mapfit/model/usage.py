"""How a model uses its variables and its data. `class_of` classifies the nodes, and each walk asks one question.

- `usages`: where does each free variable first meet the data? That tells what size of value would suit it.
- `multipliers`: which free variables multiply one on its way to the likelihood? That tells a non-centred effect.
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
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.compat.pymc import is_distribution
from mapfit.compat.pytensor import scan_layout
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.rewrite import has_named_dims
from mapfit.graph.tracing.folding import MOVES, UPDATES, core_op_of, is_matmul, is_sparse_product
from mapfit.model.structure import Parameter, Structure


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
    (Join, OpClass.JOIN),
    ((CumOp, *UPDATES), OpClass.LINEAR),
)
_MOVES = {OpClass.INDEX, OpClass.REARRANGE}
_SUMS = {OpClass.ADD, OpClass.SUBTRACT}
_PRODUCTS = {OpClass.MULTIPLY, OpClass.MATMUL}
# Linear in each input while the others are fixed.
_LINEAR = _MOVES | _SUMS | _PRODUCTS | {OpClass.JOIN, OpClass.LINEAR, OpClass.NEGATE, OpClass.CAST, OpClass.SELECT}
# These hand a variable on, and do not combine it with data.
_PASSIVE = _MOVES | {OpClass.SHAPE, OpClass.JOIN, OpClass.LINEAR, OpClass.OTHER, OpClass.SELECT}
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
    return "intercept" if operation in _SUMS else "other"


# What multiplies one variable on its way to the likelihood

# The names of the transforms that scales have begin with one of these.
_TRANSFORMS_OF_SCALES = ("log", "interval", "cholesky")


class Multipliers(NamedTuple):
    """The free variables that multiply a vector, so that the likelihood cannot tell its size from theirs."""

    scales: set[Parameter]  # positive ones that serve nothing but products
    shared: set[Parameter]  # positive ones that the data also use directly, as in a conjugate prior
    signed: set[Parameter]  # those that may have either sign, as a loading may


def multipliers(structure: Structure, vectors: Sequence[Parameter]) -> dict[Parameter, Multipliers]:
    """What multiplies each vector while it is still linear and unshifted: indexed, summed, masked or times data."""
    if not vectors:
        return {}
    parameters = {p.value: p for p in structure.parameters}
    walks = {vector: _products_with(structure, vector) for vector in vectors}
    direct = sources(_arguments_of_densities(structure), [x for products, _ in walks.values() for x in products])
    found = {}
    for vector, (_, factors) in walks.items():
        positive = {x for x, made in factors.items() if made or _is_scale(parameters[x])}
        groups = (positive - direct, positive & direct, factors.keys() - positive)
        found[vector] = Multipliers(*({parameters[x] for x in group} - {vector} for group in groups))
    return found


def _products_with(structure: Structure, vector: Parameter) -> tuple[set[Variable], dict[Variable, bool]]:
    """The products that `vector` enters linearly, and the `_factors` of what it is multiplied by in them."""
    parameters = {p.value for p in structure.parameters}
    ends = _arguments_of_densities(structure)
    varying = set(parameters)
    with_data = {x for x in structure.inputs if getattr(x, "ndim", 0)}
    carriers = {vector.value}  # the tensors that are linear in the vector
    products: set[Variable] = set()
    factors: dict[Variable, bool] = {}
    for step in toposort(ends):
        operation = class_of(step)
        if operation is OpClass.SHAPE:
            continue
        if not with_data.isdisjoint(_operands(step)):
            with_data.update(step.outputs)
        if varying.isdisjoint(step.inputs):
            continue
        varying.update(step.outputs)
        operands = _operands(step)
        if carriers.isdisjoint(operands):
            continue
        partners = [x for x in operands if x not in carriers]
        is_divided = operation is OpClass.DIVIDE and step.inputs[1] not in carriers
        if operation in _PRODUCTS or is_divided or not carriers.isdisjoint(_driving_inputs(step)):
            found = _factors([x for x in partners if x in varying], parameters, varying, with_data)
            factors |= found
            products.update(step.outputs if found else ())
            carriers.update(step.outputs)
        elif operation in _SUMS:
            if not any(_shifts(x, varying) for x in partners):
                carriers.update(step.outputs)
        elif operation in _LINEAR and (step.outputs[0].ndim or operation not in _MOVES):
            carriers.update(step.outputs)
    # If data also see it as it is, they can tell its size. A Potential beside responses may be its own density.
    potentials = sum(term.kind == "potential" for term in structure.terms) if structure.responses else 0
    if vector.value in sources(ends[: len(ends) - potentials], products):
        return set(), {}
    return products, factors


def _driving_inputs(step: Apply) -> list[Variable]:
    """The right side of a solve, or the sequences of a loop: the inputs that may be innovations of what it gives."""
    op = core_op_of(step.op)
    if isinstance(op, Scan):
        return step.inputs[1 : 1 + scan_layout(op).n_sequences]
    return step.inputs[1:] if isinstance(op, SolveBase) else []


def _is_scale(p: Parameter) -> bool:
    return p.transform_name.startswith(_TRANSFORMS_OF_SCALES)


def _shifts(x: Variable, varying: set[Variable]) -> bool:
    """Whether adding `x` gives a vector a location, as an intercept or a cut point does. Another effect does not."""
    return x not in varying or all(x.type.broadcastable)


def _operands(step: Apply) -> list[Variable]:
    """A node's inputs, less those that only say which elements to take."""
    operation = class_of(step)
    if operation in _MOVES:
        return step.inputs[:1]
    if isinstance(step.op, UPDATES):
        return step.inputs[:2]
    return step.inputs[1:] if operation is OpClass.SELECT else step.inputs


def _factors(
    graphs: list[Variable], free: Collection[Variable], varying: set[Variable], with_data: set[Variable]
) -> dict[Variable, bool]:
    """The free variables that can rescale `graphs` as a whole, each with whether it is made positive on the way.

    In ``sd * x``, ``exp(a + b * x)`` and ``cholesky(eta**2 * K + jitter)`` they are sd, a and eta. The k of
    ``exp(-k * x)`` or ``x / (k + x)`` is none: it changes the shape of a curve.
    """
    found: dict[Variable, bool] = {}
    pending = [(x, "product", False) for x in graphs]
    seen = set()
    while pending:
        entry = pending.pop()
        x, within, positive = entry
        if entry in seen or x not in varying:
            continue
        seen.add(entry)
        if x in free:
            found[x] = found.get(x, False) or positive
            continue
        operation, operands = class_of(x.owner), _operands(x.owner)
        if x in with_data and not _keeps_factors(operation, within, varying.issuperset(operands)):
            continue
        if operation is OpClass.EXP:
            within = "exponent"
        elif operation is OpClass.OTHER:
            within = "matrix"
        positive = positive or operation in (OpClass.EXP, OpClass.POSITIVE)
        pending += [(operand, within, positive) for operand in operands]
    return found


def _keeps_factors(operation: OpClass, within: str, all_vary: bool) -> bool:
    """Whether what rescales an input of a node that involves data also rescales the product, exponent or matrix."""
    if operation in _SUMS:
        return within != "product" or all_vary
    if within == "exponent":
        return operation in _LINEAR - _PRODUCTS
    return operation not in (OpClass.NONLINEAR, OpClass.COMPARE)


@lru_cache(maxsize=64)
def _arguments_of_densities(structure: Structure) -> list[Variable]:
    """Graphs for the arguments of the responses and of variables with free parents, then for the Potentials."""
    children = {p.name for p in structure.parameters if p.parents}
    users = [rv for rv in structure.values if rv.name in structure.responses or rv.name in children]
    arguments = [x for rv in users for x in rv.owner.inputs if hasattr(x.type, "dtype")]
    potentials = [structure.named[term.name] for term in structure.terms if term.kind == "potential"]
    return structure.lower(arguments + potentials)
