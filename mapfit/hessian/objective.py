"""A density seen through a chart: the function that the solver maximises."""

import math

import numpy as np

from mapfit.hessian.density import Density
from mapfit.hessian.transforms import Chart
from mapfit.optimize.objective import Evaluation, Objective

# A longer step can land where a probability has rounded to 1, and no slope leads back.
LONGEST_LOGIT_STEP = 2.0


class ChartedDensity(Objective):
    def __init__(self, density: Density, chart: Chart) -> None:
        self.density, self.chart = density, chart
        self._latest: tuple[bytes, Evaluation] | None = None

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        if order < 2 or basis is not None:
            return self._evaluate(x, order, basis)
        # One stage of a solve often begins at the point that another has just judged.
        if (latest := self._latest) is None or latest[0] != x.tobytes():
            latest = self._latest = x.tobytes(), self._evaluate(x, order, None)
        return latest[1]

    def _evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        chart = self.chart
        theta = chart.natural(x)
        if math.isnan(np.add.reduce(theta)):
            width = len(x) if basis is None else basis.shape[1]
            return Evaluation(math.nan, *(np.full(len(x), np.nan), np.full((width, width), np.nan))[:order])
        if basis is None and order > 1 and self.density.differenced_hessian:
            basis = np.eye(len(x))
        value, gradient, hessian = self.density.evaluate(theta, order, None if basis is None else chart.push(x, basis))
        if order > 1:
            bend = chart.curvature(x, gradient)
            hessian = (
                chart.pull(x, chart.pull(x, hessian).T) + bend if basis is None else hessian + basis.T @ bend @ basis
            )
        return Evaluation(value, chart.pull(x, gradient) if order else None, hessian)

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self.chart.scales

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        bounds, owners = self.density.bounds, self.chart.owners
        logits = np.isfinite(bounds.lower[owners]) & np.isfinite(bounds.upper[owners])
        return np.where(logits, LONGEST_LOGIT_STEP + np.abs(x) / 2, super().longest_steps(x))

    def resolution(self, x: np.ndarray) -> np.ndarray:
        return self.chart.resolution(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self.chart.exhausted(x)

    def has_kinks(self) -> bool:
        return self.density.has_kinks

    def is_opaque(self) -> bool:
        return not self.density.differenced_hessian and any(x.function.is_opaque for x in self.density.addends)

    def barrier(self) -> Objective | None:
        return ChartedDensity(barrier, self.chart) if (barrier := self.density.barrier) else None

    def may_have_rivals(self, x: np.ndarray) -> bool:
        return not self.density.looks_concave(self.chart.natural(x))

    def is_relabelling(self, x: np.ndarray, other: np.ndarray) -> bool:
        here, there = (self.density.likelihood.by_element(self.chart.natural(point)) for point in (x, other))
        return bool(np.abs(here - there).max() < 1e-2)
