"""A traced tensor as a function of the parameter vector, with exact first and second derivatives."""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
from pytensor.scan.op import Scan
from scipy import sparse

from mapfit.graph.expression.algebra import terms_of
from mapfit.graph.expression.node import Node
from mapfit.graph.tracing.program import Address, Linear, OpStage, Program, RowStage, with_expression
from mapfit.graph.tracing.slots import SMALL_MATRIX
from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.hessian.rows import Rows
from mapfit.hessian.scan import ScanStates
from mapfit.hessian.sparse_rows import NotRowwise, sparse_designs, sparse_jacobian
from mapfit.hessian.tape import Stage, Tape
from mapfit.hessian.tensor_op import TensorOp, differenced
from mapfit.numerics import differences
from mapfit.numerics.threads import blas_for
from mapfit.optimize.objective import Evaluation

# Differences are good to about 1e-7, and a wrong rule is wrong in its first digits.
RULE_AGREEMENT = 1e-4
# Differences at these multiples of the best step show how far they can be trusted.
RETRIALS = np.array([1.0, 0.8, 0.6])
# A whole operation has no rows to judge by, and costs a pass for each parameter. With this few, as for a
# kernel's or an ODE's, other maxima are likely and cheap to seek. With more it is a covariance matrix's.
FEW_PARAMETERS = 6


