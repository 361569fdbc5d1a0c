"""The free variables that multiply a vector on its way to the likelihood, which tell a non-centred effect."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.signal.conv import AbstractConvolveNd

from mapfit.compat.pytensor import scan_layout
from mapfit.graph.indexing import UPDATES
from mapfit.graph.tracing.folding import core_op_of
from mapfit.model.structure import Parameter, Structure
from mapfit.model.usage import MOVING, SUMS, OpClass, class_of, index_inputs, sources

_PRODUCTS = {OpClass.MULTIPLY, OpClass.MATMUL}
# Linear in each input while the others are fixed.
_LINEAR = MOVING | SUMS | _PRODUCTS | {OpClass.JOIN, OpClass.LINEAR, OpClass.NEGATE, OpClass.CAST, OpClass.SELECT}
# The names of the transforms that scales have begin with one of these.
_TRANSFORMS_OF_SCALES = ("log", "interval", "cholesky")


class Multipliers(NamedTuple):
    """The free variables that multiply a vector, so that the likelihood cannot tell its size from theirs."""

    scales: set[Parameter]  # positive ones that serve nothing but products
    shared: set[Parameter]  # positive ones that the data also use directly, as in a conjugate prior
    signed: set[Parameter]  # those that may have either sign, as a loading may


@lru_cache(maxsize=64)
def multipliers(
    structure: Structure, vectors: tuple[Parameter, ...], zeros: frozenset[Variable], loosely: bool = False
) -> dict[Parameter, Multipliers]:
    """What multiplies each vector while it is still linear and unshifted: indexed, summed, masked or times data.

    `zeros` are the inputs that hold only zeros. Taken `loosely`, a free intercept is no shift, a function such as
    ``clip`` is passed before the data are met, and the b of ``exp(X @ b)`` rescales, as it does if X has a constant.
    """
    if not vectors:
        return {}
    parameters = {p.value: p for p in structure.parameters}
    walks = {vector: _products_with(structure, vector, zeros, loosely) for vector in vectors}
    if not any(factors for _, factors in walks.values()):
        return {vector: Multipliers(set(), set(), set()) for vector in vectors}
    direct = sources(_arguments_of_densities(structure), [x for products, _ in walks.values() for x in products])
    found = {}
    for vector, (_, factors) in walks.items():
        positive = {x for x, made in factors.items() if made or _is_scale(parameters[x])}
        groups = (positive - direct, positive & direct, factors.keys() - positive)
        found[vector] = Multipliers(*({parameters[x] for x in group} - {vector} for group in groups))
    return found


@lru_cache(maxsize=64)
def potentials_without_data(structure: Structure) -> frozenset[str]:
    """The Potentials that read no array of data, other than indices, in a model whose other terms do."""
    data = {x for x in structure.inputs if getattr(x, "ndim", 0)} - index_inputs(structure)
    potentials = [term for term in structure.terms if term.kind == "potential"]
    without = frozenset(term.name for term in potentials if data.isdisjoint(sources([term.graph])))
    return without if structure.responses or len(without) < len(potentials) else frozenset()


@lru_cache(maxsize=64)
def lengths(structure: Structure, effects: tuple[str, ...]) -> set[str]:
    """The free variables that bend a curve of the data before they meet the named effects, as a length does."""
    latent = {p.value for p in structure.parameters if p.name in effects}
    with_data = {x for x in structure.inputs if getattr(x, "ndim", 0)}

    def has_data(x: Variable) -> bool:
        return x in with_data or (isinstance(x, Constant) and np.size(x.data) > 1)

    curves = []
    for step, operation, operands in _steps(structure):
        if not latent.isdisjoint(operands):
            latent.update(step.outputs)
        elif isinstance(step.op, ARange) or any(map(has_data, operands)):
            with_data.update(step.outputs)
            if operation in (OpClass.EXP, OpClass.POWER, OpClass.NONLINEAR):
                curves += operands
    bending = sources(curves)
    return {p.name for p in structure.parameters if p.value in bending}


def _products_with(
    structure: Structure, vector: Parameter, zeros: frozenset[Variable], loosely: bool
) -> tuple[set[Variable], dict[Variable, bool]]:
    """The products that `vector` enters linearly, and the `_factors` of what it is multiplied by in them."""
    parameters = {p.value for p in structure.parameters}
    varying = set(parameters)
    with_data = {x for x in structure.inputs if getattr(x, "ndim", 0)}
    carriers = {vector.value}  # the tensors that are linear in the vector
    # Those that are one element of it, and those that are the exponential of a carrier, or could be.
    elements = set() if vector.value.ndim else {vector.value}
    exponentials = {vector.value} if vector.transform_name == "log" else set()
    bent: set[Variable] = set()  # what is made of an element, and is not linear in it
    shaping: set[Variable] = set()  # what bends a curve of the data that an element multiplies
    is_regression = False
    products: set[Variable] = set()
    factors: dict[Variable, bool] = {}
    for step, operation, operands in _steps(structure):
        if not with_data.isdisjoint(operands):
            with_data.update(step.outputs)
        if varying.isdisjoint(step.inputs):
            continue
        varying.update(step.outputs)
        if operation in MOVING and operands[0] in exponentials:
            exponentials.update(step.outputs)
        is_raised = operation is OpClass.POWER and operands[0] in exponentials  # exp(z) ** sd is exp(sd * z)
        if carriers.isdisjoint(operands) and not is_raised:
            continue
        partners = [x for x in operands if x not in carriers]
        is_divided = operation is OpClass.DIVIDE and step.inputs[1] not in carriers
        # A regression that feeds a loop or a filter has coefficients, and no innovations.
        is_regression |= operation is OpClass.MATMUL and varying.isdisjoint(partners) and step.outputs[0] in with_data
        is_driving = not elements and not is_regression and not carriers.isdisjoint(_driving_inputs(step))
        if operation in _PRODUCTS or is_divided or is_raised or is_driving:
            others = operands[1:] if is_raised else partners
            found = _factors(others, parameters, varying, with_data, loosely, is_whole=not elements)
            factors |= found
            if elements:
                shaping |= sources(_curves_in(others, varying, with_data))
            products.update(step.outputs if found else ())
            carriers.update(() if is_raised else step.outputs)
        elif operation is OpClass.EXP:
            exponentials.update(step.outputs)
        elif operation in SUMS:
            is_intercept = not elements.isdisjoint(operands) and step.outputs[0] in with_data
            shifts = [x for x in partners if _shifts(x, varying, zeros) and not (loosely and x in varying)]
            if not is_intercept and not shifts:
                carriers.update(step.outputs)
        elif operation in _LINEAR or (loosely and operation is OpClass.NONLINEAR and step.outputs[0] not in with_data):
            carriers.update(step.outputs)
            if operation in MOVING and (operands[0] in elements or not step.outputs[0].ndim):
                elements.update(step.outputs)
        if not elements.isdisjoint(operands) and carriers.isdisjoint(step.outputs):
            bent.update(step.outputs)
    factors = {x: is_positive for x, is_positive in factors.items() if x not in shaping}
    # If data also see it as it is, or see an element in another role, they can tell its size.
    seen = _seen_by_data(structure)
    if not factors or vector.value in sources(seen, products) or not bent.isdisjoint(sources(seen)):
        return set(), {}
    return products, factors


@lru_cache(maxsize=64)
def _steps(structure: Structure) -> list[tuple[Apply, OpClass, list[Variable]]]:
    """The nodes whose values reach a density, in order, each with its class and its operands."""
    steps = [(step, class_of(step), _operands(step)) for step in toposort(_arguments_of_densities(structure))]
    return [entry for entry in steps if entry[1] is not OpClass.SHAPE]


def _seen_by_data(structure: Structure) -> list[Variable]:
    """`_arguments_of_densities`, less the Potentials that may be the density of a latent variable."""
    ends = _arguments_of_densities(structure)
    names = [term.name for term in structure.terms if term.kind == "potential"]
    first = len(ends) - len(names)
    if structure.responses:
        return ends[:first]
    without = potentials_without_data(structure)
    return ends[:first] + [x for name, x in zip(names, ends[first:], strict=True) if name not in without]


def _driving_inputs(step: Apply) -> list[Variable]:
    """The inputs that may be innovations: a solve's right side, a loop's sequences, or either side of a convolution."""
    op = core_op_of(step.op)
    if isinstance(op, AbstractConvolveNd):
        return step.inputs[:2]
    if isinstance(op, Scan):
        return step.inputs[1 : 1 + scan_layout(op).n_sequences]
    return step.inputs[1:] if isinstance(op, SolveBase) else []


def _is_scale(p: Parameter) -> bool:
    return p.transform_name.startswith(_TRANSFORMS_OF_SCALES)


def _shifts(x: Variable, varying: set[Variable], zeros: frozenset[Variable]) -> bool:
    """Whether adding `x` gives a vector a location, as an intercept or a cut point does. Another effect does not."""
    if x in varying:
        return all(x.type.broadcastable)
    while x.owner and class_of(x.owner) in MOVING:
        x = x.owner.inputs[0]
    return bool(np.any(x.data)) if isinstance(x, Constant) else x not in zeros  # a sum built in a loop begins at zero


def _operands(step: Apply) -> list[Variable]:
    """A node's inputs, less those that only say which elements to take."""
    operation = class_of(step)
    if operation in MOVING:
        return step.inputs[:1]
    if isinstance(step.op, UPDATES):
        return step.inputs[:2]
    return step.inputs[1:] if operation is OpClass.SELECT else step.inputs


