"""Distributions that PyMC lacks, formulas and Bambi. They build PyMC models and have no fitting code."""
