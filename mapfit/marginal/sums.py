"""Sums over many effects that all rows share, such as the one that a constraint holds near zero.

One row that reads such a sum links every pair of the effects in it. So the sums s = W z of the joint vector z are
appended to it, and the rows read them as if they were further effects. `Pattern` then ties them to the real ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mapfit.graph.tracing.program import Linear, Program, RowStage
from mapfit.graph.tracing.slots import SHORT_SCALAR_AXIS


@dataclass(frozen=True, eq=False)
class Sums:
    """The m sums, with their matrix W, (m, joint size). There are usually none."""

    matrix: np.ndarray

    def appended(self, point: np.ndarray) -> np.ndarray:
        """A joint vector, or a matrix of directions in it, followed by its sums."""
        return np.concatenate([point, self.matrix @ point]) if len(self.matrix) else point

    def folded(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the joint vector and the sums, as one in the joint vector alone."""
        size = self.matrix.shape[1]
        return gradient[:size] + self.matrix.T @ gradient[size:] if len(self.matrix) else gradient


def with_sums_apart(programs: Sequence[Program], is_effect: np.ndarray) -> tuple[list[Program], Sums]:
    """The programs, as functions of the joint vector with its sums appended; and those sums."""
    size = len(is_effect)
    rows: list[np.ndarray] = []

    def apart(linear: Linear) -> Linear:
        if linear.source or linear.matrix is None or linear.matrix.shape[0] > 1:
            return linear
        row = np.bincount(linear.columns, linear.matrix.sum(axis=0), size)
        if np.count_nonzero(row[is_effect]) <= SHORT_SCALAR_AXIS:
            return linear
        for number, known in enumerate(rows):
            if np.array_equal(known, row):
                return Linear(0, np.array([size + number]))
        rows.append(row)
        return Linear(0, np.array([size + len(rows) - 1]))

    changed: list[Program] = []
    for program in programs:
        last = program[-1]
        assert isinstance(last, RowStage)
        inputs = tuple(map(apart, last.inputs))
        changed.append(program if inputs == last.inputs else (*program[:-1], replace(last, inputs=inputs)))
    return changed, Sums(np.reshape(rows, (len(rows), size)))
