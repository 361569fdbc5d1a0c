"""An objective whose Hessian is dear, with that Hessian kept up to date from gradients."""

import numpy as np

from mapfit.optimize.bfgs import positive_definite, updated
from mapfit.optimize.objective import Evaluation, Objective


class SecantObjective(Objective):
    """The first Hessian is `first` or the objective's own, made negative definite. Later ones are the BFGS update

        B + y y' / y's - B s s' B / s'Bs,    B = -H,

    for the step s and the fall y in the gradient (Nocedal and Wright 2006, Numerical Optimization, sections 6.1 and
    18.3). These only steer: a maximum is to be judged with the objective itself.
    """

    def __init__(self, objective: Objective, first: np.ndarray | None = None) -> None:
        self.objective = objective
        self._first = first
        self._latest: tuple[np.ndarray, Evaluation] | None = None

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        if order == 2 and basis is not None and self._latest is not None and self.objective.has_dear_columns():
            return self.objective.evaluate(x, 1)._replace(hessian=basis.T @ self._latest[1].hessian @ basis)
        if order < 2 or basis is not None:
            return self.objective.evaluate(x, order, basis)
        if self._latest is None:
            at = self.objective.evaluate(x, 2 if self._first is None else 1)
            if self._first is not None:
                at = at._replace(hessian=self._first)
            if at.finite:
                at = at._replace(hessian=-positive_definite(-at.hessian))
        else:
            before, known = self._latest
            at = self.objective.evaluate(x, 1)
            at = at._replace(hessian=-updated(-known.hessian, x - before, known.gradient - at.gradient))
            if not at.value >= known.value:
                return at
        if at.finite:
            self._latest = x, at
        return at

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self.objective.scales(x)

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        return self.objective.longest_steps(x)

    def resolution(self, x: np.ndarray) -> np.ndarray:
        return self.objective.resolution(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self.objective.exhausted(x)

    def on_a_pole(self, x: np.ndarray) -> np.ndarray:
        return self.objective.on_a_pole(x)
