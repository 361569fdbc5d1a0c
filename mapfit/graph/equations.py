"""The right-hand side of a `pm.ode.DifferentialEquation` as a graph, and the data that it reads from outside."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise

from mapfit.compat.pymc import declared_slopes, reads_shared_variables
from mapfit.errors import ModelError
from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.rewrite import copy_node, once_per_node, open_wrapped

# The right-hand side is compared with the one that was declared at this many times, each with random states.
COMPARED_POINTS = 32
# Two ways of writing one formula agree to within this share.
SAME_SLOPE = 1e-9
# PyMC's solver has a sensitivity for each element of theta, so longer data, such as a table by day, are not put there.
MOST_PASSED_ELEMENTS = 64


@once_per_node
def slopes_of(step: Apply) -> list[Variable]:
    """The states, the time, theta, and dy / dt in them.

    The user's function is called again, since PyMC keeps only an optimised graph of it. Raises NotImplementedError
    if the two disagree, as when a global that the function reads has changed.
    """
    op = step.op
    y, t, theta = pt.vector(shape=(op.n_states,), dtype="float64"), pt.dscalar(), pt.dvector()
    inputs, declared, others = declared_slopes(op)
    random = np.random.default_rng(0)
    try:
        slopes = op.func(y, t, theta)
        (slopes,) = open_wrapped([pt.stack(slopes) if isinstance(slopes, list | tuple) else pt.atleast_1d(slopes)], {})
        shared = shared_values(slopes)
        ours, theirs = as_function([y, t, theta, *shared], [slopes]), as_function(inputs, [declared])
        for time in np.linspace(op.t0, op.times[-1], COMPARED_POINTS):
            point = random.uniform(0.1, 1, op.n_p)
            states = point[: op.n_states]
            found = ours(states, time, point[op.n_states :], *shared.values())
            expected = theirs(states.copy(), np.array(time), point, np.zeros(op.n_states * op.n_p), *others)
            if not np.allclose(found, expected, rtol=SAME_SLOPE, atol=0, equal_nan=True):
                raise NotImplementedError
    except Exception as error:  # the user's code may raise anything, with other globals or at a random point
        raise NotImplementedError from error
    return [y, t, theta, slopes]


def shared_values(graph: Variable) -> dict[Variable, np.ndarray]:
    return {x: x.get_value() for x in graph_inputs([graph]) if isinstance(x, SharedVariable)}


def with_data_in_theta(outputs: Sequence[Variable]) -> list[Variable]:
    """`outputs`, in which each equation takes the `pm.Data` that its function reads as further elements of theta.

    Inside the function they are no part of the graph: new data would not reach them, and a later `set_data` would.
    """
    new: dict[Variable, Variable] = {}
    for step in toposort(outputs):
        inputs = [new.get(x, x) for x in step.inputs]
        if isinstance(step.op, DifferentialEquation) and reads_shared_variables(step.op):
            new.update(zip(step.outputs, _opened(step, inputs), strict=True))
        elif inputs != step.inputs:
            new.update(zip(step.outputs, copy_node(step, inputs), strict=True))
    return [new.get(output, output) for output in outputs]


@dataclass(frozen=True, eq=False)
class _Slopes:
    """The function that puts its arguments for the `leaves` y, t and theta of a `graph`."""

    leaves: tuple[Variable, ...]
    graph: Variable

    def __call__(self, *arguments: Variable) -> Variable:
        return graph_replace([self.graph], dict(zip(self.leaves, arguments, strict=True)), strict=False)[0]


def _opened(step: Apply, inputs: list[Variable]) -> list[Variable]:
    """The outputs of a node like `step` on `inputs`, whose function reads no shared variable."""
    op = step.op
    try:
        y, t, theta, slopes = slopes_of(step)
    except NotImplementedError:
        return copy_node(step, inputs)
    first, given = inputs
    longer = pt.dvector()
    replacements, pieces, count = {theta: longer[: op.n_theta]}, [given], op.n_theta
    for x, value in shared_values(slopes).items():
        if value.size > MOST_PASSED_ELEMENTS:
            replacements[x] = pt.constant(value)
            pieces.append(_nothing_if_unchanged(x, value))
            continue
        replacements[x] = longer[count : count + value.size].reshape(value.shape).astype(x.dtype)
        pieces.append(x.reshape((value.size,)).astype(given.dtype))
        count += value.size
    function = _Slopes((y, t, longer), graph_replace([slopes], replacements, strict=False)[0])
    equation = DifferentialEquation(function, op.times, n_states=op.n_states, n_theta=count, t0=op.t0)
    states, sensitivities = equation(first, pt.concatenate(pieces), return_sens=True)
    states.name = step.outputs[0].name
    return [states, sensitivities[..., : op.n_p]]


def _nothing_if_unchanged(x: Variable, value: np.ndarray) -> Variable:
    """An empty vector, which raises an error if `x` is given another value."""
    message = (
        f"A differential equation's function reads {x.name!r}, which is too long to be replaced in a finished fit. "
        "Call pm.set_data and fit again, with fixed= to keep the estimates."
    )
    same = pt.eq(x, value) | (pt.isnan(x) & np.isnan(value))
    return CheckAndRaise(ModelError, message)(pt.zeros(0), same.all())