def _factors(
    graphs: list[Variable],
    free: Collection[Variable],
    varying: set[Variable],
    with_data: set[Variable],
    loosely: bool,
    is_whole: bool,
) -> dict[Variable, bool]:
    """The free variables that can rescale `graphs` as a whole, each with whether it is made positive on the way.

    In ``sd * x``, ``exp(a + b * x)`` and ``cholesky(eta**2 * K + jitter)`` they are sd, a and eta. The k of
    ``exp(-k * x)`` or ``x / (k + x)`` is none: it changes the shape of a curve, as in ``x**k``. Whatever makes a
    matrix counts, as a covariance's length does, if the vector `is_whole`, and not taken element by element.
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
        if operation is OpClass.POWER and operands[0] not in varying and operands[0] not in with_data:
            operation = OpClass.EXP  # as 10 ** a is
        if operation is OpClass.OTHER and not is_whole:
            continue
        has_open_exponent = operation is OpClass.POWER and any(y in varying or y in with_data for y in operands[1:])
        if has_open_exponent and x in with_data and within != "matrix":
            continue
        may_be_bent = x in with_data and not (loosely and operation is OpClass.MATMUL)
        if may_be_bent and not _keeps_factors(operation, within, varying.issuperset(operands)):
            continue
        if operation is OpClass.EXP:
            within = "exponent"
        elif operation is OpClass.OTHER:
            within = "matrix"
        positive = positive or operation in (OpClass.EXP, OpClass.POSITIVE)
        pending += [(operand, within, positive) for operand in operands]
    return found


def _curves_in(graphs: list[Variable], varying: set[Variable], with_data: set[Variable]) -> list[Variable]:
    """The factors of `graphs` in which parameters meet data by more than a product, as in ``1 - exp(-x / tau)``.

    Data can tell the size of any parameter there, so it is no scale, even if it is a factor too.
    """
    curves, pending, seen = [], list(graphs), set()
    while pending:
        x = pending.pop()
        if x in seen or x not in varying or x not in with_data:
            continue
        seen.add(x)
        if class_of(x.owner) in _LINEAR - SUMS or class_of(x.owner) is OpClass.DIVIDE:
            pending += _operands(x.owner)
        else:
            curves.append(x)
    return curves


def _keeps_factors(operation: OpClass, within: str, all_vary: bool) -> bool:
    """Whether what rescales an input of a node that involves data also rescales the product, exponent or matrix."""
    if operation in SUMS:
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
