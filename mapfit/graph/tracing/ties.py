"""Differences between elements and their own maximum or mean, under a root.

``sqrt(x.max() - x)`` has a root of zero in its top row, and ``sqrt(x - x.mean())`` has one where all rows are clipped.
The two sides are computed in different orders, so their last bits would decide whether the root has a value.
"""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, applys_between

from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.rewrite import once_per_node
from mapfit.graph.tracing.folding import Folder

# Two sides that differ by less than this share of their size are equal: the rounding error of a long sum.
TIED = 4e-15


def exact_ties(folder: Folder, output: Variable) -> dict[Variable, Variable]:
    """For each such difference in the graph of `output`, one that is exactly zero where its sides are tied."""
    if not folder.reductions:
        return {}
    reduced = {step.out for step in folder.reductions}
    found = {}
    for root in applys_between(folder.values, [output]):
        if _is_a_root(folder, root):
            for step in _differences_in(folder, root.inputs[0]):
                for side, other in (step.inputs, step.inputs[::-1]):
                    between = set(ancestors([other], [side]))
                    if folder.varies(side) and side in between and not reduced.isdisjoint(between):
                        found[step.out] = _exact_at_ties(step)
    folder.learn(list(found.values()))
    return found


def _is_a_root(folder: Folder, step: Apply) -> bool:
    op = scalar_op_of(step.op)
    if isinstance(op, ps.Pow) and folder.varies(step.out):
        return folder.varies(step.inputs[1]) or bool(np.any(folder.values[step.inputs[1]] % 1))
    return isinstance(op, ps.Sqrt)


def _differences_in(folder: Folder, radicand: Variable) -> Iterator[Apply]:
    """The subtractions whose zeros are those of a radicand, as they reach it by products, sizes and rearrangements."""
    pending, seen = [radicand], set()
    while pending:
        x = pending.pop()
        if x in seen or x in folder.columns or not folder.varies(x):
            continue
        seen.add(x)
        op = scalar_op_of(x.owner.op)
        if isinstance(op, ps.Sub):
            yield x.owner
        elif isinstance(op, ps.Mul | ps.TrueDiv | ps.Neg | ps.Abs | ps.Sqr):
            pending += x.owner.inputs
        else:
            pending += x.owner.inputs[: folder.moved_inputs(x.owner)]


@once_per_node
def _exact_at_ties(step: Apply) -> Variable:
    left, right = step.inputs
    difference = left - right
    return pt.switch(abs(difference) < TIED * abs(left), 0.0, difference)
