"""The likelihood that a test or a profile of a REML fit rests on.

The restricted likelihood has no coefficients in it, and with another design it is the likelihood of other contrasts of
the data. So it answers what concerns the variances alone, and all else takes the full likelihood's maximum.
"""

from dataclasses import replace

import numpy as np

from mapfit.errors import ModelError, warn
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.integration import with_checked_integral
from mapfit.estimate.reestimate import reestimate, warm_start
from mapfit.hessian.protocols import VectorFunction
from mapfit.inference.sandwich import with_covariance
from mapfit.target import Target


def unrestricted(fitted: Estimate) -> Estimate:
    """The same model's estimate, and kind of covariance, without REML. It is `fitted` if that has none."""
    if fitted.restricted is None:
        return fitted
    found = with_checked_integral(reestimate(replace(fitted.target, reml=()), warm_start(fitted)))
    return with_covariance(found, fitted.cov_kind)


def reads_coefficients(fitted: Estimate, function: VectorFunction) -> np.ndarray:
    """Which of a function's m values move with a coefficient that REML integrated out."""
    basis = np.eye(len(fitted.theta))[:, fitted.target.integrated]
    return function.jacobian(fitted.theta, basis).any(axis=1)


def maximum_for(fitted: Estimate, function: VectorFunction) -> Estimate:
    """The maximum of the likelihood in which a function's values have a profile."""
    if fitted.restricted is None:
        return fitted
    return unrestricted(fitted) if reads_coefficients(fitted, function).any() else fitted.restricted.variances


def for_testing(fitted: Estimate, tested: np.ndarray, test: str) -> Estimate:
    """`fitted`; or, with a warning, the estimate without REML if the mask `tested` has an integrated coefficient."""
    if not (tested & fitted.target.integrated).any():
        return fitted
    warn_of_refit(test)
    return unrestricted(fitted)


def warn_of_refit(test: str) -> None:
    """Say that `test` was done by maximum likelihood in place of REML."""
    warn(
        f"A restricted likelihood (REML) can be compared only with another that has the same coefficients and design, "
        f"so {test} has refitted by maximum likelihood (ML). Fit without reml=True for the same answer, or use "
        "wald_test, which keeps REML."
    )


def refuse_restricted(target: Target, purpose: str) -> None:
    """Refuse a `purpose` that needs the likelihood's rows, if REML has joined them."""
    if target.integrated.any():
        raise ModelError(
            f"{purpose} needs a likelihood with one term a row, but REML integrates out the coefficients, which joins "
            "all the rows. Fit without reml=True, and with no Flat variable in random=."
        )
