"""The state of one pass through a program."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np


class Stage(Protocol):
    size: int

    def values(self, tape: "Tape") -> np.ndarray: ...

    def jacobian(self, tape: "Tape") -> np.ndarray: ...

    def accumulate(self, tape: "Tape", weights: np.ndarray | None, order: int) -> float:
        """Add the weighted sum of the outputs to the sweep's slopes and Hessian, and return that sum."""


@dataclass
class Tape:
    """Values go forwards through the stages, and slopes come back. Source 0 is the parameter vector.

    Jacobians and the Hessian are taken along the columns of `basis`, or along the parameters if it is None.
    """

    stages: tuple[Stage, ...]
    values: list[np.ndarray]
    basis: np.ndarray | None
    keep_zeros: bool
    hessian: Any = None
    slopes: dict[int, np.ndarray] = field(default_factory=dict)
    jacobians: dict[int, np.ndarray] = field(default_factory=dict)
    notes: dict[Stage, Any] = field(default_factory=dict)  # what a stage keeps between its calls

    @property
    def width(self) -> int:
        return len(self.values[0]) if self.basis is None else self.basis.shape[1]

    def slope(self, source: int) -> np.ndarray:
        if source not in self.slopes:
            self.slopes[source] = np.zeros(len(self.values[source]))
        return self.slopes[source]

    def jacobian(self, source: int) -> np.ndarray:
        if source not in self.jacobians:
            if source:
                self.jacobians[source] = self.stages[source - 1].jacobian(self)
            else:
                self.jacobians[0] = np.eye(self.width) if self.basis is None else self.basis
        return self.jacobians[source]
