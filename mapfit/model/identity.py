"""Which of a model's variables are data, and what identifies the model apart from them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import compress
from types import FunctionType
from weakref import WeakValueDictionary

import numpy as np
import pymc as pm
from pymc.logprob.transforms import Transform
from pymc.ode import DifferentialEquation
from pytensor.compile.ops import FromFunctionOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from mapfit.compat.pymc import (
    base_op,
    is_custom,
    is_flat,
    reads_bounds_from_distribution,
    reads_shared_variables,
    size_argument,
)
from mapfit.compat.pytensor import arrays_in_body
from mapfit.graph.rewrite import operations_under

NORMAL_FAMILIES = ("normal", "multivariate_normal")
# A constant vector of up to this many integers may be a shape.
MOST_AXES = 4
# Where the classes come from whose equal instances always mean the same.
_STATELESS_MODULES = ("pytensor.", "pymc.distributions.", "pymc.logprob.", "pymc.dims.", "pymc.math", "mapfit.")


def _is_data(x: Variable) -> bool:
    """Single numbers and short shapes stay in the graph, because PyMC reads some of them while it builds."""
    if isinstance(x, SharedVariable):
        return not isinstance(x.type, RandomType)
    if not isinstance(x, Constant) or not hasattr(x.data, "shape"):
        return False
    could_be_shape = x.data.ndim == 1 and x.data.dtype.kind == "i"
    return x.data.size > (MOST_AXES if could_be_shape else 1)


@dataclass(frozen=True, eq=False)
class _Form:
    """What is true of all the models that differ only in the values of their graphs' roots.

    `is_data` says of each root whether it holds data. An Op `hides_values` if it is an equation, or a Scan whose step
    has arrays.
    """

    is_data: tuple[bool, ...]
    is_stateless: bool
    hides_values: bool


# Only the stateless are kept, each for as long as some structure's key has it.
_forms: WeakValueDictionary[Hashable, _Form] = WeakValueDictionary()


def data_and_key(model: pm.Model, outputs: list[Variable]) -> tuple[list[Variable], Hashable | None]:
    """The variables under `outputs` that hold data, and a key that is equal for models that differ only in those.

    The key is None for a model whose structure must not be shared.
    """
    roots, description = _described(model, outputs)
    try:
        form = _forms.get(description)
    except TypeError:  # a user's Op need not have a hash
        form = None
    if form is None:
        form = _form_of(model, outputs, roots)
        if form.is_stateless:
            _forms[description] = form
    data = list(compress(roots, form.is_data))
    transforms = [model.rvs_to_transforms[rv] for rv in model.free_RVs]
    operations = list(operations_under(outputs)) if form.hides_values else []
    equations = [op for op in operations if isinstance(op, DifferentialEquation)]
    is_stateless = form.is_stateless and all(map(_is_stateless_transform, transforms))
    if not is_stateless or any(map(reads_shared_variables, equations)):
        return data, None
    return data, (
        form,
        tuple(_constant_key(x) for x, is_data in zip(roots, form.is_data, strict=True) if not is_data),
        tuple(map(_transform_key, transforms)),
        # Equations are equal if their functions are, which may have read other globals when each was declared.
        tuple((op, id(op)) for op in equations),
        # A Scan stays equal to itself when an array that its step reads is changed in place.
        tuple(_constant_key(x) for op in operations if isinstance(op, Scan) for x in arrays_in_body(op)),
    )


def _described(model: pm.Model, outputs: list[Variable]) -> tuple[list[Variable], Hashable]:
    """The roots of a model's graphs, and all that its `_Form` depends on."""
    roots: list[Variable] = []
    numbers: dict[Variable, int] = {}
    parts: list[int | tuple] = []
    variables = list(outputs)
    for x in variables:  # which grows, by the inputs of each variable when it is first met
        if x in numbers:
            parts.append(numbers[x])
            continue
        numbers[x] = len(numbers)
        step = x.owner
        if step is None:
            roots.append(x)
            parts.append((type(x), x.type, x.name is None, getattr(getattr(x, "data", None), "shape", None)))
        else:
            # The outputs of one node are known by the number of the first to be met.
            first = min(numbers.get(output, numbers[x]) for output in step.outputs)
            parts.append((step.op, type(base_op(step.op)), len(step.inputs), x.index, first))
            variables += step.inputs
    groups = (model.free_RVs, model.observed_RVs, model.potentials, model.deterministics)
    return roots, (tuple(parts), tuple(model.named_vars), *(tuple(x.name for x in group) for group in groups))


