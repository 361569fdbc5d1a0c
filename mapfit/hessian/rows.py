"""The row evaluator: runs kernels on a stage's data, and applies the chain rule through its design matrices.

Row r has the value f_r(eta_1r, ..., eta_mr), where each predictor is linear in its sources: eta_i = X_i theta.
Everything that evaluates rows in NumPy does so here: values, Jacobians, X'WX and Laplace's higher derivatives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import iadd
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph.backends.base import Backend, Compiled
from mapfit.graph.backends.numpy import NUMPY, evaluate_on_data
from mapfit.graph.backends.row_loop import RowLoop
from mapfit.graph.expression.algebra import connect
from mapfit.graph.expression.node import Node
from mapfit.graph.tracing.program import RowStage
from mapfit.hessian.design import Part, as_slice, parts_of, scatter, total_of
from mapfit.hessian.directional import ELEMENTS_AT_ONCE, is_cheaper_by_direction, sums_by_direction
from mapfit.hessian.kernels import Kernel, Request, compile_kernel, has_too_many_pairs
from mapfit.hessian.predictors import Key, form_of
from mapfit.hessian.products import Products, RowSums, add_products, products, shared_design
from mapfit.hessian.summed import FEWEST_ROWS, Summed, is_worth_summing, summed, unsummed
from mapfit.hessian.tape import Tape
from mapfit.numerics.special import multiply_keeping_zeros
from mapfit.numerics.threads import BLOCK_ELEMENTS, MOST_THREADS, map_blocks

# Long enough that NumPy's calls outweigh the interpreter, short enough that a block stays in cache.
BLOCK_ROWS = 16_384
# A dense Jacobian with fewer elements than this is formed sooner than SciPy forms the sparse products that avoid it.
LARGE_JACOBIAN = 200_000
# NumPy is slow along rows shorter than this, so such a matrix is stored by columns.
SHORT_ROW = 16

# A block's weighted sum, X'g for each part of each predictor, and its share of the Hessian.
type _Summary = tuple[float, list[tuple[Part, Any]], Products | None]


@dataclass(frozen=True, eq=False)
class Block:
    """`count` consecutive rows, with their share of each predictor's matrices and of each kernel's data columns."""

    rows: slice
    count: int
    parts: tuple[tuple[Part, ...], ...]  # by predictor
    columns: dict[Kernel, list[np.ndarray]] = field(default_factory=dict)


class Rows:
    """The `Stage` of one expression over `size` rows. `backend` compiles all of its kernels.

    If `native`, every pass that has a native form runs as one loop, and not only a long kernel's second derivatives.
    """

    def __init__(self, stage: RowStage, backend: Backend = NUMPY, native: bool = False) -> None:
        self.stage = stage
        self.size = stage.size
        self.backend = backend
        self.form = form_of(stage.expression, connect("and", *(check for check, _ in stage.checks)))
        self.parts = tuple(parts_of(predictor, stage) for predictor in self.form.predictors)
        self._is_native = native and all(parts[0].shared for parts in self.parts)
        self.blocks = self._blocks()
        # A predictor that is the same in every row has one part.
        self._shared = {i: parts[0] for i, parts in enumerate(self.parts) if parts[0].shared}
        self._columns: dict[Node, np.ndarray] = {}

    def _blocks(self) -> list[Block]:
        if self.size <= 2 * BLOCK_ROWS:
            return [Block(slice(0, self.size), self.size, self.parts)]
        blocks = []
        length = self._block_length()
        for start in range(0, self.size, length):
            rows = slice(start, min(start + length, self.size))
            parts = tuple(tuple(part.rows(rows) for part in parts) for parts in self.parts)
            blocks.append(Block(rows, rows.stop - start, parts))
        return blocks

    def _block_length(self) -> int:
        """The rows in a block: more than usual if each has few numbers, and there are still blocks for all threads."""
        if self._is_native:  # a loop keeps nothing in the cache
            return BLOCK_ELEMENTS // 2
        parts = [part for parts in self.parts for part in parts]
        if any(part.source for part in parts):  # an earlier stage's Jacobian may be of any width
            return BLOCK_ROWS
        numbers = sum(len(part.columns) for part in parts) + len(self.parts) ** 2
        return max(BLOCK_ROWS, min(BLOCK_ELEMENTS // (numbers or 1), self.size // (2 * MOST_THREADS)))

    def designs(self, width: int) -> list[np.ndarray]:
        """The dense matrix (n or 1, width) of each predictor, in a stage that reads only so many parameters."""
        identity = np.eye(width)
        return [np.atleast_2d(sum(part.times(identity) for part in parts)) for parts in self.parts]

    # Kernels

    @cached_property
    def branches_of(self) -> Compiled:
        """From the predictors to the truth of each of the form's branches. It reads only those that the rows share."""
        return self.backend.compile(self.form.nodes, self.form.branches)

    def branches(self, tape: Tape) -> tuple[bool, ...]:
        """The truth of each of the form's branches at the tape's point."""
        if not self.form.branches:
            return ()
        predictors = [None] * len(self.parts)
        for i, part in self._shared.items():
            predictors[i] = part.times(tape.values[part.source])
        return tuple(map(bool, self.branches_of(*predictors)))

    def column(self, x: Node) -> np.ndarray:
        """An expression of the data alone, in every row. Each is computed once."""
        if x not in self._columns:
            self._columns[x] = evaluate_on_data(x, self.stage.data)
        return self._columns[x]

    def kernel(self, tape: Tape, request: Request) -> Kernel:
        """The kernel for a request at the tape's point, with its data columns laid out in the blocks."""
        kernel = compile_kernel(request, self.branches(tape), tape.keep_zeros, self.backend)
        if kernel not in self.blocks[-1].columns:
            for block in self.blocks:
                block.columns[kernel] = [self.column(x)[block.rows] for x in kernel.columns]
        return kernel

    def run(self, kernel: Kernel, block: Block, tape: Tape, weights: Sequence[Any] = ()) -> tuple[Any, ...]:
        """The kernel's outputs for one block. Each is an array, or a scalar if all rows share it."""
        outputs = kernel.function(*_predictors(block, tape), *weights, *block.columns[kernel])
        return _without_unmoved_rows(kernel, outputs, block) if tape.keep_zeros else outputs

    def _loop(self, kernel: Kernel, tape: Tape) -> RowLoop | None:
        """The native loop that stands for a "rows" kernel, if any does."""
        return unsummed(self.form, kernel) if self._is_native and not tape.keep_zeros else None

    # Row by row

    def per_row(self, tape: Tape, derivatives: int | tuple[Key, ...]) -> dict[Key, np.ndarray]:
        """Derivatives in the predictors, as in `Request`, each of shape (size,). One that is always zero is absent."""
        kernel = self.kernel(tape, Request(self.form, derivatives))
        loop = self._loop(kernel, tape)
        if loop is not None:
            inputs = [*_predictors(self.blocks[0], tape), *map(self.column, kernel.columns)]
            return dict(zip(kernel.keys, loop(inputs, None, (1, self.size))[1][:, 0], strict=True))
        results = [np.empty(self.size) for _ in kernel.keys]

        def fill(block: Block) -> None:
            for result, output in zip(results, self.run(kernel, block, tape), strict=True):
                result[block.rows] = output

        map_blocks(fill, self.blocks)
        return dict(zip(kernel.keys, results, strict=True))

    def values(self, tape: Tape) -> np.ndarray:
        """Each row's value, of shape (size,)."""
        return self.per_row(tape, 0)[()]

    def jacobian_of_block(self, tape: Tape, block: Block, of: Key = (), values: np.ndarray | None = None) -> np.ndarray:
        """The Jacobian of the rows' values, or of their derivative `of`: the sum over i of diag(f_i) X_i B.

        Its shape is (block.count, tape.width). The values come with their Jacobian, and fill `values` if that is given.
        """
        derivatives = tuple((*of, i) for i in range(len(self.parts))) if of else 1
        kernel = self.kernel(tape, Request(self.form, derivatives))
        times = multiply_keeping_zeros if tape.keep_zeros else np.multiply
        outputs = dict(zip(kernel.keys, self.run(kernel, block, tape), strict=True))
        if values is not None:
            values[:] = outputs[()]
        moving = {key[-1]: x for key, x in outputs.items() if key != of and _moves(block.parts[key[-1]], tape)}
        # The predictors that all rows share take one matrix product.
        shared = [] if tape.keep_zeros else [i for i in moving if i in self._shared]
        of_shared = np.empty((len(shared), block.count))
        for row, i in zip(of_shared, shared, strict=True):
            row[:] = moving.pop(i)
        # Of several predictors, each may read few of the parameters, as the equations of a system do.
        narrow = {i: moving.pop(i) for i in list(moving) if len(self.parts) > 2 and _is_narrow(block.parts[i], tape)}
        summands = (times(np.reshape(x, (-1, 1)), _dense_design(block.parts[i], tape)) for i, x in moving.items())
        if moving and not shared and not narrow and not tape.keep_zeros:
            return reduce(np.add, summands)
        design = shared_design([self._shared[i] for i in shared], tape)
        result = reduce(iadd, summands, (design.T @ of_shared).T)
        for i, x in narrow.items():
            for part in block.parts[i]:
                if part.is_sparse:
                    entries = part.matrix.tocoo()
                    slopes = np.broadcast_to(x, block.count)[entries.row] * entries.data
                    np.add.at(result, (entries.row, part.columns[entries.col]), slopes)
                else:
                    result[:, part.where] += np.reshape(x, (-1, 1)) * part.matrix
        return result

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The Jacobian of the rows' values, of shape (size, tape.width)."""
        if self._is_native and not tape.keep_zeros:
            derivatives = self.per_row(tape, tuple((i,) for i in self._shared))
            design = shared_design([self._shared[i] for (i,) in derivatives], tape)
            return (design.T @ np.reshape(list(derivatives.values()), (-1, self.size))).T
        return np.concatenate([self.jacobian_of_block(tape, block) for block in self.blocks])

    def combined_jacobian(self, tape: Tape, part: Part) -> np.ndarray:
        """The Jacobian of a sparse combination M of the rows: the sum over i of (M diag(f_i) X_i) B.

        Multiplied from the left, it never needs the rows' own Jacobian, which for n x K rows is K times as large.
        """
        result = np.zeros((part.matrix.shape[0], tape.width))
        matrix = part.matrix
        rows = part.columns[matrix.indices]
        for (i,), derivative in self.first_derivatives(tape).items():
            scaled = sparse.csr_array((matrix.data * derivative[rows], rows, matrix.indptr), (len(result), self.size))
            for inner in self.parts[i]:
                if inner.shared:
                    result += np.outer(scaled.sum(axis=1), inner.times(tape.jacobian(inner.source)))
                elif inner.is_sparse and _is_narrow((inner,), tape) and isinstance(inner.where, slice):
                    result[:, inner.where] += (scaled @ inner.matrix).toarray()
                else:
                    result += (scaled @ inner.matrix) @ tape.jacobian(inner.source)[inner.where]
        return result

    def first_derivatives(self, tape: Tape) -> dict[Key, np.ndarray]:
        """The rows' first derivatives in the predictors. They, and the Jacobians that they need, stay on the tape."""
        if self not in tape.saved:
            tape.saved[self] = {key: x for key, x in self.per_row(tape, 1).items() if key}
            for source in {part.source for (i,) in tape.saved[self] for part in self.parts[i]}:
                tape.jacobian(source)
        return tape.saved[self]

    def sparse_jacobian(self, tape: Tape, designs: Mapping[int, sparse.csr_array], width: int) -> sparse.csr_array:
        """The sum over i of diag(f_i) Z_i, of shape (size, width), where Z_i is ``designs[i]``."""
        derivatives = self.per_row(tape, 1)
        total = sparse.csr_array((self.size, width))
        for i, design in designs.items():
            if (i,) in derivatives:
                total = total + design * derivatives[i,][:, None]
        return sparse.csr_array(total)

    # Sums over the rows

    @cached_property
    def _is_worth_summing(self) -> bool:
        return is_worth_summing(self.form, self.size)

    @cached_property
    def _has_few_tangled_rows(self) -> bool:
        return self.size < FEWEST_ROWS and not self._is_native and has_too_many_pairs(self.form)

    def accumulate(self, tape: Tape, weights: np.ndarray | None, order: int) -> float:
        """Return the sum of w_r f_r over the rows, and add its derivatives to the tape. By the chain rule,

            gradient = sum_i X_i' (w f_i)
            Hessian = sum_ij X_i' W_ij X_j,   W_ij = diag(w f_ij),

        where f_i and f_ij are the rows' derivatives in the predictors. With one predictor that is the X'WX of a
        generalised linear model (McCullagh and Nelder 1989, Generalized Linear Models, section 2.5), with observed
        weights. For several, see Wood, Pya and Saefken (2016), JASA 111, 1548-1563.
        """
        if order > 1 and is_cheaper_by_direction(self.parts, tape):
            return self._accumulate_by_direction(tape, weights)
        if order and self._has_few_tangled_rows and self.size * tape.width <= ELEMENTS_AT_ONCE:
            return sum(self._accumulate_few_rows(tape, weights, order, block) for block in self.blocks)
        native = None
        if (self._is_native or (order > 1 and self._is_worth_summing)) and not tape.keep_zeros:
            kernel = self.kernel(tape, Request(self.form, order))
            native = summed(self.form, kernel)
        if native is None:
            kernel = self.kernel(tape, Request(self.form, order, "factored"))
        curved = kernel.curved
        # What the blocks share is computed before the threads start.
        for part in [part for i in curved for part in self.parts[i] if part.source]:
            combined = _combined_stage(part, tape)
            if combined is None:
                tape.jacobian(part.source)
            else:
                combined.first_derivatives(tape)

        total = 0.0
        shares = []
        for value, gradients, share in map_blocks(partial(self._summary, kernel, native, tape, weights), self.blocks):
            total += value
            _add_to_adjoints(tape, gradients)
            if share is not None:
                shares.append(share)
        if curved:
            add_products(tape, shares, {i: part for i, part in self._shared.items() if i in curved})
        return total

    def _summary(
        self, kernel: Kernel, native: Summed | None, tape: Tape, weights: np.ndarray | None, block: Block
    ) -> _Summary:
        """One block's share of `accumulate`, from a "factored" kernel or from the `native` form of another."""
        if weights is not None:
            weights = weights[block.rows]
        if native is None:
            sums = RowSums(self.run(kernel, block, tape), weights, block.count, tape.keep_zeros)
            return self._of_sums(kernel, kernel.curved, sums, tape, block)
        first, second, rest = native([*_predictors(block, tape), *block.columns[kernel]], weights, (1, block.count))
        unfactored = (*rest[:, 0], *[1.0] * len(rest), *[0.0] * len(rest))
        sums = RowSums(unfactored, weights, block.count, tape.keep_zeros)
        value, gradients, share = self._of_sums(native.rest, kernel.curved, sums, tape, block)
        shared = (i for _, i in kernel.first if i in self._shared)
        gradients += [(self._shared[i], self._shared[i].vjp(first[0, i], 1)) for i in shared]
        if share is not None:
            rows, columns = second[0].nonzero()
            share.among.extend(zip(rows.tolist(), columns.tolist(), second[0, rows, columns].tolist(), strict=True))
        return value, gradients, share

    def _of_sums(self, kernel: Kernel, curved: frozenset[int], sums: RowSums, tape: Tape, block: Block) -> _Summary:
        gradients = [(part, sums.vjp(position, part)) for position, i in kernel.first for part in block.parts[i]]
        if not curved:
            return sums.total(0), gradients, None
        designs = {i: _hessian_design(block.parts[i], tape) for i in curved if i not in self._shared}
        return sums.total(0), gradients, products(kernel, sums, designs)

    def _accumulate_by_direction(self, tape: Tape, weights: np.ndarray | None) -> float:
        kernel = self.kernel(tape, Request(self.form, 1, "directional"))
        for source in {part.source for parts in self.parts for part in parts}:
            tape.jacobian(source)  # before the threads start

        def summarise(block: Block) -> tuple[float, list[tuple[Part, Any]], np.ndarray]:
            mine = None if weights is None else weights[block.rows]
            return sums_by_direction(kernel, block.parts, block.columns[kernel], mine, tape)

        total = 0.0
        for value, gradients, hessian in map_blocks(summarise, self.blocks):
            total += value
            _add_to_adjoints(tape, gradients)
            tape.hessian += hessian
        return total

    def _accumulate_few_rows(self, tape: Tape, weights: np.ndarray | None, order: int, block: Block) -> float:
        """The sums of `directional` for predictors of any kind, whose tangents are few enough to hold at once."""
        kernel = self.kernel(tape, Request(self.form, 1, "directional"))
        tangents = [_dense_design(parts, tape).T if order > 1 else np.float64(0) for parts in block.parts]
        outputs = _weighted(self.run(kernel, block, tape, tangents), weights, block, tape)
        _add_to_adjoints(tape, _gradients(kernel, outputs, block))
        shape = tape.width, block.count
        for position, i, _ in kernel.second if order > 1 else ():
            tangent, change = np.broadcast_to(tangents[i], shape), np.broadcast_to(outputs[position], shape)
            if tape.keep_zeros:
                product = np.array([multiply_keeping_zeros(row, change).sum(axis=1) for row in tangent])
            else:
                product = tangent @ change.T
            tape.hessian += (product + product.T) / 2
        return total_of(outputs[0], block.count)

    def accumulate_contracted(self, tape: Tape, factors: Mapping[Key, Any], weights: np.ndarray | None) -> None:
        """Add to the tape the gradient of the sum over rows and keys of w_r c_key,r f_key,r, with c held constant.

        Each of the `factors` c is of shape (size,), or a number.
        """
        kernel = self.kernel(tape, Request(self.form, tuple(factors), "contracted"))

        def summarise(block: Block) -> list[tuple[Part, Any]]:
            mine = [factor[block.rows] if np.ndim(factor) else np.float64(factor) for factor in factors.values()]
            return _gradients(kernel, _weighted(self.run(kernel, block, tape, mine), weights, block, tape), block)

        for gradients in map_blocks(summarise, self.blocks):
            _add_to_adjoints(tape, gradients)


