"""The full-information likelihood of a multivariate normal or t that has gaps in its rows.

The elements of a row that were observed have the same family, with their part of the mean and of the covariance
(Little and Rubin 2002, Statistical Analysis with Missing Data, chapter 6).
"""

import math

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from mapfit.compat.pymc import default_transform, family_name, partly_observed_parts
from mapfit.graph.tracing.partial_form import PartialForm

_FAMILIES = ("multivariate_normal", "multivariate_studentt")


def has_normal_gaps(rv: Variable) -> bool:
    """Whether `rv` is a part of a multivariate normal or t that PyMC split within its rows."""
    parts = partly_observed_parts(rv)
    return parts is not None and family_name(parts[0]) in _FAMILIES


def has_latent_gaps(rv: Variable) -> bool:
    """Whether `rv` is a part of any other real vector with no constraint, such as a series or a field.

    The density of the elements that were observed reads the missing ones, which are integrated out.
    """
    parts = partly_observed_parts(rv)
    if parts is None or has_normal_gaps(rv) or not rv.dtype.startswith("float"):
        return False
    return parts[0].owner.op.ndim_supp > 0 and default_transform(parts[0]) is None


def logp_with_gaps(rv: Variable, observed: Variable) -> Variable:
    """The log density of each row, flattened, where `rv` is the observed part and has the values `observed`."""
    parts = partly_observed_parts(rv)
    assert parts is not None
    whole, missing = parts
    *degrees, mean, covariance = whole.owner.op.dist_params(whole.owner)
    length = missing.shape[-1]
    seen = ~missing
    values = pt.zeros(missing.shape)[seen].set(observed).reshape((-1, length))
    # What all rows share stays in one copy, and so do its derivatives.
    mean = pt.broadcast_to(
        mean, (*[1] * (mean.ndim - 1), length) if all(mean.type.broadcastable[:-1]) else missing.shape
    )
    if not all(covariance.type.broadcastable[:-2]):
        covariance = pt.broadcast_to(covariance, (*missing.shape, length))
    seen = seen.reshape((-1, length))
    stacked = covariance.reshape((-1, length, length))
    distance, log_determinant = PartialForm()(values, mean.reshape((-1, length)), stacked, seen)
    count = seen.sum(axis=1)
    if not degrees:
        return -(distance + log_determinant + count * math.log(2 * math.pi)) / 2
    nu = pt.broadcast_to(degrees[0], tuple(missing.shape)[:-1]).ravel()
    constant = pt.gammaln((nu + count) / 2) - pt.gammaln(nu / 2) - count * pt.log(nu * math.pi) / 2
    return constant - log_determinant / 2 - (nu + count) * pt.log1p(distance / nu) / 2
