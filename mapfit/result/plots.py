"""The members of `Fit` for plots."""

from mapfit.result.base import Estimates


class Plots(Estimates):
    pass