class Function(TwiceDifferentiable):
    """The flattened elements of a tensor. Log densities, transforms and derived quantities are all these.

    A result that is not finite is computed once more with zero times infinity taken as zero.
    Callers silence NumPy's floating-point warnings, once, around a whole solve.
    """

    def __init__(self, program: Program) -> None:
        self._load(program)

    def _load(self, program: Program) -> None:
        self.program = program
        *earlier, last = program
        assert isinstance(last, RowStage)
        self.earlier = tuple(map(_runnable, earlier))
        self.last = Rows(last)
        self.size = last.size
        wholes = [math.isqrt(stage.size) for stage in earlier if not isinstance(stage, RowStage)]
        widths = [x.matrix.shape[1] for x in last.inputs if isinstance(x.matrix, np.ndarray) and len(x.matrix) > 1]
        uses_threads = wholes or self.size * sum(widths) > SMALL_MATRIX / 10
        self._threads = blas_for(max([*wholes, *widths])) if uses_threads else nullcontext()

    def tape(self, theta: np.ndarray, basis: np.ndarray | None = None, keep_zeros: bool = False) -> Tape:
        tape = Tape(self.earlier, [theta], basis, keep_zeros)
        if self.earlier:
            with self._threads:
                for stage in self.earlier:
                    tape.values.append(stage.values(tape))
        return tape

    def values(self, theta: np.ndarray) -> np.ndarray:
        values = self.last.values(self.tape(theta))
        return self.last.values(self.tape(theta, keep_zeros=True)) if np.isnan(values).any() else values

    def jacobian_blocks(self, theta: np.ndarray, basis: np.ndarray | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """The rows of the Jacobian, a block at a time, along the parameters or the columns of `basis`."""
        done = 0
        for keep_zeros in (False, True):
            for rows, block in self.last.jacobian_blocks(self.tape(theta, basis, keep_zeros)):
                if not keep_zeros and not np.isfinite(block).all():
                    break
                if rows.stop > done or not self.size:
                    done = rows.stop
                    yield rows, block
            else:
                return

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([block for _, block in self.jacobian_blocks(theta, basis)])

    def total(
        self,
        theta: np.ndarray,
        order: int,
        basis: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Evaluation:
        """The weighted sum of the elements, with its gradient, and its Hessian along `basis`."""
        for keep_zeros in (False, True):
            tape = self.tape(theta, basis, keep_zeros)
            if order > 1:
                tape.hessian = np.zeros((tape.width, tape.width))
            with self._threads:
                value = self.last.accumulate(tape, weights, order)
                if self.earlier and np.isfinite(value):
                    self.carry_back(tape, order)
            result = Evaluation(float(value), tape.slope(0) if order else None, tape.hessian)
            if value == -np.inf or result.finite:
                break
        return result

    def carry_back(self, tape: Tape, order: int) -> None:
        """Take the slopes that the last stage left on earlier stages back to the parameters."""
        for source in range(len(self.earlier), 0, -1):
            if source in tape.slopes:
                self.earlier[source - 1].accumulate(tape, tape.slopes[source], order)

    def select(self, rows: np.ndarray) -> "Function":
        """The function of some of the elements only."""
        stage = self.last.stage
        inputs = tuple(
            x if x.matrix is None or x.matrix.shape[0] == 1 else Linear(x.source, x.columns, x.matrix[rows])
            for x in stage.inputs
        )
        chosen = replace(stage, size=len(rows), data=tuple(column[rows] for column in stage.data), inputs=inputs)
        return Function((*self.program[:-1], chosen))

    @property
    def expression(self) -> Node:
        """The scalar expression of one element."""
        return self.last.stage.expression

    def with_expression(self, expression: Node) -> "Function":
        """The function for another expression of the same rows, data and inputs, with no checks."""
        return Function(with_expression(self.program, self.last.stage, expression))

    @property
    def checks(self) -> tuple[str, ...]:
        """PyMC's words for the conditions without which an element is NaN."""
        return tuple(dict.fromkeys(words for _, words in self.last.stage.checks))

    @property
    def is_single_stage(self) -> bool:
        """Whether each element is an expression of linear predictors in the parameters themselves."""
        return not self.earlier

    def sparse_jacobian(self, theta: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
        """The Jacobian in the parameters at `columns`, of which each element reads few: (size, len(columns))."""
        numbers = np.full(len(theta), -1)
        numbers[columns] = np.arange(len(columns))
        try:
            designs = sparse_designs(self.program, self.last, numbers)
        except NotRowwise:
            return sparse.csr_array(self.jacobian(theta)[:, columns])
        return sparse_jacobian(self.last, designs, len(columns), self.tape(theta))

    def columns(self) -> np.ndarray:
        """The parameters that the function reads."""
        reads = (x for stage in self.program for x in stage.inputs if isinstance(x, Linear | Address))
        return np.unique(np.concatenate([np.zeros(0, int), *(x.columns.ravel() for x in reads if not x.source)]))

    def involves(self, parameters: np.ndarray) -> bool:
        return bool(parameters[self.columns()].any())

    def rows_are_concave(self, theta: np.ndarray, exempt: np.ndarray) -> bool:
        """Judged on the first block, for the predictors that involve a parameter that is not `exempt`."""
        if not all(isinstance(stage, Rows) for stage in self.earlier):
            return len(self.columns()) > FEW_PARAMETERS
        tape = self.tape(theta)
        for stage in (*self.earlier, self.last):
            assert isinstance(stage, Rows)
            if any(term.op == "logsumexp" and weight > 0 for term, weight in terms_of(stage.form.expression)[1]):
                return False  # a mixture may be concave in each parameter alone
            code = stage.kernel(tape, 2)
            second = stage.run(code, stage.blocks[0], tape)[1 + len(code.first) :]
            for (i, j), curvature in zip(code.second, second, strict=True):
                judged = any(part.source or not exempt[part.columns].all() for part in stage.parts[i])
                if i == j and judged and np.max(curvature) > 1e-8 * np.abs(curvature).max():
                    return False
        return True

    def distrust_wrong_rules(self, theta: np.ndarray) -> bool:
        """Compare derivatives that rest on PyTensor's rules for whole operations with differences, along one line.

        Some are finite and wrong, as at repeated eigenvalues. The function is then differenced from here on.
        """
        wholes = [stage for stage in self.earlier if isinstance(stage, TensorOp)]
        if not wholes or (len(self.earlier) == 1 and wholes[0].differenced):
            return False
        columns, (_, gradient, hessian), move = self.columns(), self.total(theta, 2), np.zeros(len(theta))
        spread = np.fmin(np.abs(hessian.diagonal()[columns]) ** -0.5, np.maximum(np.abs(theta[columns]), 1.0))
        move[columns] = np.random.default_rng(0).uniform(0.5, 1, len(columns)) * spread

        def line(t: float) -> np.ndarray:
            return np.array([self.total(theta + t * move, 0).value])

        step = differences.best_step(line, 0.1)
        measures = np.array([[differences.slope(line, h), differences.curvature(line, h)] for h in step * RETRIALS])
        measured = measures[0].ravel()
        gap = np.abs(measured - [gradient @ move, move @ hessian @ move]).max()
        # Where the function is noisy, it is the differences that are wrong.
        doubt = RULE_AGREEMENT * np.abs(measured).max(initial=1e-2) + 3 * np.ptp(measures, axis=0).max()
        if not gap > doubt:
            return False
        exact, width = Function(self.program), len(theta)
        self._load(differenced(lambda x: exact.values(np.bincount(columns, x, width)), columns, self.size))
        return True

    def is_differenced(self, theta: np.ndarray) -> bool:
        tape = self.tape(theta)
        rows = (stage for stage in (*self.earlier, self.last) if isinstance(stage, Rows))
        return self.is_opaque or any(stage.kernel(tape, 2).differenced for stage in rows)

    @property
    def is_opaque(self) -> bool:
        """Whether a whole operation has no derivatives of its own."""
        return any(getattr(stage, "differenced", False) for stage in self.earlier)


def _runnable(stage: RowStage | OpStage) -> Stage:
    if isinstance(stage, RowStage):
        return Rows(stage)
    if isinstance(stage.step.op, Scan):
        with suppress(NotRowwise):
            return ScanStates(stage, Function)
    return TensorOp(stage)
