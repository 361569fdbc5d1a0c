"""Maximum likelihood for any PyMC model, with exact labelled standard errors."""

from mapfit.api import find_hessian, find_MAP, fit
from mapfit.errors import Finding, FitWarning, ModelError
from mapfit.result import Fit

__all__ = ["Finding", "Fit", "FitWarning", "ModelError", "find_MAP", "find_hessian", "fit"]
