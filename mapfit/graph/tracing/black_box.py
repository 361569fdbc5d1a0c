"""Parts of a graph that are only ever run, and so are differentiated by differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.tensor import tensor

from mapfit.graph.backends.tensor_ops import as_function
from mapfit.graph.expression.scalar_ops import has_real_elements
from mapfit.graph.tracing.folding import Folder


class BlackBox(Op):
    """A function of arrays that gives one real array, and has no rule for its derivatives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = np.asarray(self.function(*inputs), float)

    def applied(self, inputs: Sequence[Variable], ndim: int) -> Apply:
        """The node for these inputs, whose output has `ndim` axes."""
        return Apply(self, list(inputs), [tensor(dtype="float64", shape=(None,) * ndim)])


def has_traceable_inputs(folder: Folder, step: Apply) -> bool:
    """Whether a node reads no complex number, and all that moves with the parameters is dense and of one shape."""
    if not folder.ragged.isdisjoint([*step.inputs, *step.outputs]):
        return False
    moving_are_real = all(has_real_elements(x) for x in step.inputs if folder.varies(x))
    return moving_are_real and not any(getattr(x, "dtype", "").startswith("complex") for x in step.inputs)


def boxed(folder: Folder, x: Variable) -> Variable:
    """`x` as a black box of the parameters themselves, so that its differences cost no more for many rows."""
    known = [*folder.columns, *folder.values]
    inputs = [leaf for leaf in ancestors([x], known) if leaf in folder.columns or leaf in folder.values]
    run = as_function(inputs, [x])
    shape = folder.shapes[x]
    box = BlackBox(lambda *values: run(*values)[0]).applied(inputs, len(shape)).out
    folder.shapes[box] = shape
    return box
