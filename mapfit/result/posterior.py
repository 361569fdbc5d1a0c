"""The members of `Fit` for the posterior."""

from mapfit.result.base import Estimates


class Posterior(Estimates):
    pass
