"""A term at several values of the effects in one pass, since a pass over few rows is nearly all overhead."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from mapfit.graph.expression.node import input_slot
from mapfit.graph.tracing.program import Linear, RowStage, as_matrix, in_rows, inputs_in, substituted
from mapfit.hessian.function import Function
from mapfit.marginal.terms import EffectTerm


class AtNodes:
    """The rows of a `term` that has no sums, repeated `count` times. Each repeat has its own values of the q `effects`.

    Its function reads the joint vector, followed by those values, (count, q). It has only the `rows` given, if any are.
    """

    def __init__(self, term: EffectTerm, effects: np.ndarray, count: int, rows: np.ndarray | None = None) -> None:
        self.term = term
        self.effects = effects
        self.count = count
        self._numbers = np.full(term.sums.matrix.shape[1], -1)
        self._numbers[effects] = np.arange(len(effects))
        *earlier, last = term.function.program
        assert isinstance(last, RowStage)
        self._weights = term.weights
        if rows is not None:
            last = in_rows(last, rows)
            self._weights = None if term.weights is None else term.weights[rows]
        self._function = Function((*earlier, self._repeated(last)))

    def _repeated(self, stage: RowStage) -> RowStage:
        inputs = list(stage.inputs)
        by_row = {}
        for slot in inputs_in(stage.expression, *(check for check, _ in stage.checks)):
            linear = stage.inputs[slot.slot]
            numbers = np.full(len(linear.columns), -1) if linear.source else self._numbers[linear.columns]
            if slot.rows or (numbers >= 0).any():
                by_row[slot] = input_slot(slot.slot, rows=True, sign=slot.sign, finite=slot.finite)
                inputs[slot.slot] = self._repeated_input(linear, numbers, stage.size)
        data = tuple(np.tile(column, self.count) for column in stage.data)
        return substituted(replace(stage, size=self.count * stage.size, data=data, inputs=tuple(inputs)), by_row)

    def _repeated_input(self, linear: Linear, numbers: np.ndarray, size: int) -> Linear:
        """`numbers` has the effect of each of the input's columns, or -1."""
        matrix = as_matrix(linear.matrix)
        rows = np.arange(self.count * size) % matrix.shape[0]
        if (numbers < 0).all():
            return replace(linear, matrix=matrix[rows])
        entries = sparse.coo_array(sparse.csr_array(matrix)[rows])
        own = len(self._numbers) + entries.row // size * len(self.effects) + numbers[entries.col]
        read = np.where(numbers[entries.col] < 0, linear.columns[entries.col], own)
        columns, places = np.unique(read, return_inverse=True)
        return Linear(0, columns, sparse.csr_array((entries.data, (entries.row, places)), (len(rows), len(columns))))

    def values(self, point: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Each row's weighted value, (count, size), at a joint vector with each of these `effects` in its place."""
        values = self._function.values(np.append(point, effects)).reshape(self.count, -1)
        return values if self._weights is None else values * self._weights

    def gradients(self, point: np.ndarray, effects: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the sum of `values` times `shares`: the gradient in the joint vector, and each repeat's in its effects."""
        weights = None if self._weights is None else np.tile(self._weights, self.count)
        gradient = self._function.contracted_gradient(np.append(point, effects), {(): shares.ravel()}, weights)
        total, scores = gradient[: len(point)], gradient[len(point) :].reshape(self.count, -1)
        total[self.effects] = scores.sum(axis=0)
        return total, scores
