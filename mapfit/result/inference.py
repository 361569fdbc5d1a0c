"""The members of `Fit` for intervals, tests, predictions and resampling."""

from mapfit.result.hypotheses import Hypotheses
from mapfit.result.intervals import Intervals
from mapfit.result.prediction import Prediction


class Inference(Intervals, Hypotheses, Prediction):
    pass
