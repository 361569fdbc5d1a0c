"""How each variable first meets the data, which tells what size of value would suit it."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from mapfit.graph.rewrite import has_named_dims
from mapfit.graph.tracing.folding import is_matmul
from mapfit.model.structure import Structure

type Kind = Literal["threshold", "intercept", "factor", "amplitude", "divisor", "coefficients", "argument", "other"]

_ARITHMETIC = (None, "add", "sub", "mul", "neg", "cast")
_COMPARISONS = ("sub", "lt", "le", "gt", "ge", "maximum", "minimum")


@dataclass(frozen=True)
class Role:
    """How a variable meets `data`.

    A ``"threshold"`` is compared with it, a ``"factor"`` multiplies it, a ``"divisor"`` divides it, and
    ``"coefficients"`` multiply it as a matrix. An ``"intercept"`` is added to a term made of it, and an
    ``"amplitude"`` multiplies a curve in it. An ``"argument"`` reaches a distribution without meeting any.
    """

    kind: Kind
    data: Variable | None = None
    logged: bool = False  # it is exponentiated on the way, so it stands for a positive value


@lru_cache(maxsize=64)
def roles(structure: Structure) -> dict[str, Role]:
    """By the name of each free variable."""
    free = {structure.named[parameter.name]: parameter.name for parameter in structure.parameters}
    # For each node, the variables that reach it untouched by data, and the nearest data that it is made of.
    pure: dict[Variable, set[str]] = {variable: {name} for variable, name in free.items()}
    source: dict[Variable, Variable] = {x: x for x in structure.inputs if getattr(x, "ndim", 0)}
    varying, logged, found = set(free), set[str](), dict[str, Role]()
    curves: set[Variable] = set()
    for step in toposort(structure.named.values(), blockers=free):
        inputs = step.inputs[:1] if isinstance(step.op, Subtensor | AdvancedSubtensor) else step.inputs
        names = {name for x in inputs for name in pure.get(x, ())}
        data = next((source[x] for x in inputs if x in source), None)
        moves = not varying.isdisjoint(step.inputs)
        varying.update(step.outputs if moves else ())
        if data is not None and (kind := _kind(step, pure, varying, curves)) is not None:
            found = {name: Role(kind, data, name in logged) for name in names} | found
            source |= {x: data if moves else x for x in step.outputs}
            if moves and (_operation(step) not in _ARITHMETIC or not curves.isdisjoint(inputs)):
                curves.update(step.outputs)
        elif names:
            pure |= dict.fromkeys(step.outputs, names)
            logged |= names if _operation(step) == "exp" else set()
    for name, role in found.items():
        # An operation of `pymc.dims` can only be evaluated once it is lowered.
        if role.data is not None and role.data.owner and any(map(has_named_dims, ancestors([role.data]))):
            found[name] = replace(role, data=structure.lower([role.data])[0])
    return {name: found.get(name, Role("argument", None, name in logged)) for name in free.values()}


def _operation(step: Apply) -> str | None:
    """The name of an elementwise operation."""
    return type(step.op.scalar_op).__name__.lower() if hasattr(step.op, "scalar_op") else None


def _kind(step: Apply, pure: dict[Variable, set[str]], varying: set[Variable], curves: set[Variable]) -> Kind | None:
    """None for an operation that only passes a variable on, such as a distribution or a change of shape."""
    if is_matmul(step.op):
        return "coefficients"
    operation = _operation(step)
    if operation in (None, "switch", "second"):
        return None if any(x in pure for x in step.inputs) else "other"
    if operation == "truediv" and step.inputs[1] in pure:
        return "divisor"
    if operation == "mul":
        return "factor" if curves.isdisjoint(step.inputs) else "amplitude"
    if operation in _COMPARISONS and not varying.issuperset(step.inputs):
        return "threshold"
    return "intercept" if operation in ("add", "sub") else "other"
