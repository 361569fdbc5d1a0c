"""The stage for a sum over discrete variables."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.graph.tracing.log_sum import LogSum
from mapfit.graph.tracing.program import Address, OpStage, Program, RowStage, in_rows, reads
from mapfit.hessian.tape import Tape
from mapfit.numerics.sum_product import Pass

# Fewer entries than this are evaluated sooner than their repeats are found.
MANY_ENTRIES = 20_000


def with_distinct_entries(program: Program) -> Program:
    """An equal program, in which each sum's tables have no entry twice.

    A row under two change points has an entry for every pair of them, and only three different ones.
    """
    stages = list(program)
    for position, stage in enumerate(program):
        if not isinstance(stage, OpStage) or not isinstance(stage.step.op, LogSum):
            continue
        inputs = list(stage.inputs)
        for number, x in enumerate(inputs):
            table = program[x.source - 1] if isinstance(x, Address) and x.source else None
            if not isinstance(table, RowStage) or table.size < MANY_ENTRIES:
                continue
            if sum(y.source == x.source for other in program for y in reads(other)) == 1:
                kinds = _kinds_of_row(table)
                stages[x.source - 1] = in_rows(table, np.unique(kinds, return_index=True)[1])
                inputs[number] = Address(x.source, kinds[x.columns])
                stages[position] = replace(stage, inputs=tuple(inputs))
    return program if all(old is new for old, new in zip(program, stages, strict=True)) else tuple(stages)


def _kinds_of_row(stage: RowStage) -> np.ndarray:
    """A number from 0 for each row, the same where the data and the designs are."""
    designs = [x.matrix for x in stage.inputs if x.matrix is not None and x.matrix.shape[0] > 1]
    kinds = np.zeros(stage.size, np.intp)
    for column in (*stage.data, *map(_hashes_of_rows, designs)):
        codes, values = pd.factorize(column, use_na_sentinel=False)
        kinds = pd.factorize(kinds * len(values) + codes)[0]
    return kinds


def _hashes_of_rows(matrix: np.ndarray | sparse.csr_array) -> np.ndarray:
    """A random sum of each row's bits, modulo 2^64. In a sum of its values a large column would hide a small one."""
    rows = sparse.csr_array(matrix)
    hashes = sparse.csr_array((pd.util.hash_array(rows.data), rows.indices, rows.indptr), rows.shape)
    return hashes @ np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64)


class LogSumStage:
    """The `Stage` of a `LogSum`. With l(z) the joint log density at the values z, and expectations given the data,

        gradient of log sum_z exp l(z) = E[l']
        Hessian = E[l''] + Cov[l']

    This stage adds the covariance, and passes the probabilities back as the weights that give both expectations.
    """

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        self.inputs, positions, ends = [], [], [0]
        for x in stage.inputs:
            distinct, places = np.unique(x.columns if isinstance(x, Address) else x, return_inverse=True)
            self.inputs.append(Address(x.source, distinct) if isinstance(x, Address) else distinct)
            positions.append(ends[-1] + places)
            ends.append(ends[-1] + len(distinct))
        self.plan = stage.step.op.plan.reading(np.concatenate(positions), ends[-1])
        self._ends = ends[1:]

    def values(self, tape: Tape) -> np.ndarray:
        """Each unit's log sum, of shape (size,)."""
        tables = [tape.value(x) for x in self.inputs]
        tape.saved[self] = {"pass": self.plan.run(np.concatenate(tables))}
        return self._pass(tape).sums

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        return self._tangents(tape)[0]

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        adjoints, by_round = self._pass(tape).backward(weights)
        for x, adjoint in zip(self.inputs, np.split(adjoints, self._ends[:-1]), strict=True):
            if isinstance(x, Address):
                tape.adjoint(x.source)[x.columns] += adjoint
        if order > 1:
            for cells, deviations in zip(by_round, self._tangents(tape)[1], strict=True):
                tape.hessian += deviations.T @ (cells[:, None] * deviations)

    def _pass(self, tape: Tape) -> Pass:
        return tape.saved[self]["pass"]

    def _tangents(self, tape: Tape) -> tuple[np.ndarray, list[np.ndarray]]:
        saved = tape.saved[self]
        if "tangents" not in saved:
            tables = [
                tape.jacobian(x.source)[x.columns] if isinstance(x, Address) else np.zeros((len(x), tape.width))
                for x in self.inputs
            ]
            saved["tangents"] = self._pass(tape).forward(np.concatenate(tables))
        return saved["tangents"]
