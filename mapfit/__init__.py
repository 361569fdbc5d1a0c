"""Maximum likelihood for any PyMC model, with exact labelled standard errors."""

from mapfit.api import find_hessian, find_MAP, fit
from mapfit.calibration import coverage
from mapfit.errors import Finding, FitWarning, ModelError
from mapfit.families import GEV, GenPareto, Survival, regression
from mapfit.lifetimes import plot_survival, survival_curve, survival_quantile
from mapfit.report.table import table
from mapfit.result import Fit
from mapfit.result.prediction import marginal_effects
from mapfit.return_levels import plot_return_level, return_level

__all__ = [
    "GEV",
    "Finding",
    "Fit",
    "FitWarning",
    "GenPareto",
    "ModelError",
    "Survival",
    "coverage",
    "find_MAP",
    "find_hessian",
    "fit",
    "marginal_effects",
    "plot_return_level",
    "plot_survival",
    "regression",
    "return_level",
    "survival_curve",
    "survival_quantile",
    "table",
]