def _predictors(block: Block, tape: Tape) -> list[Any]:
    predictors = []
    for parts in block.parts:
        total = parts[0].times(tape.values[parts[0].source])
        for part in parts[1:]:
            total += part.times(tape.values[part.source])
        predictors.append(total)
    return predictors


def _weighted(outputs: tuple[Any, ...], weights: np.ndarray | None, block: Block, tape: Tape) -> tuple[Any, ...]:
    if weights is None:
        return outputs
    times = multiply_keeping_zeros if tape.keep_zeros else np.multiply
    return tuple(times(output, weights[block.rows]) for output in outputs)


def _gradients(kernel: Kernel, outputs: tuple[Any, ...], block: Block) -> list[tuple[Part, Any]]:
    """X'g for each part of each predictor, where g is the first derivative in that predictor."""
    return [(part, part.vjp(outputs[position], block.count)) for position, i in kernel.first for part in block.parts[i]]


def _add_to_adjoints(tape: Tape, gradients: list[tuple[Part, Any]]) -> None:
    for part, gradient in gradients:
        scatter(tape.adjoint(part.source), part, gradient)


def _moves(parts: tuple[Part, ...], tape: Tape) -> bool:
    """Whether a predictor can move along the tape's directions."""
    basis = tape.basis
    return basis is None or any(x.source not in tape.still if x.source else basis[x.where].any() for x in parts)


