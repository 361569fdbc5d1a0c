"""The correlations that a null takes away along with a standard deviation of random effects."""

import numpy as np

from mapfit.estimate.estimate import Estimate

# As a share of its start: a scale at which its square adds nothing to the gradient, and that still leaves digits.
SMALL_SCALE = 1e-5
# Slopes that are equal in the limit of a zero scale agree to this share there.
SAME_SLOPE = 1e-2


def with_lost_correlations(full: Estimate, values: np.ndarray) -> np.ndarray:
    """A null's `values` (p,), with a zero added for each correlation of an effect whose scale it sets to zero.

    Near a scale s of zero the likelihood feels such a correlation r only through the covariance, which goes as s r. So
    the null is an ordinary point of the covariance matrix, with a restriction more than it names (Stram and Lee 1994,
    Biometrics 50). That is not so of an autocorrelation, which is felt through s^2.
    """
    target, bounds = full.target, full.target.density.bounds
    if not target.random:
        return values
    scales = np.flatnonzero(target.free & (values == 0) & (bounds.lower == 0))
    candidates = np.flatnonzero(target.free & np.isnan(values) & (bounds.lower == -1) & (bounds.upper == 1))
    origin = np.where(target.integrated, full.theta, full.path[0])
    origin[candidates] = 0.0

    def slope(scale: int, multiple: float, position: int, correlation: float) -> float:
        theta = origin.copy()
        theta[scale] *= multiple * SMALL_SCALE
        theta[position] = correlation
        return target.density.evaluate(theta, 1).gradient[scale]

    def is_of_scale(position: int, scale: int) -> bool:
        """Whether what the correlation adds to the slope in the scale is odd in it, and the same at twice the scale."""
        level, further = slope(scale, 1, position, 0), slope(scale, 2, position, 0)
        added = slope(scale, 1, position, 0.5) - level
        others = np.array([level - slope(scale, 1, position, -0.5), slope(scale, 2, position, 0.5) - further])
        return bool((np.abs(others - added) < SAME_SLOPE * abs(added)).all())

    values = values.copy()
    for position in candidates.tolist():
        if any(is_of_scale(position, scale) for scale in scales.tolist()):
            values[position] = 0.0
    return values
