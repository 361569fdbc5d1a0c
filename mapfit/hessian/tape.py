"""The record of one forward and one reverse pass through the stages of a program."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mapfit.graph.tracing.program import Address


class Stage(Protocol):
    """One step of a program, with `size` outputs. It reads the parameters and earlier stages from the tape."""

    size: int

    def values(self, tape: "Tape") -> np.ndarray:
        """The outputs, of shape (size,)."""

    def jacobian(self, tape: "Tape") -> np.ndarray:
        """Forward mode: the outputs' derivatives along the tape's directions, of shape (size, tape.width)."""

    def accumulate(self, tape: "Tape", weights: np.ndarray, order: int) -> object:
        """Reverse mode, for the sum of the outputs times `weights`.

        Add its gradient in the stage's inputs to their adjoints. At order 2 add J'HJ to the tape's Hessian, where H
        is its Hessian in those inputs and J is their Jacobian. The inputs' own second derivatives are added when
        their stages are given the adjoints as weights.
        """


@dataclass
class Tape:
    """Values go forwards through the stages, and adjoints come back.

    Source 0 is the parameter vector, and source k is the output of stage k - 1. Jacobians and the Hessian are taken
    along the columns of `basis`, or along the parameters if it is None. With `keep_zeros`, zero times infinity is zero.
    """

    stages: tuple[Stage, ...]
    values: list[np.ndarray]  # by source
    basis: np.ndarray | None
    keep_zeros: bool
    hessian: Any = None  # of shape (width, width), in a pass of order 2
    adjoints: dict[int, np.ndarray] = field(default_factory=dict)
    jacobians: dict[int, np.ndarray] = field(default_factory=dict)
    saved: dict[Stage, Any] = field(default_factory=dict)  # what a stage keeps between its calls
    still: set[int] = field(default_factory=set)  # stages' sources that are known not to move along the directions

    @property
    def width(self) -> int:
        """The number of directions."""
        return len(self.values[0]) if self.basis is None else self.basis.shape[1]

    def value(self, given: Address | np.ndarray) -> np.ndarray:
        """The value of a stage's input: what the tape has at its address, or else the constant that it is."""
        return self.values[given.source][given.columns] if isinstance(given, Address) else given

    def adjoint(self, source: int) -> np.ndarray:
        """The derivative of the result in each element of a source, so far. Stages add to it in place."""
        if source not in self.adjoints:
            self.adjoints[source] = np.zeros(len(self.values[source]), like=self.values[0])
        return self.adjoints[source]

    def jacobian(self, source: int) -> np.ndarray:
        """The derivatives of a source along the directions, of shape (its size, width). Each is computed once."""
        if source not in self.jacobians:
            if source in self.still:
                self.jacobians[source] = np.zeros((len(self.values[source]), self.width))
            elif source:
                jacobian = self.stages[source - 1].jacobian(self)
                if self.keep_zeros and self.hessian is not None:
                    # A sum that has a value has discarded every element that has none.
                    jacobian = np.where(np.isnan(self.values[source])[:, None], 0.0, jacobian)
                self.jacobians[source] = jacobian
            else:
                self.jacobians[0] = np.eye(self.width) if self.basis is None else self.basis
        return self.jacobians[source]


def retry_keeping_zeros[Result](compute: Callable[[bool], Result], usable: Callable[[Result], object]) -> Result:
    """``compute(False)`` if that is usable, and else ``compute(True)``, which is to keep zeros and is slower."""
    result = compute(False)
    return result if usable(result) else compute(True)