def _is_narrow(parts: tuple[Part, ...], tape: Tape) -> bool:
    """Whether a predictor's Jacobian is just its matrices, each sparse or in a run of the tape's columns."""
    if tape.basis is not None or tape.keep_zeros:
        return False
    return all(not x.source and x.matrix is not None and (x.is_sparse or isinstance(x.where, slice)) for x in parts)


def _dense_design(parts: tuple[Part, ...], tape: Tape) -> np.ndarray:
    """A predictor's Jacobian along the tape's directions. It has one row if all rows share the predictor."""
    return np.atleast_2d(reduce(np.add, (_part_jacobian(part, tape) for part in parts)))


def _part_jacobian(part: Part, tape: Tape) -> np.ndarray:
    combined = _combined_stage(part, tape)
    return part.times(tape.jacobian(part.source)) if combined is None else combined.combined_jacobian(tape, part)


def _combined_stage(part: Part, tape: Tape) -> Rows | None:
    """The stage whose rows `part` adds up in groups, if that stage's own Jacobian is worth avoiding."""
    if not part.source or not sparse.issparse(part.matrix) or tape.keep_zeros:
        return None
    stage = tape.stages[part.source - 1]
    in_groups = part.matrix.nnz > 2 * part.matrix.shape[0]
    return stage if isinstance(stage, Rows) and in_groups and stage.size * tape.width > LARGE_JACOBIAN else None


