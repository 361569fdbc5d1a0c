"""Distributions that PyMC lacks, formulas and Bambi. They build PyMC models and have no fitting code."""

from mapfit.families.extremes import GEV, GenPareto
from mapfit.families.regressions import regression
from mapfit.families.survival import Survival

__all__ = ["GEV", "GenPareto", "Survival", "regression"]
