"""How a model uses its variables and its data. `class_of` classifies the nodes, and each walk asks one question.

- `usages`: where does each free variable first meet the data? That tells what size of value would suit it.
- `effect_uses`: what does one variable meet on its way to the likelihood? That tells whether it is a random effect.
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
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.compat.pymc import is_distribution
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.rewrite import has_named_dims
from mapfit.graph.tracing.folding import MOVES, UPDATES, is_matmul, is_sparse_product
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
    NONLINEAR = auto()


_SCALAR_CLASSES = {
    ps.Add: OpClass.ADD,
    ps.Sub: OpClass.SUBTRACT,
    ps.Neg: OpClass.NEGATE,
    ps.Mul: OpClass.MULTIPLY,
    ps.TrueDiv: OpClass.DIVIDE,
    ps.Cast: OpClass.CAST,
    ps.Exp: OpClass.EXP,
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
_LINEAR = _MOVES | _SUMS | _PRODUCTS | {OpClass.JOIN, OpClass.LINEAR, OpClass.NEGATE}
# These hand a variable on, and do not combine it with data.
_PASSIVE = _MOVES | {OpClass.SHAPE, OpClass.JOIN, OpClass.LINEAR, OpClass.OTHER, OpClass.SELECT}
# These make a curve of a straight line.
_CURVED = {
    OpClass.DIVIDE,
    OpClass.COMPARE,
    OpClass.SELECT,
    OpClass.EXP,
    OpClass.POSITIVE,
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
                found.setdefault(name, Usage(kind, data, name in logged))
            nearest_data.update({x: data if varies else x for x in step.outputs})
            if varies and (operation in _CURVED or not curves.isdisjoint(inputs)):
                curves.update(step.outputs)
        elif names:
            pure.update(dict.fromkeys(step.outputs, names))
            if operation is OpClass.EXP:
                logged.update(names)
    for name, usage in found.items():
        # An operation of `pymc.dims` can only be evaluated once it is lowered.
        if usage.data is not None and usage.data.owner and any(map(has_named_dims, ancestors([usage.data]))):
            found[name] = replace(usage, data=structure.lower([usage.data])[0])
    return {name: found.get(name, Usage("argument", None, name in logged)) for name in free.values()}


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


# What one variable meets on its way to the likelihood

type EffectUse = Literal["scaled", "multiplied", "other"]

# The names of the transforms that scales have begin with one of these.
_TRANSFORMS_OF_SCALES = ("log", "interval", "cholesky")


def effect_uses(
    structure: Structure, effect: Parameter, sizes: Mapping[Parameter, int], *, standard: bool
) -> set[EffectUse]:
    """How the model uses a variable, once it has been indexed, summed or multiplied by data.

    It is ``"scaled"`` by a free scale, ``"multiplied"`` by some other free quantity, or put to an ``"other"`` use.
    A `standard` normal is followed further, through sums with other variables and a division by a scale.
    `sizes` gives the number of elements of each free variable: one that is larger than `effect` is not its scale.
    """
    parameters = {p.value: p for p in sizes}
    larger = {p.value for p, size in sizes.items() if size > sizes[effect]}
    ends = _arguments_of_densities(structure, children={p.name for p in sizes if p.parents})
    varying = set(parameters)
    carriers = {effect.value}  # the tensors that are linear in the effect
    products: set[Variable] = set()
    scales: set[Variable] = set()
    uses: set[EffectUse] = set()
    for step in toposort(ends):
        operation = class_of(step)
        if operation is OpClass.SHAPE or varying.isdisjoint(step.inputs):
            continue
        varying.update(step.outputs)
        if carriers.isdisjoint(step.inputs):
            continue
        partners = [x for x in step.inputs if x in varying and x not in carriers]
        is_divided = operation is OpClass.DIVIDE and step.inputs[1] not in carriers
        takes_one_element = operation in _MOVES and not step.outputs[0].ndim
        is_product = operation in _PRODUCTS or (standard and is_divided)
        if (operation in _LINEAR or is_divided) and not partners and not takes_one_element:
            carriers.update(step.outputs)
        elif is_product and larger.isdisjoint(ancestors(partners)):
            uses.add("scaled" if _are_scales(partners, parameters) else "multiplied")
            products.update(step.outputs)
            scales.update(parameters.keys() & ancestors(partners))
        else:
            uses.add("other")
            if standard and (operation in _SUMS or operation is OpClass.JOIN):
                carriers.update(step.outputs)
    # A scale that the data use directly as well, as in a conjugate prior, is not the effect's own.
    scale_is_shared = bool(scales) and scales <= set(ancestors(ends, products))
    if scale_is_shared or not carriers.isdisjoint(ends):
        uses.add("other")
    return uses


def _arguments_of_densities(structure: Structure, children: Collection[str]) -> list[Variable]:
    """Lowered graphs for the Potentials, and for the arguments of the responses and of the variables in `children`."""
    users = [rv for rv in structure.values if rv.name in structure.responses or rv.name in children]
    arguments = [x for rv in users for x in rv.owner.inputs if hasattr(x.type, "dtype")]
    potentials = [structure.named[term.name] for term in structure.terms if term.kind == "potential"]
    return structure.lower(arguments + potentials)


def _are_scales(factors: list[Variable], parameters: Mapping[Variable, Parameter]) -> bool:
    """Whether each free variable in `factors` is made positive on the way, or has the transform of a scale."""
    positive = (OpClass.EXP, OpClass.POSITIVE)
    made_positive = [x for x in ancestors(factors) if x.owner and class_of(x.owner) in positive]
    bare = [parameters[x] for x in ancestors(factors, made_positive) if x in parameters]
    return all(p.transform_name.startswith(_TRANSFORMS_OF_SCALES) for p in bare)
