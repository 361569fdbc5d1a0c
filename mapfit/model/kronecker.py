"""The likelihood of a normal whose covariance is a Kronecker product with noise, as that of `gp.MarginalKron` is.

PyMC writes it through eigenvectors, which cannot be differentiated where eigenvalues repeat.
"""

import math

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from mapfit.compat.pymc import kronecker_parts
from mapfit.graph.tracing.kronecker_form import KroneckerForm


def kronecker_logp(rv: Variable, observed: Variable) -> Variable | None:
    """The log density of each vector of `observed`, or None unless `rv` is such a normal with one covariance."""
    parts = kronecker_parts(rv)
    if parts is None:
        return None
    mean, sigma, *factors = parts
    if not all(sigma.type.broadcastable) or any(x.ndim != 2 for x in factors):
        return None
    residuals = observed - mean
    symmetric = [pt.where(pt.tri(x.shape[0], dtype="bool"), x, x.T) for x in factors]  # PyMC reads the lower triangle
    length = residuals.shape[-1]
    forms, log_determinant = KroneckerForm(len(factors))(residuals.reshape((-1, length)), sigma.sum() ** 2, *symmetric)
    logp = -(forms + log_determinant + length * math.log(2 * math.pi)) / 2
    return logp.reshape(tuple(residuals.shape)[:-1])
