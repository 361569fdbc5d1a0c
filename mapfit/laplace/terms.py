"""One term's per-row derivatives in the predictors that hold random effects, up to the third."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph import algebra as a
from mapfit.graph.calculus import Derivative
from mapfit.graph.codegen import generate
from mapfit.graph.expression import NAN, ZERO, Node, data_slot
from mapfit.graph.program import Address, Linear
from mapfit.hessian.design import Part, scatter
from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Form, data_columns, specialised
from mapfit.hessian.sweep import Sweep

type Key = tuple[int, ...]  # the predictors in which a row's value is differentiated: none, one or two


@dataclass(frozen=True)
class _Code:
    function: Callable
    columns: tuple[Node, ...]


def _derivative(expression: Node, form: Form, key: Key) -> Node:
    for predictor in key:
        expression = Derivative(form.predictors[predictor].node)(expression)
    return expression


@lru_cache(maxsize=256)
def _code(form: Form, guards: tuple[bool, ...], keys: tuple[Key, ...], weighted: bool, keep_zeros: bool) -> _Code:
    """The derivatives `keys`; or, if `weighted`, the slope in each predictor of their weighted sum."""
    expression, valid = specialised(form, guards)
    outputs, weights = [_derivative(expression, form, key) for key in keys], []
    if weighted:
        weights = [data_slot(-1 - i, finite=True) for i in range(len(keys))]
        total = a.add(*map(a.multiply, weights, outputs))
        outputs = [_derivative(total, form, (i,)) for i in range(len(form.predictors))]
    else:
        outputs[0] = a.switch(valid, outputs[0], NAN)
    columns = data_columns(outputs, given=weights)
    inputs = (*(predictor.node for predictor in form.predictors), *weights, *columns)
    return _Code(generate(inputs, tuple(outputs), expression if keep_zeros else None), columns)


class NotRowwise(Exception):
    """The effects reach this term through something other than linear predictors."""


class EffectTerm:
    """`designs` holds, for each predictor that has effects, its sparse matrix in them."""

    def __init__(self, function: Function, weights: np.ndarray | None, effects: np.ndarray) -> None:
        """`effects` gives each position of the joint vector its number among the effects, or -1."""
        self.function, self.stage, self.size = function, function.last, function.size
        self.weights = weights
        tainted = [True]
        for stage in function.program[:-1]:
            reads = (x for x in stage.inputs if isinstance(x, Linear | Address))
            tainted.append(any(tainted[x.source] if x.source else (effects[x.columns] >= 0).any() for x in reads))
        form, self.designs = self.stage.form, dict[int, sparse.csr_array]()
        for i, parts in enumerate(self.stage.parts):
            if _derivative(form.expression, form, (i,)) is ZERO:
                continue
            if any(part.source and tainted[part.source] for part in parts):
                raise NotRowwise
            if mine := [self._design(p, effects) for p in parts if not p.source and (effects[p.columns] >= 0).any()]:
                self.designs[i] = sum(mine[1:], mine[0])
        pairs = ((i, j) for i in self.designs for j in self.designs if j >= i)
        self.pairs = tuple(pair for pair in pairs if _derivative(form.expression, form, pair) is not ZERO)
        self.transposed = {i: design.T for i, design in self.designs.items()}
        self.quadratic = not any(
            _derivative(form.expression, form, (*p, k)) is not ZERO for p in self.pairs for k in self.designs
        )

    def _design(self, part: Part, effects: np.ndarray) -> sparse.csr_array:
        matrix = np.ones((1, 1)) if part.matrix is None else part.matrix
        entries = sparse.coo_array(sparse.csr_array(matrix)[np.zeros(self.size, int)] if part.shared else matrix)
        numbers = effects[part.columns[entries.col]]
        mine = numbers >= 0
        return sparse.csr_array(
            (entries.data[mine], (entries.row[mine], numbers[mine])), (self.size, effects.max() + 1)
        )

    def _run(self, point: np.ndarray, keys: tuple[Key, ...], weights: list[Any] | None) -> tuple[Sweep, list[Any]]:
        for keep_zeros in (False, True):
            sweep = self.function.sweep(point, keep_zeros=keep_zeros)
            code = _code(self.stage.form, self.stage.guards(sweep), keys, weights is not None, keep_zeros)
            columns = map(self.stage.column, code.columns)
            outputs = code.function(*self.stage.predictors(self.stage.parts, sweep), *(weights or ()), *columns)
            if not any(np.isnan(np.add.reduce(output, axis=None)) for output in outputs):
                break
        return sweep, list(outputs) if self.weights is None else [output * self.weights for output in outputs]

    def derivatives(self, point: np.ndarray, order: int) -> dict[Key, np.ndarray]:
        """Each row's value under the key (), and its derivatives in the predictors that have effects."""
        keys = ((), *((i,) for i in self.designs if order), *(self.pairs if order > 1 else ()))
        outputs = self._run(point, keys, None)[1]
        return {key: x if x.ndim else np.full(self.size, x) for key, x in zip(keys, outputs, strict=True)}

    def slope(self, point: np.ndarray, weights: dict[Key, Any]) -> np.ndarray:
        """The gradient, in the whole joint vector, of a weighted sum of the rows' derivatives."""
        sweep, outputs = self._run(point, tuple(weights), list(weights.values()))
        for parts, output in zip(self.stage.parts, outputs, strict=True):
            if output.ndim or output:
                for part in parts:
                    scatter(sweep.slope(part.source), part, part.pull(output, self.size))
        self.function.carry_back(sweep, 1)
        return sweep.slope(0)
