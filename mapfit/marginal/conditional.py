"""The error of functions of the effects, given the data and the parameters: G (u - mode), where G = dg/du."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph.expression.node import data_slot
from mapfit.graph.tracing.folding import is_matmul
from mapfit.graph.tracing.inlining import inlined
from mapfit.graph.tracing.program import Address, OpStage, RowStage, as_matrix, inputs_in, pruned, reaching, substituted
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.function import Function
from mapfit.marginal.integrands import Mode
from mapfit.marginal.sums import with_sums_apart
from mapfit.numerics.latent_error import PIECE, LatentError


def conditional_error(function: Function, mode: Mode, effects: np.ndarray) -> LatentError:
    """For a function of the joint vector, in which the effects are at the positions `effects`."""
    is_effect = np.isin(np.arange(len(mode.point)), effects)
    try:
        return _by_rows(function, mode, effects, is_effect)
    except NotRowwise:
        function = _with_others_held(function, mode.point, is_effect)
    try:
        return _by_rows(function, mode, effects, is_effect)
    except NotRowwise:
        dense = sparse.csr_array(_dense_jacobian(function, mode.point, effects))
        return LatentError(dense, np.zeros((function.size, 0)), np.zeros((0, len(effects))), mode.factor)


def _by_rows(function: Function, mode: Mode, effects: np.ndarray, is_effect: np.ndarray) -> LatentError:
    """Raises NotRowwise unless the effects sit in linear predictors."""
    (program,), sums = with_sums_apart([inlined(function.program, is_effect)], is_effect)
    direct = function if program is function.program else Function(program)
    point = sums.appended(mode.point)
    columns = np.concatenate([effects, np.arange(len(mode.point), len(point))])
    direct.sparse_designs(columns, len(point))
    jacobian = direct.sparse_jacobian(point, columns)
    local, shares = jacobian[:, : len(effects)], jacobian[:, len(effects) :].toarray()
    return LatentError(local, shares, sums.matrix[:, effects], mode.factor)


def _dense_jacobian(function: Function, point: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """G, a few columns at a time, since each takes a number for every element of every stage."""
    length = 1 + PIECE // (len(point) + sum(stage.size for stage in function.earlier))
    pieces = []
    for start in range(0, len(effects), length):
        basis = np.equal.outer(np.arange(len(point)), effects[start : start + length])
        pieces.append(function.jacobian(point, basis.astype(float)))
    return np.hstack(pieces)


def _with_others_held(function: Function, point: np.ndarray, is_effect: np.ndarray) -> Function:
    """The function in which rows and products take what no effect moves, such as a Cholesky factor, for data."""
    reached, values = reaching(function.program, is_effect), function.tape(point, None, False).values

    def held(x: Any) -> Any:
        return values[x.source][x.columns] if isinstance(x, Address) and x.source and not reached[x.source] else x

    def with_data(stage: RowStage | OpStage) -> RowStage | OpStage:
        if isinstance(stage, OpStage):
            return replace(stage, inputs=tuple(map(held, stage.inputs))) if is_matmul(stage.step.op) else stage
        data, replacements = list(stage.data), {}
        for slot in inputs_in(stage.expression):
            x = stage.inputs[slot.slot]
            if slot.rows and x.source and not reached[x.source]:
                replacements[slot] = data_slot(len(data), finite=False)
                data.append(as_matrix(x.matrix) @ values[x.source][x.columns])
        return substituted(replace(stage, data=tuple(data)), replacements)

    stages = [with_data(stage) if moves else stage for stage, moves in zip(function.program, reached[1:], strict=True)]
    return Function(pruned(tuple(stages)))
