"""The members of `Fit` for intervals, tests, predictions and resampling."""

from mapfit.result.base import Estimates


class Inference(Estimates):
    pass
