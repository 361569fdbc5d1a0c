"""Gives up a search that an approximate integral over the latent variables leads nowhere."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mapfit.estimate.exact_fit import LEAST_GRADIENT, FittedExactly, exact_fit
from mapfit.hessian.objective import TransformedDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.optimize.multistart import COMPETITOR_GAP, GaveUp, Restarts
from mapfit.optimize.objective import Evaluation
from mapfit.optimize.second_order import Solution

# A regular marginal fit takes about ten Hessians, and one with a variance of zero under a hundred.
MOST_HESSIANS = 150
# With a maximum or quadrature to fall back on, further Hessians may have about this many columns, each a gradient.
MOST_FURTHER_COLUMNS = 600
# This share of the way from a spike back to the best maximum, the spike has died away.
BESIDE_A_SPIKE = 0.1
# An exact fit is tested for each time that a scale has gone this much further in its logarithm, and is still gaining.
LOG_COLLAPSE = math.log(1e3)


class _Height(NamedTuple):
    """A point, its value, and the log determinant of the effects' Hessian at the mode that gave it."""

    x: np.ndarray
    value: float
    log_determinant: float


class LimitedDensity(TransformedDensity):
    """A density that gives up a long search, if its latent variables have shown that they can have several modes.

    Where one mode splits in two its curvature vanishes, and Laplace's formula has a spike that leads nowhere.
    The search also ends as soon as the effects are seen to fit a response exactly.
    """

    hessians = 0
    most_hessians = MOST_HESSIANS
    _highest = _Height(np.zeros(0), -math.inf, math.nan)  # since the latent variables have looked multimodal
    _tested: np.ndarray | None = None  # the first point, with each scale where it was last tested

    def _evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        self.hessians += order > 1
        if self.hessians > self.most_hessians and self.density.latents_look_multimodal:
            raise GaveUp(x)
        at = super()._evaluate(x, order, basis)
        if order and isinstance(self.density, MarginalDensity):
            if self.density.latents_look_multimodal and at.finite and at.value > self._highest.value:
                self._highest = self._height(x, at.value)
            self._test_collapse(x, at.gradient)
        return at

    @property
    def can_be_refined(self) -> bool:
        """Whether it is Laplace's approximation, and a search that fails will be made again by quadrature."""
        density = self.density
        if not isinstance(density, MarginalDensity) or density.marginal.nodes > 1:
            return False
        return density.problem.chooses_nodes and density.marginal.integrand.stars is not None

    def _height(self, x: np.ndarray, value: float) -> _Height:
        assert isinstance(self.density, MarginalDensity)
        mode = self.density.marginal.mode(self.transform.backward(x))
        return _Height(x, value, math.nan if mode is None else mode.factor.log_determinant)

    def higher_hill(self, best: Solution) -> np.ndarray | None:
        """A point that is well above `best`, beside a spike of Laplace's formula on which some run was lost.

        Unlike a pole of the model, such a spike owes its height to the log determinant, and may hide a real maximum.
        """
        spike, level = self._highest, best.value + COMPETITOR_GAP
        if not spike.value > level > -math.inf:
            return None
        theta = self.transform.backward(spike.x)
        x = self.transform.forward(theta + BESIDE_A_SPIKE * (self.transform.backward(best.x) - theta))
        hill = self._height(x, TransformedDensity(self.density, self.transform).value(x))
        is_spike = hill.log_determinant - spike.log_determinant > spike.value - hill.value > 0
        return x if is_spike and hill.value > level else None

    def _test_collapse(self, x: np.ndarray, gradient: np.ndarray) -> None:
        if self._tested is None:
            self._tested = x.copy()
        has_collapsed = self.transform.scales & (np.sign(gradient) * (x - self._tested) > LOG_COLLAPSE)
        steepness = np.where(has_collapsed, np.abs(gradient), 0.0)
        if steepness.max(initial=0.0) > LEAST_GRADIENT:
            j = int(steepness.argmax())
            self._tested[j] = x[j]
            unlimited = TransformedDensity(self.density.without_history(), self.transform)
            found = exact_fit(unlimited, x, j, np.sign(gradient[j]))
            if found is not None:
                raise FittedExactly(unlimited, found, j)


@dataclass
class LimitedRestarts(Restarts):
    """Restarts that tighten the limit of their objective once a maximum or quadrature is there to fall back on."""

    restarts: Restarts
    objective: LimitedDensity
    _has_a_maximum: bool = False  # the first sets the limit anew

    def starts(self, best: Solution) -> Iterable[np.ndarray]:
        objective = self.objective
        is_first_maximum = best.status == "maximum" and not self._has_a_maximum
        if is_first_maximum or (objective.most_hessians == MOST_HESSIANS and objective.can_be_refined):
            self._has_a_maximum |= is_first_maximum
            objective.most_hessians = min(MOST_HESSIANS, objective.hessians + MOST_FURTHER_COLUMNS // len(best.x))
        return self.restarts.starts(best)

    def last_starts(self, best: Solution) -> Iterable[np.ndarray]:
        return self.restarts.last_starts(best)

    def is_astray(self, x: np.ndarray) -> bool:
        return self.restarts.is_astray(x)

    def row_difference(self, x: np.ndarray, other: np.ndarray) -> float:
        return self.restarts.row_difference(x, other)