def _form_of(model: pm.Model, outputs: list[Variable], roots: list[Variable]) -> _Form:
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    always = {x for x in ancestors(observed) if x.owner is None and np.ndim(getattr(x, "data", 0))}
    always |= {x for x in observed if x.owner is None}
    sized = [*model.observed_RVs, *(rv for rv in model.free_RVs if _may_change_length(rv))]
    always |= {size for rv in sized for size in size_inputs(rv, model.basic_RVs)}
    operations = list(operations_under(outputs))
    by_class = {(type(op), type(base_op(op))): op for op in operations}
    return _Form(
        is_data=tuple(x in always or _is_data(x) for x in roots),
        is_stateless=all(map(_is_stateless, by_class.values())),
        hides_values=any(map(_hides_values, operations)),
    )


def _hides_values(op: Op) -> bool:
    return isinstance(op, DifferentialEquation) or (isinstance(op, Scan) and bool(arrays_in_body(op)))


def _is_from_a_library(code: object) -> bool:
    return code.__module__.startswith(_STATELESS_MODULES)


def _is_stateless(op: Op) -> bool:
    """Whether equal Ops of this one's class mean the same, now and later.

    A user's Op may hold data that its equality ignores, and a user's function may read variables that have changed.
    """
    if isinstance(op, DifferentialEquation):
        return type(op) is DifferentialEquation
    if is_custom(op) or isinstance(op, FromFunctionOp) or type(op).__name__.startswith("Interpolated"):
        return False
    return _is_from_a_library(type(op)) and _is_from_a_library(type(base_op(op)))


def _is_stateless_transform(transform: Transform | None) -> bool:
    if transform is None:
        return True
    functions = [value for value in vars(transform).values() if isinstance(value, FunctionType)]
    chained = getattr(transform, "transform_list", ())
    return all(map(_is_from_a_library, [type(transform), *functions])) and all(map(_is_stateless_transform, chained))


def _may_change_length(rv: Variable) -> bool:
    """Missing responses do with new data, random effects with new groups, and discrete variables with new rows."""
    return not is_flat(rv)


def size_inputs(rv: Variable, variables: Iterable[Variable]) -> list[Variable]:
    """The sizes of a response and of its components. Held as data, they can follow a response of a new length."""
    others = {x for x in variables if x is not rv}
    sizes = (size_argument(x) for x in ancestors([rv], others) if x.owner and x not in others)
    found = [size for size in sizes if size is not None]
    measured = [x for x in ancestors(found) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    roots = (x for x in ancestors(found, measured) if x.owner is None and x.name is None)
    return [x for x in roots if getattr(x, "ndim", None) == 1 and x.dtype.startswith("int")]


def _constant_key(x: Variable) -> Hashable:
    if not isinstance(x, Constant):
        return None
    return (x.data.shape, x.data.tobytes()) if hasattr(x.data, "shape") else repr(x.data)


def _transform_key(transform: Transform | None) -> Hashable:
    if transform is None:
        return None
    if reads_bounds_from_distribution(transform):
        return "bounds of the distribution"
    settings = tuple(vars(transform).items())
    simple = all(isinstance(value, bool | int | str | tuple) for _, value in settings)
    if not simple:
        return transform
    kind: type = type(transform)
    return kind, settings
