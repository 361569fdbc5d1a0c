"""Which of a model's variables are data, and what identifies the model apart from them."""

from collections.abc import Hashable, Iterable
from types import FunctionType

import numpy as np
import pymc as pm
from pymc.logprob.transforms import Transform
from pymc.ode import DifferentialEquation
from pytensor.compile.ops import FromFunctionOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from mapfit.compat.pymc import (
    base_op,
    family_name,
    is_custom,
    reads_bounds_from_distribution,
    reads_shared_variables,
    size_argument,
)
from mapfit.compat.pytensor import arrays_in_body
from mapfit.graph.rewrite import operations_within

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


def data_and_key(model: pm.Model, outputs: list[Variable]) -> tuple[list[Variable], Hashable | None]:
    """The variables under `outputs` that hold data, and a key that is equal for models that differ only in those.

    The key is None for a model whose structure must not be shared.
    """
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    always = {x for x in ancestors(observed) if x.owner is None and np.ndim(getattr(x, "data", 0))}
    always |= {x for x in observed if x.owner is None}
    sized = [*model.observed_RVs, *(rv for rv in model.free_RVs if _may_change_length(rv))]
    always |= {size for rv in sized for size in size_inputs(rv, model.basic_RVs)}
    numbers: dict[Variable, int] = {}
    data: list[Variable] = []
    parts: list[Hashable] = []

    def number(x: Variable) -> int:
        if x not in numbers:
            numbers[x] = len(numbers)
            if x.owner is None:
                if x in always or _is_data(x):
                    data.append(x)
                    parts.append(("data", x.type))
                else:
                    parts.append((x.type, _constant_key(x)))
        return numbers[x]

    steps = list(toposort(outputs))
    for step in steps:
        parts.append((step.op, *map(number, step.inputs), *map(number, step.outputs)))
    parts.append(tuple(map(number, outputs)))
    transforms = [_transform_key(model.rvs_to_transforms[rv]) for rv in model.free_RVs]
    operations = [op for step in steps for op in operations_within(step.op)]
    equations = [op for op in operations if isinstance(op, DifferentialEquation)]
    groups = (model.free_RVs, model.observed_RVs, model.potentials, model.deterministics)
    key = (
        tuple(parts),
        tuple(transforms),
        tuple(model.named_vars),
        tuple(tuple(x.name for x in g) for g in groups),
        # Equations are equal if their functions are, which may have read other globals when each was declared.
        tuple((op, id(op)) for op in equations),
        # A Scan stays equal to itself when an array that its step reads is changed in place.
        tuple(_constant_key(x) for op in operations if isinstance(op, Scan) for x in arrays_in_body(op)),
    )
    by_class = {(type(op), type(base_op(op))): op for op in operations}
    reusable = all(map(_is_stateless, by_class.values())) and not any(map(reads_shared_variables, equations))
    reusable &= all(_is_stateless_transform(model.rvs_to_transforms[rv]) for rv in model.free_RVs)
    return data, key if reusable else None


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
    return rv.name.endswith("_unobserved") or family_name(rv) in NORMAL_FAMILIES or rv.dtype.startswith("int")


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
