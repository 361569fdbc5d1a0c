"""One term's per-row derivatives in the predictors that hold random effects, up to the third."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import NAN, ZERO, Node, data_slot, walk
from mapfit.hessian.design import scatter
from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Form, data_columns, specialised
from mapfit.hessian.sparse_rows import NotRowwise as NotRowwise
from mapfit.hessian.sparse_rows import sparse_designs
from mapfit.hessian.tape import Tape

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
def _code(form: Form, branches: tuple[bool, ...], keys: tuple[Key, ...], weighted: bool, keep_zeros: bool) -> _Code:
    """The derivatives `keys`; or, if `weighted`, the slope in each predictor of their weighted sum."""
    expression, valid = specialised(form, branches)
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


class EffectTerm:
    """`designs` holds, for each predictor that has effects, its sparse matrix in them."""

    def __init__(self, function: Function, weights: np.ndarray | None, effects: np.ndarray) -> None:
        """`effects` gives each position of the joint vector its number among the effects, or -1."""
        self.function, self.stage, self.size = function, function.last, function.size
        self.weights = weights
        form, self.designs = self.stage.form, sparse_designs(function.program, function.last, effects)
        pairs = ((i, j) for i in self.designs for j in self.designs if j >= i)
        self.pairs = tuple(pair for pair in pairs if _derivative(form.expression, form, pair) is not ZERO)
        reads = {form.predictors[i].node for i in self.designs}
        corners = (x for x in walk([form.expression], stop=lambda x: x.boolean) if x.op in ("abs", "sign"))
        self.kinked = any(not reads.isdisjoint(walk([x])) for x in corners)
        self.transposed = {i: design.T for i, design in self.designs.items()}
        self.quadratic = not any(
            _derivative(form.expression, form, (*p, k)) is not ZERO for p in self.pairs for k in self.designs
        )

    def _run(self, point: np.ndarray, keys: tuple[Key, ...], weights: list[Any] | None) -> tuple[Tape, list[Any]]:
        for keep_zeros in (False, True):
            tape = self.function.tape(point, keep_zeros=keep_zeros)
            code = _code(self.stage.form, self.stage.branches(tape), keys, weights is not None, keep_zeros)
            columns = map(self.stage.column, code.columns)
            outputs = code.function(*self.stage.predictors(self.stage.parts, tape), *(weights or ()), *columns)
            if not any(np.isnan(np.add.reduce(output, axis=None)) for output in outputs):
                break
        return tape, list(outputs) if self.weights is None else [output * self.weights for output in outputs]

    def derivatives(self, point: np.ndarray, order: int) -> dict[Key, np.ndarray]:
        """Each row's value under the key (), and its derivatives in the predictors that have effects."""
        keys = ((), *((i,) for i in self.designs if order), *(self.pairs if order > 1 else ()))
        outputs = self._run(point, keys, None)[1]
        return {key: x if x.ndim else np.full(self.size, x) for key, x in zip(keys, outputs, strict=True)}

    def slope(self, point: np.ndarray, weights: dict[Key, Any]) -> np.ndarray:
        """The gradient, in the whole joint vector, of a weighted sum of the rows' derivatives."""
        tape, outputs = self._run(point, tuple(weights), list(weights.values()))
        for parts, output in zip(self.stage.parts, outputs, strict=True):
            if output.ndim or output:
                for part in parts:
                    scatter(tape.slope(part.source), part, part.vjp(output, self.size))
        self.function.carry_back(tape, 1)
        return tape.slope(0)
