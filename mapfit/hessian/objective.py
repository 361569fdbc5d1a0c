"""A density seen through a transform: the function that the solver maximises."""

import math

import numpy as np

from mapfit.hessian.protocols import LogDensity
from mapfit.hessian.transforms import Transform
from mapfit.optimize.objective import Evaluation, Objective

# A longer step can land where a probability has rounded to 1, and no slope leads back.
LONGEST_LOGIT_STEP = 2.0


class TransformedDensity(Objective):
    def __init__(self, density: LogDensity, transform: Transform) -> None:
        self.density, self.transform = density, transform
        self._latest: tuple[bytes, Evaluation] | None = None

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        if order < 2 or basis is not None:
            return self._evaluate(x, order, basis)
        # One stage of a solve often begins at the point that another has just judged.
        if (latest := self._latest) is None or latest[0] != x.tobytes():
            latest = self._latest = x.tobytes(), self._evaluate(x, order, None)
        return latest[1]

    def _evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        transform = self.transform
        theta = transform.backward(x)
        if math.isnan(np.add.reduce(theta)):
            width = len(x) if basis is None else basis.shape[1]
            return Evaluation(math.nan, *(np.full(len(x), np.nan), np.full((width, width), np.nan))[:order])
        if basis is None and order > 1 and self.density.differenced_hessian:
            basis = np.eye(len(x))
        value, gradient, hessian = self.density.evaluate(
            theta, order, None if basis is None else transform.jvp(x, basis)
        )
        if order > 1:
            bend = transform.hessian_term(x, gradient)
            hessian = (
                transform.vjp(x, transform.vjp(x, hessian).T) + bend
                if basis is None
                else hessian + basis.T @ bend @ basis
            )
        return Evaluation(value, transform.vjp(x, gradient) if order else None, hessian)

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self.transform.scales

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        bounds, owners = self.density.bounds, self.transform.owners
        logits = np.isfinite(bounds.lower[owners]) & np.isfinite(bounds.upper[owners])
        return np.where(logits, LONGEST_LOGIT_STEP + np.abs(x) / 2, super().longest_steps(x))

    def resolution(self, x: np.ndarray) -> np.ndarray:
        return self.transform.resolution(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self.transform.exhausted(x)

    def is_nonsmooth(self) -> bool:
        return self.density.is_nonsmooth

    def is_opaque(self) -> bool:
        return self.density.is_opaque

    def barrier(self) -> Objective | None:
        return TransformedDensity(barrier, self.transform) if (barrier := self.density.barrier) else None

    def may_be_multimodal(self, x: np.ndarray) -> bool:
        return not self.density.looks_concave(self.transform.backward(x))

    def is_relabelling(self, x: np.ndarray, other: np.ndarray) -> bool:
        here, there = (self.density.likelihood.by_element(self.transform.backward(point)) for point in (x, other))
        return bool(np.abs(here - there).max() < 1e-2)
