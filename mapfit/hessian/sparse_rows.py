"""A function's Jacobian in a large set of parameters of which each row reads only a few."""

import numpy as np
from scipy import sparse

from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ZERO
from mapfit.graph.tracing.program import Address, Linear, Program
from mapfit.hessian.design import Part
from mapfit.hessian.rows import Rows
from mapfit.hessian.tape import Tape


class NotRowwise(Exception):
    """The parameters reach the function through something other than linear predictors."""


def sparse_designs(program: Program, last: Rows, numbers: np.ndarray) -> dict[int, sparse.csr_array]:
    """For each predictor that reads the chosen parameters, its matrix in them.

    `numbers` gives each parameter its number among the chosen, or -1.
    """
    reached = [False]
    for stage in program[:-1]:
        reads = (x for x in stage.inputs if isinstance(x, Linear | Address))
        reached.append(any(reached[x.source] if x.source else (numbers[x.columns] >= 0).any() for x in reads))
    designs = {}
    for i, (predictor, parts) in enumerate(zip(last.form.predictors, last.parts, strict=True)):
        if Derivative(predictor.node)(last.form.expression) is ZERO:
            continue
        if any(reached[part.source] for part in parts):
            raise NotRowwise
        if mine := [_design(p, numbers, last.size) for p in parts if not p.source and (numbers[p.columns] >= 0).any()]:
            designs[i] = sum(mine[1:], mine[0])
    return designs


def _design(part: Part, numbers: np.ndarray, size: int) -> sparse.csr_array:
    matrix = np.ones((1, 1)) if part.matrix is None else part.matrix
    entries = sparse.coo_array(sparse.csr_array(matrix)[np.zeros(size, int)] if part.shared else matrix)
    columns = numbers[part.columns[entries.col]]
    mine = columns >= 0
    return sparse.csr_array((entries.data[mine], (entries.row[mine], columns[mine])), (size, numbers.max() + 1))


def sparse_jacobian(last: Rows, designs: dict[int, sparse.csr_array], width: int, tape: Tape) -> sparse.csr_array:
    code = last.kernel(tape, 1)
    outputs = code.function(*last.predictors(last.parts, tape), *map(last.column, code.columns))
    total = sparse.csr_array((last.size, width))
    for i, slopes in zip(code.first, outputs[1:], strict=True):
        if i in designs:
            total = total + designs[i] * (slopes[:, None] if slopes.ndim else slopes)
    return sparse.csr_array(total)
