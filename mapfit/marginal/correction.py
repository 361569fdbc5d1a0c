"""The next term of Laplace's expansion, which measures the error of the approximation where quadrature cannot."""

from functools import partial

import numpy as np

from mapfit.marginal.integrands import Integrand, Mode, moved

# The step of the differences, in the effects' standard deviations. Its square is their relative error.
STEP = 0.03


def second_order_correction(integrand: Integrand, mode: Mode, draws: int) -> np.ndarray:
    """Independent estimates, (draws,), of what the log of the integral has beyond Laplace's approximation.

    With T and Q the third and fourth derivatives of l in the effects, C = H^-1, and sums over repeated indices, that is

        Q_abcd C_ab C_cd / 8 + T_abc T_def C_ab C_cd C_ef / 8 + T_abc T_def C_ad C_be C_cf / 12

    (Shun and McCullagh 1995, JRSS B 57, 749-760). Written out, the last term has a part for every pair of rows. But for
    independent x and y with the covariance C, the whole is the mean of

        (Q(C, x, x) + Q(C, y, y)) / 16 + T(x, x)' C T(y, y) / 8 + T(x, y)' C T(x, y) / 12,

    in which each factor is a second difference of H or of dl/du. x and y are random signs times a factor of C, so an
    estimate is exact for independent effects, and its relative noise falls as the number of effects grows. The signs
    are the same in every call, which makes it a smooth function of the parameters.
    """
    factor, effects = mode.factor, integrand.effects
    centre = mode.point[effects]
    after = partial(moved, mode.point, effects)
    trace_weights = integrand.trace_weights(mode)
    _, score, entries = integrand.expand(mode.point)

    def differences(step: np.ndarray) -> tuple[np.ndarray, float]:
        """T(x, x) and Q(C, x, x), for a step along x."""
        _, score_ahead, ahead = integrand.expand(after(step))
        _, score_behind, behind = integrand.expand(after(-step))
        third = score_ahead + score_behind - 2 * score
        return third / STEP**2, -float(trace_weights @ (ahead + behind - 2 * entries)) / STEP**2

    signs = np.random.default_rng(0).choice([-STEP, STEP], (2 * draws, len(effects)))
    steps = factor.deviates(signs.T).T
    steps = (centre + steps) - centre  # so that rounding treats both sides alike, where a scale is nearly zero
    estimates = []
    for x, y in zip(steps[::2], steps[1::2], strict=True):
        along_x, fourth_x = differences(x)
        along_y, fourth_y = differences(y)
        along_both = (integrand.score(after(x + y)) + integrand.score(after(-x - y)) - 2 * score) / STEP**2
        mixed = (along_both - along_x - along_y) / 2
        thirds = along_x @ factor.solve(along_y) / 8 + mixed @ factor.solve(mixed) / 12
        estimates.append((fourth_x + fourth_y) / 16 + thirds)
    return np.array(estimates)
