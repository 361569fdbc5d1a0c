"""Coordinates for an angle, which cut its circle where the posterior is low.

The two ends of an angle's range are one point, its seam. A link sends them infinitely far apart, and so would split a
mode that lies across the seam in two. A circular transform has no seam, but goes round for ever and has no integral.
"""

import math
from dataclasses import replace

import numpy as np

from mapfit.hessian.recorded import Pullback
from mapfit.hessian.transforms import ModelTransform
from mapfit.model.structure import Parameter
from mapfit.target import Target

# The log density is taken this share of the range inside each end.
INSIDE = 1e-9
# There it and its slope agree, at a seam, to this share of its rise from the middle of the range.
SAME_AT_THE_SEAM = 1e-4
# A seam whose log density is this far below the mode's has too little mass beyond it to matter.
REACHED = 6.0


class Turned(ModelTransform):
    """A target's transform, in which circular variables are linked to the range from -pi to pi.

    The parameters in the mask `turned` (P,) are linked from the middle of their range, through the seam, to the middle.
    """

    def __init__(self, target: Target, turned: np.ndarray) -> None:
        problem, (lower, upper) = target.problem, _ranges(target)
        self._seams = np.where(turned, upper, np.inf)
        self._periods = np.where(turned, upper - lower, 0.0)
        self._middles = np.where(turned, lower + self._periods / 2, -np.inf)
        linked = (replace(p, elementwise=p.elementwise or is_circular(p)) for p in problem.structure.parameters)
        problem = replace(problem, structure=replace(problem.structure, parameters=tuple(linked)))
        bounds = replace(target.full.bounds, lower=lower + self._periods / 2, upper=upper + self._periods / 2)
        super().__init__(problem, bounds, target.fixed_values)

    def _wrapped(self, theta: np.ndarray) -> np.ndarray:
        return np.where(theta > self._seams, theta - self._periods, theta)

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """See `Transform.forward`."""
        return super().forward(np.where(theta < self._middles, theta + self._periods, theta))

    def backward(self, x: np.ndarray) -> np.ndarray:
        """See `Transform.backward`."""
        return self._wrapped(super().backward(x))

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, float, Pullback]:
        """See `Transform.linearised`."""
        theta, log_jac, pullback = super().linearised(x)
        return self._wrapped(theta), log_jac, pullback


def for_angles(target: Target, theta: np.ndarray) -> ModelTransform:
    """The transform for a posterior whose mode is near `theta` (P,). It is the target's own if there are no angles."""
    if len(target.transform.tied):
        return target.transform
    lower, upper = _ranges(target)
    circular = _circular(target) & target.free
    turned = target.free & np.isfinite(upper - lower) & (circular | ~target.transform.coupled)
    if not turned.any():
        return target.transform
    top = target.density.evaluate(theta, 0).value
    for j in np.flatnonzero(turned).tolist():
        turned[j] = _has_mass_at_a_seam(target, theta, top, j, lower[j], upper[j])
    return Turned(target, turned) if (turned | circular).any() else target.transform


def _has_mass_at_a_seam(target: Target, theta: np.ndarray, top: float, j: int, lower: float, upper: float) -> bool:
    """Whether the density along parameter j joins smoothly at the ends of its range, and is higher than midway."""
    points = np.tile(theta, (3, 1))
    points[:, j] = lower + (upper - lower) * np.array([INSIDE, 0.5, 1 - INSIDE])
    low, middle, high = points
    height = target.density.evaluate(low, 0).value
    if not height > top - REACHED:
        return False
    rise = height - target.density.evaluate(middle, 0).value
    first, second = (target.density.evaluate(end, 1) for end in (low, high))
    mismatch = abs(first.value - second.value) + abs(first.gradient[j] - second.gradient[j]) * (upper - lower)
    return bool(math.isfinite(rise) and mismatch < SAME_AT_THE_SEAM * rise)


def is_circular(parameter: Parameter) -> bool:
    """Whether it has PyMC's circular transform."""
    return parameter.transform_name == "circular"


def _circular(target: Target) -> np.ndarray:
    """A mask (P,) of the parameters that are circular."""
    return target.problem.layout.mask(p.name for p in target.problem.parameters if is_circular(p))


def _ranges(target: Target) -> tuple[np.ndarray, np.ndarray]:
    bounds, circular = target.full.bounds, _circular(target)
    lower = np.where(circular, np.maximum(bounds.lower, -math.pi), bounds.lower)
    return lower, np.where(circular, np.minimum(bounds.upper, math.pi), bounds.upper)
