"""Resizing and drawing a distribution's graph as PyMC does, but so that they work on a copy and on new rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape

from mapfit.compat.pymc import base_op, custom_arguments, is_custom, is_distribution, untruncated
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.rewrite import copy_graph
from mapfit.numerics.bisection import least_reaching


def _custom(rv: Variable, others: Iterable[Variable]) -> Iterator[Variable]:
    for step in toposort([rv], blockers=[x for x in others if x is not rv]):
        if isinstance(step.op, CustomSymbolicDistRV):
            yield step.default_output()
        elif isinstance(step.op, TruncatedRV) and isinstance(base_op(step.op), CustomSymbolicDistRV):
            yield untruncated(step)


def has_custom(rv: Variable) -> bool:
    """Whether the graph of `rv` holds a CustomDist."""
    return any(is_custom(step.op) for step in toposort([rv]))


def resized(rv: Variable, size: tuple, others: Iterable[Variable]) -> Variable:
    """`change_dist_size`, which for a CustomDist goes back to the parameters in the user's own model."""
    ours = {x: x for x in others}
    for custom in _custom(rv, others):
        pairs = zip(
            custom_arguments(change_dist_size(custom, (1,) * (custom.ndim - custom.owner.op.ndim_supp))),
            custom_arguments(custom),
            strict=True,
        )
        ours |= {theirs: x for theirs, x in pairs if not isinstance(x.type, RandomType)}
    (new,) = copy_graph([change_dist_size(rv, size)], ours)
    # A mixture reads its number of components from the shape of the old ones, which may no longer be drawn.
    shapes = {x: x for x in others}
    for step in toposort([new], blockers=list(shapes)):
        shape = _declared_shape(step.inputs[0]) if isinstance(step.op, Shape) else None
        if shape is not None:
            shapes[step.out] = shape
    return _with_plain_constants(copy_graph([new], shapes)[0], others)


def _with_plain_constants(rv: Variable, others: Iterable[Variable]) -> Variable:
    """PyMC leaves an infinite limit out of a density only if it is a constant, and resizing gives it more axes."""
    replaced = {x: x for x in others}
    for step in toposort([rv], blockers=list(replaced)):
        inner = replaced.get(step.inputs[0], step.inputs[0]) if step.inputs else None
        if isinstance(step.op, DimShuffle) and isinstance(inner, Constant) and inner.data.size == 1:
            replaced[step.out] = pt.constant(inner.data.reshape((1,) * step.out.ndim))
    return copy_graph([rv], replaced)[0]


def _declared_shape(x: Variable) -> Variable | None:
    if not is_distribution(x):
        return None
    op, support = x.owner.op, x.type.shape[x.ndim - x.owner.op.ndim_supp :]
    size = op.size_param(x.owner) if isinstance(op, RandomVariable) or op.extended_signature else None
    if getattr(size, "ndim", None) == 1 and None not in support:
        return pt.concatenate([size, np.array(support, int)])
    return None if None in x.type.shape else pt.as_tensor(np.array(x.type.shape, int))


def without_rejection(rv: Variable, others: Iterable[Variable]) -> Variable:
    """The graph with each Truncated drawn from its CDF, where PyMC would draw until it is within its limits.

    That loop keeps room for 10,000 tries of every row, and gives up if the limits hold little probability.
    """
    replaced = {x: x for x in others}
    for step in toposort([rv], blockers=list(replaced)):
        if isinstance(step.op, TruncatedRV) and any(isinstance(x.op, Scan) for x in toposort(step.op.inner_outputs)):
            replaced[step.default_output()] = _by_inversion(step)
    return copy_graph([rv], replaced)[0]


def _by_inversion(step: Apply) -> Variable:
    inputs = [x if isinstance(x.type, RandomType) else x.type() for x in step.inputs]
    moving = [k for k, x in enumerate(step.inputs) if not isinstance(x.type, RandomType)]
    rv = step.op.make_node(*inputs).default_output()
    value = pt.tensor(shape=(None,) * rv.ndim, dtype=rv.dtype)
    discrete = not rv.dtype.startswith("float")
    log_cdf = as_function([value, *(inputs[k] for k in moving)], [pm.logcdf(rv, value)])

    def invert(uniform: np.ndarray, *arguments: Any) -> np.ndarray:
        lower, upper = arguments[-2:]
        start = np.broadcast_to(np.clip(1.0, lower, upper), uniform.shape)

        def heights(y: np.ndarray) -> np.ndarray:
            return np.where(y < lower, -np.inf, np.where(y >= upper, 0.0, log_cdf(y.astype(rv.dtype), *arguments)[0]))

        return least_reaching(heights, np.log(uniform), start, np.ones(uniform.shape), discrete).astype(rv.dtype)

    base = untruncated(step)
    size = base.owner.op.size_param(base.owner)
    uniform = pt.random.uniform(size=size, rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]
    arguments = [uniform, *(step.inputs[k] for k in moving)]
    return FromFunctionOp(invert, [x.type for x in arguments], [step.default_output().type], None)(*arguments)
