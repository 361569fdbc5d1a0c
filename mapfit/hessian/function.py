"""A traced tensor as a function of the parameter vector, with exact first and second derivatives."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from copy import copy
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
from pymc.ode import DifferentialEquation
from pytensor.scan.op import Scan
from scipy import sparse

from mapfit.graph.expression.node import Node, walk
from mapfit.graph.expression.scalar_ops import has_unchecked_rule
from mapfit.graph.tracing.gaussian_form import GaussianForm
from mapfit.graph.tracing.kronecker_form import KroneckerForm
from mapfit.graph.tracing.log_sum import LogSum
from mapfit.graph.tracing.partial_form import PartialForm
from mapfit.graph.tracing.program import OpStage, Program, RowStage, in_rows, reaching, reads, with_expression
from mapfit.graph.tracing.ranges import Space, program_range
from mapfit.graph.tracing.repeats import with_distinct_rows
from mapfit.graph.tracing.support import is_nonsmooth
from mapfit.hessian.design import NotRowwise, sparse_design
from mapfit.hessian.factors import factor_stage
from mapfit.hessian.fused import FusedSum, fused_sum
from mapfit.hessian.gaussian_form import ConditionalBlocks, ConditionalBlocksStage, GaussianFormStage, covariance_order
from mapfit.hessian.kernels import Request
from mapfit.hessian.kronecker_form import KroneckerFormStage
from mapfit.hessian.log_sum import LogSumStage
from mapfit.hessian.moments import with_fewest_rows
from mapfit.hessian.ode import EquationStage
from mapfit.hessian.partial_form import PartialFormStage
from mapfit.hessian.predictors import Key
from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.hessian.recurrence import Recurrence
from mapfit.hessian.rows import Block, Rows
from mapfit.hessian.rule_checks import has_wrong_derivatives
from mapfit.hessian.scan import ScanStates
from mapfit.hessian.tape import Stage, Tape, retry_keeping_zeros
from mapfit.hessian.tensor_op import TensorOp, differenced_program
from mapfit.numerics.threads import UNTHREADED_MATRIX, blas_for, map_blocks
from mapfit.optimize.objective import Evaluation

# An operation with no rule is differenced in its own inputs, which loses fewer digits, up to so many a parameter.
INPUTS_PER_PARAMETER = 4
# After a stage that is as long, a sample of the rows saves little unless they are this many times as many.
SAMPLED_AFTER_LONG_STAGES = 8
# A covariance is searched with hundreds of passes, which from this many entries repay the compiling of its loops.
FEWEST_NATIVE_ENTRIES = 4_096


class Function(TwiceDifferentiable):
    """The flattened elements of a tensor, from its program. Terms, transforms and derived quantities are all these.

    `last` is the stage whose rows are the elements, and `earlier` are the stages that it reads. A result that is not
    finite is computed once more with zero times infinity taken as zero. Callers silence NumPy's floating-point
    warnings, once, around a whole solve.

    `joined` is a program of the same elements with a `GaussianForm` where this one is written out, for `shortest`.
    The elements of a covariance are `native`, and run in compiled loops if they are many.
    """

    def __init__(self, program: Program, joined: Program | None = None, native: bool = False) -> None:
        self._is_native = native
        self._load(program)
        self._joined = joined or self.program
        # A black box of a whole column would need a pass for each row.
        widest = max((stage.differenced_inputs for stage in self.earlier if isinstance(stage, TensorOp)), default=0)
        if widest and widest > INPUTS_PER_PARAMETER * len(self.columns()):
            self._difference_whole()

    def _load(self, program: Program) -> None:
        self.whole_program = program  # with the rows that repeat
        program = with_distinct_rows(program)
        *earlier, last = program
        assert isinstance(last, RowStage)
        self.program = program
        self.met_a_singularity = False  # whether some finite value has had no derivatives
        self.kept_zeros: dict[tuple[str, tuple[Key, ...]], bool] = {}  # whether the last pass of each kind had to
        self.earlier = tuple(_runnable(program, source) for source in range(1, len(program)))
        self.last = Rows(last, native=self._is_native and last.size >= FEWEST_NATIVE_ENTRIES)
        self.size = last.size
        for name in ("_fused", "_shorter"):
            vars(self).pop(name, None)
        sides = [covariance_order(x) or math.isqrt(x.size) for x in earlier if not isinstance(x, RowStage)]
        widths = [x.matrix.shape[1] for x in last.inputs if isinstance(x.matrix, np.ndarray) and len(x.matrix) > 1]
        uses_threads = sides or self.size * sum(widths) > UNTHREADED_MATRIX
        self._threads = blas_for(max([*sides, *widths])) if uses_threads else nullcontext()

    # Passes

    @cached_property
    def _shorter(self) -> "Function | None":
        shorter = with_fewest_rows(self._joined)
        return None if shorter is None else Function(shorter)

    @property
    def shortest(self) -> "Function":
        """The function with the fewest elements that is known to have the same mean, which may be this one."""
        return self._shorter or self

    @cached_property
    def _fused(self) -> FusedSum | None:
        return fused_sum((*self.earlier, self.last), Function) if self.earlier else None

    def tape(
        self,
        theta: np.ndarray,
        basis: np.ndarray | None = None,
        keep_zeros: bool = False,
        last_source: int | None = None,
    ) -> Tape:
        """The forward pass through the stages before the last, or only as far as `last_source`."""
        tape = Tape(self.earlier, [theta], basis, keep_zeros)
        if self.earlier:
            with self._threads:
                for stage in self.earlier[:last_source]:
                    tape.values.append(stage.values(tape))
        return tape

    def _backpropagate(self, tape: Tape, order: int) -> None:
        """The reverse pass: take the adjoints that the last stage left on earlier ones back to the parameters."""
        for source in range(len(self.earlier), 0, -1):
            if source in tape.adjoints:
                own = 1 if source in tape.still else order
                self.earlier[source - 1].accumulate(tape, tape.adjoints[source], own)

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The elements, of shape (size,)."""
        return retry_keeping_zeros(lambda keep_zeros: self.last.values(self.tape(theta, None, keep_zeros)), _has_no_nan)

    def values_around(self, theta: np.ndarray, moving: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """`values`, for points that differ from `theta` only in the mask `moving`. Stages that read none run once."""
        reached = reaching(self.program[:-1], moving)
        at_theta = cache(partial(self.tape, theta, None))

        def compute(point: np.ndarray, keep_zeros: bool) -> np.ndarray:
            tape = Tape(self.earlier, [point], None, keep_zeros)
            with self._threads:
                for source, stage in enumerate(self.earlier, 1):
                    tape.values.append(stage.values(tape) if reached[source] else at_theta(keep_zeros).values[source])
            return self.last.values(tape)

        return lambda point: retry_keeping_zeros(partial(compute, point), _has_no_nan)

    def jacobian_blocks(
        self, theta: np.ndarray, basis: np.ndarray | None = None, of: Key = ()
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The Jacobian of the elements, or of their derivative `of` in the predictors, a block of rows at a time."""
        tape = cache(partial(self.tape, theta, basis))

        def compute(block: Block, keep_zeros: bool) -> np.ndarray:
            return self.last.jacobian_of_block(tape(keep_zeros), block, of)

        for block in self.last.blocks:
            yield block.rows, retry_keeping_zeros(partial(compute, block), lambda result: np.isfinite(result).all())

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """The Jacobian times `basis`, of shape (size, k)."""
        return np.concatenate([block for _, block in self.jacobian_blocks(theta, basis)])

    def values_and_norms(self, theta: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`values`, and the length of each row of `jacobian`, from one pass."""
        values, norms = np.empty(self.size), np.empty(self.size)

        def fill(tape: Tape, block: Block) -> None:
            jacobian = self.last.jacobian_of_block(tape, block, (), values[block.rows])
            np.sqrt(np.einsum("ij,ij->i", jacobian, jacobian), out=norms[block.rows])

        def compute(keep_zeros: bool) -> tuple[np.ndarray, np.ndarray]:
            tape = self.tape(theta, basis, keep_zeros)
            with self._threads:
                # The first block runs alone, and leaves on the tape the earlier stages' Jacobians, which all read.
                map_blocks(partial(fill, tape), self.last.blocks)
            return values, norms

        return retry_keeping_zeros(compute, lambda _: _has_no_nan(values) and np.isfinite(norms).all())

    def total(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Evaluation:
        """The sum of the elements times `weights`, with its gradient (p,) from order 1 and B'HB (k, k) at order 2."""
        if weights is None and self._shorter is not None:
            multiple = self.size / self._shorter.size
            return self._shorter.total(theta, order, basis, np.full(self._shorter.size, multiple))

        fused = self._fused and self._fused.total(theta, order, basis, weights)
        if fused and (_is_settled(fused) or (math.isnan(fused.value) and self._has_final_values(weights))):
            return fused

        for keep_zeros in (False, True):
            tape = self.tape(theta, basis, keep_zeros)
            if order > 1:
                tape.hessian = np.zeros((tape.width,) * 2)
                if basis is not None and self.earlier:
                    reached = reaching(self.program[:-1], basis.any(axis=1))
                    tape.still = {source for source in range(1, len(reached)) if not reached[source]}
            with self._threads:
                value = float(self.last.accumulate(tape, weights, order))
                if self.earlier and math.isfinite(value):
                    self._backpropagate(tape, order)
            total = Evaluation(value, tape.adjoint(0) if order else None, tape.hessian)
            if _is_settled(total):
                return total
        if math.isfinite(value):
            self.met_a_singularity = True
        return total

    def totals(self, thetas: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """The value of `total` at each of the points (m, p)."""
        values = self._fused.at_points(thetas, weights) if self._fused else None
        if values is None:
            values = np.full(len(thetas), np.nan)
        elif self._has_final_values(weights):
            return values
        for i in np.flatnonzero(np.isnan(values)):
            values[i] = self.total(thetas[i], 0, None, weights).value
        return values

    def _has_final_values(self, weights: np.ndarray | None) -> bool:
        """Whether a fused sum that is NaN would be so with zeros kept too."""
        return self._fused is not None and self._fused.has_final_values and (weights is None or bool(weights.all()))

    # Derivatives in the predictors, for a large set of parameters of which each element reads few

    def per_row(self, theta: np.ndarray, keys: tuple[Key, ...]) -> dict[Key, np.ndarray]:
        """The elements' derivatives in the predictors, each of shape (size,). One that is always zero is absent."""

        def compute(keep_zeros: bool) -> dict[Key, np.ndarray]:
            self.kept_zeros["rows", keys] = keep_zeros
            return self.last.per_row(self.tape(theta, None, keep_zeros), keys)

        return retry_keeping_zeros(compute, lambda result: all(map(_has_no_nan, result.values())))

    def contracted_gradient(
        self, theta: np.ndarray, factors: Mapping[Key, Any], weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The gradient, (p,), of the weighted sum of ``factors[key] * per_row[key]``, for constant factors."""

        def compute(keep_zeros: bool) -> np.ndarray:
            self.kept_zeros["contracted", tuple(factors)] = keep_zeros
            tape = self.tape(theta, None, keep_zeros)
            self.last.accumulate_contracted(tape, factors, weights)
            self._backpropagate(tape, 1)
            return tape.adjoint(0)

        return retry_keeping_zeros(compute, _has_no_nan)

    def sparse_designs(self, columns: np.ndarray, n_parameters: int) -> dict[int, sparse.csr_array]:
        """For each predictor that reads the parameters at `columns`, its matrix in them: (size, len(columns)).

        Raises NotRowwise if they also reach the elements through an earlier stage.
        """
        numbers = np.full(n_parameters, -1)
        numbers[columns] = np.arange(len(columns))
        reached = reaching(self.program[:-1], numbers >= 0)
        designs = {}
        for i, parts in enumerate(self.last.parts):
            if not self.last.form.depends_on((i,)):
                continue
            if any(reached[part.source] for part in parts):
                raise NotRowwise
            mine = [part for part in parts if not part.source and (numbers[part.columns] >= 0).any()]
            if mine:
                designs[i] = sparse_design(mine, numbers, (self.size, len(columns)))
        return designs

    def sparse_jacobian(self, theta: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
        """The Jacobian in the parameters at `columns`, of shape (size, len(columns))."""
        try:
            designs = self.sparse_designs(columns, len(theta))
        except NotRowwise:
            return sparse.csr_array(self.jacobian(theta)[:, columns])
        return retry_keeping_zeros(
            lambda keep_zeros: self.last.sparse_jacobian(self.tape(theta, None, keep_zeros), designs, len(columns)),
            lambda result: _has_no_nan(result.data),
        )

    # Related functions

    def select(self, rows: np.ndarray) -> "Function":
        """The function that has only the elements at the positions `rows`."""
        return Function((*self.program[:-1], in_rows(self.last.stage, rows)), native=self._is_native)

    def with_expression(self, expression: Node) -> "Function":
        """The function for another expression of the same rows, data and inputs, with no checks."""
        return Function(with_expression(self.program, self.last.stage, expression))

    # What is known of its form

    @property
    def expression(self) -> Node:
        """The scalar expression of one element."""
        return self.last.stage.expression

    @property
    def checks(self) -> tuple[str, ...]:
        """PyMC's words for the conditions without which an element is NaN."""
        return tuple(dict.fromkeys(words for _, words in self.last.stage.checks))

    @property
    def is_single_stage(self) -> bool:
        """Whether each element is an expression of linear predictors in the parameters themselves."""
        return not self.earlier

    def gains_from_a_sample(self, size: int) -> bool:
        """Whether a sum over `size` of the elements costs much less than the whole. Earlier stages stay whole."""
        if self._shorter is not None:
            return False
        is_long_before = any(stage.size >= self.size for stage in self.earlier)
        return self.size > (SAMPLED_AFTER_LONG_STAGES if is_long_before else 2) * size

    @property
    def longest_stage(self) -> int:
        """The greatest number of elements in one stage."""
        return max(stage.size for stage in self.program)

    @property
    def has_a_loop(self) -> bool:
        """Whether a stage runs a Scan or solves a differential equation."""
        return any(isinstance(x, OpStage) and isinstance(x.step.op, Scan | DifferentialEquation) for x in self.program)

    @property
    def expressions(self) -> list[Node]:
        """The scalar expression of each stage that has rows."""
        return [stage.expression for stage in self.program if isinstance(stage, RowStage)]

    @property
    def has_a_log_sum(self) -> bool:
        """Whether a stage sums over discrete variables."""
        return any(isinstance(stage, LogSumStage) for stage in self.earlier)

    @property
    def has_nonsmooth_rows(self) -> bool:
        """Whether the expression of some stage of rows has a corner or a jump."""
        return is_nonsmooth(tuple(stage for stage in self.program if isinstance(stage, RowStage)))

    @property
    def is_opaque(self) -> bool:
        """Whether a tensor operation has no derivative rule."""
        return any(isinstance(stage, TensorOp) and stage.differenced for stage in self.earlier)

    def is_differenced(self, theta: np.ndarray) -> bool:
        """Whether any derivative is taken by differences, on the branch that `theta` is on."""
        tape = self.tape(theta)
        stages = [stage for stage in (*self.earlier, self.last) if isinstance(stage, Rows)]
        return self.is_opaque or any(stage.kernel(tape, Request(stage.form, 2)).differenced for stage in stages)

    def columns(self) -> np.ndarray:
        """The positions of the parameters that the function reads, in order."""
        direct = [x.columns.ravel() for stage in self.program for x in reads(stage) if not x.source]
        return np.flatnonzero(np.bincount(np.concatenate([np.zeros(0, int), *direct])))

    @property
    def data(self) -> tuple[np.ndarray, ...]:
        """The columns of data that the elements' expression reads, each of shape (size,)."""
        return self.last.stage.data

    def times_of_events(self) -> dict[int, np.ndarray]:
        """`EquationStage.places` of all its differential equations, by the position of the parameter."""
        equations = [stage for stage in self.earlier if isinstance(stage, EquationStage)]
        return {j: values for stage in equations for j, values in stage.places()}

    def columns_of_parts(self) -> set[frozenset[int]]:
        """For each part of an element's expression, the positions of the parameters that it reads directly."""
        reads: dict[Node, frozenset[int]] = {}
        for node, parts in zip(self.last.form.nodes, self.last.parts, strict=True):
            reads[node] = frozenset(j for part in parts if not part.source for j in part.columns.tolist())
        for node in walk([self.last.form.expression]):
            if node not in reads:
                reads[node] = frozenset().union(*(reads[arg] for arg in node.args))
        return set(reads.values())

    def range_over(self, space: Space) -> tuple[np.ndarray, np.ndarray]:
        """Bounds, each (size,), that the elements never pass in `space`. They are infinite where none is proved."""
        return program_range(self.program, space)

    def involves(self, parameters: np.ndarray) -> bool:
        """Whether the function reads a parameter in this mask."""
        return bool(parameters[self.columns()].any())

    @property
    def has_unchecked_rules(self) -> bool:
        """Whether a derivative rests on the rule of a tensor operation, or on that of a user's scalar one."""
        for stage in self.earlier:
            if isinstance(stage, TensorOp) and stage.uses_rules:
                return True
            if isinstance(stage, EquationStage) and stage.may_jump:
                return True
            if isinstance(stage, ScanStates) and any(body.has_unchecked_rules for body in stage.body):
                return True
        return any(map(_has_unchecked_rules, self.expressions))

    def distrust_wrong_rules(self, theta: np.ndarray, basis: np.ndarray | None = None) -> bool:
        """Compare derivatives that rest on unchecked rules with differences, along one line.

        The line is a random mix of the columns of `basis`, which should be about a standard error long. By default the
        function is taken for a log density, whose curvature gives such lengths. Some rules are finite and wrong, as at
        repeated eigenvalues. The function is then differenced from here on, and the result is True.
        """
        is_wrong = has_wrong_derivatives(self, theta, basis)
        if is_wrong:
            self._difference_whole()
        return is_wrong

    def _difference_whole(self) -> None:
        """From here on, take every derivative by differences in the parameters."""
        exact = copy(self)
        columns = self.columns()
        self._load(differenced_program(lambda x: exact.values(np.bincount(columns, x)), columns, self.size))
        self._joined = self.program


@lru_cache(maxsize=512)
def _has_unchecked_rules(expression: Node) -> bool:
    return any(map(has_unchecked_rule, walk([expression])))


def _has_no_nan(values: np.ndarray) -> bool:
    return not np.isnan(values).any()


def _is_settled(total: Evaluation) -> bool:
    """Whether a sum is finite with its derivatives, or plainly outside the support."""
    return total.value == -np.inf or total.finite


def _runnable(program: Program, source: int) -> Stage:
    stage = program[source - 1]
    if isinstance(stage, RowStage):
        is_a_covariance = any(covariance_order(later) and reads(later)[0].source == source for later in program)
        return Rows(stage, native=is_a_covariance and stage.size >= FEWEST_NATIVE_ENTRIES)
    if isinstance(stage, ConditionalBlocks):
        return ConditionalBlocksStage(stage)
    if isinstance(stage.step.op, LogSum):
        return LogSumStage(stage)
    if isinstance(stage.step.op, PartialForm):
        return PartialFormStage(stage)
    if isinstance(stage.step.op, KroneckerForm):
        return KroneckerFormStage(stage)
    if isinstance(stage.step.op, GaussianForm):
        return GaussianFormStage(stage)
    if isinstance(stage.step.op, Scan):
        with suppress(NotImplementedError):
            return Recurrence(stage)
        with suppress(NotRowwise):
            return ScanStates(stage, Function)
    if isinstance(stage.step.op, DifferentialEquation):
        read = (x.columns for later in program for x in reads(later) if x.source == source)
        if all((columns < math.prod(stage.shapes[0])).all() for columns in read):
            with suppress(NotImplementedError):
                return EquationStage(stage)
    return factor_stage(stage) or TensorOp(stage)
