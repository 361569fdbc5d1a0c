"""The Op for a sum over discrete variables, and the tracing rule that writes a short one out within its row."""

from typing import TYPE_CHECKING

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from scipy import sparse

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import MINUS_INFINITY, ZERO, Node
from mapfit.graph.tracing.slots import SHORT_AXIS, Asking, Index, take
from mapfit.numerics.sum_product import SumProduct, padded_rows

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

# The second derivatives of a log-sum-exp that is written out grow with the square of the number of its terms.
MOST_LEVELS_IN_A_ROW = 8


class LogSum(Op):
    """Each unit's log sum under `plan`, from vectors that hold the plan's tables one after another."""

    def __init__(self, plan: SumProduct) -> None:
        self.plan = plan

    def make_node(self, *tables: Variable) -> Apply:
        """The node, whose output has an element for each unit."""
        return Apply(self, list(tables), [pt.dvector()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:  # type: ignore[override]
        """Run the plan."""
        outputs[0][0] = self.plan.run(np.concatenate(inputs)).sums


def written_out(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """A unit's log sum as one expression, if its variables are independent of each other and its terms are few."""
    plan: SumProduct = x.owner.op.plan
    if len(plan.rounds) != 1:
        return None
    (step,) = plan.rounds
    totals = plan.totals[np.atleast_1d(take(np.arange(plan.totals.shape[0]), index))]
    entries = padded_rows(totals[:, plan.size :])
    levels = np.where(entries >= 0, plan.levels[step.variables][entries], 0)
    terms_a_cell = np.diff(step.cells.indptr).max()
    terms = levels.max(axis=0).sum() * terms_a_cell + np.diff(totals.indptr).max()
    if levels.max(initial=0) > MOST_LEVELS_IN_A_ROW or terms > 2 * SHORT_AXIS:
        return None
    parts = [(yield from _added(tracer, x, totals))]
    for entry, count in zip(entries.T, levels.T, strict=True):
        cells = []
        for level in range(count.max()):
            cell = step.starts[entry] + level
            value = yield from _added(tracer, x, step.cells[_filled(cell, level < count)])
            cells.append(a.switch(a.truth(tracer.slots.column((level < count) | (count == 0))), value, MINUS_INFINITY))
        parts.append(a.switch(a.truth(tracer.slots.column(count > 0)), keeping_domain(a.logsumexp, *cells), ZERO))
    return keeping_domain(a.add, *parts)


def _filled(positions: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`positions`, with a valid one in each row that wants none, for a switch to ignore."""
    return np.where(wanted, positions, positions[wanted.argmax()])


def _added(tracer: "RowTracer", x: Variable, picks: sparse.csr_array) -> Asking[Node]:
    """In each row, the sum of the given tables' entries that the same row of `picks` marks."""
    terms = []
    first = 0
    for table in x.owner.inputs:
        (size,) = tracer.folder.shapes[table]
        for positions in padded_rows(picks[:, first : first + size]).T:
            wanted = positions >= 0
            entry = yield table, (tracer.slots.positions(_filled(positions, wanted)),)
            terms.append(a.switch(a.truth(tracer.slots.column(wanted)), a.number(entry), ZERO))
        first += size
    return keeping_domain(a.add, *terms) if terms else ZERO
