"""A stage with rows: per-row derivatives in a few predictors, put together as X'WX in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mapfit.graph.backends.numpy import evaluate_on_data
from mapfit.graph.expression.algebra import connect
from mapfit.graph.expression.node import Node
from mapfit.graph.tracing.program import RowStage
from mapfit.hessian.design import Part, parts_of, scatter, total_of
from mapfit.hessian.kernels import Kernel, form, kernel
from mapfit.hessian.products import add_products, products
from mapfit.hessian.tape import Tape
from mapfit.numerics.special import multiply_keeping_zeros
from mapfit.numerics.threads import map_blocks

# Long enough that NumPy's calls outweigh the interpreter, short enough that a block stays in cache.
BLOCK_ROWS = 16_384


@dataclass(frozen=True, eq=False)
class Block:
    rows: slice
    count: int
    parts: tuple[tuple[Part, ...], ...]  # by predictor
    columns: dict[Kernel, list[np.ndarray]] = field(default_factory=dict)


class Rows:
    def __init__(self, stage: RowStage) -> None:
        self.stage, self.size = stage, stage.size
        self.form = form(stage.expression, connect("and", *(check for check, _ in stage.checks)))
        self.parts = tuple(parts_of(predictor, stage) for predictor in self.form.predictors)
        self._shared = [parts[0] for parts in self.parts if parts[0].shared]
        self._shared_rank = {i: self._shared.index(parts[0]) for i, parts in enumerate(self.parts) if parts[0].shared}
        self._columns: dict[Any, np.ndarray] = {}
        if self.size <= 2 * BLOCK_ROWS:
            self.blocks = [Block(slice(0, self.size), self.size, self.parts)]
        else:
            cuts = [slice(start, min(start + BLOCK_ROWS, self.size)) for start in range(0, self.size, BLOCK_ROWS)]
            self.blocks = [
                Block(
                    cut,
                    cut.stop - cut.start,
                    tuple(tuple(p.rows(cut) for p in parts) for parts in self.parts),
                )
                for cut in cuts
            ]

    def branches(self, tape: Tape) -> tuple[bool, ...]:
        if not self.form.branches:
            return ()
        return tuple(map(bool, self.form.evaluate_branches(*(p.times(tape.values[p.source]) for p in self._shared))))

    def column(self, x: Node) -> np.ndarray:
        if x not in self._columns:
            self._columns[x] = evaluate_on_data(x, self.stage.data)
        return self._columns[x]

    def kernel(self, tape: Tape, order: int) -> Kernel:
        code = kernel(self.form, order, self.branches(tape), tape.keep_zeros)
        if code not in self.blocks[-1].columns:
            for block in self.blocks:
                block.columns[code] = [self.column(x)[block.rows] for x in code.columns]
        return code

    @staticmethod
    def predictors(by_predictor: tuple[tuple[Part, ...], ...], tape: Tape) -> list[Any]:
        predictors = []
        for parts in by_predictor:
            total = parts[0].times(tape.values[parts[0].source])
            for part in parts[1:]:
                total += part.times(tape.values[part.source])
            predictors.append(total)
        return predictors

    def run(self, code: Kernel, block: Block, tape: Tape) -> tuple[Any, ...]:
        """The kernel's outputs for one block. Each is an array, or a scalar if all rows share it."""
        return code.function(*self.predictors(block.parts, tape), *block.columns[code])

    def values(self, tape: Tape) -> np.ndarray:
        code, result = self.kernel(tape, 0), np.empty(self.size)

        def fill(block: Block) -> None:
            result[block.rows] = self.run(code, block, tape)[0]

        map_blocks(fill, self.blocks)
        return result

    def jacobian_blocks(self, tape: Tape) -> Iterator[tuple[slice, np.ndarray]]:
        code = self.kernel(tape, 1)
        times = multiply_keeping_zeros if tape.keep_zeros else np.multiply
        for block in self.blocks:
            result = np.zeros((block.count, tape.width))
            for i, slopes in zip(code.first, self.run(code, block, tape)[1:], strict=True):
                result += times(np.reshape(slopes, (-1, 1)), _design(block.parts[i], tape))
            yield block.rows, result

    def jacobian(self, tape: Tape) -> np.ndarray:
        return np.concatenate([result for _, result in self.jacobian_blocks(tape)])

    def accumulate(self, tape: Tape, weights: np.ndarray | None, order: int) -> float:
        code, shared = self.kernel(tape, order), self._shared_rank
        curved = {i for pair in code.second for i in pair}
        for source in {part.source for i in curved for part in self.parts[i]} - {0}:
            tape.jacobian(source)  # before the threads start, so that it is computed once

        def summarise(block: Block) -> tuple[float, list, Any]:
            outputs, count = self.run(code, block, tape), block.count
            if weights is not None:
                times = multiply_keeping_zeros if tape.keep_zeros else np.multiply
                outputs = tuple(times(output, weights[block.rows]) for output in outputs)
            slopes = [
                (part, part.vjp(outputs[position], count))
                for position, i in enumerate(code.first, start=1)
                for part in block.parts[i]
            ]
            if not curved:
                return total_of(outputs[0], count), slopes, None
            sides = {i: _sides(block, i, tape) for i in curved if i not in shared}
            second = zip(code.second, outputs[1 + len(code.first) :], strict=True)
            return total_of(outputs[0], count), slopes, products(second, sides, shared, count, tape)

        total, results = 0.0, map_blocks(summarise, self.blocks)
        for value, slopes, _ in results:
            total += value
            for part, slope in slopes:
                scatter(tape.slope(part.source), part, slope)
        if curved:
            add_products(tape, [result[2] for result in results], self._shared_design(curved, tape))
        return total

    def _shared_design(self, curved: set[int], tape: Tape) -> np.ndarray:
        """The Jacobian of the predictors that all rows share."""
        design = np.zeros((len(self._shared), tape.width))
        for i, rank in self._shared_rank.items():
            if i in curved:
                part = self._shared[rank]
                if tape.basis is None and not part.source and part.matrix is None:
                    design[rank, part.columns[0]] = 1.0
                else:
                    design[rank] = part.times(tape.jacobian(part.source))
        return design


def _design(parts: tuple[Part, ...], tape: Tape) -> np.ndarray:
    """A predictor's dense Jacobian."""
    return np.atleast_2d(sum(part.times(tape.jacobian(part.source)) for part in parts))


def _sides(block: Block, predictor: int, tape: Tape) -> tuple[Part, ...]:
    """A predictor's Jacobian as parts whose columns are those of the Hessian."""
    parts = block.parts[predictor]
    if tape.basis is None and not any(part.source for part in parts):
        return parts
    # Forming X B before the cross product keeps the digits that nearly collinear columns would lose.
    design = _design(parts, tape)
    used = np.flatnonzero(design.any(axis=0))
    return (Part(0, used, design[:, used]),) if len(used) else ()
