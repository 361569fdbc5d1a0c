"""The stage for a sum over discrete variables."""

from collections.abc import Callable, Mapping

import numpy as np

from mapfit.graph.tracing.program import Address, OpStage
from mapfit.hessian.tape import Tape
from mapfit.numerics.sum_product import Pass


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

    def jet(self, tape: Tape, jets: Mapping[int, np.ndarray], pairs: np.ndarray) -> np.ndarray:
        """Its jet, from those of the sources, as `hessian.jets` defines them."""
        return self._pass(tape).forward(self._of_tables(jets.__getitem__, jets[0].shape[1]), pairs)[0]

    def _of_tables(self, of_source: Callable[[int], np.ndarray], width: int) -> np.ndarray:
        """The derivatives of the tables' entries, from those of each source."""
        return np.concatenate(
            [
                of_source(x.source)[x.columns] if isinstance(x, Address) else np.zeros((len(x), width))
                for x in self.inputs
            ]
        )

    def _pass(self, tape: Tape) -> Pass:
        return tape.saved[self]["pass"]

    def _tangents(self, tape: Tape) -> tuple[np.ndarray, list[np.ndarray]]:
        saved = tape.saved[self]
        if "tangents" not in saved:
            saved["tangents"] = self._pass(tape).forward(self._of_tables(tape.jacobian, tape.width))
        return saved["tangents"]
