"""A Scan's derivatives without a loop.

Once the loop has produced its states S from its inputs a, they satisfy S = F(S, a), where F is the loop's body applied
to all steps at once. F has rows, and I - dF/dS is sparse and triangular. By the implicit function theorem,

    tangents:  dS = (I - dF/dS)^-1 (dF/da) da
    adjoints:  the gradient of w'S in a is that of v'F, where v = (I - dF/dS)^-T w is held constant,

and the Hessian of w'S is that of v'F along the tangents (dS, da).
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from scipy import sparse
from scipy.sparse.linalg import splu

from mapfit.compat.pytensor import scan_layout
from mapfit.graph.expression.scalar_ops import has_real_elements
from mapfit.graph.rewrite import once_per_node, open_wrapped, opened_step
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.program import Address, OpStage, Program
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.tape import Tape
from mapfit.hessian.tensor_op import Operation

if TYPE_CHECKING:
    from mapfit.hessian.function import Function


@once_per_node
def all_steps(step: Apply) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """Stand-ins for a Scan's outputs and inputs, and the graph F of them."""
    layout = scan_layout(step.op)
    states, inputs = ([x.type.clone(shape=[None] * x.ndim)() for x in group] for group in (step.outputs, step.inputs))
    count, taps = inputs[0], layout.reads
    lags, buffers = [-min(reads) for reads in taps], inputs[1 + layout.n_sequences :]
    batched = [sequence[:count] for sequence in inputs[1 : 1 + layout.n_sequences]]
    batched += [s[lag + tap :][:count] for s, lag, reads in zip(states, lags, taps, strict=False) for tap in reads]
    batched += inputs[len(inputs) - layout.n_constants :]
    cores, body = opened_step(step)
    batched = [
        pt.specify_shape(x, (*[None] * (x.ndim - core.ndim), *core.type.shape))
        for x, core in zip(batched, cores, strict=True)
    ]
    results = vectorize_graph(body, dict(zip(cores, batched, strict=True)))
    results = [pt.broadcast_to(x, (count, *tuple(s.shape)[1:])) for x, s in zip(results, states, strict=True)]
    begun = [pt.concatenate([buffer[:lag], x]) for buffer, lag, x in zip(buffers, lags, results, strict=False)]
    return states, inputs, open_wrapped([*begun, *results[len(lags) :]], {})


def lags_of(stage: OpStage) -> list[int] | None:
    """How many initial values each output of a Scan has. None unless it keeps all of a fixed number of real steps."""
    layout = scan_layout(stage.step.op)
    real = all(map(has_real_elements, stage.step.outputs))
    steps = stage.inputs[0]
    if layout.stops_early or layout.n_overwritten or layout.n_carried or not real or isinstance(steps, Address):
        return None
    lags = [-min(reads) for reads in layout.reads] + [0] * layout.n_series
    whole = all(shape[0] == steps + lag for shape, lag in zip(stage.shapes, lags, strict=True))
    return lags if whole else None


class ScanStates:
    """The `Stage` of a Scan. `make_function` is `Function`. Raises NotRowwise for a Scan that F cannot stand for."""

    def __init__(self, stage: OpStage, make_function: Callable[[Program], "Function"]) -> None:
        if lags_of(stage) is None:
            raise NotRowwise
        states, inputs, graphs = all_steps(stage.step)
        self.size = stage.size
        self.operation = Operation(stage)
        self._addresses = [x for x in stage.inputs if isinstance(x, Address)]
        moving = [*states, *(x for x, given in zip(inputs, stage.inputs, strict=True) if isinstance(given, Address))]
        shapes = [*stage.shapes, *(x.columns.shape for x in self._addresses)]
        self._ends = np.cumsum([0, *map(math.prod, shapes)])
        columns = {x: np.arange(*self._ends[i : i + 2]).reshape(shapes[i]) for i, x in enumerate(moving)}
        data = {x: given for x, given in zip(inputs, stage.inputs, strict=True) if x not in columns}
        length = int(self._ends[-1])
        folder = Folder(data, columns, np.ones(length))
        try:
            folder.learn(graphs)
        except ValueError as error:  # a shape within the body changes from step to step
            raise NotRowwise from error
        self.body = [make_function(trace(folder, graph, np.zeros(length, bool))) for graph in graphs]
        self._designs = [function.sparse_designs(np.arange(self.size), length) for function in self.body]

    def values(self, tape: Tape) -> np.ndarray:
        """The states, from running the loop."""
        return self.operation.evaluate(self.operation.inputs(tape))

    def _linearised(self, tape: Tape) -> tuple[np.ndarray, Callable]:
        """F's argument, and a solver for I minus F's Jacobian in the states."""
        if self not in tape.saved:
            inputs = [tape.values[x.source][x.columns.ravel()] for x in self._addresses]
            point = np.concatenate([tape.values[tape.stages.index(self) + 1], *inputs])
            blocks = [
                function.last.sparse_jacobian(function.tape(point, None, tape.keep_zeros), designs, self.size)
                for function, designs in zip(self.body, self._designs, strict=True)
            ]
            feedback = sparse.vstack(blocks)
            solve = _no_solution
            if np.isfinite(feedback.data).all():
                solve = splu(sparse.csc_array(sparse.eye_array(self.size) - feedback), diag_pivot_thresh=0.0).solve
            tape.saved[self] = point, solve
        return tape.saved[self]

    def _input_jacobian(self, tape: Tape) -> np.ndarray:
        return np.concatenate([tape.jacobian(x.source)[x.columns.ravel()] for x in self._addresses])

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The states' tangents, of shape (size, tape.width)."""
        point, solve = self._linearised(tape)
        basis = np.vstack([np.zeros((self.size, tape.width)), self._input_jacobian(tape)])
        return solve(np.concatenate([f.jacobian(point, basis) for f in self.body]))

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """The reverse pass for the states times `weights`. See `Stage.accumulate`."""
        point, solve = self._linearised(tape)
        adjoint = solve(weights, "T")
        ends = self._ends
        basis = None
        if order > 1:
            basis = np.vstack([tape.jacobian(tape.stages.index(self) + 1), self._input_jacobian(tape)])
        for i, function in enumerate(self.body):
            _, gradient, hessian = function.total(point, order, basis, adjoint[ends[i] : ends[i + 1]])
            for j, x in enumerate(self._addresses, start=len(self.body)):
                np.add.at(tape.adjoint(x.source), x.columns.ravel(), gradient[ends[j] : ends[j + 1]])
            if order > 1:
                tape.hessian += hessian


def _no_solution(right: np.ndarray, *_: str) -> np.ndarray:
    return right * np.nan