def _without_unmoved_rows(kernel: Kernel, outputs: tuple[Any, ...], block: Block) -> tuple[Any, ...]:
    """An infinite derivative in a predictor counts for nothing in a row where no parameter moves that predictor."""
    kept = []
    for key, output in zip(kernel.keys, outputs, strict=False):  # a "factored" kernel has more
        for parts in (block.parts[i] for i in key if not block.parts[i][0].shared):
            if not np.isfinite(output).all():
                moved = sum(abs(part.matrix).sum(axis=1) for part in parts) > 0
                output = np.where(moved, output, 0.0)
        kept.append(output)
    return (*kept, *outputs[len(kept) :])


def _picks_from_few(part: Part, tape: Tape) -> bool:
    """Whether many rows read each element, so that X'WX is better formed before the elements' Jacobian is applied."""
    if not sparse.issparse(part.matrix) or _combined_stage(part, tape) is not None:
        return False
    count, width = part.matrix.shape
    return count * tape.width > LARGE_JACOBIAN and count > tape.width * width / 4 and part.matrix.nnz <= count


def _hessian_design(parts: tuple[Part, ...], tape: Tape) -> tuple[Part, ...]:
    """A predictor's Jacobian as parts whose columns are those of the Hessian."""
    if tape.basis is None and not (tape.stages and any(part.source for part in parts)):
        return parts
    if not _moves(parts, tape):
        return ()
    if not tape.keep_zeros and all(_picks_from_few(part, tape) for part in parts):
        jacobians = [tape.jacobian(part.source)[part.where] for part in parts]
        if all(np.isfinite(jacobian).all() for jacobian in jacobians):
            every = np.arange(tape.width)
            return tuple(Part(0, every, x.matrix, through=y) for x, y in zip(parts, jacobians, strict=True))
    # Forming X B before the cross product keeps the digits that nearly collinear columns would lose.
    columns = _dense_design(parts, tape).T
    if tape.width < SHORT_ROW:
        columns = np.ascontiguousarray(columns)
    used = np.flatnonzero(columns.any(axis=1))
    return (Part(0, used, columns[as_slice(used)].T),) if len(used) else ()
