"""The values that each element of a discrete variable is summed over."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.shape import Shape, Shape_i

from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.tracing.folding import Folder
from mapfit.model.usage import sources
from mapfit.numerics.bisection import boundary

# A count with no bound is first summed this far past its start, on each side. The fit widens that as it needs.
FIRST_REACH = 64
# A bounded support is summed like one with no bound if it is wider than the first number, and the variable has more
# values in all than the second.
WIDE_SUPPORT = 1_000
MANY_VALUES = 2_000_000


class Range(NamedTuple):
    """For each element, flattened: the least and the greatest value in the sum, and whether the support goes on."""

    least: np.ndarray
    greatest: np.ndarray
    is_cut_below: np.ndarray
    is_cut_above: np.ndarray


def range_of(
    value: Variable, log_density: Variable, point: Mapping[Variable, Any], free: Collection[Variable], reach: int
) -> Range:
    """The support of `value` where its `log_density` proves it bounded, and else `reach` values on from its start.

    `point` holds the data and every variable's start, and `free` has the variables whose values are unknown.
    """
    folder = Folder(point)
    start = np.asarray(point[value], float)
    others = set(free) - {value}
    tests = [test for test in _exclusions(log_density, folder, set(free)) if others.isdisjoint(sources([test[0]]))]
    folder.learn([log_density])
    graphs = [test for test, _ in tests]
    reading = {value}
    for step in toposort(graphs):
        if not isinstance(step.op, Shape | Shape_i) and not reading.isdisjoint(step.inputs):
            reading.update(step.outputs)
    known = {x: folder.values[x] for x in sources(graphs) - reading}

    def is_allowed(values: np.ndarray) -> np.ndarray:
        trial = Folder(known | {value: values.astype(np.int64)})
        allowed = np.ones(values.shape, bool)
        for test, excluding in tests:
            excluded = np.asarray(trial.value(test), bool) == excluding
            if excluded.size in (1, values.size):
                allowed &= ~excluded.reshape(values.shape if excluded.size > 1 else ())
        return allowed

    lower, upper = (boundary(is_allowed, start, np.full(start.shape, step), True)[0].ravel() for step in (-1.0, 1.0))
    # A mixture of counts, such as a zero-inflated one, excludes -1 in each of its components only.
    if np.isinf(lower).any() and (start >= 0).all() and _excludes(-1, value, log_density, point):
        lower = np.maximum(lower, 0)
    # Counts with a given total, such as indicators of one class, exclude no value of an element by itself.
    are_vectors = folder.shapes[log_density] == start.shape[:-1] != start.shape
    are_counts = are_vectors and np.isinf(upper).all() and (lower == 0).all()
    if are_counts and all(_excludes(start + one, value, log_density, point) for one in np.eye(start.shape[-1])):
        upper = np.broadcast_to(start.sum(axis=-1, keepdims=True), start.shape).ravel()
    is_whole = upper - lower <= max(WIDE_SUPPORT, MANY_VALUES / start.size)
    least = np.where(is_whole, lower, np.maximum(lower, start.ravel() - reach))
    greatest = np.where(is_whole, upper, np.minimum(upper, start.ravel() + reach))
    return Range(least.astype(np.int64), greatest.astype(np.int64), least > lower, greatest < upper)


def _excludes(numbers: Any, value: Variable, log_density: Variable, point: Mapping[Variable, Any]) -> bool:
    trial = Folder({**point, value: np.full(np.shape(point[value]), numbers, np.int64)})
    return bool(np.all(trial.value(log_density) == -np.inf))


def _exclusions(x: Variable, folder: Folder, free: set[Variable]) -> Iterator[tuple[Variable, bool]]:
    """Each condition, with its truth value, under which the log density `x` is minus infinity whatever else holds."""
    step = x.owner
    if step is None:
        return
    if isinstance(step.op, (Alloc, CheckAndRaise, *PASS_THROUGH)):
        yield from _exclusions(step.inputs[0], folder, free)
    elif isinstance(scalar_op_of(step.op), ps.Switch):
        condition, *branches = step.inputs
        for branch, other, truth in zip(branches, branches[::-1], (True, False), strict=True):
            if free.isdisjoint(sources([branch])) and np.all(folder.value(branch) == -np.inf):
                yield from ((part, truth) for part in _alternatives(condition, ps.OR if truth else ps.AND))
                yield from _exclusions(other, folder, free)


def _alternatives(condition: Variable, connective: type) -> Iterator[Variable]:
    if condition.owner is not None and isinstance(scalar_op_of(condition.owner.op), connective):
        for part in condition.owner.inputs:
            yield from _alternatives(part, connective)
    else:
        yield condition
